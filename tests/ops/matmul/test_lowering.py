"""What `matmul` becomes on each platform, and when the kernels cannot be used."""

import functools
import re
from types import SimpleNamespace

import jax
import pytest

import jaxq
import jaxq.export
from code_products import FLOAT_ONLY_SCHEMES
from jaxq._src.runtime import native
from jaxq._src.runtime.native import LAYOUT_VERSION
from oracle import (
    BF16,
    DTYPES,
    F16,
    F32,
    FEW_SCHEMES,
    LOW_BIT_SCHEMES,
    MANY_TOKENS,
    SUB1,
    Call,
    Scheme,
    abstract_qarray,
    assert_product,
    check_calls,
    normal,
    random_weights,
)

MATMUL, DEQUANTIZE = (f"jaxq_{name}_v{LAYOUT_VERSION}" for name in ("matmul", "dequantize"))


def lower(platforms, m, dtype=BF16, activations=None):
    x, bias = jax.ShapeDtypeStruct((m, 256), dtype), jax.ShapeDtypeStruct((64,), dtype)
    # A new function each time, so that JAX does not answer from its cache.
    multiply = functools.partial(jaxq.matmul, activations=activations)
    traced = jax.jit(multiply).trace(x, abstract_qarray((256, 64)), bias)
    return traced.lower(lowering_platforms=platforms).as_text()


def custom_calls(text):
    return re.findall(r"custom_call @(\w+)", text)


@pytest.fixture
def load_errors(monkeypatch):
    """Why each platform's module did not load, for a test to change."""
    errors = dict(native._LOAD_ERRORS)
    monkeypatch.setattr(native, "_LOAD_ERRORS", errors)
    caches = [native.obstacle, native.usable]
    for cache in caches:
        cache.cache_clear()
    yield errors
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def working_cuda(monkeypatch):
    """Lowering runs no kernel, so it can be tested with a build that has none for CUDA."""
    monkeypatch.setattr(native, "obstacle", lambda platform: None)
    monkeypatch.setattr(native, "usable", lambda platform: True)


@pytest.mark.usefixtures("working_cuda")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_few_tokens_are_one_custom_call(platform, dtype):
    text = lower((platform,), 16, dtype)
    assert custom_calls(text) == [MATMUL]
    operations = set(re.findall(r"stablehlo\.(\w+)", text))
    assert operations <= {"custom_call", "constant", "broadcast_in_dim"}


@pytest.mark.usefixtures("working_cuda")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activations", [None, "int8", "fp8"])
def test_many_tokens_on_cuda_are_one_custom_call(dtype, activations):
    text = lower(("cuda",), 17, dtype, activations)
    assert custom_calls(text) == [MATMUL]
    assert "dot_general" not in text


@pytest.mark.usefixtures("working_cuda")
@pytest.mark.parametrize(("architecture", "three_passes"), [(75, False), (80, True)])
def test_float32_dots_use_bfloat16_only_where_the_card_has_it(
    monkeypatch, architecture, three_passes
):
    monkeypatch.setattr(native, "cuda_device", lambda: (architecture, 40, 64 * 1024, False))
    with jaxq.use_kernel("dequantize"):
        assert ("num_primitive_operations = 3" in lower(("cuda",), 17, F32)) == three_passes


@pytest.mark.usefixtures("working_cuda")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_dequantizing_on_request(platform, dtype):
    with jaxq.use_kernel("dequantize"):
        text = lower((platform,), 1, dtype)
    assert custom_calls(text) == [DEQUANTIZE]
    assert "dot_general" in text


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activations", [None, "int8", "fp8"])
def test_tpu_takes_plain_jax_without_a_warning(dtype, activations):
    text = lower(("tpu",), 1, dtype, activations)
    assert custom_calls(text) == []
    assert "dot_general" in text


@pytest.mark.usefixtures("working_cuda")
def test_sub1_on_each_platform(rng):
    qw = random_weights(rng, (256, 64), SUB1).qw

    def lower_sub1(platform, m):
        traced = jax.jit(lambda x, qw: x @ qw).trace(jax.ShapeDtypeStruct((m, 256), F16), qw)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert custom_calls(lower_sub1("tpu", 1)) == []
    assert custom_calls(lower_sub1("cuda", 16)) == [MATMUL]
    assert re.search(rf"@{DEQUANTIZE}.* -> tensor<64x256xf32>", lower_sub1("cuda", 4096))


@pytest.mark.usefixtures("working_cuda")
def test_one_program_for_three_platforms():
    text = lower(("cpu", "cuda", "tpu"), 1)
    assert custom_calls(text) == [MATMUL, MATMUL]
    assert "dot_general" in text


