"""Microseconds for a matmul with sub1 weights at 88.5% zeros, beside bf16 and ternary.

Times [K, N], then [N, K], and then a chain that alternates them, in which each call really reads
the last one's result. That should come out as the mean of the first two.
"""

import argparse
import itertools
import math
import operator
from concurrent.futures import ThreadPoolExecutor

import jax
from block import Table, print_table
from chain import Chain, copies, measure, random_matrix, random_tokens

MIN_CALLS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["bf16", "ternary", "sub1"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1], help="the values of M")
    parser.add_argument("--shape", type=int, nargs=2, default=[6144, 2080], metavar=("K", "N"))
    parser.add_argument("--megabytes", type=float, default=200, help="of distinct weights")
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is reported")
    args = parser.parse_args()

    k, n = args.shape
    shapes = [(k, n), (n, k)]
    cases = list(itertools.product(args.formats, shapes))
    with ThreadPoolExecutor() as pool:
        made = pool.map(lambda case: random_matrix(case[0], *case[1]), cases)
    matrices = dict(zip(cases, made, strict=True))

    chains = {}
    for format in args.formats:
        pair = [matrices[format, shape] for shape in shapes]
        bits = ", ".join(f"{8 * w.nbytes / (k * n):.3f} for {list(w.shape)}" for w in pair)
        print(f"{format}: bits per weight are {bits}")
        calls = max(MIN_CALLS, math.ceil(args.megabytes * 1e6 / pair[0].nbytes))
        first, second = (copies(w, calls) for w in pair)
        alternating = list(itertools.chain(*zip(first, second, strict=True)))[: calls + calls % 2]
        for title, weights in [
            (f"K={k}, N={n}", first),
            (f"K={n}, N={k}", second),
            ("Alternating", alternating),
        ]:
            for m in args.tokens:
                x, feeds = random_tokens(m, weights[0].shape[0]), weights is alternating
                chains[title, format, m] = Chain(operator.matmul, x, weights, feeds)

    tables: dict[str, Table] = {}
    for (title, format, m), microseconds in measure(chains, args.rounds).items():
        tables.setdefault(title, {}).setdefault(format, {})[m] = microseconds
    for title, table in tables.items():
        print(f"\n{title} on {jax.devices()[0].device_kind}, microseconds a call")
        print_table(table, args.tokens)


if __name__ == "__main__":
    main()
