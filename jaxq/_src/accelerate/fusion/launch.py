"""A fused call as a step of a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxq._src.accelerate.digits import flat, rearrange
from jaxq._src.accelerate.fusion.norms import Norm
from jaxq._src.accelerate.fusion.tracks import Track
from jaxq._src.accelerate.held import varying_like
from jaxq._src.accelerate.program import Kind, Step, Use
from jaxq._src.accelerate.views import View
from jaxq._src.ops.fused.operands import NO_GATE, Operands, Options, Part
from jaxq._src.ops.fused.primitive import fused_matmul
from jaxq._src.ops.override import AUTO


class Launch(NamedTuple):
    parts: Sequence[Track]
    results: Sequence[Track]  # The parts, or what a gate or a residual makes of them.
    gate: str = NO_GATE
    residual: Any = None
    norm: Norm | None = None

    @property
    def steps(self) -> set[Step]:
        """Those that it replaces. The norm's are left for nothing to read."""
        return {step for result in self.results for step in result.steps}

    @property
    def description(self) -> str:
        """Empty if it is only a matmul."""
        count = len({part.projection.step for part in self.parts})
        has_bias = any(part.bias is not part.projection.bias for part in self.parts)
        pieces = (
            self.norm and "RMS norm",
            "matmul" if count == 1 else f"{count} matmuls",
            has_bias and "bias",
            self.gate != NO_GATE and f"{self.gate} gate",
            self.residual and "residual",
        )
        described = " + ".join(piece for piece in pieces if piece)
        return "" if described == "matmul" else described

    def as_step(self) -> Step:
        first, norm = self.parts[0].projection, self.norm
        tree: Any
        inputs, tree = jax.tree.flatten(
            (
                norm.x if norm else first.x,
                [part.projection.weights for part in self.parts],
                [part.bias for part in self.parts],
                norm and norm.gain,
                self.residual,
            )
        )
        steps = dict.fromkeys(part.projection.step for part in self.parts)
        names = dict.fromkeys(name for part in self.parts for name in part.view.names)
        x = jax.ShapeDtypeStruct((first.tokens, first.k), first.x.aval.dtype)
        view, options = first.result.replace(names=(*names,)), self._options(range(len(self.parts)))
        fusion = Use(view, Kind.FUSED, self.description, x=x, fused=options)
        return Step(
            first.step.eqn,
            inputs,
            [result.var for result in self.results],
            lambda *values: self._run(*tree.unflatten(values)),
            uses=[*(use for step in steps for use in step.uses), fusion],
        )

    def _options(self, matrices: Sequence[int]) -> Options:
        parts = (
            Part(matrix, track.first, track.channels, track.var.aval.dtype)
            for matrix, track in zip(matrices, self.parts, strict=True)
        )
        is_joined = self.gate != NO_GATE or self.residual is not None
        return Options(
            tuple(parts),
            self.parts[0].projection.x.aval.dtype,
            AUTO,
            self.gate,
            self.results[0].var.aval.dtype if is_joined else None,
            *((self.norm.epsilon, self.norm.gain_offset) if self.norm else (0.0, 0.0)),
            self.parts[0].projection.kind.activations,
        )

    def _run(self, x: Any, weights: Any, biases: Any, gain: Any, residual: Any) -> list[jax.Array]:
        first = self.parts[0].projection
        x = first.rows(jnp.asarray(x))
        if self.norm:
            gain = jnp.ones_like(x, shape=first.k) if gain is None else lax.reshape(gain, [first.k])
        if residual is not None:
            residual = _from_view(residual, self.results[0].view, x.shape[:-1])
        matrices, keys = {}, []
        for part, value in zip(self.parts, weights, strict=True):
            keys.append(key := part.projection.identify(value))
            if key not in matrices:
                matrices[key] = part.projection.matrix(value)
        biases = tuple(map(_bias_of, self.parts, biases))
        operands = Operands(x, tuple(matrices.values()), biases, gain, residual)
        ys = fused_matmul(operands, self._options([list(matrices).index(key) for key in keys]))
        return [
            varying_like(_to_view(y, result.view), result.var.aval)
            for y, result in zip(ys, self.results, strict=True)
        ]


def _bias_of(part: Track, bias: Any) -> jax.Array | None:
    if bias is None:
        return None
    bias, start = jnp.ravel(bias), part.first - part.bias_first
    return bias if bias.size == part.channels else lax.slice(bias, [start], [start + part.channels])


def _is_in_order(view: View) -> bool:
    return flat(view.axes) == view.inputs + view.channels


def _from_view(array: jax.Array, view: View, tokens: tuple[int, ...]) -> jax.Array:
    """-> [*tokens, channels]."""
    if not _is_in_order(view):
        array = rearrange(array, view.axes, [view.inputs, view.channels])
    return lax.reshape(array, (*tokens, array.size // view.storage[0]))


def _to_view(array: jax.Array, view: View) -> jax.Array:
    if _is_in_order(view):
        return lax.reshape(array, view.shape)
    rows = lax.reshape(array, (view.storage[0], array.shape[-1]))
    return rearrange(rows, [view.inputs, view.channels], view.axes)
