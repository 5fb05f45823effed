"""Time a quantized matmul against a float one on this machine."""

import argparse
import functools
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.cli.check import check_kernels
from jaxq._src.cli.common import add_format_arguments, print_table
from jaxq._src.cli.samples import random_weights
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.ops.matmul.explain import explain
from jaxq._src.quantize.rules import Scheme

Layer = Callable[[jax.Array, Any], jax.Array]

# A model's weights do not stay in a cache, so the calls take turns with this many bytes of copies.
_WORKING_SET = 2**27
_MOST_COPIES = 32
_PASSES = 8  # In one dispatch, on an accelerator.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", metavar="KxN", type=_shape, nargs="+", action="extend", help="default: 4096x4096"
    )
    parser.add_argument(
        "--tokens", metavar="M", type=_size, nargs="+", default=[1, 16], help="default: 1 16"
    )
    add_format_arguments(parser)
    parser.add_argument("--activations", help="quantize them to this type, as jaxq.matmul does")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="of the activations and the float weights; default: float32 on a CPU, else bfloat16",
    )
    parser.add_argument(
        "--check", action="store_true", help="first check each kernel against float64"
    )


def run(arguments: argparse.Namespace) -> None:
    activations = arguments.activations
    scheme = Scheme.create(
        arguments.format, arguments.group_size, not arguments.asymmetric, activations
    )
    if arguments.check:
        check_kernels()
    device = jax.local_devices()[0]
    dtype = jnp.dtype(arguments.dtype or ("float32" if device.platform == "cpu" else "bfloat16"))
    print(f"{scheme} against {dtype} on {device.device_kind}, in microseconds a call\n", flush=True)
    rng = np.random.default_rng(0)
    rows = [("K", "N", "M", dtype.name, scheme.format, "speed-up", "kernel")]
    for k, n in arguments.shape or [(4096, 4096)]:
        floats = _copies(jax.device_put((rng.random((k, n), np.float32) - 0.5).astype(dtype)))
        packed = _copies(random_weights(rng, k, n, scheme))
        for m in arguments.tokens:
            x = jax.device_put(rng.standard_normal((m, k)).astype(dtype))
            before = _measure(jnp.matmul, x, floats)
            after = _measure(functools.partial(matmul, activations=activations), x, packed)
            kernel = explain(x, packed[0], activations).partition(" on ")[0]
            times = f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}x"
            rows.append((str(k), str(n), str(m), *times, kernel))
    print_table(rows, ">>>>>><")


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"(\d+)[x,](\d+)", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not KxN, such as 4096x14336")
    return _size(match[1]), _size(match[2])


def _copies(weights: Any) -> list[Any]:
    count = min(math.ceil(_WORKING_SET / weights.nbytes), _MOST_COPIES)
    return [weights, *jax.device_put([weights] * (count - 1), may_alias=False)]


def _measure(layer: Layer, x: jax.Array, weights: list[Any]) -> float:
    """The median microseconds a call, over about a quarter of a second."""
    # XLA's CPU back end drops the barriers, and would then lift the calls out of a loop.
    passes = 1 if jax.default_backend() == "cpu" else _PASSES
    call = functools.partial(jax.jit(functools.partial(_chain, layer, passes)), x, weights)
    jax.block_until_ready(call())
    # The next call is always queued, so the time to dispatch it is not counted.
    running = call()
    ends: list[float] = []
    while len(ends) < 4 or ends[-1] - ends[0] < 0.25:
        running, finished = call(), running
        finished[-1].block_until_ready()
        ends.append(time.perf_counter())
    jax.block_until_ready(running)
    return 1e6 * float(statistics.median(np.diff(ends))) / (passes * len(weights))


def _chain(layer: Layer, passes: int, x: jax.Array, weights: list[Any]) -> list[jax.Array]:
    """A barrier holds each call's input back until the call before has its result."""

    def one_pass(_: Any, state: Any) -> Any:
        x, results = state[0], []
        for w in weights:
            x, y = jax.lax.optimization_barrier((x, layer(x, w)))
            results.append(y)  # XLA would drop a call whose result is not kept.
        return x, results

    y = jax.eval_shape(layer, x, weights[0])
    start = x, [jnp.zeros(y.shape, y.dtype)] * len(weights)
    results: list[jax.Array] = jax.lax.fori_loop(0, passes, one_pass, start, unroll=passes == 1)[1]
    return results
