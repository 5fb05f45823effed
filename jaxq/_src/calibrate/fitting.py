"""Takes all batches through the model together, and quantizes each matrix as they reach it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._src.array.codes import dequantize
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.gptq import round_matrix
from jaxq._src.calibrate.marker import NO_MATRIX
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
    def __init__(self, matrices: Sequence[Matrix], on_fitted: Callable[[Matrix], None]) -> None:
        self._matrices = matrices
        self._on_fitted = on_fitted
        self._last_hessian: dict[Hashable, Moments] = {}

    def fit(self, runs: Sequence[Run]) -> None:
        """Sets the `result` of every matrix that the runs bring data to."""
        while runs := [run for run in runs if not run.is_finished]:
            # Batches of different shapes, or in different branches, may not be at the same matrix.
            numbers = min(runs, key=lambda run: run.position).numbers
            self._make_call([run for run in runs if run.numbers == numbers], numbers)
        self._last_hessian.clear()
        for matrix in self._matrices:
            if matrix.moments is not None:
                w = matrix.load()
                self._solve(matrix, w, jnp.zeros((2, *w.shape), jnp.float32))

    def _make_call(self, runs: list[Run], numbers: tuple[int, ...]) -> None:
        products: dict[Run, dict[int, Pair]] = collections.defaultdict(dict)
        for slot, number in enumerate(numbers):
            if number <= NO_MATRIX:  # `take` gives the least integer for an index out of range.
                continue
            matrix = self._matrices[number]
            w = matrix.load()
            if matrix.result is None:
                self._observe(matrix, w, runs, slot)
            rounded_w = w if matrix.result is None else dequantize(matrix.result)
            for run in runs:
                if run.needs_result:
                    x = run.rows(run.call.x, slot)
                    products[run][slot] = _multiply(x, w, rounded_w, matrix.scheme)
        for run in runs:
            run.resume(_join(products.pop(run, {}), run) if run.needs_result else None)

    def _observe(self, matrix: Matrix, w: jax.Array, runs: list[Run], slot: int) -> None:
        matrix.moments = self._measure(matrix, runs, slot, len(w))
        if not matrix.is_reused:
            samples = [run.sample(slot) for run in runs]
            self._solve(matrix, w, measure_drift(w, samples, matrix.scheme))

    def _measure(self, matrix: Matrix, runs: list[Run], slot: int, k: int) -> Moments:
        inputs = (run.rows(run.call.x, slot).rounded for run in runs)
        if matrix.moments is not None:
            return measure_hessian(inputs, k, matrix.scheme, matrix.moments)
        # Consecutive layers with the same input, such as q, k and v, share the result.
        key = tuple((run, run.call.x) for run in runs), len(runs[0].numbers), slot, matrix.scheme
        if key not in self._last_hessian:
            self._last_hessian.clear()
            self._last_hessian[key] = measure_hessian(inputs, k, matrix.scheme, None)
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
        self._on_fitted(matrix)


@functools.partial(jax.jit, static_argnames="scheme")
def _multiply(x: Pair, w: jax.Array, rounded_w: jax.Array, scheme: Scheme) -> Pair:
    exact = as_multiplied(x.exact, len(w), scheme.weights_only)
    return Pair(exact @ w, as_multiplied(x.rounded, len(w), scheme) @ rounded_w)


def _join(products: dict[int, Pair], run: Run) -> Pair:
    """A call's result, from those of its matrices. It is zero where there was no matrix."""
    like: Any = run.call.y.aval
    count, n = len(run.numbers), like.shape[-1]
    if len(products) < count or not count:
        zeros = jnp.zeros((like.size // max(count, 1) // n, n), jnp.float32)
        products = dict.fromkeys(range(max(count, 1)), Pair(zeros, zeros)) | products
    joined = (jnp.concatenate(parts) for parts in zip(*products.values(), strict=True))
    return Pair(*(array.reshape(like.shape).astype(like.dtype) for array in joined))
