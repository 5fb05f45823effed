"""int2: two's complement pairs of bits."""

import numpy as np

from jaxq._src.formats.bitfields import BitFields


class Int2(BitFields):
    """Four levels serve a group best when its largest weights lie far beyond them."""

    @property
    def peak_codes(self) -> np.ndarray:
        return np.linspace(-5, -1, 17, dtype=np.float32)

    @property
    def range_steps(self) -> np.ndarray:
        return np.linspace(2, 10, 17, dtype=np.float32)


INT2 = Int2(
    "int2",
    tile_k=128,
    tile_words=128,
    min_code=-2,
    max_code=1,
    default_group_size=128,
    activations=("int8",),
)
