"""The table of weight formats. Each has a decoder of the same name in cc/formats/."""

from jaxq._src.formats.fp8 import FP8
from jaxq._src.formats.int2 import INT2
from jaxq._src.formats.int4 import INT4
from jaxq._src.formats.int8 import INT8
from jaxq._src.formats.layout import Format
from jaxq._src.formats.sub1 import SUB1
from jaxq._src.formats.ternary import TERNARY

FORMATS = {format.name: format for format in (INT8, INT4, FP8, INT2, TERNARY, SUB1)}


def get_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}; got {name!r}")
    return FORMATS[name]
