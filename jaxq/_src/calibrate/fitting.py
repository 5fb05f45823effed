"""Takes all batches through the model together, and quantizes each matrix as they reach it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp

from jaxq._src.array.codes import dequantize
from jaxq._src.array.joining import concatenate
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.deferred import Pair
from jaxq._src.calibrate.gptq import round_matrix
from jaxq._src.calibrate.journal import Journal
from jaxq._src.calibrate.moments import (
    Moments,
    as_multiplied,
    measure_drift,
    measure_hessian,
    pose_problem,
)
from jaxq._src.calibrate.run import Run
from jaxq._src.formats.layout import TILE_N, ceil_div
from jaxq._src.quantize.rules import Scheme
from jaxq._src.runtime.jaxprs import type_of

# Results that are wider than their inputs are not kept if all batches' take more than this.
KEPT_BYTES = 2**32
SOLVED_WEIGHTS = 2**26  # At once. The solver holds about ten float32 copies of them.


@dataclasses.dataclass(eq=False)
class Matrix:
    name: str
    scheme: Scheme
    load: Callable[[], jax.Array]  # Gives the float32 weights [K, N].
    # One that a batch passes several times stays in float until the end, to see all its inputs.
    is_reused: bool = False
    moments: Moments | None = None
    result: QArray | None = None  # On the host. It stays None without data.


class Fitter:
    def __init__(
        self, matrices: Sequence[Matrix], on_fitted: Callable[[], object], journal: Journal | None
    ) -> None:
        self._journal = journal
        self._matrices = matrices
        self._on_fitted = on_fitted
        self._last_hessian: dict[Hashable, Moments] = {}

    def fit(self, runs: Sequence[Run]) -> None:
        """Sets the `result` of every matrix that the runs bring data to."""
        while runs := [run for run in runs if not run.is_finished]:
            # Batches of different shapes, or with different flags, may not be at the same call.
            last = min(runs, key=lambda run: run.position)
            self._make_call([run for run in runs if run.is_level_with(last)])
        self._last_hessian.clear()
        for number, matrix in enumerate(self._matrices):
            if matrix.moments is not None and not self._recall(number, w := matrix.load()):
                self._solve(matrix, w, jnp.zeros((2, *w.shape), jnp.float32))
                self._record(number)

    def _make_call(self, all_runs: list[Run]) -> None:
        for number in sorted({number for run in all_runs for number in run.slots}):
            matrix, runs = self._matrices[number], [run for run in all_runs if number in run.slots]
            w = matrix.load()
            # A ragged dot's kernels take their input as it is.
            scheme = matrix.scheme.weights_only if runs[0].call.is_ragged else matrix.scheme
            if matrix.result is None and (matrix.is_reused or not self._recall(number, w)):
                matrix.moments = self._measure(runs, number, len(w), scheme, matrix.moments)
                if not matrix.is_reused:
                    self._solve(matrix, w, measure_drift(w, runs, number, scheme))
                    self._record(number)
            if waiting := [run for run in runs if run.needs_result]:
                rounded_w = w if matrix.result is None else dequantize(matrix.result)
                multiply = functools.partial(_multiply, w=w, rounded_w=rounded_w, scheme=scheme)
                results = [type_of(run.call.y) for run in waiting]
                nbytes = 2 * sum(y.size * y.dtype.itemsize for y in results)
                for run in waiting:
                    run.give(number, multiply, w.shape[1] > len(w) and nbytes > KEPT_BYTES)
        for run in all_runs:
            run.resume()

    def _recall(self, number: int, w: jax.Array) -> bool:
        """Takes the matrix's result from an earlier run, if that got so far."""
        matrix = self._matrices[number]
        if self._journal is not None:
            matrix.result = self._journal.read(number, matrix.scheme, w.shape)
        if matrix.result is not None:
            matrix.moments = None
            self._on_fitted()
        return matrix.result is not None

    def _record(self, number: int) -> None:
        if self._journal is not None and (result := self._matrices[number].result) is not None:
            self._journal.write(number, result)

    def _measure(
        self, runs: list[Run], number: int, k: int, scheme: Scheme, earlier: Moments | None
    ) -> Moments:
        inputs = (run.inputs(number).rounded for run in runs)
        if earlier is not None:
            return measure_hessian(inputs, k, scheme, earlier)
        # Consecutive layers with the same input, such as q, k and v, share the result.
        key = scheme, *(run.identify_inputs(number) for run in runs)
        if key not in self._last_hessian:
            self._last_hessian.clear()
            self._last_hessian[key] = measure_hessian(inputs, k, scheme, None)
        return self._last_hessian[key]

    def _solve(self, matrix: Matrix, w: jax.Array, drift: jax.Array) -> None:
        moments, matrix.moments = matrix.moments, None
        assert moments is not None
        if not moments.hessian.any():
            return
        n, parts = w.shape[1], list[QArray]()
        width = TILE_N * ceil_div(n, TILE_N * ceil_div(w.size, SOLVED_WEIGHTS))
        for run in (slice(start, start + width) for start in range(0, n, width)):
            target, hessian = pose_problem(w[:, run], moments, drift[..., run])
            if not (jnp.isfinite(target).all() and jnp.isfinite(hessian).all()):
                raise ValueError(
                    "calibration found NaN or Inf, or values too large to square in float32, at "
                    f"layer {matrix.name!r}; check the batches, and the float model's results"
                )
            parts.append(
                round_matrix(target, hessian, matrix.scheme, parts[0].levels if parts else None)
            )
        matrix.result = jax.device_get(concatenate(parts) if len(parts) > 1 else parts[0])
        self._on_fitted()


@functools.partial(jax.jit, static_argnames="scheme")
def _multiply(x: Pair, w: jax.Array, rounded_w: jax.Array, scheme: Scheme) -> Pair:
    exact = as_multiplied(x.exact, len(w), scheme.weights_only)
    return Pair(exact @ w, as_multiplied(x.rounded, len(w), scheme) @ rounded_w)
