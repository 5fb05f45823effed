"""`use_kernel` and JAXQ_KERNEL."""

import os
import subprocess
import sys

import jax
import pytest

import jaxq
from jaxq._src.runtime import native
from oracle import BF16, SUB1, abstract_qarray, random_weights

X = jax.ShapeDtypeStruct((20, 256), BF16)


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(native, "obstacle", lambda platform: None)
    monkeypatch.setattr(native, "usable", lambda platform: True)
    monkeypatch.setattr(native, "cuda_device", lambda: (90, 132, 227 * 1024, True))


def lower(platform, activations=None, qw=None):
    multiply = jax.jit(lambda x, qw: jaxq.matmul(x, qw, activations=activations))
    traced = multiply.trace(X, qw or abstract_qarray((256, 64), "int8"))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_jitted_function_follows_the_context():
    multiply, qw = jax.jit(jaxq.matmul), abstract_qarray((256, 64))

    def dequantizes():
        program = multiply.lower(X, qw).as_text()
        assert jaxq.explain(X, qw).startswith("dequantize") == ("jaxq_dequantize" in program)
        return "jaxq_dequantize" in program

    assert not dequantizes()
    with jaxq.use_kernel("dequantize"):
        assert dequantizes()
        with jaxq.use_kernel("auto"):
            assert not dequantizes()
        assert dequantizes()
    assert not dequantizes()


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("kernel", ["auto", "decode", "wgmma", "mma", "dp4a"])
def test_the_name_reaches_the_handler_and_other_platforms_still_lower(kernel):
    with jaxq.use_kernel(kernel):
        assert f'kernel = "{kernel}"' in lower("cuda")
        assert "jaxq_matmul_v" in lower("cpu")
        assert "dot_general" in lower("tpu")


@pytest.mark.usefixtures("h100")
def test_a_kernel_that_cannot_serve_the_call():
    with jaxq.use_kernel("wgmma"), pytest.raises(ValueError, match="int16"):
        lower("cuda", "int16")


@pytest.mark.usefixtures("h100")
def test_gather_is_for_sub1_and_sub1_has_no_tile_kernel(rng):
    qw = random_weights(rng, (256, 64), SUB1).qw
    with jaxq.use_kernel("gather"):
        assert 'kernel = "gather"' in lower("cuda", qw=qw)
        with pytest.raises(ValueError, match="only sub1"):
            lower("cuda")
    with jaxq.use_kernel("mma"), pytest.raises(ValueError, match="sub1 takes only"):
        lower("cuda", qw=qw)


@pytest.mark.parametrize("name", ["fast", "", None])
def test_unknown_names(name):
    with pytest.raises(ValueError, match="one of 'auto', 'decode', 'wgmma', 'mma', 'dp4a', 'gat"):
        jaxq.use_kernel(name)


@pytest.mark.parametrize(
    ("name", "output"),
    [("dequantize", "dequantize + dot on"), ("fast", "JAXQ_KERNEL must be one of")],
)
def test_the_environment_sets_the_default(name, output):
    program = (
        "import jax, jaxq, numpy; w = numpy.ones((4, 4), 'f');"
        "print(jaxq.explain(w, jax.eval_shape(lambda w: jaxq.quantize(w, 'int8'), w)))"
    )
    environment = os.environ | {"JAXQ_KERNEL": name, "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-P", "-c", program],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert output in result.stdout + result.stderr
