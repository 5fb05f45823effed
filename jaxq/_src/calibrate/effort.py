"""The options that spend time on a smaller loss, which every way to pack a model shares."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxq._src.accelerate.inputs import Inputs
from jaxq._src.calibrate.choosing import Budget
from jaxq._src.calibrate.journal import Folder, check_folder
from jaxq._src.calibrate.losses import get_loss
from jaxq._src.calibrate.tracing import Batch, read_batches
from jaxq._src.calibrate.tuning import hold_out, tune_leaves
from jaxq._src.quantize.budget import check_bits
from jaxq._src.quantize.rules import Policy, Scheme

Tree = TypeVar("Tree")

_PASSES = 4  # For tune=True.


@dataclasses.dataclass(frozen=True)
class Effort:
    """As in `pack`."""

    bits: float | None = None
    tune: bool | int = False
    loss: str = "kl"
    resume: Folder | None = None

    def check_options(self, default: Scheme, is_calibrated: bool) -> None:
        check_bits(self.bits, default)
        get_loss(self.loss)
        check_folder(self.resume, is_calibrated)
        if not isinstance(self.tune, int | np.integer) or self.tune < 0:
            raise ValueError(f"tune must be True, False or the most passes; got {self.tune!r}")
        if self.tune and not is_calibrated:
            raise ValueError("tune trains on sample data, so it needs calibration")

    def check(
        self, default: Scheme, calibration: Iterable[Any] | None, trainable: bool
    ) -> list[Batch]:
        """Gives the batches, if there are any."""
        self.check_options(default, calibration is not None)
        if trainable and calibration is not None:
            raise ValueError(
                "calibration gives packed weights, so it cannot go with trainable=True"
            )
        batches = [] if calibration is None else read_batches(calibration)
        if self.tune and len(batches) < 2:
            raise ValueError("tune holds a batch out, so calibration needs at least 2; got 1")
        return batches

    def budget(self, policy: Policy, is_calibrated: bool) -> Budget:
        assert self.bits is not None
        return Budget(self.bits, policy, get_loss(self.loss), is_calibrated)

    def to_fit(self, batches: list[Batch]) -> list[Batch]:
        """The batches that tuning judges by are kept from the layer-wise pass too."""
        return hold_out(batches)[0] if self.tune else batches

    def tune_leaves(
        self,
        fn: Callable[..., Any],
        params: Any,
        packed: Tree,
        tuned: Sequence[int],
        inputs: Inputs,
        batches: list[Batch],
    ) -> Tree:
        passes, gains = _PASSES if self.tune is True else int(self.tune), [*inputs.gains.values()]
        return tune_leaves(
            fn, params, packed, tuned, gains, hold_out(batches), passes, get_loss(self.loss)
        )
