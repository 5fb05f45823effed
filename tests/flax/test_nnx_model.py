"""`quantize_model`: rules, sharing, transforms and the table. Most models here are abstract."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxq.nnx import Packed, quantize_model, set_weights
from oracle import abstract_qarray

WIDTH = 32


def host_init(key, shape, dtype):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)


def linear(kind=nnx.Linear, **options):
    return kind(WIDTH, WIDTH, kernel_init=host_init, rngs=nnx.Rngs(0), **options)


def embed():
    return nnx.Embed(WIDTH, WIDTH, rngs=nnx.Rngs(0))


def abstract(**builders):
    return nnx.eval_shape(lambda: nnx.Dict({name: build() for name, build in builders.items()}))


def schemes(model):
    return {
        "/".join(map(str, path[:-1])): str(weights.scheme)
        for path, weights in nnx.to_flat_state(nnx.state(model, Packed))
    }


class WithHelper(nnx.Linear):
    def twice(self, x):
        return self(self(x))


@pytest.fixture
def model():
    def blocks():
        return nnx.List(nnx.Dict(up=linear(), down=linear()) for _ in range(2))

    return abstract(embed=embed, layers=blocks, lm_head=linear)


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(8, WIDTH)).astype(np.float32)


def test_rules_inherit_the_activations_or_change_them(model):
    rules = {
        "layers/0/down": "int8",
        "layers/0/up": {"activations": None},
        "layers/1/down": {"format": "fp8", "activations": "fp8"},
        "layers/1/up": {"group_size": 32},
    }
    assert schemes(quantize_model(model, "int4", activations="int8", rules=rules)) == {
        "embed": "int8",
        "layers/0/down": "int8, int8 activations",
        "layers/0/up": "int4/128",
        "layers/1/down": "fp8, fp8 activations",
        "layers/1/up": "int4/32, int8 activations",
        "lm_head": "int4/128, int8 activations",
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"embeddings": "fp8"}, "fp8"),
        ({"rules": {"embed": "int8"}}, "int8"),
        ({"rules": {"*": "fp8"}}, "fp8"),
        ({"embeddings": {"activations": "fp8"}}, "fp8, fp8 activations"),
        ({"rules": {"embed": {"activations": "fp8"}}}, "fp8, fp8 activations"),
    ],
)
def test_a_tied_head_takes_activations_only_from_its_own_rule(model, options, expected):
    assert schemes(quantize_model(model, "fp8", activations="fp8", **options))["embed"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "int16"}, "^activations='int16' cannot be used with int4 weights"),
        ({"activations": "fp8", "rules": {"lm_head": "int8"}}, r"rules\['lm_head'\]: .* int8 w"),
        ({"rules": {"lm_head": {"activations": "int16"}}}, r"rules\['lm_head'\]: .*valid pairs"),
        ({"embeddings": {"format": "int8", "activations": "fp8"}}, "embeddings: .*valid pairs"),
        ({"format": "fp8", "symmetric": False}, "symmetric must be True for fp8"),
    ],
)
def test_invalid_schemes_are_refused_before_any_work(model, monkeypatch, options, message):
    monkeypatch.delattr("jaxq._src.flax.nnx.convert.pack_kernel_quietly")
    with pytest.raises(ValueError, match=message):
        quantize_model(model, **{"format": "int4"} | options)


def test_first_matching_rule_wins(model):
    rules = {
        "layers/0/down": {"format": "int8", "group_size": 64},
        "*/down": "int8",
        "layers/1/*": {"symmetric": False},
        "*/lm_head": None,
    }
    assert schemes(quantize_model(model, "int4", group_size=32, rules=rules)) == {
        "embed": "int8",
        "layers/0/down": "int8/64",
        "layers/0/up": "int4/32",
        "layers/1/down": "int8",
        "layers/1/up": "int4/32 with zeros",
    }


@pytest.mark.parametrize(
    ("format", "options", "expected"),
    [
        ("int8", {}, "int8/32"),
        ("int4", {"embeddings": None}, None),
        ("int4", {"embeddings": "int4"}, "int4/32"),
        ("int4", {"embeddings": None, "rules": {"embed": "int8"}}, "int8"),
    ],
)
def test_embeddings(model, format, options, expected):
    small = quantize_model(model, format, group_size=32, **options)
    assert schemes(small).get("embed") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 48}, "group_size must be"),
        ({"embeddings": "int7"}, "embeddings: format must be"),
        ({"rules": {"lm_head": "int7"}}, r"rules\['lm_head'\]: format must be"),
        ({"rules": {"lm_head": {"groups": 32}}}, "keys among format, group_size, symmetric"),
        ({"rules": {"lm_haed": None}}, r"matches no .* \['lm_head'"),
        ({"rules": {"down": None}}, r"did you mean '\*/down'"),
        ({"rules": ["lm_head"]}, "rules must map"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantize_model(model, "int4", **options)


def test_nothing_to_quantize(x):
    with pytest.raises(TypeError, match=r"must be an nnx\.Module, got dict"):
        quantize_model({"kernel": x}, "int4")
    with pytest.warns(UserWarning, match="has no Linear"):
        quantize_model(nnx.Dropout(0.5), "int4")


def test_nan_names_the_layer():
    model = nnx.Sequential(linear(), linear())
    model.layers[1].kernel.set_value(np.full((WIDTH, WIDTH), np.nan, np.float32))
    with pytest.raises(ValueError, match="kernel of layer 'layers/1' holds NaN"):
        quantize_model(model, "int4")


def test_original_is_untouched_and_arrays_are_not_copied():
    model = nnx.Sequential(linear(), linear())
    before = nnx.graphdef(model)
    small = quantize_model(model, "int4", rules={"layers/1": None})
    assert nnx.graphdef(model) == before
    assert small.layers[1].kernel.get_value() is model.layers[1].kernel.get_value()
    small.layers[0].bias[...] += 1
    assert not np.asarray(model.layers[0].bias[...]).any()


def test_layer_that_flax_cannot_copy_is_refused():
    model = nnx.Dict(layers=[])
    model.layers.append(linear())
    with pytest.raises(ValueError, match="'layers/0' is in a static attribute"):
        quantize_model(model, "int4")


def test_shared_layers_stay_shared_in_any_container():
    model = abstract(first=linear)
    model.nested = nnx.data({"pair": (model.first, [model.first])})
    model.first.owner = model
    small = quantize_model(model, "int4", rules={"nested/pair/1/0": "int8"})
    assert small.first is small.nested["pair"][0] is small.nested["pair"][1][0]
    assert small.first.owner is small
    assert schemes(small) == {"first": "int8"}


def test_shared_kernels_stay_one_copy():
    def head():
        return nnx.Einsum("td,vd->tv", (WIDTH, WIDTH), rngs=nnx.Rngs(0))

    model = abstract(a=linear, b=linear, embed=embed, head=head)
    model.b.kernel, model.head.kernel = model.a.kernel, model.embed.embedding
    small = quantize_model(model, "int4", rules={"b": "int8"})
    assert small.a.kernel is small.b.kernel
    assert small.head.kernel is small.embed.embedding
    assert schemes(small) == {"a": "int8", "embed": "int8"}
    apart = quantize_model(model, "int4", rules={"a": "int4", "b": "int8", "head": None})
    assert schemes(apart) == {"a": "int4/128", "b": "int8"}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: linear(nnx.LoRALinear, lora_rank=2), "LoRALinear overrides __call__"),
        (lambda: linear(dot_general=lambda *args, **kwargs: 0), "custom dot_general"),
        (lambda: linear(promote_dtype=lambda args, dtype: args), "custom promote_dtype"),
        (lambda: linear(param_dtype=jnp.complex64), "kernel is complex64"),
        (lambda: nnx.WeightNorm(linear(), rngs=nnx.Rngs(0)), "a norm rewrites"),
    ],
)
def test_layers_with_another_meaning_stay_float(build, reason):
    model = abstract(odd=build, plain=linear)
    with pytest.warns(UserWarning, match=f"odd.*{reason}"):
        assert list(schemes(quantize_model(model, "int4"))) == ["plain"]
    quantize_model(model, "int4", rules={"odd*": None})


def test_subclass_keeps_its_methods(x):
    small = quantize_model(linear(WithHelper), "int4")
    assert isinstance(small, WithHelper)
    assert isinstance(small.kernel, Packed)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(small)).twice(x), small(small(x)))


def test_quantizing_again_packs_only_what_is_left(model):
    partly = quantize_model(model, "int4", rules={"lm_head": None})
    assert schemes(quantize_model(partly, "int4")) == schemes(quantize_model(model, "int4"))
    with pytest.warns(UserWarning, match=r"layers/0/down \(already int4/128\)"):
        mixed = quantize_model(partly, "int8")
    assert schemes(mixed) == schemes(partly) | {"lm_head": "int8"}


def test_under_jit_and_eval_shape(x):
    model = linear()
    small = quantize_model(model, "int4")
    traced = nnx.jit(lambda model: quantize_model(model, "int4"))(model)
    np.testing.assert_array_equal(traced(x), small(x))
    blank = nnx.eval_shape(lambda: quantize_model(linear(), "int4"))
    restored = nnx.merge(nnx.graphdef(blank), nnx.state(small))
    np.testing.assert_array_equal(restored(x), small(x))


def test_scan_over_stacked_layers(x):
    def build(kernel):
        options = {"use_bias": False, "kernel_init": lambda *_: kernel}
        return nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0), **options)

    model = nnx.vmap(build)(host_init(None, (3, WIDTH, WIDTH), jnp.float32))
    small = quantize_model(model, "int4")
    assert small.kernel.shape == (3, WIDTH, WIDTH)
    run = nnx.scan(lambda x, layer: (layer(x), layer(x)), out_axes=(nnx.Carry, 0))
    outputs = np.asarray(run(x, small)[1], np.float64)
    expected = np.stack([x, *outputs[:-1]]) @ np.asarray(small.kernel.dequantize(), np.float64)
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 1e-3
    assert np.linalg.norm(outputs - expected) <= tolerance * np.linalg.norm(expected)
    with pytest.raises(ValueError, match=r"stack of shape \(3,\); call it in nnx\.scan"):
        small(x)


def test_set_weights_checks_what_it_is_given(model):
    qw = abstract_qarray((WIDTH, WIDTH), "int8")
    for layer in (model.embed, model.lm_head, model.lm_head):
        set_weights(layer, qw, activations="int8")
    assert schemes(model) == dict.fromkeys(["embed", "lm_head"], "int8, int8 activations")
    with pytest.raises(ValueError, match=r"\(32, 8\), but this layer needs \(32, 32\)"):
        set_weights(model.lm_head, abstract_qarray((WIDTH, 8)))
    with pytest.raises(ValueError, match="cannot be used with int8 weights"):
        set_weights(model.lm_head, qw, activations="fp8")
    with pytest.raises(TypeError, match="got List"):
        set_weights(model.layers, qw)


def test_table(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    gate = nnx.Einsum("td,d->td", (WIDTH,), kernel_init=host_init, rngs=nnx.Rngs(0))
    model = nnx.Dict({"[red]a": linear(), "b": linear(), "gate": gate})
    model.b.kernel = model["[red]a"].kernel
    small = quantize_model(model, "int4", verbose=True)
    exact = np.asarray(model.b.kernel[...])
    error = np.linalg.norm(np.asarray(small.b.kernel.dequantize()) - exact) / np.linalg.norm(exact)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"[red]a 32x32 int4/128 4.1 kB 1.2 kB {error:.2%}" in rows
    assert "b 32x32 shared with [red]a" in rows
    assert "gate 32 float: not a matmul 128 bytes 128 bytes" in rows
    assert "total 4.5 kB 1.6 kB" in rows


def test_table_of_an_abstract_model(model, capsys):
    quantize_model(model, "int4", verbose=True)
    assert "lm_head" in capsys.readouterr().out


def test_flax_is_optional(tmp_path):
    script = "import sys, jaxq; assert 'flax' not in sys.modules; sys.modules['flax'] = None"
    command = [sys.executable, "-c", script + "; import jaxq.nnx"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert "`flax` extra" in result.stderr.splitlines()[-1]
