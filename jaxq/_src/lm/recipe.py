"""`Recipe`: `load`'s options for a float checkpoint."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxq._src.calibrate.effort import Effort
from jaxq._src.calibrate.journal import Folder
from jaxq._src.quantize.rules import Policy, Rule, Scheme

# For a tied head with int8 inputs, whose outliers need scales of their own.
_INT8_TABLE = {"format": "int8", "group_size": 32, "activations": "int8"}
# What only a model that is being quantized can use.
PACKING_OPTIONS = "rules", "calibration", "rotate", "sample", "bits", "tune", "resume"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to pack a float checkpoint: `pack`'s options."""

    format: str | None = "int4"
    group_size: int | None = None
    symmetric: bool = True
    activations: str | None = None
    rules: Mapping[str, Rule] | None = None
    embeddings: Rule = "int8"
    calibration: Any = None
    rotate: bool = False
    sample: int = 0
    bits: float | None = None
    tune: bool | int = False
    resume: Folder | None = None

    @property
    def is_calibrated(self) -> bool:
        return self.calibration is not None or self.sample > 0

    @property
    def effort(self) -> Effort:
        return Effort(self.bits, self.tune, "kl", self.resume)

    def policy(self) -> Policy | None:
        if (
            isinstance(self.sample, bool)
            or not isinstance(self.sample, int | np.integer)
            or self.sample < 0
        ):
            raise ValueError(f"sample must be a number of chunks, such as 32; got {self.sample!r}")
        if self.format is None:
            self.refuse([*PACKING_OPTIONS, "activations"], "format is None")
            return None
        scheme = Scheme.create(
            self.format, self.group_size, self.symmetric, self.activations, self.rotate
        )
        self.effort.check_options(scheme, self.is_calibrated)
        is_all_int8 = self.activations == self.embeddings == "int8"
        return Policy(scheme, self.rules, _INT8_TABLE if is_all_int8 else self.embeddings)

    def refuse(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None if getattr(Recipe, name) is None else value:
                raise ValueError(f"{name} cannot be used, because {reason}")
