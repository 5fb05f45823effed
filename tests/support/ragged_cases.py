"""What `ragged_dot` means in float64, and calls that every implementation must get right."""

import contextlib
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from code_products import FLOAT_ONLY_SCHEMES
from oracle import (
    BF16,
    DTYPES,
    F32,
    TABLE_FORMATS,
    Scheme,
    Weights,
    float64,
    product_mismatch,
    random_weights,
    random_x,
)

INT32 = np.iinfo(np.int32)
SCHEMES = {
    "int4": Scheme("int4", 128),
    "int8": Scheme("int8", -1),
    "fp8": Scheme("fp8", -1),
    "int2": Scheme("int2", 32, False),
    "ternary": Scheme("ternary", 128),
    "sub1": Scheme("sub1", -1),
    **{scheme.format: scheme for scheme in FLOAT_ONLY_SCHEMES},
}


def groups_of(sizes, m):
    """The slice of rows of each expert, and then that of the rows in no group."""
    ends = [min(end, m) for end in itertools.accumulate(max(int(size), 0) for size in sizes)]
    return [slice(*bounds) for bounds in itertools.pairwise([0, *ends, m])]


def ragged_mismatch(y, x, dense, sizes, bias=None, has_table=False):
    """What is wrong with y as the ragged product of x and `dense`, or None."""
    y, x = np.asarray(y), np.asarray(x)
    if y.shape != (len(x), dense.shape[-1]):
        return f"the result has shape {y.shape}"
    *groups, rest = groups_of(sizes, len(x))
    if float64(y[rest]).any():
        return f"the rows from {rest.start} on are not zeros"
    for expert, rows in enumerate(groups):
        if rows.start == rows.stop:
            continue
        sound = np.isfinite(float64(x[rows])).all(axis=-1)
        if np.isfinite(float64(y[rows][~sound])).any():
            return "a token that holds NaN or Inf gives finite results"
        own_bias = None if bias is None else bias[expert]
        operands = y[rows][sound], x[rows][sound], dense[expert], own_bias
        if wrong := product_mismatch(*operands, has_table=has_table):
            return f"expert {expert}, rows {rows.start}..{rows.stop - 1}: {wrong}"
    return None


def assert_ragged(y, x, dense, sizes, bias=None):
    mismatch = ragged_mismatch(y, x, dense, sizes, bias)
    assert mismatch is None, mismatch


class Ragged(NamedTuple):
    """One call, which is compiled once and run with each of the routings."""

    x: np.ndarray
    weights: Weights
    routings: list  # Of group sizes.
    out_dtype: np.dtype | None = None
    spoiled: tuple[int, ...] = ()  # Experts whose scales are NaN.

    def __str__(self):
        shapes = f"{self.x.dtype}{list(self.x.shape)} @ {list(self.weights.dense.shape)}"
        return f"{self.weights.scheme} {shapes} -> {self.out_dtype}"

    def qw(self):
        return spoil(self.weights.qw, self.spoiled) if self.spoiled else self.weights.qw


def spoil(qw, experts):
    def with_nan(leaf):
        leaf = np.array(leaf)
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf[list(experts)] = np.nan
        return leaf

    return jax.tree.map(with_nan, qw)


def check_ragged(calls, kernel=None):
    """Runs all the calls as one program, once for each routing, and checks each against float64."""

    @jax.jit
    def run(operands, routings):
        with jaxq.use_kernel(kernel) if kernel else contextlib.nullcontext():
            return [
                jaxq.ragged_dot(x, qw, sizes, preferred_element_type=call.out_dtype)
                for call, (x, qw), sizes in zip(calls, operands, routings, strict=True)
            ]

    operands, wrong = jax.device_put([(call.x, call.qw()) for call in calls]), []
    for turn in range(max(len(call.routings) for call in calls)):
        routings = [np.int32(call.routings[turn % len(call.routings)]) for call in calls]
        results = jax.device_get(run(operands, routings))
        for call, sizes, y in zip(calls, routings, results, strict=True):
            assert y.dtype == (call.x.dtype if call.out_dtype is None else call.out_dtype)
            has_table = call.weights.scheme.format in TABLE_FORMATS
            if turn < len(call.routings) and (
                mismatch := ragged_mismatch(y, call.x, call.weights.dense, sizes, None, has_table)
            ):
                wrong.append(f"{call}, sizes {sizes[:12].tolist()}: {mismatch}")
    if wrong:
        pytest.fail("\n".join([f"{len(wrong)} results are wrong", *wrong[:30]]), pytrace=False)


