"""Rounds one matrix so that `errors.T @ hessian @ errors` is small for every channel."""

import functools

import jax
import jax.numpy as jnp

from jaxq._src.array.packing import pack, pack_streams
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.grid import Grid, search_grid
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import PER_CHANNEL, TileFormat, count_groups, pad_axis
from jaxq._src.quantize.rules import Scheme
from jaxq._src.quantize.search import divide

_BLOCK = 32  # Rows that are rounded between two large matmuls.
_ROUNDS = 3  # Of refitting the grid and choosing the codes again.
_FARTHEST = 4  # How many times the error of plain rounding the weights may move by.
_FALLBACK_DAMPING = 1e-2  # Times the mean energy, as in plain GPTQ.

_dot = functools.partial(jnp.matmul, precision="highest")


def round_matrix(
    w: jax.Array, hessian: jax.Array, scheme: Scheme, table: jax.Array | None = None
) -> QArray:
    """For float32 weights [K, N] and a positive definite `hessian` [K, K]. `table` is for lut4."""
    codec = get_format(scheme.format)
    scheme = scheme.plain  # The rest would only compile the same solver again.
    codes, grid, has_strayed = _solve(w, hessian, scheme, table)
    if has_strayed:
        # A huge input has bought its accuracy with all other weights, by chance correlations.
        ridge = _FALLBACK_DAMPING * hessian.diagonal().mean() * jnp.eye(len(w), dtype=jnp.float32)
        codes, grid, _ = _solve(w, hessian + ridge, scheme, table)
    if isinstance(codec, TileFormat):
        qw: QArray = pack(codes, grid.scales, grid.zeros, codec, scheme.group_size, grid.table)
        return qw
    return pack_streams(codes, jnp.concatenate([grid.negative_scales, grid.scales]))


