"""Microseconds for a call of `jaxq.ragged_dot`, beside bf16 and beside only reading the experts.

The rows are spread evenly over as many experts as possible, and each call takes other experts.

With --tokens it times `jaxq.expert_mlp` instead, beside its two matmuls alone. By default the sizes
are Qwen3-30B-A3B's, and each token chooses 8 experts at random.
"""

import argparse
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from block import Table, print_table
from block_jax import FLOOR_ROWS, floor_shape, read_only
from chain import Chain, copies, measure, random_matrix, random_tokens

import jaxq

MIN_CALLS = 16
MIN_LONG_CALLS, LONG_TOKENS = 4, 512
TOKENS = [1, 16, 64, 512, 4096]


def make_stacks(format: str, shape: tuple[int, int, int], total_bytes: float) -> list[Any]:
    experts, k, n = shape
    repeat = jax.jit(lambda w: jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (experts,)), w))
    stack = repeat(random_matrix(format, k, n))
    return copies(stack, math.ceil(total_bytes / stack.nbytes))


def make_routings(experts: int, active: int, rows: int) -> list[jax.Array]:
    """Group sizes, no two of which share an expert."""
    turns = experts // active
    chosen = np.random.default_rng(0).permutation(experts)[: turns * active].reshape(turns, active)
    sizes = [np.bincount(np.resize(ids, rows), minlength=experts) for ids in chosen]
    return jax.device_put(list(np.int32(sizes)))


def ragged_chain(stacks: list[Any], active: int, rows: int) -> Chain:
    experts, k, _ = stacks[0].shape
    multiply = jaxq.ragged_dot if isinstance(stacks[0], jaxq.QArray) else jax.lax.ragged_dot
    calls = list(itertools.product(stacks, make_routings(experts, active, rows)))
    calls *= math.ceil(MIN_CALLS / len(calls))
    return Chain(lambda x, call: multiply(x, *call), random_tokens(rows, k), calls)


def floor_chain(stack: jaxq.QArray, active: int, calls: int) -> Chain:
    shape = floor_shape(SimpleNamespace(nbytes=stack.nbytes // stack.shape[0] * active))
    words = jax.device_put(np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32))
    return Chain(
        read_only, jnp.asarray(np.zeros(FLOOR_ROWS, np.uint32)), copies(words, calls), True
    )


def random_choices(seed: int, tokens: int, top: int, experts: int, uneven: bool) -> np.ndarray:
    """If uneven, one expert takes half of the rows, and an eighth of the experts share the rest."""
    rng = np.random.default_rng(seed)
    used = rng.permutation(experts)[: max(top, experts // 8) if uneven else experts]
    choices = used[rng.random((tokens, len(used))).argsort(axis=1)[:, :top]]
    if uneven:
        choices[:, : top // 2] = used[0]
    return choices.astype(np.int32)


def time_layers(format: str, args: argparse.Namespace) -> Table:
    experts, k, n = args.shape
    shapes = [*([(k, n // 2)] * 2 if args.apart else [(k, n)]), (n // 2, k)]
    with ThreadPoolExecutor() as pool:
        stacks = list(pool.map(lambda kn: make_stacks(format, (experts, *kn), 1)[0], shapes))
    layers = copies(stacks, math.ceil(args.megabytes * 1e6 / sum(qw.nbytes for qw in stacks)))

    def layer(x: jax.Array, call: Any) -> jax.Array:
        choices, weights, (*ups, down) = call
        gate_up = ups if args.apart else ups[0]
        return jaxq.expert_mlp(x, choices, weights, gate_up, down, activations=args.activations)

    def multiply(x: jax.Array, call: Any) -> jax.Array:
        return jaxq.ragged_dot(x, *call, activations=args.activations)

    chains = {}
    for tokens in args.tokens:
        count = MIN_CALLS if tokens < LONG_TOKENS else MIN_LONG_CALLS
        routings = [random_choices(i, tokens, args.top, experts, args.uneven) for i in range(count)]
        sizes = [np.bincount(one.ravel(), minlength=experts).astype(np.int32) for one in routings]
        shares = np.full((tokens, args.top), 1 / args.top, np.float32)
        routings, sizes, shares = jax.device_put((routings, sizes, shares))
        calls = [(one, shares, own) for one, own in zip(routings, itertools.cycle(layers))]
        x = random_tokens(tokens, k)
        chains["the whole layer", tokens, 0] = Chain(layer, x, calls)
        for index, (inputs, _) in enumerate(shapes):
            rows = jax.device_put(np.resize(np.asarray(x), (tokens * args.top, inputs)))
            calls = [(own[index], one) for one, own in zip(sizes, itertools.cycle(layers))]
            chains["the two matmuls", tokens, index] = Chain(multiply, rows, calls)

    table: Table = {"the two matmuls": {}, "the whole layer": {}}
    for (name, tokens, _), microseconds in measure(chains, args.rounds, settle=True).items():
        table[name][tokens] = table[name].get(tokens, 0) + microseconds
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int4"])
    parser.add_argument("--rows", type=int, nargs="+", default=[8], help="the values of M")
    parser.add_argument("--active", type=int, help="spread the rows over at most so many experts")
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[128, 2048, 1536], metavar=("E", "K", "N")
    )
    parser.add_argument("--no-bf16", action="store_true", help="it is slow to compile and to run")
    parser.add_argument("--megabytes", type=float, default=400, help="of distinct weights")
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is reported")
    whole = parser.add_argument_group("a whole layer, whose gate and up have --shape together")
    whole.add_argument("--tokens", type=int, nargs="*", help=f"without values, {TOKENS}")
    whole.add_argument("--top", type=int, default=8, help="the experts that a token chooses")
    whole.add_argument("--uneven", action="store_true", help="one expert takes half of the rows")
    whole.add_argument("--apart", action="store_true", help="gate and up are a matrix each")
    whole.add_argument("--activations", help="what they are quantized to")
    args = parser.parse_args()

    if args.tokens is not None:
        args.tokens = args.tokens or TOKENS
        for format in args.formats:
            print(f"{format} experts on {jax.devices()[0].device_kind}, microseconds by tokens")
            print_table(time_layers(format, args), args.tokens)
        return

    formats = args.formats if args.no_bf16 else ["bf16", *args.formats]
    with ThreadPoolExecutor() as pool:
        made = pool.map(lambda name: make_stacks(name, args.shape, args.megabytes * 1e6), formats)
    chains = {}
    for (format, stacks), rows in itertools.product(zip(formats, made, strict=True), args.rows):
        active = min(rows, args.shape[0], args.active or rows)
        chain = ragged_chain(stacks, active, rows)
        chains["jax:bf16" if format == "bf16" else f"jaxq:{format}", rows] = chain
        if format != "bf16":
            chains[f"floor:{format}", rows] = floor_chain(stacks[0], active, len(chain.weights))

    table: Table = {}
    for (name, rows), microseconds in measure(chains, args.rounds).items():
        table.setdefault(name, {})[rows] = microseconds
    print(f"Experts of shape {args.shape} on {jax.devices()[0].device_kind}, microseconds a call")
    print_table(table, args.rows)


if __name__ == "__main__":
    main()
