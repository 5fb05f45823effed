"""Conversion to and from other programs' layouts."""

from jaxq.io.ptq1_0 import from_ptq1_0, to_ptq1_0
from jaxq.io.qmoe import from_qmoe, to_qmoe

__all__ = ["from_ptq1_0", "from_qmoe", "to_ptq1_0", "to_qmoe"]
