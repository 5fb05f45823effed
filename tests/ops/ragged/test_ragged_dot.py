"""`ragged_dot`: its results, its arguments, and what it becomes on each platform."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
import ragged_cases
from jaxq._src.array.transform import InputTransform
from jaxq._src.runtime import native
from oracle import BF16, DTYPES, F16, F32, abstract_qarray, float64, normal, random_weights
from ragged_cases import SCHEMES, assert_ragged, check_ragged, groups_of

every_format = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
TARGET = native.target("ragged_dot")


@every_format
def test_against_float64(rng, scheme):
    calls = ragged_cases.awkward_sizes(rng, scheme, (1, 7, 45, 300))
    if scheme.format in ("int4", "ternary", "sub1", "lut4"):  # The others share their routing.
        calls += ragged_cases.every_dtype(rng, scheme, 21)
        calls += ragged_cases.many_experts(rng, scheme)
        calls += ragged_cases.groups_around_the_tiles(rng, scheme)
    check_ragged(calls + ragged_cases.idle_experts_of_nan(rng, scheme))


@every_format
def test_dequantizing_on_request(rng, scheme):
    check_ragged(ragged_cases.awkward_sizes(rng, scheme, (45,)), "dequantize")


@pytest.mark.parametrize("format", ["int4", "sub1", "lut4"])
def test_plain_jax(rng, monkeypatch, format):
    monkeypatch.setattr(native, "usable", lambda platform: False)
    calls = ragged_cases.idle_experts_of_nan(rng, SCHEMES[format], (70,))
    if format == "int4":
        calls += ragged_cases.awkward_sizes(rng, SCHEMES[format])
        calls += ragged_cases.many_experts(rng, SCHEMES[format], (400,))
    check_ragged(calls)


def test_agrees_with_lax(rng):
    weights, x = random_weights(rng, (4, 70, 33)), normal(rng, (20, 70))

    @jax.jit
    def both(sizes):
        dense = weights.dense.astype(F32)
        arguments = sizes, "highest", F32, None, None
        return jaxq.ragged_dot(x, weights.qw, *arguments), jax.lax.ragged_dot(x, dense, *arguments)

    for sizes in ([3, 0, 12, 5], [0, 0, 20, 0], [2, 1, 0, 9]):
        actual, expected = map(float64, both(np.int32(sizes)))
        assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)


def test_sizes_of_any_integer_type(rng):
    weights, x = random_weights(rng, (3, 40, 20)), normal(rng, (300, 40))
    routings = [
        np.int8([127, -128, 127]),
        np.uint8([200, 0, 255]),
        np.uint32([1, 2**32 - 1, 1]),
        np.int64([-(2**32) + 5, 3, 2**32 + 1]),
        np.uint64([2, 2**63, 1]),
    ]
    run = jax.jit(lambda qw, routings: [jaxq.ragged_dot(x, qw, sizes) for sizes in routings])
    with jax.enable_x64():
        results = run(weights.qw, routings)
    concrete = [*routings[-2:], [4, 0, 9]]
    results += [jaxq.ragged_dot(x, weights.qw, sizes) for sizes in concrete]
    for y, sizes in zip(results, routings + concrete, strict=True):
        assert_ragged(y, x, weights.dense, sizes)


def test_other_float_types_and_64_bit_mode(rng):
    weights, sizes = random_weights(rng, (3, 40, 20)), np.int32([2, 0, 5])
    x = normal(rng, (9, 40), jnp.float8_e4m3fn)
    with jax.enable_x64(), jaxq.use_kernel("dequantize"):
        wide = jax.jit(jaxq.ragged_dot)(float64(x), weights.qw, sizes)
    assert wide.dtype == np.float64
    assert_ragged(np.float32(wide), x.astype(F32), weights.dense, sizes)
    y = jaxq.ragged_dot(x, weights.qw, sizes, preferred_element_type=F32)
    assert_ragged(y, x.astype(F32), weights.dense, sizes)


def test_no_rows(rng):
    qw = random_weights(rng, (3, 40, 20)).qw
    y = jaxq.ragged_dot(np.zeros((0, 40), BF16), qw, [0, 2, 0])
    assert (y.shape, y.dtype) == ((0, 20), BF16)


def test_each_expert_has_its_own_input_transform(rng):
    weights, sizes = random_weights(rng, (3, 64, 20)), np.int32([4, 0, 6])
    permutations = np.int32([rng.permutation(64) for _ in range(3)])
    signs = rng.choice([-1, 1], (3, 64)).astype(np.int8)
    qw = dataclasses.replace(weights.qw, transform=InputTransform(permutations, signs, 2))
    rotation = np.kron(np.eye(32), np.array([[1, 1], [1, -1]]) / 2**0.5)
    maps = [np.eye(64)[:, p] * s @ rotation for p, s in zip(permutations, signs, strict=True)]
    dense = np.stack(maps) @ weights.dense
    x, cotangent = normal(rng, (12, 64)), normal(rng, (12, 20))

    @jax.jit
    def run(x, qw):
        y, pull_back = jax.vjp(lambda x: jaxq.ragged_dot(x, qw, sizes), x)
        return y, *pull_back(cotangent)

    y, x_bar = run(x, qw)
    assert_ragged(y, x, dense, sizes)
    assert_ragged(x_bar, cotangent, dense.mT, sizes)


def test_out_sharding(rng):
    weights, x, sizes = random_weights(rng, (2, 40, 20)), normal(rng, (6, 40)), np.int32([2, 4])
    spec = jax.P("rows", None)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        qw = jax.device_get(weights.qw)
        y = jax.jit(functools.partial(jaxq.ragged_dot, out_sharding=spec))(x, qw, sizes)
    assert y.sharding.spec == spec
    assert_ragged(y, x, weights.dense, sizes)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qw": np.ones((3, 40, 20), F32)}, TypeError, "qw must be a QArray"),
        ({"qw": (40, 20)}, ValueError, r"stack \[E, K, N\].*\(40, 20\)"),
        ({"qw": (2, 3, 40, 20)}, ValueError, r"stack \[E, K, N\]"),
        ({"x": np.ones(40, F32)}, ValueError, r"x must have shape \[M, K\]"),
        ({"x": np.ones((2, 5, 40), F32)}, ValueError, "jax.vmap"),
        ({"x": np.ones((5, 20), F32)}, ValueError, "was the weight transposed"),
        ({"x": np.ones((5, 40), np.int8)}, TypeError, "x must have a floating-point dtype"),
        ({"group_sizes": np.ones(3, F32)}, TypeError, "group_sizes must have an integer dtype"),
        ({"group_sizes": np.ones(3, bool)}, TypeError, "group_sizes must have an integer dtype"),
        ({"group_sizes": [2, 3]}, ValueError, r"\(2,\), but 3 experts"),
        ({"group_sizes": "all"}, TypeError, "group_sizes must be an array"),
        ({"group_offset": np.int32([1])}, NotImplementedError, "group_offset must be None"),
        ({"preferred_element_type": np.int32}, TypeError, "preferred_element_type must be"),
        ({"precision": "exact"}, ValueError, "precision must be"),
        ({"precision": jax.lax.DotAlgorithmPreset.F16_F16_F16}, ValueError, "dot algorithm"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": np.ones((5, 40), F32), "qw": (3, 40, 20), "group_sizes": [2, 0, 3]} | change
    if isinstance(qw := arguments.pop("qw"), tuple):
        qw = abstract_qarray(qw)
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda qw: jaxq.ragged_dot(qw=qw, **arguments), qw)


def lower(platform, m, dtype=BF16, **options):
    x, sizes = jax.ShapeDtypeStruct((m, 256), dtype), jax.ShapeDtypeStruct((8,), np.int32)
    multiply = jax.jit(functools.partial(jaxq.ragged_dot, **options))
    traced = multiply.trace(x, abstract_qarray((8, 256, 64)), sizes)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def working_cuda(monkeypatch):
    monkeypatch.setattr(native, "obstacle", lambda platform: None)
    monkeypatch.setattr(native, "usable", lambda platform: True)


@pytest.mark.usefixtures("working_cuda")
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_is_one_custom_call(platform):
    for m, dtype in [(8, BF16), (8, F32), (500, F16)]:
        text = lower(platform, m, dtype)
        assert re.findall(r"custom_call @(\w+)", text) == [TARGET]
        operations = set(re.findall(r"stablehlo\.(\w+)", text))
        assert operations <= {"custom_call", "constant", "broadcast_in_dim"}


@pytest.mark.usefixtures("working_cuda")
def test_workspace_does_not_grow_with_the_experts():
    (size,) = set(re.findall(r"tensor<(\d+)xui8>", lower("cuda", 500, F32)))
    assert int(size) < 2 * 500 * 256 * 4


@pytest.mark.usefixtures("working_cuda")
def test_precision_matters_only_for_float32_on_a_gpu():
    assert TARGET in lower("cuda", 8, BF16, precision="highest")
    assert TARGET in lower("cpu", 8, F32, precision="highest")
    assert TARGET in lower("cuda", 8, F32, precision=jax.lax.Precision.DEFAULT)
    text = lower("cuda", 8, F32, precision=("default", "highest"))
    assert TARGET not in text
    assert "HIGHEST" in text


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tpu_multiplies_a_tile_of_rows_by_one_expert(dtype):
    text = lower("tpu", 512, dtype)
    assert "custom_call" not in text
    (shapes,) = re.findall(r"dot_general.*\(tensor<(\w+)x\w+>, tensor<(\w+)x\w+>\)", text)
    assert shapes == ("64x256", "64x256")


@pytest.mark.parametrize("kernel", ["auto", "dequantize"])
def test_export_with_symbolic_rows(rng, kernel):
    weights = random_weights(rng, (3, 100, 40))
    qw, names = weights.qw, (TARGET, native.target("dequantize"))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 100"), F32)
    multiply = jax.jit(lambda x, sizes: jaxq.ragged_dot(x, qw, sizes))
    sizes = np.int32([1, 140, 30])
    with jaxq.use_kernel(kernel):
        exported = jax.export.export(multiply, disabled_checks=allowed)(any_rows, sizes)
    for m in (2, 200):
        x = normal(rng, (m, 100))
        assert_ragged(exported.call(x, sizes), x, weights.dense, sizes)


def test_the_oracle_cuts_groups_off():
    bounds = [(rows.start, rows.stop) for rows in groups_of([2, -1, 9, 1], 5)]
    assert bounds == [(0, 2), (2, 2), (2, 5), (5, 5), (5, 5)]