def random_sizes(rng, experts, m):
    """Uneven sizes that sum to m."""
    return rng.multinomial(m, rng.dirichlet(np.full(experts, 0.5)))


def awkward_routings(rng, m):
    """For five experts."""
    third = m // 3
    return [
        random_sizes(rng, 5, m),
        [0, third, 0, m - third, 0],
        [m, 0, 0, 0, 0],
        [0, 0, 0, 0, m],
        [0, 0, 0, 0, 0],
        [1, 0, third, 0, 1],
        [third, 0, m, 2, 2],
        [-1, third, INT32.min, 1, -m],
        [1, INT32.max, INT32.max, 2, INT32.max],  # In 32 bits, these sums wrap around.
        [0, 2**30, 2**30, 2**30, 2**30],
    ]


def awkward_sizes(rng, scheme, tokens=(1, 7, 45)):
    """With odd K and N, each dtype, and NaN in a token."""
    weights = random_weights(rng, (5, 141, 37), scheme)
    calls = []
    for m, dtype in zip(tokens, itertools.cycle(DTYPES)):
        x = random_x(rng, (m, 141), dtype)
        if m > 4:
            x[m // 2, 140], x[m - 1, 0] = np.nan, np.nan
        calls.append(Ragged(x, weights, awkward_routings(rng, m)))
    return calls


def every_dtype(rng, scheme, m):
    """Aligned rows, which a kernel can read as they are."""
    weights = random_weights(rng, (4, 384, 144), scheme)
    routings = [random_sizes(rng, 4, m), random_sizes(rng, 4, m - 2)]
    return [
        Ragged(random_x(rng, (m, 384), dtype), weights, routings, out_dtype)
        for dtype, out_dtype in itertools.product(DTYPES, DTYPES)
    ]


def many_experts(rng, scheme, tokens=(8, 400), experts=261):
    weights = random_weights(rng, (experts, 40, 18), scheme)
    calls = []
    for m in tokens:
        last = np.eye(experts, dtype=int)[-1]
        routings = [random_sizes(rng, experts, m), random_sizes(rng, experts, m // 2), last * m]
        routings += [np.ones(experts), np.full(experts, INT32.max), 4 * last - 1]
        calls.append(Ragged(random_x(rng, (m, 40), BF16), weights, routings, F32))
    return calls


def groups_around_the_tiles(rng, scheme, dtypes=(BF16,)):
    """Each size on its own, where M picks the kernel's tile, and all of them together."""
    few, calls = random_weights(rng, (3, 136, 24), scheme), []
    tiles = (8, 16, 32, 64, 128)
    for tile, dtype in zip(tiles, itertools.cycle(dtypes)):
        routings = list(itertools.permutations([tile - 1, tile, tile + 1]))[::2]
        calls.append(Ragged(random_x(rng, (3 * tile, 136), dtype), few, routings, F32))
    sizes = [tile + step for tile in tiles for step in (-1, 0, 1)]
    x, many = random_x(rng, (sum(sizes), 136), BF16), random_weights(rng, (15, 136, 24), scheme)
    return [*calls, Ragged(x, many, [sizes, rng.permutation(sizes)], F32)]


def idle_experts_of_nan(rng, scheme, tokens=(6, 70)):
    weights = random_weights(rng, (5, 72, 20), scheme)
    calls = []
    for m in tokens:
        routings = [[0, 2, 0, m - 2, 0], [-1, 1, 0, 2, 0], [0, 3, 0, m, 4], [0, 0, 0, 0, 0]]
        calls.append(Ragged(random_x(rng, (m, 72), BF16), weights, routings, spoiled=(0, 2, 4)))
    return calls
