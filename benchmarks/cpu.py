"""Milliseconds for a block, Llama-3-8B's four matmuls, on the CPU: jaxq beside float32 JAX."""

import argparse
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from block_spec import BLOCK

import jaxq

FORMATS = ("int4", "int8")

rng = np.random.default_rng(0)


def random_matrix(k: int, n: int) -> jax.Array:
    """Uniform, of variance 1 / K."""
    return jnp.asarray((rng.random((k, n), np.float32) - 0.5) * math.sqrt(12 / k))


def random_qarray(k: int, n: int, format: str) -> jaxq.QArray:
    """Random codes in the format's default groups, without the cost of quantizing."""
    spec = jax.eval_shape(
        lambda w: jaxq.quantize(w, format), jax.ShapeDtypeStruct((k, n), jnp.float32)
    )
    ones = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), spec)
    qw: jaxq.QArray = dataclasses.replace(
        ones,
        codes=jnp.asarray(rng.integers(0, 2**32, spec.codes.shape, np.uint32)),
        channel_scales=jnp.full(n, math.sqrt(3 / k) / spec.codec.max_code, jnp.float32),
    )
    return qw


@jax.jit
def run_block(x: jax.Array, weights: list[Any]) -> jax.Array:
    """Each matmul reads the leading elements of the last one's result."""
    m = x.shape[0]
    for w in weights:
        k = w.shape[0]
        x = jax.lax.optimization_barrier(x.reshape(-1)[: m * k].reshape(m, k) @ w)
    return x


def seconds(function: Callable[..., jax.Array], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments).block_until_ready()
    return time.perf_counter() - start


def best_times(x: jax.Array, blocks: dict[str, list[Any]], budget: float) -> dict[str, float]:
    """Takes turns, so that noise hits all alike and no block stays in the cache."""
    best = dict.fromkeys(blocks, math.inf)
    compiled = {name: run_block.lower(x, block).compile() for name, block in blocks.items()}
    rounds, deadline = 0, time.perf_counter() + budget
    while rounds < 3 or time.perf_counter() < deadline:
        for name, block in blocks.items():
            best[name] = min(best[name], seconds(compiled[name], x, block))
        rounds += 1
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 17, 64, 512])
    parser.add_argument("--seconds", type=float, default=5, help="time to spend on each M")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    blocks: dict[str, list[Any]] = {"float32": [random_matrix(k, n) for k, n in BLOCK]}
    blocks |= {format: [random_qarray(k, n, format) for k, n in BLOCK] for format in FORMATS}
    print(f"| M | kernel | float32 JAX | {' | '.join(FORMATS)} |")
    print("|---" * (2 + len(blocks)) + "|")
    for m in args.tokens:
        x = jnp.asarray(rng.standard_normal((m, BLOCK[0][0]), np.float32))
        best = best_times(x, blocks, args.seconds)
        kernel = jaxq.explain(x, blocks["int4"][0]).partition(" on cpu")[0]
        cells = [f"{1e3 * best[f]:.1f} ({best['float32'] / best[f]:.2f}x)" for f in FORMATS]
        print(f"| {m} | {kernel} | {1e3 * best['float32']:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
