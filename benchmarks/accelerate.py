"""A decode step of a Llama written with jnp.einsum, under `accelerate`, against `jaxq.matmul`.

Both run on the same int4 weights, once layer by layer and once in a scan over stacked weights.
The defaults are Llama-3-8B's sizes.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq

Multiply = Callable[[str, jax.Array, Any], jax.Array]


def with_matmul(equation: str, x: jax.Array, w: Any) -> jax.Array:
    """What a user of `jaxq.matmul` writes in place of each of the model's einsums."""
    y = jaxq.matmul(x.reshape(len(x), -1), w.matrix)
    return y.reshape(len(x), *w.shape[1:]) if equation.endswith("nh") else y


def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)
    return wide.astype(x.dtype) * gain[None]


def rotate(x: jax.Array, position: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = position * 500_000.0 ** (-jnp.arange(half)[None, None] / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def layer(multiply: Multiply, position: jax.Array, x: jax.Array, w: Any, cache: Any) -> Any:
    h = norm(x, w["attention_norm"])
    q, k, v = (multiply("bd,dnh->bnh", h, w[name]) for name in "qkv")
    keys = cache[0].at[:, position].set(rotate(k, position))
    values = cache[1].at[:, position].set(v)
    mask = jnp.arange(keys.shape[1])[None, None, None] <= position
    attended = jax.nn.dot_product_attention(rotate(q, position)[:, None], keys, values, mask=mask)
    x += multiply("bnh,nhd->bd", attended[:, 0], w["out"])
    h = norm(x, w["mlp_norm"])
    h = jax.nn.silu(multiply("bd,df->bf", h, w["gate"])) * multiply("bd,df->bf", h, w["up"])
    return x + multiply("bf,fd->bd", h, w["down"]), (keys, values)


def step(multiply: Multiply, params: Any, tokens: jax.Array, position: Any, caches: Any) -> Any:
    x, block = params["embed"][tokens], functools.partial(layer, multiply, position)
    if isinstance(params["layers"], list):
        caches = list(caches)
        for index, w in enumerate(params["layers"]):
            x, caches[index] = block(x, w, caches[index])
    else:
        x, caches = jax.lax.scan(lambda x, xs: block(x, *xs), x, (params["layers"], caches))
    return multiply("bd,dv->bv", norm(x, params["norm"]), params["head"]), caches


STEPS = {
    "jaxq.matmul": functools.partial(step, with_matmul),
    "accelerate": jaxq.accelerate(functools.partial(step, jnp.einsum)),
}


def decode(one_step: Any, positions: range, params: Any, tokens: Any, caches: Any) -> Any:
    """The tokens that greedy decoding chooses, and their logits."""

    def advance(state: Any, position: jax.Array) -> Any:
        logits, caches = one_step(params, state[0], position, state[1])
        return (logits.argmax(-1), caches), (logits.argmax(-1), logits.max(-1))

    return jax.lax.scan(advance, (tokens, caches), jnp.asarray(positions))[1]


def abstract_model(args: argparse.Namespace) -> tuple[Any, Any, Any]:
    """The packed parameters, the tokens and the caches, with the layers stacked."""
    d, f, head = args.width, args.mlp_width, args.width // args.heads

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    shapes = {
        **dict.fromkeys(("attention_norm", "mlp_norm"), (d,)),
        **dict.fromkeys("kv", (d, args.kv_heads, head)),
        **dict.fromkeys(("gate", "up"), (d, f)),
        "q": (d, args.heads, head),
        "out": (args.heads, head, d),
        "down": (f, d),
    }
    params = {
        "layers": {name: array(args.layers, *shape) for name, shape in shapes.items()},
        "embed": array(args.vocab_size, d),
        "head": array(d, args.vocab_size),
        "norm": array(d),
    }
    tokens = jax.ShapeDtypeStruct((args.batch,), jnp.int32)
    caches = (array(args.layers, args.batch, args.context, args.kv_heads, head),) * 2
    packed = jaxq.pack(functools.partial(step, jnp.einsum), params, tokens, 0, caches)
    return packed, tokens, caches


def fill(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
    """Random codes and plain scales, since a quantizer's search would take most of the run."""
    if leaf.dtype == jnp.uint32:
        return np.random.default_rng(leaf.size).integers(0, 2**32, leaf.shape, np.uint32)
    return np.full(leaf.shape, 0.003 if leaf.dtype == jnp.float32 else 1, leaf.dtype)


def make_models(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `decode`. The layers are alike, but each has its own memory."""
    params, tokens, caches = abstract_model(args)
    stacks = params.pop("layers"), caches
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), stacks)
    params, tokens, one = jax.device_put(jax.tree.map(fill, (params, tokens, one)))
    copies = jax.device_put([one] * args.layers, may_alias=False)
    repeat = functools.partial(jax.lax.broadcast, sizes=[args.layers])
    forms = {
        "layer by layer": map(list, zip(*copies, strict=True)),
        "scan": jax.jit(functools.partial(jax.tree.map, repeat))(one),
    }
    return {name: ({**params, "layers": w}, tokens, caches) for name, (w, caches) in forms.items()}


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
        ("--batch", 1, "rows that are decoded together"),
        ("--context", 256, "tokens that the cache holds at the end"),
        ("--steps", 32, "tokens to decode in a run"),
        ("--runs", 7, "timed runs of each program, in turns; the median is reported"),
    ):
        parser.add_argument(flag, type=int, default=default, help=meaning)
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", flush=True)
    models, positions = make_models(args), range(args.context - args.steps, args.context)
    with ThreadPoolExecutor() as pool:  # Each compiles while the next is traced.
        compiling = {
            (form, name): pool.submit(
                jax.jit(functools.partial(decode, one_step, positions)).lower(*model).compile
            )
            for form, model in models.items()
            for name, one_step in STEPS.items()
        }
    runs = {
        key: functools.partial(done.result(), *models[key[0]]) for key, done in compiling.items()
    }
    logits = {key: np.float32(run()[1]) for key, run in runs.items()}
    times: dict[Any, list[float]] = {key: [] for key in runs}
    for _ in range(args.runs):
        for key, run in runs.items():
            began = time.perf_counter()
            jax.block_until_ready(run())
            times[key].append(1e6 * (time.perf_counter() - began) / args.steps)

    print(f"{'microseconds a step':20}{'jaxq.matmul':>12}{'accelerate':>12}{'ratio':>8}")
    for form in models:
        by_hand, accelerated = (statistics.median(times[form, name]) for name in STEPS)
        print(f"{form:20}{by_hand:12.0f}{accelerated:12.0f}{accelerated / by_hand:8.3f}")
    for form in models:
        first_steps = (logits[form, name][0] for name in STEPS)
        np.testing.assert_allclose(*first_steps, rtol=0.05, equal_nan=False)


if __name__ == "__main__":
    main(parse_arguments())