@functools.partial(jax.jit, static_argnames="scheme")
def _solve(
    w: jax.Array, hessian: jax.Array, scheme: Scheme, table: jax.Array | None
) -> tuple[jax.Array, Grid, jax.Array]:
    """The codes [K, N], a grid of arrays [groups, N], and whether the weights moved too far."""
    k, n = w.shape
    codec = get_format(scheme.format)
    # A power of two for each channel keeps squares in range, and rounds nothing.
    exponents = jnp.frexp(jnp.abs(w).max(axis=0, keepdims=True))[1]
    units = ((jnp.clip(exponents, -126, 126) + 127) << 23).view(jnp.float32)
    per_channel = scheme.group_size == PER_CHANNEL
    multiple = _BLOCK if per_channel else max(scheme.group_size, _BLOCK)
    w = pad_axis(w / units, 0, multiple)
    length = len(w) if per_channel else scheme.group_size

    def padded(square: jax.Array) -> jax.Array:
        return pad_axis(pad_axis(square, 0, multiple), 1, multiple)

    # Busy inputs go first, while there are most others left to make up for their errors.
    order = jnp.argsort(-hessian.diagonal())
    ordered = hessian[order][:, order]
    upper = padded(jnp.linalg.cholesky(ordered[::-1, ::-1], symmetrize_input=False)[::-1, ::-1])
    order = jnp.concatenate([order, jnp.arange(k, len(w), dtype=order.dtype)])
    places = jnp.argsort(order)
    hessian, ordered, ordered_w = padded(hessian), padded(ordered), w[order]

    def sweep(couplings: jax.Array, errors: jax.Array, grid: Grid) -> jax.Array:
        """Groups stay where they are, so no permutation is left in the result."""
        return _sweep(ordered_w, couplings, errors[order], grid, order // length)[places]

    def grouped(rows: jax.Array) -> jax.Array:
        return rows.reshape(-1, length, rows.shape[1])

    def distance(codes: jax.Array, grid: Grid) -> jax.Array:
        return jnp.sqrt(jnp.square(grouped(w) - grid.values(codes)).sum())

    importance = jnp.square(upper.diagonal())[places, None]
    grid = search_grid(grouped(w), grouped(importance), codec, scheme.symmetric, table)
    limit = _FARTHEST * distance(grid.nearest(grouped(w)), grid)
    codes = sweep(upper.T, jnp.zeros_like(w), grid)

    def improve(_: int, state: tuple[jax.Array, Grid]) -> tuple[jax.Array, Grid]:
        codes, grid = state
        grid = _refit(grouped(w), hessian, grouped(codes), grid).as_stored(units, scheme.group_size)
        if isinstance(codec, TileFormat):  # sub1 would lose its zeros to levels that have shrunk.
            codes = sweep(ordered, w - grid.values(grouped(codes)).reshape(-1, n), grid)
        return codes, grid

    codes, grid = jax.lax.fori_loop(0, _ROUNDS, improve, (codes, grid))
    has_strayed = distance(grouped(codes), grid) > limit
    grid = grid[: count_groups(k, scheme.group_size)][:, 0]
    negative_scales = None if grid.negative_scales is None else grid.negative_scales * units
    grid = Grid(codec, grid.scales * units, grid.zeros, negative_scales, grid.tables)
    return codes[:k], grid, has_strayed


def _sweep(
    w: jax.Array, couplings: jax.Array, errors: jax.Array, grid: Grid, groups: jax.Array
) -> jax.Array:
    """Chooses the codes row by row, each making up for the errors of the rows it is coupled to.

    With the Hessian's triangular factor for `couplings` this is GPTQ, and with the Hessian
    itself it is coordinate descent. Row i belongs to `grid[groups[i]]`.
    """
    blocks = len(w) // _BLOCK
    feedback = divide(couplings, couplings.diagonal()[:, None])

    def round_block(errors: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        start, block_w, block_feedback, block_groups = block
        old_errors = jax.lax.dynamic_slice_in_dim(errors, start, _BLOCK)
        inner_feedback = jax.lax.dynamic_slice_in_dim(block_feedback, start, _BLOCK, axis=1)
        old_values = block_w - old_errors
        aims = old_values + _dot(block_feedback, errors)
        levels = grid[block_groups, 0]

        def round_row(changes: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
            codes = levels[row].nearest(aims[row] + _dot(inner_feedback[row], changes))
            return changes.at[row].set(old_values[row] - levels[row].values(codes)), codes

        changes, codes = jax.lax.scan(round_row, jnp.zeros_like(aims), jnp.arange(_BLOCK))
        return jax.lax.dynamic_update_slice_in_dim(errors, old_errors + changes, start, 0), codes

    by_block = (rows.reshape(blocks, _BLOCK, *rows.shape[1:]) for rows in (w, feedback, groups))
    _, codes = jax.lax.scan(round_block, errors, (jnp.arange(blocks) * _BLOCK, *by_block))
    return codes.reshape(w.shape)


def _refit(w: jax.Array, hessian: jax.Array, codes: jax.Array, grid: Grid) -> Grid:
    """Least squares for one group's levels after another's, with the codes fixed."""
    count, length, n = w.shape

    def refit_group(errors: jax.Array, group: jax.Array) -> tuple[jax.Array, Grid]:
        rows = hessian.reshape(count, length, -1)[group]
        own = rows.reshape(length, count, length)[:, group]
        levels, group_codes = grid[group], codes[group]
        pull = _dot(rows, errors.reshape(-1, n))
        for field in levels.slopes(group_codes):
            slope = levels.slopes(group_codes)[field]
            response = _dot(own, slope)
            step = divide(*((slope * a).sum(axis=0, keepdims=True) for a in (pull, response)))
            moved = levels.moved(field, step)
            pull -= (getattr(moved, field) - getattr(levels, field)) * response
            levels = moved
        return errors.at[group].set(w[group] - levels.values(group_codes)), levels

    _, refitted = jax.lax.scan(refit_group, w - grid.values(codes), jnp.arange(count))
    return refitted
