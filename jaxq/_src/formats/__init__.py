"""The table of weight formats. Each is a packing, a set of levels and a type of scale.

cc/formats/ has the same table for the kernels.
"""

import copyreg

from jaxq._src.formats.bitfields import BitFields, PairBytes
from jaxq._src.formats.dense import Dense
from jaxq._src.formats.layout import PER_CHANNEL, Format, TileFormat
from jaxq._src.formats.levels import E2M1, E4M3, NORMAL_FLOAT, OWN_TABLE, Integers, Search
from jaxq._src.formats.scales import E4M3_SCALES, E8M0_SCALES, HalfScales
from jaxq._src.formats.sub1 import SUB1
from jaxq._src.formats.ternary import Digits

_BYTES, _NIBBLES = BitFields(8, tile_k=64), BitFields(4, tile_k=64)
_CRUMBS, _PAIRS = BitFields(2, tile_k=128), PairBytes(4, tile_k=64)
_EIGHT_BITS = "int8", "fp8"
_ANY_WIDE = "int8", "int16", "fp8"

# So few levels serve a group best when its largest weights lie far beyond them.
_INT2_SEARCH = Search.between(1, peaks=(-5, -1), steps=(2, 10))
_INT3_SEARCH = Search.between(3, peaks=(-6, -3), steps=(6.5, 10.5))
# The nearest power of two moves a peak of 14/3 to between 3.5 and 7, where it costs least.
_MXFP4_SEARCH = Search(14 / 3, (3.0, 4.0, 6.0, 8.0))
_NVFP4_SEARCH = Search.between(6, peaks=(3.5, 7.5))

# Name, levels, default group size, activations, packing, and scales if they are not float16.
_ROWS = (
    TileFormat("int8", Integers.of(8), PER_CHANNEL, ("int8", "int16"), _BYTES),
    TileFormat("int4", Integers.of(4), 128, ("int8", "int4", "fp8"), _NIBBLES),
    TileFormat("fp8", E4M3, PER_CHANNEL, ("fp8",), _BYTES),
    TileFormat("int2", Integers.of(2), 128, ("int8",), _CRUMBS, tuned=_INT2_SEARCH),
    TileFormat("ternary", Integers(-1, 1), 128, ("int8",), Digits(), HalfScales(keeps_shared=True)),
    SUB1,
    TileFormat("int3", Integers.of(3), 128, _ANY_WIDE, Dense(3, _NIBBLES), tuned=_INT3_SEARCH),
    TileFormat("int5", Integers.of(5), 128, _ANY_WIDE, Dense(5, _BYTES)),
    TileFormat("int6", Integers.of(6), 128, _ANY_WIDE, Dense(6, _BYTES)),
    TileFormat("nf4", NORMAL_FLOAT, 64, _EIGHT_BITS, _PAIRS),
    TileFormat("lut4", OWN_TABLE, 32, _EIGHT_BITS, _PAIRS),
    TileFormat("mxfp4", E2M1, 32, _EIGHT_BITS, _NIBBLES, E8M0_SCALES, _MXFP4_SEARCH),
    TileFormat("nvfp4", E2M1, 16, _EIGHT_BITS, _NIBBLES, E4M3_SCALES, _NVFP4_SEARCH),
)

FORMATS: dict[str, Format] = {format.name: format for format in _ROWS}


def get_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}; got {name!r}")
    return FORMATS[name]


def get_tile_format(name: str) -> TileFormat:
    if not isinstance(codec := get_format(name), TileFormat):
        raise ValueError(f"{name} is not stored in tiles")
    return codec


FP8, TERNARY = get_tile_format("fp8"), get_tile_format("ternary")

# A pickle holds only a format's name, so it outlives changes to these classes.
for _kind in (Format, TileFormat):
    copyreg.pickle(_kind, lambda codec: (get_format, (codec.name,)))
