"""int8: two's complement bytes."""

from jaxq._src.formats.bitfields import BitFields
from jaxq._src.formats.layout import PER_CHANNEL

INT8 = BitFields(
    "int8",
    tile_k=64,
    tile_words=256,
    min_code=-128,
    max_code=127,
    default_group_size=PER_CHANNEL,
    activations=("int8", "int16"),
)
