"""The block benchmark's contenders that run in JAX."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from block_spec import BLOCK, PASSES, Case, count_blocks

FLOOR_ROWS = 2048
CALLS = 4

Layer = Callable[[jax.Array, Any], jax.Array]


def make_contender(case: Case) -> tuple[Callable[[jax.Array], Any], Layer]:
    """How a float matrix is prepared, and how activations are multiplied by the result."""
    if case.contender == "jax":
        return (lambda w: w), jnp.matmul
    if case.contender == "qwix":
        import qwix

        tiles = {0: case.group_size} if case.group_size else None
        dtype = jnp.dtype(case.format)
        return (lambda w: qwix.quantize(w, dtype, channelwise_axes=[1], tiled_axes=tiles)), qwix.dot

    import jaxq

    quantize = functools.partial(
        jaxq.quantize,
        format=case.format,
        group_size=case.group_size or -1,
        symmetric=not case.has_zeros,
    )
    if case.contender == "floor":
        return (lambda w: jax.random.bits(jax.random.key(0), floor_shape(quantize(w)))), read_only
    return quantize, functools.partial(jaxq.matmul, activations=case.activations)


def floor_shape(qw: Any) -> tuple[int, int]:
    return FLOOR_ROWS, qw.nbytes // (16 * FLOOR_ROWS) * 4


def read_only(carry: jax.Array, words: jax.Array) -> jax.Array:
    """Reads as many bytes as a packed matrix has, in one kernel that waits for the last."""
    return (words ^ carry[:, None]).sum(axis=1)


def run_passes(layer: Layer, x: jax.Array, weights: list[Any]) -> jax.Array:
    def one_pass(_: jax.Array, y: jax.Array) -> jax.Array:
        for w in weights:
            if layer is not read_only:
                m, k = y.shape[0], w.shape[0]
                y = y.reshape(-1)[: m * k].reshape(m, k)
            y = jax.lax.optimization_barrier(layer(y, w))
        return y

    return jax.lax.fori_loop(0, PASSES, one_pass, x).sum(dtype=jnp.float32)


def microseconds_per_pass(run: Callable[[], Any]) -> float:
    """The next call is always queued, so Python's time to dispatch it is not counted."""
    running, ends = run(), []
    for _ in range(CALLS + 1):
        running, finished = run(), running
        jax.tree.leaves(finished)[-1].block_until_ready()
        ends.append(time.perf_counter())
    jax.block_until_ready(running)
    return 1e6 * (ends[-1] - ends[0]) / (CALLS * PASSES)


def prepare(case: Case, tokens: list[int]) -> dict[int, Callable[[], float]]:
    """For each M, a function that returns the microseconds per block."""
    convert, layer = make_contender(case)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def random_weights(seed: int, k: int, n: int) -> Any:
        w = jax.random.normal(jax.random.key(seed, impl="rbg"), (k, n)) * k**-0.5
        return convert(w.astype(jnp.bfloat16))

    blocks = count_blocks(min(tokens))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda shape: random_weights(0, *shape), BLOCK))  # Compiles side by side.
    weights = [random_weights(seed, *shape) for seed, shape in enumerate(BLOCK * blocks)]

    def make_timer(m: int) -> Callable[[], float]:
        chain = weights[: len(BLOCK) * count_blocks(m)]
        x = jax.random.normal(jax.random.key(0), (m, BLOCK[0][0]), jnp.bfloat16)
        if layer is read_only:
            x = jnp.zeros(FLOOR_ROWS, jnp.uint32)
        run = jax.jit(functools.partial(run_passes, layer)).lower(x, chain).compile()
        if not jnp.isfinite(run(x, chain)):
            raise FloatingPointError(f"the result at M={m} is not finite")
        return lambda: microseconds_per_pass(lambda: run(x, chain)) / count_blocks(m)

    with ThreadPoolExecutor() as pool:
        return dict(zip(tokens, pool.map(make_timer, tokens), strict=True))
