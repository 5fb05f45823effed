"""Milliseconds for `jaxq.dot_product_attention`, with its quantization, beside JAX's attention.

Inputs are Gaussian. The cases take turns, each queues its calls back to back, and the median round
is reported. With --memory, it shows the memory that a call needs beyond its inputs and result.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from block_spec import SETTLING_SECONDS

import jaxq

MASKS = {"full": False, "causal": True}
PEERS = ["cudnn", "xla"]
POOL_SIZE = 2**20 + 7  # Coprime to every axis, so that no two heads are alike.


def input_shapes(args: argparse.Namespace, tokens: int) -> list[jax.ShapeDtypeStruct]:
    kv = (args.batch, args.keys or tokens, args.kv_heads or args.heads, args.dim)
    shapes = [(args.batch, tokens, args.heads, args.dim), kv, kv]
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(args.dtype)) for shape in shapes]


def make_inputs(args: argparse.Namespace, tokens: int) -> list[jax.Array]:
    """Repeats a pool of random numbers, which is quicker than compiling a generator."""
    pools = np.random.default_rng(0).standard_normal((3, POOL_SIZE), np.float32)

    @jax.jit
    def repeat(pools: jax.Array) -> list[jax.Array]:
        pairs = zip(pools, input_shapes(args, tokens), strict=True)
        return [jnp.resize(pool.astype(like.dtype), like.shape) for pool, like in pairs]

    return repeat(pools)


def compile_case(args: argparse.Namespace, tokens: int, mask: str, name: str) -> Any:
    """`name` is one of PEERS, or "pv:kernel"."""
    if name in PEERS:
        attend, kernel = (
            functools.partial(jax.nn.dot_product_attention, implementation=name),
            "auto",
        )
    else:
        pv, kernel = name.split(":")
        attend = functools.partial(jaxq.dot_product_attention, pv=pv)
    with jaxq.use_kernel(kernel):
        jitted = jax.jit(functools.partial(attend, is_causal=MASKS[mask]))
        return jitted.lower(*input_shapes(args, tokens)).compile()


def seconds_per_call(call: Callable[[], jax.Array], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    result.block_until_ready()
    return (time.perf_counter() - start) / count


def show_speed(args: argparse.Namespace, names: list[str]) -> None:
    sizes, names = args.tokens or [4096, 16384], args.peers + names
    cases = list(itertools.product(sizes, args.masks, names))
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(lambda case: compile_case(args, *case), cases)
        inputs = {tokens: make_inputs(args, tokens) for tokens in sizes}
    calls = {
        case: functools.partial(function, *inputs[case[0]])
        for case, function in zip(cases, compiled, strict=True)
    }
    counts = {}
    for case, call in calls.items():
        call().block_until_ready()
        counts[case] = max(3, round(SETTLING_SECONDS / seconds_per_call(call, 1)))

    def settled(case: tuple[int, str, str]) -> float:
        seconds_per_call(calls[case], counts[case])
        return seconds_per_call(calls[case], counts[case])

    rounds = [{case: settled(case) for case in cases} for _ in range(args.rounds)]

    print(f"Milliseconds a call, and how many times as fast as {names[0]}")
    print(f"{'tokens':>7} {'mask':<7}" + "".join(f"{name:>18}" for name in names))
    for tokens, mask in itertools.product(sizes, args.masks):
        times = [statistics.median(r[tokens, mask, name] for r in rounds) for name in names]
        cells = (f"{seconds * 1e3:.3f} ({times[0] / seconds:.2f})" for seconds in times)
        print(f"{tokens:>7} {mask:<7}" + "".join(f"{cell:>18}" for cell in cells))


def show_memory(args: argparse.Namespace, names: list[str]) -> None:
    sizes = args.tokens or [2**power for power in range(12, 18)]
    print("MiB of temporary memory, and KiB a token, for causal attention")
    print(f"{'tokens':>7}" + "".join(f"{name:>18}" for name in names))
    for tokens in sizes:
        compiled = [compile_case(args, tokens, "causal", name) for name in names]
        used = [function.memory_analysis().temp_size_in_bytes for function in compiled]
        cells = (f"{size / 2**20:.0f} ({size / tokens / 2**10:.1f})" for size in used)
        print(f"{tokens:>7}" + "".join(f"{cell:>18}" for cell in cells))

    inputs = jax.block_until_ready(make_inputs(args, sizes[-1]))
    start = time.perf_counter()
    result = compiled[0](*inputs).block_until_ready()
    milliseconds = (time.perf_counter() - start) * 1e3
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan)
    held = sum(array.nbytes for array in (*inputs, result))
    print(
        f"One call of {names[0]} on {sizes[-1]} tokens: {milliseconds:.0f} ms, and a peak of "
        f"{peak / 2**20:.0f} MiB, of which inputs and result are {held / 2**20:.0f}. "
        f"All finite: {jax.jit(lambda x: jnp.isfinite(x).all())(result)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", help="by default 4096 and 16384")
    parser.add_argument("--keys", type=int, help="by default as many as the tokens")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--kv-heads", type=int, help="by default as many as the heads")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--masks", nargs="+", choices=list(MASKS), default=list(MASKS))
    parser.add_argument("--pv", nargs="+", choices=["fp8", "f16"], default=["fp8", "f16"])
    parser.add_argument("--kernels", nargs="+", choices=["auto", "wgmma", "mma"], default=["auto"])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=["cudnn"], help="xla needs tokens^2 memory"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--memory", action="store_true", help="by default up to 131072 tokens")
    args = parser.parse_args()

    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}: {args.dtype}, batch {args.batch}, "
        f"{args.heads} heads of {args.dim}"
    )
    names = [f"{pv}:{kernel}" for kernel in args.kernels for pv in args.pv]
    (show_memory if args.memory else show_speed)(args, names)


if __name__ == "__main__":
    main()
