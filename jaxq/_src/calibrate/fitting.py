"""Takes all batches through the model together, and quantizes each matrix as they reach it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp

from jaxq._src.array.codes import dequantize
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.gptq import round_matrix
from jaxq._src.calibrate.moments import (
    Moments,
    as_multiplied,
    measure_drift,
    measure_hessian,
    pose_problem,
)
from jaxq._src.calibrate.run import Pair, Run
from jaxq._src.quantize.rules import Scheme


@dataclasses.dataclass(eq=False)
class Matrix:
    name: str
    scheme: Scheme
    load: Callable[[], jax.Array]  # Gives the float32 weights [K, N].
    # One that a batch passes several times stays in float until the end, to see all its inputs.
    is_reused: bool = False
    moments: Moments | None = None
    result: QArray | None = None  # It stays None without data.


class Fitter:
    def __init__(self, matrices: Sequence[Matrix], on_fitted: Callable[[], object]) -> None:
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
        for matrix in self._matrices:
            if matrix.moments is not None:
                w = matrix.load()
                self._solve(matrix, w, jnp.zeros((2, *w.shape), jnp.float32))

    def _make_call(self, all_runs: list[Run]) -> None:
        for number in sorted({number for run in all_runs for number in run.slots}):
            matrix, runs = self._matrices[number], [run for run in all_runs if number in run.slots]
            w = matrix.load()
            # A ragged dot's kernels take their input as it is.
            scheme = matrix.scheme.weights_only if runs[0].call.is_ragged else matrix.scheme
            if matrix.result is None:
                matrix.moments = self._measure(runs, number, len(w), scheme, matrix.moments)
                if not matrix.is_reused:
                    samples = [(run.inputs(number), run.residual(number)) for run in runs]
                    self._solve(matrix, w, measure_drift(w, samples, scheme))
            rounded_w = w if matrix.result is None else dequantize(matrix.result)
            for run in runs:
                if run.needs_result:
                    run.give(number, _multiply(run.inputs(number), w, rounded_w, scheme))
        for run in all_runs:
            run.resume()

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
        target, hessian = pose_problem(w, moments, drift)
        if not (jnp.isfinite(target).all() and jnp.isfinite(hessian).all()):
            raise ValueError(
                f"calibration found NaN or Inf, or values too large to square in float32, at "
                f"layer {matrix.name!r}; check the batches, and the float model's results for them"
            )
        matrix.result = round_matrix(target, hessian, matrix.scheme)
        self._on_fitted()


@functools.partial(jax.jit, static_argnames="scheme")
def _multiply(x: Pair, w: jax.Array, rounded_w: jax.Array, scheme: Scheme) -> Pair:
    exact = as_multiplied(x.exact, len(w), scheme.weights_only)
    return Pair(exact @ w, as_multiplied(x.rounded, len(w), scheme) @ rounded_w)
