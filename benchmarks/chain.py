"""Times a chain of calls as block_jax.py does, also where a result cannot be the next input."""

import functools
import math
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from block_jax import Layer, microseconds_per_pass, run_passes
from block_spec import PASSES, settled

import jaxq
from jaxq._src.formats import get_format

SUB1_ZEROS = 0.885  # The share that its dictionary was made for.


class Chain(NamedTuple):
    layer: Layer
    x: Any
    weights: list[Any]  # One for each call.
    feeds: bool = False  # Whether each call reads the last result, or `x` again.


def random_matrix(format: str, k: int, n: int) -> Any:
    """bf16 or a QArray of variance about 1/K, made without a quantizer's search."""
    rng = np.random.default_rng(k)
    if format == "sub1":
        draws, tail = rng.random((k, n), np.float32), (1 - SUB1_ZEROS) / 2
        signs = (draws < tail).astype(np.float32) - (draws >= 1 - tail)
        return jaxq.quantize(signs * np.float32((2 * tail * k) ** -0.5), format)
    codec = get_format("int8" if format in ("bf16", "fp8") else format)
    codes = rng.integers(-codec.max_code, codec.max_code, (k, n), np.int8, endpoint=True)
    scale = np.float32(k**-0.5 / np.sqrt(np.square(codes[:64], dtype=np.float32).mean()))
    if format == "bf16":
        return jax.device_put((codes * scale).astype(jnp.bfloat16))
    if format == "fp8":
        codes = codes.astype(jnp.float8_e4m3fn)
    groups = 1 if codec.default_group_size == -1 else math.ceil(k / codec.default_group_size)
    return jax.jit(jaxq.from_codes, static_argnums=2)(codes, np.full((groups, n), scale), format)


def random_tokens(m: int, k: int) -> jax.Array:
    return jax.device_put(np.random.default_rng(0).standard_normal((m, k)).astype(jnp.bfloat16))


def copies(weights: Any, count: int) -> list[Any]:
    """In buffers of their own, so that no call finds another's in the L2."""
    return [weights, *jax.device_put([weights] * (count - 1), may_alias=False)]


def run_tied_passes(layer: Layer, x: jax.Array, weights: list[Any]) -> jax.Array:
    """Every call reads `x`, which a barrier holds back until the call before has its result."""

    def one_pass(_: jax.Array, state: Any) -> Any:
        x, results = state[0], []
        for w in weights:
            x, y = jax.lax.optimization_barrier((x, layer(x, w)))
            results.append(y)  # XLA would drop a call whose result is not kept.
        return x, results

    y = jax.eval_shape(layer, x, weights[0])
    start = x, [jnp.zeros(y.shape, y.dtype)] * len(weights)
    return jax.lax.fori_loop(0, PASSES, one_pass, start)


def make_timer(chain: Chain) -> Callable[[], float]:
    """A function that returns the microseconds per call."""
    passes = functools.partial(run_passes if chain.feeds else run_tied_passes, chain.layer)
    compiled = jax.jit(passes).lower(chain.x, chain.weights).compile()
    run = functools.partial(compiled, chain.x, chain.weights)
    if not all(np.isfinite(np.float32(y)).all() for y in jax.tree.leaves(run())):
        raise FloatingPointError("a result is not finite")
    return lambda: microseconds_per_pass(run) / len(chain.weights)


def measure(chains: dict[Any, Chain], rounds: int, settle: bool = False) -> dict[Any, float]:
    """The median microseconds per call. The chains compile side by side, and then take turns."""
    with ThreadPoolExecutor() as pool:
        timers = list(pool.map(make_timer, chains.values()))
    samples = [[settled(timer) if settle else timer() for timer in timers] for _ in range(rounds)]
    return dict(zip(chains, map(statistics.median, zip(*samples, strict=True)), strict=True))
