"""Other programs' checkpoints and layouts."""

from jaxq.io.errors import BadFileError
from jaxq.io.ptq1_0 import from_ptq1_0, to_ptq1_0
from jaxq.io.qmoe import from_qmoe, to_qmoe
from jaxq.io.reading import open_source, read

__all__ = [
    "BadFileError",
    "from_ptq1_0",
    "from_qmoe",
    "open_source",
    "read",
    "to_ptq1_0",
    "to_qmoe",
]
