"""The table of weight formats. Each has a decoder of the same name in cc/formats/."""

from jaxq.formats.fp8 import FP8
from jaxq.formats.int2 import INT2
from jaxq.formats.int4 import INT4
from jaxq.formats.int8 import INT8
from jaxq.formats.sub1 import SUB1
from jaxq.formats.ternary import TERNARY
from jaxq.layout import Format

FORMATS = {format.name: format for format in (INT8, INT4, FP8, INT2, TERNARY, SUB1)}


def get_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}; got {name!r}")
    return FORMATS[name]
