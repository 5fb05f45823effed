"""Trains a packed model's scales, level tables and norm gains to give the float model's results."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxq._src.accelerate.inputs import Gain
from jaxq._src.accelerate.leaves import flatten, is_float_array
from jaxq._src.accelerate.running import accelerate
from jaxq._src.accelerate.scales import Scales
from jaxq._src.calibrate.compiled import jit_arrays
from jaxq._src.calibrate.leaves import fetchable
from jaxq._src.calibrate.losses import Loss
from jaxq._src.calibrate.tracing import Batch
from jaxq._src.quantize.search import divide

Tree = TypeVar("Tree")

_HELD_OUT = 8  # One batch in so many.
# A step aims to remove this share of its batch's loss, as in Polyak's rule. No one learning rate
# would do: a toy model takes 1e-2, and a language model's many scales together only 1e-4.
_AIM = 0.2
_LARGEST_RATE = 1e-2
_MOMENTUM, _SMOOTHING = 0.8, 0.99
_FEWEST_STEPS = 16  # In a pass, which goes through fewer batches repeatedly.
_SETBACKS = 2  # The passes without a gain after which it stops.
_CACHED_BYTES = 2**32  # Of the float model's results, on the host.


def hold_out(batches: Sequence[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Those to fit to, and those to judge by, which are spread among them."""
    every = min(_HELD_OUT, len(batches))
    held = range(every // 2, len(batches), every)
    return [b for i, b in enumerate(batches) if i not in held], [batches[i] for i in held]


class _Changes(NamedTuple):
    scales: Scales
    gains: dict[Gain, jax.Array]  # The logarithms of factors.


class _Adam(NamedTuple):
    changes: Any
    average: Any  # Over the steps of this pass, which cancels most of their noise.
    momentum: Any
    power: Any


@dataclasses.dataclass(frozen=True)
class _Model:
    """A function of its parameters' leaves."""

    fn: Callable[..., Any]
    structure: Any
    loss: Loss
    tuned: Sequence[int]  # The places of the packed leaves to change.
    ties: Mapping[Gain, Sequence[int]]  # Those of each gain.

    def results(self, leaves: list[Any], batch: Batch) -> list[jax.Array]:
        return self.loss.results_of(accelerate(self.fn)(self.structure.unflatten(leaves), *batch))

    def changed(self, leaves: list[Any], changes: _Changes, is_final: bool) -> list[Any]:
        apply = changes.scales.merge if is_final else changes.scales.attach
        new = dict(zip(self.tuned, apply([leaves[i] for i in self.tuned]), strict=True))
        for gain, logs in changes.gains.items():
            old = leaves[gain.leaf]
            values = old + (old.astype(jnp.float32) + gain.offset) * jnp.expm1(logs)
            new |= dict.fromkeys(self.ties[gain], values.astype(old.dtype))
        return [new.get(index, leaf) for index, leaf in enumerate(leaves)]

    def error(self, leaves: list[Any], batch: Batch, exact: list[jax.Array]) -> jax.Array:
        return self.loss.mean(self.results(leaves, batch), exact)

    def gradient(self, changes: _Changes, leaves: list[Any], *sample: Any) -> Any:
        """The loss, and its gradient."""

        def error(changes: _Changes) -> jax.Array:
            return self.error(self.changed(leaves, changes, is_final=False), *sample)

        return jax.value_and_grad(error)(changes)


def tune_leaves(
    fn: Callable[..., Any],
    params: Any,
    packed: Tree,
    tuned: Sequence[int],
    gains: Sequence[Gain],
    samples: tuple[list[Batch], list[Batch]],
    passes: int,
    loss: Loss,
) -> Tree:
    """The version of `packed` with the least loss on the second list of `samples`.

    `tuned` are the places of its packed leaves that may change, and `gains` its norms' gains.
    """
    if not tuned:
        return packed
    (_, floats, float_structure), (_, given, structure) = flatten(params), flatten(packed)
    distinct = {id(given[g.leaf]): g for g in gains if is_float_array(given[g.leaf])}
    ties = {
        g: [i for i, leaf in enumerate(given) if id(leaf) == tie] for tie, g in distinct.items()
    }
    leaves = _on_device(given)
    model = _Model(fn, structure, loss, tuned, ties)
    batches, count = [*samples[0], *samples[1]], len(samples[0])
    exact = _remember(dataclasses.replace(model, structure=float_structure), floats, batches)
    error, gradient = jit_arrays(model.error), jit_arrays(model.gradient)

    def held_out_error(candidate: list[Any]) -> float:
        """As it will run: on the kernels, with its scales rounded."""
        held = range(count, len(batches))
        return float(np.mean([float(error(candidate, batches[i], exact(i))) for i in held]))

    logs = {gain: jnp.zeros(leaves[gain.leaf].shape, jnp.float32) for gain in ties}
    best_changes = zeros = _Changes(Scales.of([leaves[index] for index in tuned]), logs)
    if not jax.tree.leaves(zeros):  # mxfp4's scales are powers of two.
        return packed
    best, state = leaves, _Adam(zeros, zeros, zeros, zeros)
    first = least = held_out_error(leaves)
    if not np.isfinite(first):
        raise ValueError("tuning found NaN or Inf in the model's results for a held-out batch")
    steps, setbacks, rng = max(count, _FEWEST_STEPS), 0, np.random.default_rng(0)
    with tqdm(total=passes * steps, desc="tuning", unit=" steps") as progress:
        for done in range(passes):
            for step, index in enumerate(np.resize(rng.permutation(count), steps).tolist(), 1):
                value, slopes = gradient(state.changes, leaves, batches[index], exact(index))
                aim = value * _AIM / 3**setbacks
                state = _update(state, slopes, aim, done * steps + step, step)
                jax.block_until_ready(state)
                progress.update()
            candidate = model.changed(leaves, state.average, is_final=True)
            if (latest := held_out_error(candidate)) < least:
                best, best_changes, least = candidate, state.average, latest
            else:
                state, setbacks = state._replace(changes=best_changes, momentum=zeros), setbacks + 1
            progress.set_postfix_str(f"held-out loss from {first:.4g} to {least:.4g}")
            if setbacks == _SETBACKS:
                break
    kept = zip(given, leaves, best, strict=True)
    result: Tree = structure.unflatten(old if new is moved else new for old, moved, new in kept)
    return result


def _remember(model: _Model, floats: list[Any], batches: list[Batch]) -> Callable[[int], Any]:
    """The float model's results for a batch. As many as fit are computed only once."""
    run = functools.partial(jit_arrays(model.results), _on_device(floats))
    kept: dict[int, Any] = {}

    def results(index: int) -> Any:
        if index in kept:
            return kept[index]
        found = run(batches[index])
        if sum(array.nbytes for array in jax.tree.leaves((kept, found))) <= _CACHED_BYTES:
            found = kept[index] = jax.device_get(found)
        return found

    return results


def _on_device(leaves: list[Any]) -> list[Any]:
    """Or NumPy's arrays would be sent there for every step."""
    return [jnp.asarray(a) if isinstance(a, np.ndarray) else a for a in map(fetchable, leaves)]


@jax.jit
def _update(state: _Adam, gradient: Any, aim: jax.Array, step: int, step_in_pass: int) -> _Adam:
    """One step of Adam, sized to lower the loss by `aim`. What is not finite counts as zero."""

    def towards(old: Any, new: Any, share: Any) -> Any:
        return jax.tree.map(lambda a, b: a + share * (b - a), old, new)

    gradient = jax.tree.map(lambda part: jnp.where(jnp.isfinite(part), part, 0), gradient)
    momentum = towards(state.momentum, gradient, 1 - _MOMENTUM)
    power = towards(state.power, jax.tree.map(jnp.square, gradient), 1 - _SMOOTHING)
    sizes = jax.tree.map(lambda part: jnp.sqrt(part / (1 - _SMOOTHING**step)), power)
    slopes = jax.tree.map(lambda g, size: (g * divide(g, size)).sum(), gradient, sizes)
    rate = divide(aim, jnp.stack(jax.tree.leaves(slopes)).sum())
    rate = jnp.where(jnp.isfinite(rate), jnp.clip(rate, 0, _LARGEST_RATE), 0)
    changes = jax.tree.map(
        lambda a, m, size: a - rate * divide(m, size), state.changes, momentum, sizes
    )
    # Later steps count for more, in proportion to their number.
    return _Adam(changes, towards(state.average, changes, 2 / (step_in_pass + 1)), momentum, power)
