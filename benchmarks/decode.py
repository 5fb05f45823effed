"""Whole-model decode speed at batch 1, bf16 against int4. The defaults are Llama-3-8B's sizes."""

import argparse
import itertools
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxq.nnx

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from decoding import Generation, Sampling, begin, decode
from llama import Llama, build_llama, empty_cache
from llama_config import Config

PROFILE_ROWS = 30


@partial(jax.jit, static_argnames=("shape", "variance"))
def random_matrix(seed: int, shape: tuple[int, ...], variance: float) -> jax.Array:
    bound = (3 * variance) ** 0.5
    values = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -bound, bound)
    return values.astype(jnp.bfloat16)


def random_llama(config: Config) -> Llama:
    seeds = itertools.count()

    def weight(path: str, shape: tuple[int, ...]) -> jax.Array:
        if path.endswith("scale"):
            return jnp.ones(shape, jnp.bfloat16)
        return random_matrix(next(seeds), shape, 1 / shape[0] if path.endswith("kernel") else 1)

    return build_llama(config, weight, jnp.bfloat16)


def compile_run(model: Llama, context: int, steps: int) -> Callable[[], float]:
    """Returns a function that decodes `steps` tokens and gives the seconds taken."""
    # No token can match, but the loop still pays for its check at each step, as in real use.
    sampling = Sampling(steps + 1, stop_tokens=(model.config.vocab_size,))
    key = jax.random.key(0)

    @jax.jit
    def after_prompt() -> Generation:
        # A step's time does not depend on what the cache holds, so no prefill is compiled.
        cache = empty_cache(model.config, 1, context + steps, model.dtype)
        return begin(jnp.zeros(1, jnp.int32), context, cache, sampling)

    compiled = decode.lower(model, after_prompt(), sampling, key).compile()

    def run() -> float:
        generation = jax.block_until_ready(after_prompt())
        began = time.perf_counter()
        generation = jax.block_until_ready(compiled(model, generation, key))
        seconds = time.perf_counter() - began
        assert generation.length == steps + 1
        assert np.isfinite(np.asarray(generation.cache[-1]).astype(np.float32)).all()
        return seconds

    return run


def kernel_events(trace: jax.profiler.ProfileData) -> Iterator[tuple[str, float]]:
    """Yields (name, microseconds) for each GPU kernel; without a GPU, for each XLA operation."""
    on_cpu = jax.default_backend() == "cpu"
    for plane in trace.planes:
        for line in plane.lines:
            is_stream = plane.name.startswith("/device:") and line.name.startswith("Stream")
            for event in line.events:
                if is_stream or (on_cpu and "hlo_op" in dict(event.stats)):
                    yield event.name, event.duration_ns / 1e3


def print_profile(run: Callable[[], float], steps: int) -> None:
    durations = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for name, microseconds in kernel_events(trace):
            durations[name].append(microseconds)
            durations["(all kernels)"].append(microseconds)

    print(f"{'us/token':>10}{'calls/token':>13}{'us/call':>10}  kernel")
    for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))[:PROFILE_ROWS]:
        total, calls = sum(times), len(times)
        print(f"{total / steps:>10.1f}{calls / steps:>13.1f}{total / calls:>10.2f}  {name[:90]}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for flag, default, meaning in (
        ("--layers", 32, "transformer layers"),
        ("--width", 4096, "size of the hidden state"),
        ("--mlp-width", 14336, "size of the MLP"),
        ("--heads", 32, "query heads"),
        ("--kv-heads", 8, "key-value heads"),
        ("--vocab-size", 128256, "tokens in the vocabulary"),
        ("--context", 128, "tokens already in the cache"),
        ("--steps", 128, "tokens to decode in a run"),
        ("--runs", 3, "timed runs; the median is reported"),
    ):
        parser.add_argument(flag, type=int, default=default, help=meaning)
    parser.add_argument("--profile", action="store_true", help="print int4's time per kernel")
    return parser.parse_args()


def measure(name: str, model: Llama, args: argparse.Namespace, profile: bool = False) -> float:
    """Prints and returns tokens per second."""
    began = time.perf_counter()
    run = compile_run(model, args.context, args.steps)
    run()
    set_up = time.perf_counter() - began
    speed = args.steps / float(np.median([run() for _ in range(args.runs)]))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model)) / 2**30
    print(
        f"{name}: {speed:.1f} tokens/s, {1e3 / speed:.3f} ms a token, {size:.2f} GiB of weights "
        f"({set_up:.0f} s to compile and warm up)",
        flush=True,
    )
    if profile:
        print_profile(run, args.steps)
    return speed


def main(args: argparse.Namespace) -> None:
    config = Config(
        vocab_size=args.vocab_size,
        width=args.width,
        mlp_width=args.mlp_width,
        layers=args.layers,
        heads=args.heads,
        kv_heads=args.kv_heads,
        head_dim=args.width // args.heads,
        rope_theta=500_000.0,
    )
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", flush=True)
    model = random_llama(config)
    float_speed = measure("bf16", model, args)
    int4_speed = measure("int4", jaxq.nnx.quantize_model(model, "int4"), args, args.profile)
    print(f"int4 is {int4_speed / float_speed:.2f} times as fast as bf16")


if __name__ == "__main__":
    main(parse_arguments())
