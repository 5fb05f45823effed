"""Other programs' checkpoints and layouts."""

from jaxq._src.io.errors import BadFileError
from jaxq._src.io.hub import download
from jaxq._src.io.peft.api import load_lora, save_lora
from jaxq._src.io.ptq1_0 import from_ptq1_0, to_ptq1_0
from jaxq._src.io.qmoe import from_qmoe, to_qmoe
from jaxq._src.io.reading import open_source, read
from jaxq._src.io.source import Source

__all__ = [
    "BadFileError",
    "Source",
    "download",
    "from_ptq1_0",
    "from_qmoe",
    "load_lora",
    "open_source",
    "read",
    "save_lora",
    "to_ptq1_0",
    "to_qmoe",
]
