"""What `accelerate` fuses, what it must leave apart, and that both keep the meaning."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jaxq
from accelerated import (
    abstract,
    assert_close,
    check,
    fusions,
    in_floats,
    is_packed,
    launches,
    lowered_for_cuda,
    packed_and_float,
)
from jaxq._src.runtime import native
from meshes import AUTO, make_mesh, run
from oracle import BF16, F16, F32, normal

D, F = 64, 96
SHAPES = {"a": (D, F), "b": (D, F), "ab": (D, 2 * F), "o": (D, D), "gain": (D,), "bias": (F,)}


def mean_square(x, axis=-1):
    return jnp.square(x).mean(axis, keepdims=True)


def norm(x, gain):
    wide = x.astype(F32)
    return (wide * lax.rsqrt(mean_square(wide) + 0.1)).astype(x.dtype) * gain[None]


def after_norm(normalize):
    return lambda p, x: normalize(x, p["gain"]) @ p["a"]


def gated(combine):
    return lambda p, x: combine(x @ p["a"], x @ p["b"])


def merged(p, x):
    gate, up = jnp.split(x @ p["ab"] + jnp.tile(p["bias"], 2)[None], 2, -1)
    return up * jax.nn.silu(gate)


def merged_on_an_axis(p, x):
    both = jnp.einsum("td,dsf->stf", x, p["ab"].reshape(D, 2, F))
    return jax.nn.silu(both[1]) * both[0]


def columns(p, x):
    def one(row):
        return jax.nn.gelu(p["a"].T @ row + p["bias"]) * (p["b"].T @ row) + jnp.resize(row, F)

    return jax.vmap(one)(x)


def gate_is_returned(p, x):
    gate = jax.nn.silu(x @ p["a"])
    return gate * (x @ p["b"]), gate


NORM, SILU = ["RMS norm + matmul"], ["2 matmuls + silu gate"]
CASES = {
    "norm": (after_norm(norm), NORM),
    "jitted norm": (after_norm(jax.jit(norm)), NORM),
    "1 + gain": (after_norm(lambda x, g: norm(x, 1 + g)), NORM),
    "norm by division": (after_norm(lambda x, g: g[None] * x / jnp.sqrt(mean_square(x))), NORM),
    "norm without gain": (after_norm(lambda x, _: x * (mean_square(x) + 1) ** -0.5), NORM),
    "norm over tokens": (after_norm(lambda x, _: x * lax.rsqrt(mean_square(x, 0))), []),
    "norm over heads": (after_norm(lambda x, g: norm(x.reshape(-1, 8), g[:8]).reshape(-1, D)), []),
    "norm of another": (after_norm(lambda x, _: x * lax.rsqrt(mean_square(x + 1))), []),
    "sum, not mean": (after_norm(lambda x, _: x * lax.rsqrt((x * x).sum(1, keepdims=True))), []),
    "epsilon outside": (after_norm(lambda x, _: x / (jnp.sqrt(mean_square(x)) + 0.1)), []),
    "gain by token": (after_norm(lambda x, g: x * lax.rsqrt(mean_square(x)) * g[:, None]), []),
    "norm is returned": (lambda p, x: ((h := norm(x, p["gain"])) @ p["a"], h), []),
    "shared": (lambda p, x: [jnp.sin(x @ p[name]) for name in ("a", "o", "ab")], ["3 matmuls"]),
    "four": (lambda p, x: [x @ p[name] for name in ("a", "b", "o", "ab")], ["3 matmuls"]),
    "sliced weights": (lambda p, x: (x @ p["ab"][:, :40], x @ p["ab"][:, 40:]), ["2 matmuls"]),
    "silu": (gated(lambda a, b: jax.nn.silu(a) * b), SILU),
    "silu by hand": (gated(lambda a, b: a * b / (1 + jnp.exp(-b))), SILU),
    "gelu": (gated(lambda a, b: jax.nn.gelu(a, False) * b), ["2 matmuls + gelu gate"]),
    "gelu by tanh": (gated(lambda a, b: jax.nn.gelu(a) * b), ["2 matmuls + gelu_tanh gate"]),
    "quick gelu": (gated(lambda a, b: a * jax.nn.sigmoid(1.702 * a) * b), ["2 matmuls"]),
    "clamped": (gated(lambda a, b: jax.nn.silu(jnp.minimum(a, 1)) * b), ["2 matmuls"]),
    "gate is returned": (gate_is_returned, ["2 matmuls"]),
    "merged": (merged, ["matmul + bias + silu gate"]),
    "merged on an axis": (merged_on_an_axis, ["matmul + silu gate"]),
    "columns": (columns, ["2 matmuls + bias + gelu_tanh gate + residual"]),
    "residual": (lambda p, x: x + (x @ p["o"] + p["gain"][None]), ["matmul + bias + residual"]),
    "bias by token": (lambda p, x: x @ p["o"] + p["gain"][:, None], []),
    "product is returned": (lambda p, x: (y := x @ p["o"], y + x), []),
    "sum of products": (lambda p, x: x @ p["a"] + jnp.sin(x) @ p["b"], ["matmul + residual"]),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(rng, name):
    fn, expected = CASES[name]
    x = normal(rng, (D, D))  # As many tokens as inputs, so that no shape tells the axes apart.
    assert fusions(fn, check(rng, fn, SHAPES, x), x) == expected
    for dtype in (BF16, F16):  # In which a formula's constants are rounded.
        x = x.astype(dtype)
        assert fusions(fn, jaxq.pack(fn, abstract(SHAPES, dtype), x), x) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("name", [name for name, (_, expected) in CASES.items() if expected])
def test_on_the_fused_kernel(rng, name, tokens):
    (fn, _), x = CASES[name], normal(rng, (tokens, D), BF16)
    packed, floats = packed_and_float(rng, fn, SHAPES, x, dtype=BF16)
    expected = in_floats(fn, *jax.tree.map(lambda leaf: leaf.astype(F32), (floats, x)))
    assert_close(jax.jit(jaxq.accelerate(fn))(packed, x), expected, BF16, depth=2)


def test_one_token_does_not_make_a_product_a_bias(rng):
    def fn(p, x):
        a = x @ p["a"]
        return a, x @ p["b"] + a, x @ p["o"] + x

    check(rng, fn, SHAPES, normal(rng, (1, D)))


def test_effects_keep_their_order(rng):
    def fn(p, x):
        ref = jax.new_ref(p["bias"])
        ref[...] += (first := x @ p["a"]).sum(0)
        return first, x @ p["b"] + ref[...][None]

    check(rng, fn, SHAPES, normal(rng, (3, D)))


def test_formats_are_not_mixed():
    def fn(p, x):
        x = norm(x, p["gain"])
        return x @ p["a"], x @ p["o"], x @ p["b"]

    x = abstract((3, D))
    packed = jaxq.pack(fn, abstract(SHAPES), x, rules={"o": "int8"})
    assert fusions(fn, packed, x) == ["RMS norm + 2 matmuls", "RMS norm + matmul"]


LAYER = dict.fromkeys("qkvo", (D, D)) | {"gate": (D, F), "up": (D, F), "down": (F, D)}
LAYER |= {"first": (D,), "second": (D,), "bias": (D,)}


def decoder(p, x, multiply=jnp.matmul):
    h = norm(x, p["first"])
    q, k = jnp.sin(multiply(h, p["q"]) + p["bias"][None]), multiply(h, p["k"])
    x += multiply(q * k * jnp.cos(multiply(h, p["v"])), p["o"])
    h = norm(x, 1 + p["second"])
    return x + multiply(jax.nn.silu(multiply(h, p["gate"])) * multiply(h, p["up"]), p["down"])


def stacked_decoder(p, x, multiply=jnp.matmul):
    return lax.scan(lambda x, p: (decoder(p, x, multiply), None), x, p)[0]


STACK = {name: (2, *shape) for name, shape in LAYER.items()}


def as_qarrays(packed):
    return {name: leaf.matrix if is_packed(leaf) else leaf for name, leaf in packed.items()}


@pytest.fixture
def working_cuda(monkeypatch):
    monkeypatch.setattr(native, "obstacle", lambda platform: None)
    monkeypatch.setattr(native, "usable", lambda platform: True)


@pytest.mark.usefixtures("working_cuda")
def test_a_norm_keeps_its_cast_from_the_launch_before():
    def fn(p, x):
        return norm(x + x @ p["o"], p["gain"]) @ p["a"]

    x = abstract((1, D), BF16)
    text = lowered_for_cuda(jaxq.accelerate(fn), jaxq.pack(fn, abstract(SHAPES, BF16), x), x)
    assert launches(text) == ["fused_matmul"] * 2
    assert "stablehlo.rsqrt" not in text


@pytest.mark.usefixtures("working_cuda")
@pytest.mark.parametrize("tokens", [1, 16, 17, 257])
@pytest.mark.parametrize("multiply", [jnp.matmul, jaxq.matmul], ids=["jnp", "jaxq"])
def test_a_decoder_layer_is_four_launches_and_attention(multiply, tokens):
    x = abstract((tokens, D), BF16)
    packed = as_qarrays(jaxq.pack(decoder, abstract(LAYER, BF16), x))
    fast = jaxq.accelerate(functools.partial(decoder, multiply=multiply))
    text = lowered_for_cuda(fast, packed, x)
    assert not re.search(r"stablehlo\.(?!custom_call).*ui32>", text)  # No weights are copied.
    if tokens > 256:
        assert set(launches(text)) == {"matmul"}
    elif tokens > 16:
        assert launches(text) == ["fused_matmul", "matmul"] * 2
    else:
        assert launches(text) == ["fused_matmul"] * 4
        assert not re.search(r"stablehlo\.(rsqrt|add|exponential|logistic)", text)


def test_jaxqs_own_matmuls_in_a_scan(rng):
    fn, x = functools.partial(stacked_decoder, multiply=jaxq.matmul), normal(rng, (3, D))
    packed, floats = packed_and_float(rng, stacked_decoder, STACK, x)
    assert fusions(fn, as_qarrays(packed), x) == [
        "RMS norm + 3 matmuls + bias",
        "matmul + residual",
        "RMS norm + 2 matmuls + silu gate",
        "matmul + residual",
    ]
    y = jax.jit(jaxq.accelerate(fn))(as_qarrays(packed), x)
    assert_close(y, in_floats(stacked_decoder, floats, x), depth=8)


def test_fused_calls_under_grad_and_vmap(rng):
    def transformed(fn, p, x):
        def loss(gain, x):
            return jnp.square(fn(p | {"first": gain}, x)).sum()

        gains = jnp.stack([p["first"], p["second"]])
        by_gain = jax.vmap(loss, (0, None))(gains, x)
        return (
            jax.grad(loss, (0, 1))(p["first"], x),
            by_gain,
            jax.vmap(fn, (None, 0))(p, x[:, None]),
        )

    x = normal(rng, (3, D))
    packed, floats = packed_and_float(rng, decoder, LAYER, x)
    y = jax.jit(functools.partial(transformed, jaxq.accelerate(decoder)))(packed, x)
    assert_close(y, in_floats(functools.partial(transformed, decoder), floats, x), depth=8)


def test_a_linear_fused_call_can_be_transposed(rng):
    x = normal(rng, (3, D))
    fn, cotangents = gated(lambda a, b: (a, b)), (normal(rng, (3, F)), normal(rng, (3, F)))
    packed, w = packed_and_float(rng, fn, SHAPES, x)
    (found,) = jax.linear_transpose(functools.partial(jaxq.accelerate(fn), packed), x)(cotangents)
    assert_close(found, cotangents[0] @ w["a"].T + cotangents[1] @ w["b"].T)


def test_sharded_weights_are_not_gathered(rng):
    x = normal(rng, (4, D))
    packed, floats = packed_and_float(rng, decoder, LAYER, x)
    specs = {name: P(None, "model") if len(shape) > 1 else P() for name, shape in LAYER.items()}
    expected = in_floats(decoder, floats, x)
    with jax.set_mesh(make_mesh(AUTO)):
        y, collectives = run(jaxq.accelerate(decoder), jaxq.shard(packed, specs), x)
    assert_close(y, expected)
    assert ("all-gather", "u32") not in collectives


def test_quantized_activations_are_fused_with_their_like(rng):
    def fn(p, x):
        return x @ p["a"], x @ p["o"], x @ p["b"]

    x, rules = normal(rng, (3, D)), {"o": {"activations": None}}
    packed, _ = packed_and_float(rng, fn, SHAPES, x, activations="int8", rules=rules)
    assert fusions(fn, packed, x) == ["2 matmuls"]
    for y, name in zip(jax.jit(jaxq.accelerate(fn))(packed, x), "aob", strict=True):
        assert_close(y, jaxq.matmul(x, packed[name].matrix, activations=packed[name].activations))
