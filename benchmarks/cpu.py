"""Milliseconds for a block, Llama-3-8B's four matmuls, on the CPU: jaxq beside float32 JAX.

With --encoder, the speed of sub1's encoder instead.
"""

import argparse
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from block_spec import BLOCK, Case

import jaxq
from jaxq._src.runtime import native

CASES = (
    *("int8", "int6", "int5", "int4", "int3", "int2", "ternary", "sub1"),
    *("fp8", "mxfp4", "nvfp4", "nf4", "lut4"),
    *("int6/16", "int4/32z", "int2/16z"),  # What GGUF's Q6_K, Q4_K and Q2_K become.
    *("int8:int8", "int4:int8", "ternary:int8", "mxfp4:int8"),
    *("int6/16:int8", "int4/32:int8", "int4/32z:int8"),
)
QUANTIZED_CHANNELS = 128  # Copies of these fill a matrix, which takes far less time.
SHARE_OF_ZEROS = 0.885  # What sub1's dictionary is made for.

rng = np.random.default_rng(0)


def random_matrix(k: int, n: int) -> jax.Array:
    """Uniform, of variance 1 / K."""
    return jnp.asarray((rng.random((k, n), np.float32) - 0.5) * math.sqrt(12 / k))


def random_symbols(shape: tuple[int, int], share_of_zeros: float) -> np.ndarray:
    """sub1's symbols: 0 for a zero, and 1 or 2 for a level."""
    is_level = rng.random(shape, np.float32) >= share_of_zeros
    return np.asarray(rng.integers(1, 3, shape, np.uint8) * is_level)


def random_qarray(k: int, n: int, case: Case) -> jaxq.QArray:
    """Of variance about 1 / K."""
    if case.format == "sub1":
        codes = np.array([0, -1, 1], np.int8)[random_symbols((k, n), SHARE_OF_ZEROS)]
        scales = np.full((2, n), ((1 - SHARE_OF_ZEROS) * k) ** -0.5, np.float32)
        return jaxq.from_codes(codes, scales, case.format)
    w = random_matrix(k, QUANTIZED_CHANNELS)
    group_size, symmetric = case.group_size or -1, not case.has_zeros
    qw = jaxq.quantize(w, case.format, group_size=group_size, symmetric=symmetric)
    return jaxq.concatenate([qw] * (n // QUANTIZED_CHANNELS))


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


def best_times(
    x: jax.Array,
    blocks: list[tuple[list[Any], str | None]],
    budget: float,
    clock: Callable[[], float],
) -> list[float]:
    """Takes turns, so that noise hits all alike and no block stays in the cache."""
    best = [math.inf] * len(blocks)
    compiled = [run_block.lower(x, *block).compile() for block in blocks]
    rounds, deadline = 0, time.perf_counter() + budget
    while rounds < 3 or time.perf_counter() < deadline:
        for i, (weights, _) in enumerate(blocks):
            start = clock()
            compiled[i](x, weights).block_until_ready()
            best[i] = min(best[i], clock() - start)
        rounds += 1
    return best


def report_blocks(
    cases: list[Case], tokens: list[int], budget: float, clock: Callable[[], float]
) -> None:
    formats = {case.weights: case for case in cases}
    packed = {name: [random_qarray(k, n, case) for k, n in BLOCK] for name, case in formats.items()}
    blocks: list[tuple[list[Any], str | None]] = [([random_matrix(k, n) for k, n in BLOCK], None)]
    blocks += [(packed[case.weights], case.activations) for case in cases]
    columns = [["weights", "float32 JAX", *(" x ".join(filter(None, case[1:])) for case in cases)]]
    for m in tokens:
        x = jnp.asarray(rng.standard_normal((m, BLOCK[0][0]), np.float32))
        plain, *quantized = best_times(x, blocks, budget, clock)
        cells = [f"{1e3 * best:.1f} ({plain / best:.2f}x)" for best in quantized]
        columns.append([f"M={m}", f"{1e3 * plain:.1f}", *cells])
    heading, *rows = zip(*columns, strict=True)
    for row in [heading, ["---"] * len(heading), *rows]:
        print(f"| {' | '.join(row)} |")
    print(f"\nAt M={m}, {cases[0].weights} takes: {jaxq.explain(x, packed[cases[0].weights][0])}")


def parse_case(text: str) -> Case:
    return Case.parse(f"jaxq:{text}")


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
    parser.add_argument(
        "cases",
        type=parse_case,
        nargs="*",
        default=[parse_case(case) for case in CASES],
        help='weights[:activations], where "int4/32z" is int4 in groups of 32 with zeros',
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 17, 64, 512])
    parser.add_argument("--seconds", type=float, default=5, help="time to spend on each M")
    parser.add_argument(
        "--processor-time",
        action="store_true",
        help="add up all threads' time, which other programs disturb less than the clock's",
    )
    parser.add_argument("--encoder", action="store_true", help="time sub1's encoder")
    args = parser.parse_args()
    if args.encoder:
        report_encoder()
        return
    jax.config.update("jax_platforms", "cpu")
    clock = time.process_time if args.processor_time else time.perf_counter
    report_blocks(args.cases, args.tokens, args.seconds, clock)


if __name__ == "__main__":
    main()
