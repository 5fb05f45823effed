"""Time as a share of bf16's, for the matrices of several real models and for every kind of M.

A case is `weights` or `weights:activations`, as in block.py. Above 1, jaxq is the slower.
"""

import argparse
import functools
import itertools
import math

import jax
import jax.numpy as jnp
from chain import Chain, copies, measure, random_matrix, random_tokens

import jaxq

# (K, N), with q, k and v as one matrix, and likewise the gate and up.
SHAPES = {
    "smallest": (1024, 1024),
    "Qwen3-0.6B qkv": (1024, 4096),
    "Qwen3-0.6B down": (3072, 1024),
    "Llama-3.2-1B output": (2048, 2048),
    "Llama-3.2-1B gate, up": (2048, 16384),
    "Qwen3-4B down": (9728, 2560),
    "Qwen2.5-7B qkv": (3584, 4608),
    "Llama-3-8B output": (4096, 4096),
    "Gemma-3-27B down": (21504, 5376),
    "Llama-3-70B qkv": (8192, 10240),
}
TOKENS = [1, 16, 33, 64, 128, 256, 512, 2048]
MOST_COPIES = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["int4", "int8", "int8:int8"])
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS, help="the values of M")
    parser.add_argument("--megabytes", type=float, default=128, help="of distinct weights")
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--settle", action="store_true", help="as block.py does; it takes longer")
    args = parser.parse_args()

    @functools.cache
    def matrices(format: str, k: int, n: int) -> list[jax.Array | jaxq.QArray]:
        one = random_matrix(format, k, n)
        return copies(one, min(MOST_COPIES, max(4, math.ceil(args.megabytes * 1e6 / one.nbytes))))

    tokens_of = functools.cache(random_tokens)
    chains = {}
    for (k, n), m, case in itertools.product(SHAPES.values(), args.tokens, ["bf16", *args.cases]):
        format, _, activations = case.partition(":")
        quantized = functools.partial(jaxq.matmul, activations=activations or None)
        multiply = jnp.matmul if format == "bf16" else quantized
        chains[case, k, n, m] = Chain(multiply, tokens_of(m, k), matrices(format, k, n))
    times = measure(chains, args.rounds, args.settle)

    for case in args.cases:
        print(f"\n| {case} | K x N | {' | '.join(f'M={m}' for m in args.tokens)} |")
        print("|---" * (2 + len(args.tokens)) + "|")
        for name, (k, n) in SHAPES.items():
            shares = (times[case, k, n, m] / times["bf16", k, n, m] for m in args.tokens)
            print(f"| {name} | {k} x {n} | {' | '.join(f'{one:.2f}' for one in shares)} |")


if __name__ == "__main__":
    main()
