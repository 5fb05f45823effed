"""What the samples say about one matrix, and the least-squares problem that follows."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxq._src.calibrate.deferred import Pair
from jaxq._src.calibrate.marker import replicate
from jaxq._src.calibrate.novelty import Tokens, add_tokens, damping_for_novelty, no_tokens
from jaxq._src.calibrate.run import Run
from jaxq._src.formats.activations import quantize_groups
from jaxq._src.formats.layout import PER_CHANNEL, pad_axis
from jaxq._src.quantize.rotation import rotation_for
from jaxq._src.quantize.rules import Scheme
from jaxq._src.quantize.search import divide

# The damping has three parts. The first two keep float32's Cholesky safe on a singular Hessian.
_OWN_DAMPING = 1e-3  # Times each input's energy.
_LEAST_DAMPING = 1e-3  # Times the median energy.
_SAMPLING_DAMPING = 3  # Times K / tokens, times the energy that other inputs do not explain.
_OUTLIER = 2  # A token's error in the residual counts up to this many times the median.

_dot = functools.partial(jnp.matmul, precision="highest")


@functools.partial(jax.jit, static_argnames=("k", "scheme"))
def as_multiplied(x: jax.Array, k: int, scheme: Scheme) -> jax.Array:
    """float32 [tokens, K], rotated and rounded as `matmul` does it."""
    x = replicate(x).reshape(-1, k).astype(jnp.float32)
    if scheme.rotate:
        x = rotation_for(k).apply(x)
    if scheme.activations is None:
        return x
    length = k if scheme.group_size == PER_CHANNEL else scheme.group_size
    padded = pad_axis(x, 1, length)
    codes, scales = quantize_groups(padded.reshape(-1, length), scheme.activations)
    return (codes * scales).reshape(padded.shape)[:, :k]


class Moments(NamedTuple):
    hessian: jax.Array
    tokens: Tokens


def measure_hessian(
    inputs: Iterable[jax.Array], k: int, scheme: Scheme, earlier: Moments | None
) -> Moments:
    hessian, tokens = earlier or (jnp.zeros((k, k), jnp.float32), no_tokens(k))
    for x in inputs:
        rows = as_multiplied(x, k, scheme)
        hessian, tokens = _add_product(hessian, rows, rows), add_tokens(tokens, rows)
    return Moments(hessian, tokens)


def measure_drift(w: jax.Array, runs: Sequence[Run], number: int, scheme: Scheme) -> jax.Array:
    """The products of the inputs with the error that earlier layers cause in the outputs.

    For the runs' matrix of that number. It gives [2, K, N], for two halves of the tokens.
    """
    k, n = w.shape
    # For a wide matrix it is cheaper to multiply the sum by w than every token.
    is_wide = n > k and all(run.call.residual is None for run in runs)
    halves = [jnp.zeros((k, k if is_wide else n), jnp.float32) for _ in range(2)]
    for index, run in enumerate(runs):
        x, residual = run.inputs(number), run.residual(number)
        rows, errors = _token_errors(x, residual, None if is_wide else w, k, scheme)
        if index % 2 or index + 1 < len(runs):
            halves[index % 2] = _add_product(halves[index % 2], rows, errors)
        else:  # A batch's tokens are alike, so only one without a partner is split.
            halves = list(map(_add_product, halves, _split_tokens(rows), (errors, errors)))
    return _dot(jnp.stack(halves), w) if is_wide else jnp.stack(halves)


@jax.jit
def _split_tokens(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two copies of the rows, with zeros in place of the later tokens and of the earlier ones."""
    is_token = rows.any(axis=1, keepdims=True)
    is_early = 2 * is_token.cumsum(axis=0) <= is_token.sum()
    return jnp.where(is_early, rows, 0), jnp.where(is_early, 0, rows)


@functools.partial(jax.jit, static_argnames=("k", "scheme"))
def _token_errors(
    x: Pair, residual: Pair | None, w: jax.Array | None, k: int, scheme: Scheme
) -> tuple[jax.Array, jax.Array]:
    rows = as_multiplied(x.rounded, k, scheme)
    errors = as_multiplied(x.exact, k, scheme.weights_only) - rows
    if w is not None:
        errors = _dot(errors, w)
    if residual is not None and errors.size:
        exact, rounded = (
            replicate(array).reshape(errors.shape).astype(jnp.float32) for array in residual
        )
        gaps = jnp.where(exact == rounded, 0, exact - rounded)  # A mask may put -inf in both.
        # A transformer has a few tokens with a huge residual, whose errors would drown the rest.
        sizes = jnp.linalg.norm(gaps, axis=1, keepdims=True)
        limit = _OUTLIER * _median(sizes[:, 0], rows.any(axis=1))
        errors += gaps * jnp.minimum(divide(limit, sizes), 1)
    return rows, errors


@jax.jit
def _add_product(total: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    result: jax.Array = total + jnp.einsum("tk,tn->kn", rows, columns, precision="highest")
    return result


@jax.jit
def pose_problem(w: jax.Array, moments: Moments, drift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weights to aim at, and the damped Hessian that measures the distance from them."""
    hessian, tokens = moments
    energy = hessian.diagonal()
    live = energy > 0
    typical = _median(energy, live)
    hessian, drift = hessian / typical, drift / typical
    hessian += jnp.diag(_OWN_DAMPING * hessian.diagonal() + _LEAST_DAMPING)

    # With the busiest inputs first, the signal gathers in the first rows of the factor.
    order = jnp.argsort(-energy)
    ordered = hessian[order][:, order]
    unexplained = _median(jnp.square(_cholesky(ordered).diagonal()), live[order])
    damping = jnp.minimum(_SAMPLING_DAMPING * len(w) / tokens.total * unexplained, 1)
    ridge = jnp.maximum(damping, damping_for_novelty(hessian, tokens, typical))
    lower = _cholesky(ordered + jnp.diag(ridge[order]))

    # A least-squares correction, shrunk in each direction by how far the two halves disagree.
    first, second = drift[:, order]
    both = solve_triangular(lower, jnp.hstack([first + second, first - second]), lower=True)
    power, noise = (
        jnp.square(part).sum(axis=1, keepdims=True)
        for part in jnp.hsplit(divide(both, jnp.abs(both).max()), 2)
    )
    trusted = both[:, : w.shape[1]] * jnp.maximum(divide(power - noise, power), 0)
    correction = solve_triangular(lower, trusted, lower=True, trans="T")
    return w + correction[jnp.argsort(order)], hessian + jnp.diag(ridge)


def _cholesky(matrix: jax.Array) -> jax.Array:
    lower: jax.Array = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    return lower


def _median(values: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.sort(jnp.where(where, values, jnp.inf))[where.sum() // 2]