@pytest.mark.parametrize("activations", [None, "int8"])
def test_export_with_a_symbolic_batch(rng, activations):
    weights = random_weights(rng, (100, 40))
    qw = weights.qw
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in (MATMUL, DEQUANTIZE)]
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 100"), BF16)
    multiply = jax.jit(lambda x: jaxq.matmul(x, qw, activations=activations))
    exported = jax.export.export(multiply, disabled_checks=allowed)(any_batch)
    for m in (2, MANY_TOKENS):
        x = normal(rng, (m, 100), BF16)
        assert Call(x, weights, activations=activations).mismatch(exported.call(x)) is None


@pytest.mark.usefixtures("working_cuda")
@pytest.mark.parametrize("scheme", FLOAT_ONLY_SCHEMES, ids=str)
def test_the_other_formats_are_one_custom_call_too(rng, scheme):
    qw = random_weights(rng, (256, 64), scheme).qw
    for m in (1, 300):
        traced = jax.jit(lambda x, qw: x @ qw).trace(jax.ShapeDtypeStruct((m, 256), BF16), qw)
        assert custom_calls(traced.lower(lowering_platforms=("cuda",)).as_text()) == [MATMUL]


def test_an_exported_program_takes_tables_and_byte_scales(rng):
    schemes = Scheme("lut4", 16), Scheme("nf4"), Scheme("nvfp4", 16)
    matrices = [random_weights(rng, (100, 40), scheme) for scheme in schemes]
    qws, x = [weights.qw for weights in matrices], normal(rng, (3, 100))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 100"), F32)
    multiply = jax.jit(lambda x, qws: [jaxq.matmul(x, qw, activations="int8") for qw in qws])
    export = jax.export.export(multiply, disabled_checks=jaxq.export.disabled_checks())
    loaded = jax.export.deserialize(export(any_batch, qws).serialize())
    for y, weights in zip(loaded.call(x, qws), matrices, strict=True):
        assert Call(x, weights, activations="int8").mismatch(y) is None


@pytest.mark.parametrize(
    "scheme",
    [
        *FEW_SCHEMES[1:3],
        *LOW_BIT_SCHEMES,
        Scheme("int5", 16, False),
        Scheme("lut4"),
        Scheme("mxfp4"),
    ],
    ids=str,
)
def test_fallback_is_right_and_warns_once(rng, load_errors, scheme):
    load_errors.update(cpu="a cause and its cure", cuda="a cause and its cure")
    weights, bias = random_weights(rng, (2, 150, 70), scheme), normal(rng, 70)
    calls = [Call(normal(rng, (2, 4, 150), dtype), weights, bias) for dtype in DTYPES]
    if scheme != SUB1:
        calls.insert(0, calls[0]._replace(activations="int8"))
    cotangent = normal(rng, (2, 4, 70))
    grad = jax.jit(jax.grad(lambda x, qw: ((x @ qw) * cotangent).sum()))

    with pytest.warns(RuntimeWarning, match="plain JAX.*a cause and its cure") as caught:
        check_calls(calls)
    assert len(caught) == 1
    assert_product(grad(calls[-1].x, weights.qw), cotangent, weights.dense.mT)
    assert jaxq.explain(calls[0].x, weights.qw).startswith("plain JAX")


def test_gpu_that_cannot_load_the_kernels(load_errors, monkeypatch):
    device = SimpleNamespace(local_hardware_id=0, device_kind="Tesla T4", compute_capability="7.5")

    def refuse(ordinal):
        raise RuntimeError("no kernel image")

    module = SimpleNamespace(describe_device=refuse, ARCHITECTURES="sm_80", CUDA_VERSION="13.0")
    load_errors["cuda"] = None
    monkeypatch.setattr(native, "cuda_devices", lambda: [device])
    monkeypatch.setattr(native, "module", lambda platform: module)
    with pytest.warns(RuntimeWarning, match="T4.*no kernel image.*sm_80.*JAXQ_CUDA_ARCHITECTURES"):
        assert custom_calls(lower(("cuda",), 1)) == []


def test_handlers_newer_than_jaxlib_are_not_registered(monkeypatch):
    registered = []
    monkeypatch.setattr(native, "_running_ffi_version", lambda: (0, 1))
    monkeypatch.setattr(
        jax.ffi, "register_ffi_target", lambda name, *_, **__: registered.append(name)
    )
    assert "Upgrade jax" in native._register("cpu")
    assert registered == []
