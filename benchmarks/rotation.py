"""Microseconds for a block's matmuls with and without `rotate=True`, at Llama-3-8B's sizes."""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp

import jaxq
from jaxq._src.quantize.rotation import with_rotation

SHAPES = (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)  # qkv, out, gate and up, down
REPEATS = 8  # Blocks in one call, so that dispatching it does not count.


def matrix(shape: tuple[int, int]) -> jaxq.QArray:
    """int4 in groups of 128. Its values do not bear on the time."""
    abstract = jax.eval_shape(lambda: jaxq.quantize(jnp.zeros(shape), "int4"))
    return jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), abstract)


@jax.jit
def blocks(weights: list[jaxq.QArray], x: jax.Array) -> jax.Array:
    def block(_: int, x: jax.Array) -> jax.Array:
        for w in weights:
            x = jnp.tanh(x[:, : w.shape[0]] @ w)
        return x

    return jax.lax.fori_loop(0, REPEATS, block, x)


def microseconds(weights: list[jaxq.QArray], x: jax.Array) -> float:
    began = time.perf_counter()
    blocks(weights, x).block_until_ready()
    return (time.perf_counter() - began) * 1e6 / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2048])
    parser.add_argument("--rounds", type=int, default=9, help="the median of these is reported")
    args = parser.parse_args()

    plain = list(map(matrix, SHAPES))
    rotated = list(map(with_rotation, plain))
    print(f"| tokens, on {jax.devices()[0].device_kind} | plain | rotated |\n|---|---|---|")
    for tokens in args.tokens:
        x = jnp.ones((tokens, 4096), jnp.bfloat16)
        rounds = [[microseconds(w, x) for w in (plain, rotated)] for _ in range(1 + args.rounds)]
        medians = (f"{statistics.median(times):.0f}" for times in zip(*rounds[1:], strict=True))
        print(f"| {tokens} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
