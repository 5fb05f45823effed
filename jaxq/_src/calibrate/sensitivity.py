"""How much the model's loss grows with each weight's error, from gradients of random probes."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.accelerate.leaves import flatten
from jaxq._src.accelerate.running import accelerate
from jaxq._src.calibrate.compiled import jit_arrays
from jaxq._src.calibrate.leaves import Target, fetchable
from jaxq._src.calibrate.losses import Loss
from jaxq._src.calibrate.marker import replicate
from jaxq._src.calibrate.tracing import Batch
from jaxq._src.quantize.estimates import Sensitivity

_PROBES = 4  # Each is a backward pass over one batch.


def measure_sensitivities(
    fn: Callable[..., Any],
    params: Any,
    targets: Sequence[Target],
    batches: Sequence[Batch],
    loss: Loss,
    is_calibrated: bool,
) -> Sequence[Sensitivity | None]:
    """The Fisher information's diagonal for each target, as its sums along rows and columns."""
    _, leaves, structure = flatten(params)
    leaves = list(map(fetchable, leaves))

    def probe(leaves: list[Any], batch: Batch, key: jax.Array) -> list[tuple[jax.Array, ...]]:
        def results(weights: list[jax.Array]) -> list[jax.Array]:
            own = {i: w for t, w in zip(targets, weights, strict=True) for i in t.indices}
            given = structure.unflatten(own.get(*pair) for pair in enumerate(leaves))
            return loss.results_of(accelerate(fn)(given, *batch))

        exact, pull_back = jax.vjp(results, [leaves[target.indices[0]] for target in targets])
        keys = jax.random.split(key, len(exact))
        signs = (
            jax.random.rademacher(k, y.shape, y.dtype) for k, y in zip(keys, exact, strict=True)
        )
        (gradients,) = pull_back(list(map(loss.probe, exact, signs)))
        folded = (
            t.step.folding.fold(replicate(g)) for t, g in zip(targets, gradients, strict=True)
        )
        squares = (jnp.square(g.astype(jnp.float32)).reshape(-1, *g.shape[-2:]) for g in folded)
        return [(each.sum(axis=2), each.mean(axis=1)) for each in squares]

    run, taken = jit_arrays(probe), np.linspace(0, len(batches) - 1, _PROBES).round().astype(int)
    try:
        found = [
            jax.device_get(run(leaves, batches[index], jax.random.key(seed)))
            for seed, index in enumerate(taken)
        ]
    except (ValueError, NotImplementedError) as error:
        return _without_gradients(len(targets), str(error))
    sums = jax.tree.map(lambda *parts: np.sum(parts, axis=0, dtype=np.float64), *found)
    if not all(np.isfinite(part).all() for part in jax.tree.leaves(sums)):
        return _without_gradients(len(targets), "its gradient holds NaN or Inf")
    return [_as_sensitivity(rows, columns, is_calibrated) for rows, columns in sums]


def _as_sensitivity(rows: np.ndarray, columns: np.ndarray, is_calibrated: bool) -> Sensitivity:
    means = rows.mean(axis=1, keepdims=True)
    inputs = rows / np.where(means > 0, means, 1)
    if not is_calibrated:
        return Sensitivity(inputs, columns)
    # Calibration moves the errors away from the busy inputs, which leaves the typical ones to pay.
    typical = np.exp(np.log(np.maximum(inputs, 1e-3)).mean(axis=1, keepdims=True))
    return Sensitivity(np.ones_like(inputs), columns * typical)


def _without_gradients(count: int, cause: str) -> list[None]:
    warnings.warn(
        f"bits judges the layers by their weights alone, since the gradient failed: {cause}",
        stacklevel=2,
    )
    return [None] * count
