"""A float model in the host's memory, to choose its formats by and to calibrate."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq._src.accelerate.plan import Pack
from jaxq._src.accelerate.survey import Survey
from jaxq._src.calibrate.effort import Effort
from jaxq._src.calibrate.leaves import Target
from jaxq._src.calibrate.pack import pack
from jaxq._src.calibrate.tracing import read_batches
from jaxq._src.lm.model.decoder import forward
from jaxq._src.lm.model.layout import Kind, Slot
from jaxq._src.lm.model.memory import needing_memory
from jaxq._src.lm.samples import random_ids
from jaxq._src.lm.sources.checkpoint import Checkpoint
from jaxq._src.lm.sources.weights import estimate_bytes, read_weights
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.rules import Policy, Scheme


class FloatModel:
    def __init__(
        self, checkpoint: Checkpoint, dtype: np.dtype, batches: list[np.ndarray], effort: Effort
    ) -> None:
        nbytes = estimate_bytes(checkpoint, {}, dtype)
        with needing_memory(
            nbytes, None, "the float weights", "quantize without calibration or bits"
        ):
            weights = dict(read_weights(checkpoint, {}, {}, dtype))
        self._slots = {slot.name: slot for slot in weights}
        self._params = {slot.name: weight for slot, weight in weights.items()}
        self._config, self._batches, self._effort = checkpoint.config, batches, effort
        self._function = functools.partial(forward, checkpoint.config)

    def choose(self, policy: Policy, schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
        """Those that meet the budget, for the matrices that no rule decides."""
        samples = read_batches(self._batches or [random_ids(self._config)])
        survey = Survey(self._function, self._params, samples[0])
        places, targets = {path: index for index, path in enumerate(survey.paths)}, {}
        for name, scheme in schemes.items():
            slot = self._slots[name]
            step = Pack(Folding(slot.shape[-2:], (int(slot.kind.has_inputs_last),)), scheme)
            targets[name] = Target(name, repr(name), step, slot.kind == Kind.TABLE, [places[name]])
        budget, shared = (
            self._effort.budget(policy, bool(self._batches)),
            survey.find_inputs().shared,
        )
        return budget.choose(self._function, self._params, targets, shared, samples)

    def calibrated(self, schemes: Mapping[str, Scheme]) -> list[tuple[Slot, Any]]:
        # A rule for each weight, since `pack` has its own idea of which are too small to pack.
        rules = {name: dataclasses.asdict(scheme) for name, scheme in schemes.items()} | {"*": None}
        tune, resume = self._effort.tune, self._effort.resume
        packed = pack(
            self._function,
            self._params,
            rules=rules,
            calibration=self._batches,
            tune=tune,
            resume=resume,
        )
        return [(slot, packed[name]) for name, slot in self._slots.items()]
