"""Tokens a second through `generate` and `stream`, with random int4 weights of real models' sizes.

The time is that of the whole call, so it includes reading the prompt.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from kernel_times import print_kernel_times

import jaxq
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.model.config import parse_config
from jaxq._src.lm.model.layout import Kind, slots
from jaxq._src.lm.text.tokenizer import Tokenizer
from jaxq._src.ops.contraction import Folding

DTYPE = np.dtype(jnp.bfloat16)
MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}


@functools.cache
def packed_type(shape: tuple[int, ...], format: str) -> jaxq.QArray:
    return jax.eval_shape(lambda w: jaxq.quantize(w, format), jax.ShapeDtypeStruct(shape, DTYPE))


@jax.jit(static_argnums=(1, 2))
def random_matrices(seed: int, shape: tuple[int, ...], format: str) -> jaxq.QArray:
    """Hashed codes and plain scales, since a quantizer's search would take most of the run."""

    def fill(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if leaf.dtype != jnp.uint32:
            scale = 0.1 * shape[-2] ** -0.5 if leaf.dtype == jnp.float32 else 1
            return jnp.full(leaf.shape, scale, leaf.dtype)
        words = jnp.arange(leaf.size, dtype=jnp.uint32) + jnp.uint32(seed)
        for _ in range(3):
            words = (words ^ words >> 15) * np.uint32(0x9E3779B1)
        return words.reshape(leaf.shape)

    return jax.tree.map(fill, packed_type(shape, format))


def random_model(fields: dict[str, Any], cache: str) -> LanguageModel:
    """With the formats that `jaxq.lm.load` gives by default."""
    config, rng, params = parse_config(fields), np.random.default_rng(0), {}
    for name, _, kind, shape in slots(config):
        seed, is_table = np.int32(rng.integers(2**31)), kind == Kind.TABLE
        if kind == Kind.VECTOR:
            params[name] = np.ones(shape, np.float32)
        elif kind == Kind.ROUTER:
            params[name] = rng.normal(0, shape[1] ** -0.5, shape).astype(DTYPE)
        else:
            qw = random_matrices(seed, *((shape[::-1], "int8") if is_table else (shape, "int4")))
            params[name] = PackedKernel(qw, Folding(shape[-2:], (int(is_table),)), DTYPE, None)
    return LanguageModel(config, fields, jax.device_put(params), Tokenizer(Path(), dict), cache)


def seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def measure(name: str, args: argparse.Namespace) -> None:
    began = time.perf_counter()
    layers = {"num_hidden_layers": args.layers} if args.layers else {}
    lm = random_model(MODELS[name] | layers, args.cache)
    made = time.perf_counter() - began
    prompt, options = (
        list(range(args.prompt)),
        {"temperature": args.temperature, "top_p": args.top_p},
    )
    runs = {
        "generate": lambda: lm.generate([prompt] * args.batch, args.tokens, **options),
        "stream": lambda: [list(lm.stream(prompt, args.tokens, **options))],
    }
    print(f"{name}: {made:.0f} s to make, {seconds(runs['generate']):.0f} s to compile", flush=True)
    for way, run in runs.items():
        tokens = sum(map(len, run()))
        speed = tokens / statistics.median(seconds(run) for _ in range(args.runs))
        print(f"  {way:<10}{speed:8.1f} tokens/s", flush=True)
    first = min(seconds(lambda: lm.generate(prompt, 1, **options)) for _ in range(3))
    print(f"  {1e3 * first:.1f} ms to the first token", flush=True)
    if args.profile:
        print_kernel_times(runs["generate"], args.tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--prompt", type=int, default=32, help="its tokens")
    parser.add_argument("--tokens", type=int, default=257, help="in each reply")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--cache", default="bfloat16")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick run")
    parser.add_argument("--runs", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", flush=True)
    for name in args.models:
        measure(name, args)
