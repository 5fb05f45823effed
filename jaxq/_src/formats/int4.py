"""int4: two's complement nibbles."""

from jaxq._src.formats.bitfields import BitFields

INT4 = BitFields(
    "int4",
    tile_k=64,
    tile_words=128,
    min_code=-8,
    max_code=7,
    default_group_size=128,
    activations=("int8", "int4", "fp8"),
)
