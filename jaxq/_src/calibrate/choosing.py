"""`bits` for a function's parameters: a scheme for each, by what the samples say it costs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxq._src.accelerate.leaves import flatten
from jaxq._src.accelerate.pieces import each_matrix
from jaxq._src.accelerate.plan import Pack
from jaxq._src.calibrate.leaves import Target
from jaxq._src.calibrate.losses import Loss
from jaxq._src.calibrate.sensitivity import measure_sensitivities
from jaxq._src.calibrate.tracing import Batch
from jaxq._src.quantize.budget import Item, check_within, choose_within
from jaxq._src.quantize.rotation import check_rotatable
from jaxq._src.quantize.rules import Policy, Scheme

Key = TypeVar("Key", bound=Hashable)


@dataclasses.dataclass(frozen=True)
class Budget:
    bits: float
    policy: Policy
    loss: Loss
    is_calibrated: bool  # Whether the matrices will be, once their schemes are chosen.

    def choose(
        self,
        fn: Callable[..., Any],
        params: Any,
        targets: Mapping[Key, Target],
        shared: Sequence[set[int]],
        batches: Sequence[Batch],
    ) -> dict[Key, Scheme]:
        """`shared` are the sets of leaves with one input. Without batches, weights must tell."""
        leaves = flatten(params)[1]
        counted = {key: target for key, target in targets.items() if not target.is_table}
        items = {key: as_item(t.name, leaves[t.indices[0]], t.step) for key, t in counted.items()}
        owners = {index: key for key, target in counted.items() for index in target.indices}
        groups = [[owners[index] for index in group if index in owners] for group in shared]
        check_within(self.bits, self.policy, items, groups)  # Before any long work.
        if batches:
            found = measure_sensitivities(
                fn, params, list(counted.values()), batches, self.loss, self.is_calibrated
            )
            pairs = zip(items.items(), found, strict=True)
            items = {key: item._replace(sensitivity=one) for (key, item), one in pairs}
        return choose_within(self.bits, self.policy, items, groups)


def as_item(path: str, weights: Any, step: Pack) -> Item:
    if isinstance(weights, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(
            "bits needs concrete weights; it cannot take an abstract model, or run under jit. The "
            "rules that it prints can"
        )
    if step.scheme.rotate:
        check_rotatable(step.folding.folded_shape[-2], repr(path))
    return Item(
        path, step.shape_of(weights), step.scheme, functools.partial(_matrices, weights, step)
    )


def _matrices(weights: Any, step: Pack) -> Iterator[Any]:
    return (w for _, w in each_matrix(np.asarray(weights), step.folding))
