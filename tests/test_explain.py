"""`explain`, and the choice of CUDA kernel behind it."""

import itertools

import jax
import pytest

import jaxq
from jaxq.ops import native
from oracle import BF16, FORMATS, abstract_qarray


def tokens(*batch):
    return jax.ShapeDtypeStruct((*batch, 256), BF16)


@pytest.mark.parametrize("m", [1, 16, 17, 64, 4096])
def test_names_the_kernel_that_runs(m):
    qw = abstract_qarray((256, 64))
    explanation = jaxq.explain(tokens(m), qw)
    program = jax.jit(jaxq.matmul).lower(tokens(m), qw).as_text()
    assert explanation.startswith("dequantize + dot") == ("jaxq_dequantize" in program)
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    assert f" on {platform}, for M={m} and QArray(int4[256, 64], groups of 128): " in explanation
    assert "plain JAX" not in explanation


@pytest.mark.parametrize(
    ("batch", "stack", "m"),
    [((), (), 1), ((2, 3), (), 6), ((3, 5), (3,), 5), ((2, 3, 5), (3,), 10)],
)
def test_counts_the_tokens_of_each_matrix(batch, stack, m):
    assert f"M={m} " in jaxq.explain(tokens(*batch), abstract_qarray((*stack, 256, 64)))


def test_checks_its_arguments():
    with pytest.raises(ValueError, match="x has shape"):
        jaxq.explain(tokens(1), abstract_qarray((100, 64)))
    with pytest.raises(TypeError, match="qw must be a QArray"):
        jaxq.explain(tokens(1), tokens(256))


DEVICES = {
    "A100": (80, 108, 163 * 1024),
    "RTX 4090": (89, 128, 99 * 1024),
    "H100": (90, 132, 227 * 1024),
    "RTX 5090": (90, 170, 99 * 1024),
}


def plan_cuda(**changes):
    usual = {"format": "int4", "x_dtype": "bfloat16", "stack": 1, "m": 1, "n": 4096, "k": 4096}
    usual |= {"group_size": 128, "has_zeros": False, "device": DEVICES["H100"]}
    return native.module("cpu").plan_cuda(**usual | changes)


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_cuda_decodes_up_to_16_tokens_in_one_order_of_summation(device):
    sizes = [1, 100, 4096, 73448, 2**30]
    for format, n, k in itertools.product(FORMATS, sizes, sizes):
        plans = {
            plan_cuda(format=format, m=m, n=n, k=k, stack=stack, device=device)
            for m, stack in itertools.product((1, 8, 9, 16), (1, 1000))
        }
        assert [kernel for kernel, _ in plans] == ["decode"], (format, n, k)
        assert "slices" in plans.pop()[1]
        assert plan_cuda(format=format, m=17, n=n, k=k, device=device)[0] != "decode"


def test_cuda_plan_of_an_unknown_format():
    with pytest.raises(ValueError, match="unknown format int3"):
        plan_cuda(format="int3")
