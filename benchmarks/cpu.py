"""Milliseconds for a block, Llama-3-8B's four matmuls, on the CPU: jaxq beside float32 JAX.

With --encoder, the speed of sub1's encoder instead.
"""

import argparse
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from block_spec import BLOCK

import jaxq
from jaxq._src.runtime import native

FORMATS = ("int4", "int8", "fp8", "int2", "ternary", "sub1")
# A column's weights, and what its activations are quantized to.
COLUMNS = [
    *((format, None) for format in FORMATS),
    *((format, "int8") for format in ("int4", "int8", "ternary")),
]
SHARE_OF_ZEROS = 0.885  # What sub1's dictionary is made for.

rng = np.random.default_rng(0)


def random_matrix(k: int, n: int) -> jax.Array:
    """Uniform, of variance 1 / K."""
    return jnp.asarray((rng.random((k, n), np.float32) - 0.5) * math.sqrt(12 / k))


def random_symbols(shape: tuple[int, int], share_of_zeros: float) -> np.ndarray:
    """sub1's symbols: 0 for a zero, and 1 or 2 for a level."""
    is_level = rng.random(shape, np.float32) >= share_of_zeros
    return np.asarray(rng.integers(1, 3, shape, np.uint8) * is_level)


def random_qarray(k: int, n: int, format: str) -> jaxq.QArray:
    """Random codes in the format's default groups, without the cost of quantizing."""
    if format == "sub1":
        codes = np.array([0, -1, 1], np.int8)[random_symbols((k, n), SHARE_OF_ZEROS)]
        scales = np.full((2, n), ((1 - SHARE_OF_ZEROS) * k) ** -0.5, np.float32)
        return jaxq.from_codes(codes, scales, format)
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


@functools.partial(jax.jit, static_argnames="activations")
def run_block(x: jax.Array, weights: list[Any], activations: str | None) -> jax.Array:
    """Each matmul reads the leading elements of the last one's result."""
    m = x.shape[0]
    for w in weights:
        k = w.shape[0]
        x = x.reshape(-1)[: m * k].reshape(m, k)
        y = jaxq.matmul(x, w, activations=activations) if activations else x @ w
        x = jax.lax.optimization_barrier(y)
    return x


def seconds(function: Callable[..., jax.Array], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments).block_until_ready()
    return time.perf_counter() - start


def best_times(
    x: jax.Array, cases: list[tuple[list[Any], str | None]], budget: float
) -> list[float]:
    """Takes turns, so that noise hits all alike and no block stays in the cache."""
    best = [math.inf] * len(cases)
    compiled = [run_block.lower(x, *case).compile() for case in cases]
    rounds, deadline = 0, time.perf_counter() + budget
    while rounds < 3 or time.perf_counter() < deadline:
        for i, (block, _) in enumerate(cases):
            best[i] = min(best[i], seconds(compiled[i], x, block))
        rounds += 1
    return best


def report_encoder() -> None:
    """Counts the processor's time, so that other programs matter little."""
    print("| share of zeros | million weights a second | bits per weight |\n|---|---|---|")
    for share_of_zeros in (SHARE_OF_ZEROS, 0.5, 0):
        symbols, best = random_symbols((2080, 6144), share_of_zeros), math.inf
        for _ in range(10):
            start = time.process_time()
            codes, _ = native.module("cpu").encode_sub1(symbols)
            best = min(best, time.process_time() - start)
        rate, bits = symbols.size / best / 1e6, 8 * codes.nbytes / symbols.size
        print(f"| {share_of_zeros:.1%} | {rate:.0f} | {bits:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 17, 64, 512])
    parser.add_argument("--seconds", type=float, default=5, help="time to spend on each M")
    parser.add_argument("--encoder", action="store_true", help="time sub1's encoder")
    args = parser.parse_args()
    if args.encoder:
        report_encoder()
        return
    jax.config.update("jax_platforms", "cpu")

    blocks = {format: [random_qarray(k, n, format) for k, n in BLOCK] for format in FORMATS}
    cases: list[tuple[list[Any], str | None]] = [([random_matrix(k, n) for k, n in BLOCK], None)]
    cases += [(blocks[format], activations) for format, activations in COLUMNS]
    names = [" x ".join(filter(None, column)) for column in COLUMNS]
    print(f"| M | float32 JAX | {' | '.join(names)} |")
    print("|---" * (1 + len(cases)) + "|")
    for m in args.tokens:
        x = jnp.asarray(rng.standard_normal((m, BLOCK[0][0]), np.float32))
        plain, *quantized = best_times(x, cases, args.seconds)
        cells = [f"{1e3 * best:.1f} ({plain / best:.2f}x)" for best in quantized]
        print(f"| {m} | {1e3 * plain:.1f} | {' | '.join(cells)} |", flush=True)
    print(f"\nAt M={m}, int4 takes: {jaxq.explain(x, blocks['int4'][0])}")


if __name__ == "__main__":
    main()
