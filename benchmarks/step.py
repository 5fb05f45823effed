"""Microseconds for a decode step of Llama-3-8B's sizes in int4, or for one layer's attention.

The model is ordinary JAX under `jaxq.accelerate`. A case is `batch x context : cache`, where the
cache is a format of `jaxq.KVCache`, or `cudnn` for plain arrays and cuDNN's attention.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from block_jax import microseconds_per_pass
from block_spec import PASSES
from kernel_times import print_kernel_times

import jaxq

WIDTH, MLP_WIDTH, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 4096, 14336, 32, 8, 128, 128256
STEPS = 32  # In one call.
MATRICES = {
    **dict.fromkeys(("q", "out"), (WIDTH, WIDTH)),
    **dict.fromkeys("kv", (WIDTH, KV_HEADS * HEAD_DIM)),
    **dict.fromkeys(("gate", "up"), (WIDTH, MLP_WIDTH)),
    "down": (MLP_WIDTH, WIDTH),
}
DEFAULT_CASES = (
    "1x256:bfloat16 1x256:cudnn 1x8192:bfloat16 1x8192:fp8 1x32768:fp8 16x2048:bfloat16 "
    "16x2048:fp8 64x1024:fp8"
)


class Case(NamedTuple):
    batch: int
    context: int
    cache: str

    @classmethod
    def parse(cls, text: str) -> "Case":
        sizes, cache = text.split(":")
        batch, context = map(int, sizes.split("x"))
        return cls(batch, context, cache)

    def __str__(self) -> str:
        return f"{self.batch}x{self.context}:{self.cache}"


def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)
    return wide.astype(x.dtype) * gain


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attend(q: Any, k: Any, v: Any, cache: Any, position: jax.Array, rotary: Any) -> Any:
    if isinstance(cache, jaxq.KVCache):
        return jaxq.cached_attention(q, k, v, cache, rotary=rotary)
    if rotary:
        q, k = (rotate(x, *(table[position] for table in rotary)) for x in (q, k))
        cache = tuple(
            jax.lax.dynamic_update_slice_in_dim(old, new, position, axis=1)
            for old, new in zip(cache, (k, v), strict=True)
        )
    lengths = jnp.full(len(q), position + 1)
    attended = jax.nn.dot_product_attention(
        q, *cache, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return attended, cache


@jaxq.accelerate
def model_step(params: Any, tokens: jax.Array, position: jax.Array, caches: list[Any]) -> Any:
    x, caches = params["embed"][tokens][:, None], list(caches)
    for index, w in enumerate(params["layers"]):
        h = norm(x, w["attention_norm"])
        q, k, v = ((h @ w[name]).reshape(len(x), 1, -1, HEAD_DIM) for name in "qkv")
        attended, caches[index] = attend(q, k, v, caches[index], position, params["rotary"])
        x += attended.reshape(x.shape) @ w["out"]
        h = norm(x, w["mlp_norm"])
        x += (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
    return (norm(x, params["norm"]) @ params["head"])[:, 0].argmax(-1), caches


def attention_step(new: jax.Array, q: jax.Array, position: jax.Array, caches: list[Any]) -> Any:
    """jaxq appends as it attends. cuDNN is spared that."""
    caches = list(caches)
    for index, cache in enumerate(caches):
        q, caches[index] = attend(q, new, new, cache, position, None)
    return q, caches


def run_steps(step: Any, case: Case, params: Any, first: jax.Array, caches: list[Any]) -> Any:
    """Decodes the last few tokens that the caches have room for."""
    start = case.context - STEPS
    if case.cache != "cudnn":
        caches = [cache.replace(lengths=jnp.full_like(cache.lengths, start)) for cache in caches]
    return jax.lax.fori_loop(
        start, case.context, lambda i, state: step(params, state[0], i, state[1]), (first, caches)
    )


def empty_cache(case: Case) -> Any:
    if case.cache != "cudnn":
        return jaxq.KVCache.empty(case.batch, case.context, KV_HEADS, HEAD_DIM, format=case.cache)
    shape = case.batch, case.context, KV_HEADS, HEAD_DIM
    return jnp.zeros(shape, jnp.bfloat16), jnp.zeros(shape, jnp.bfloat16)


def random_matrix(k: int, n: int) -> jaxq.QArray:
    """Random codes and plain scales, since a quantizer's search would take most of the run."""

    def fill(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if leaf.dtype == jnp.uint32:
            return np.random.default_rng(leaf.size).integers(0, 2**32, leaf.shape, np.uint32)
        return np.full(leaf.shape, 0.1 * k**-0.5 if leaf.dtype == jnp.float32 else 1, leaf.dtype)

    w = jax.ShapeDtypeStruct((k, n), jnp.bfloat16)
    return jax.tree.map(fill, jax.eval_shape(lambda w: jaxq.quantize(w, "int4"), w))


def random_model(layers: int, positions: int) -> Any:
    gain = np.ones(WIDTH, jnp.bfloat16)
    layer = {name: random_matrix(*shape) for name, shape in MATRICES.items()}
    layer = jax.device_put(layer | {"attention_norm": gain, "mlp_norm": gain})
    frequencies = 500_000.0 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)
    angles = np.outer(np.arange(positions), frequencies).astype(np.float32)
    params = {
        "layers": [layer] * layers,
        "embed": jax.random.normal(jax.random.key(0), (VOCABULARY, WIDTH), jnp.bfloat16),
        "head": random_matrix(WIDTH, VOCABULARY),
        "norm": gain,
        "rotary": (np.cos(angles), np.sin(angles)),
    }
    return jax.device_put(params, may_alias=False)


def make_run(compiled: Any, case: Case, params: Any, first: Any, layers: int) -> Callable[[], Any]:
    caches = [empty_cache(case) for _ in range(layers)]

    def run() -> jax.Array:
        last, caches[:] = compiled(params, first, caches)
        return last

    return run


def main(args: argparse.Namespace) -> None:
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", flush=True)
    model = None
    if not args.attention:
        model = random_model(args.layers, max(case.context for case in args.cases))
    inputs, compiling = {}, {}
    with ThreadPoolExecutor() as pool:  # Each compiles while the next is traced.
        for case in args.cases:
            inputs[case] = model, np.zeros(case.batch, np.int32)
            if args.attention:
                shapes = ((case.batch, 1, heads, HEAD_DIM) for heads in (KV_HEADS, HEADS))
                inputs[case] = tuple(jnp.ones(shape, jnp.bfloat16) for shape in shapes)
            step = attention_step if args.attention else model_step
            caches = [jax.eval_shape(functools.partial(empty_cache, case))] * args.layers
            jitted = jax.jit(functools.partial(run_steps, step, case), donate_argnums=2)
            compiling[case] = pool.submit(
                jitted.lower(*jax.device_put(inputs[case]), caches).compile
            )

    for case, job in compiling.items():
        run = make_run(job.result(), case, *jax.device_put(inputs[case]), args.layers)
        time = statistics.median(microseconds_per_pass(run) for _ in range(args.rounds))
        time *= PASSES / STEPS
        print(f"{case!s:20}{time / args.layers if args.attention else time:8.1f}", flush=True)
        if args.profile:
            print_kernel_times(run, STEPS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [Case.parse(text) for text in DEFAULT_CASES.split()]
    parser.add_argument("--cases", type=Case.parse, nargs="+", default=cases)
    parser.add_argument("--attention", action="store_true", help="time one layer's attention")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5, help="the median of these is reported")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    main(parser.parse_args())
