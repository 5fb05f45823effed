"""Microseconds for the forward and backward pass through a block of frozen weights, beside bf16.

The backward pass gives the gradient for x. It takes the forward pass's result as its cotangent,
behind a barrier, so XLA can neither drop the forward pass nor merge the two.
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from block_spec import BLOCK
from chain import Chain, copies, measure, random_matrix, random_tokens

CALLS = 2  # With distinct weights, for each of a block's shapes.


def forward_and_backward(x: jax.Array, w: Any) -> jax.Array:
    y, pull_back = jax.vjp(lambda x: x @ w, x)
    return pull_back(jax.lax.optimization_barrier(y))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int4"])
    parser.add_argument("--tokens", type=int, default=2048, help="M")
    parser.add_argument("--shrink", type=int, default=1, help="divides every K and N")
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is reported")
    args = parser.parse_args()

    formats = ["bf16", *args.formats]
    shapes = [(k // args.shrink, n // args.shrink) for k, n in BLOCK]

    def make_chain(case: tuple[str, tuple[int, int]]) -> Chain:
        format, (k, n) = case
        weights = copies(random_matrix(format, k, n), CALLS)
        return Chain(forward_and_backward, random_tokens(args.tokens, k), weights)

    cases = list(itertools.product(formats, shapes))
    with ThreadPoolExecutor() as pool:
        chains = dict(zip(cases, pool.map(make_chain, cases), strict=True))
    times = measure(chains, args.rounds)

    print(f"M={args.tokens} on {jax.devices()[0].device_kind}, microseconds (and times bf16's)")
    print(f"{'K, N':16}" + "".join(f"{format:>18}" for format in formats))
    rows = {f"{k}, {n}": [times[format, (k, n)] for format in formats] for k, n in shapes}
    rows["block"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    for title, row in rows.items():
        print(f"{title:16}" + "".join(f"{time:10.0f} ({time / row[0]:.3f})" for time in row))


if __name__ == "__main__":
    main()
