"""`explain`, and the choice of CUDA kernel behind it."""

import itertools
import re

import jax
import pytest

import jaxq
from jaxq._src.runtime import native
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


@pytest.mark.parametrize(
    ("format", "group_size", "has_kernel"),
    [("int4", 32, True), ("int4", 16, False), ("nf4", 64, False)],
)
def test_says_when_no_kernel_takes_the_activations(format, group_size, has_kernel):
    qw = abstract_qarray((256, 64), format, group_size=group_size)
    explanation = jaxq.explain(tokens(1), qw, "int8")
    has_kernel |= jax.default_backend() == "cpu"
    assert "M=1 in int8" in explanation
    assert ("no kernel multiplies these weights by int8" in explanation) != has_kernel
    program = jax.jit(lambda x, qw: jaxq.matmul(x, qw, None, "int8")).lower(tokens(1), qw).as_text()
    assert f'activations = "{"int8" if has_kernel else "float"}"' in program


def test_checks_its_arguments():
    with pytest.raises(ValueError, match="x has shape"):
        jaxq.explain(tokens(1), abstract_qarray((100, 64)))
    with pytest.raises(TypeError, match="qw must be a QArray"):
        jaxq.explain(tokens(1), tokens(256))


# As native.cuda_device describes them.
DEVICES = {
    "P40": (61, 30, 48 * 1024, False),
    "T4": (75, 40, 64 * 1024, False),
    "A100": (80, 108, 163 * 1024, False),
    "RTX 4090": (89, 128, 99 * 1024, False),
    "H100": (90, 132, 227 * 1024, True),
    "RTX 5090": (120, 170, 99 * 1024, False),
}


def plan_cuda(card="H100", **changes):
    """(kernel, reason, workspace per token, workspace for partial sums)."""
    usual = {"format": "int4", "x_dtype": "bfloat16", "activations": "float", "kernel": "auto"}
    usual |= {"stack": 1, "m": 1, "n": 4096, "k": 4096, "group_size": 128, "has_zeros": False}
    return native.module("cpu").plan_cuda(device=DEVICES[card], **usual | changes)


@pytest.mark.parametrize("card", list(DEVICES)[1:])
def test_cuda_decodes_up_to_16_tokens_in_one_order_of_summation(card):
    sizes = [1, 100, 4096, 73448, 2**30]
    for format, n, k in itertools.product(FORMATS, sizes, sizes):
        plans = [
            plan_cuda(card, format=format, m=m, n=n, k=k, stack=stack)
            for m, stack in itertools.product((1, 8, 9, 16), (1, 1000))
        ]
        assert {kernel for kernel, *_ in plans} == {"decode"}, (format, n, k)
        assert len({re.search(r"in (\d+) slices", reason)[1] for _, reason, *_ in plans}) == 1


@pytest.mark.parametrize(
    ("card", "m", "activations", "kernel"),
    [
        ("P40", 1, "float", "dp4a"),
        ("P40", 512, "int8", "dp4a"),
        ("P40", 512, "float", "dequantize"),
        ("T4", 1, "float", "decode"),
        ("T4", 64, "float", "mma"),
        ("T4", 512, "int8", "mma"),
        ("T4", 512, "float", "dequantize"),
        ("A100", 32, "float", "mma"),
        ("A100", 512, "float", "mma"),
        ("A100", 4096, "float", "dequantize"),
        ("A100", 4096, "int8", "mma"),
        ("RTX 4090", 512, "int8", "mma"),
        ("RTX 4090", 512, "float", "mma"),
        ("H100", 17, "float", "wgmma"),
        ("H100", 2**20, "int8", "wgmma"),
        ("H100", 512, "int16", "mma"),
    ],
)
def test_cuda_kernel_of_each_card(card, m, activations, kernel):
    assert plan_cuda(card, format="int8", m=m, activations=activations)[0] == kernel


def test_cuda_splits_k_only_when_tiles_are_few():
    assert "K is split" in plan_cuda(m=64)[1]
    assert "K is split" not in plan_cuda(m=4096)[1]
    assert "K is split" not in plan_cuda(m=64, k=64)[1]


@pytest.mark.parametrize("card", ["H100", "A100"])
def test_cuda_needs_room_for_partial_sums_only_if_it_splits_k(card):
    plans = [plan_cuda(card, m=m, n=n) for m in (17, 100, 700) for n in (16, 4096, 10**5)]
    assert {bool(plan[3]) for plan in plans} == {False, True}
    assert all(("K is split" in reason) == (0 < room < 2**25) for _, reason, _, room in plans)


@pytest.mark.parametrize("card", ["H100", "A100"])
def test_cuda_decodes_a_few_more_tokens_if_the_matrix_is_small(card):
    assert plan_cuda(card, m=32, n=1024, k=1024)[0] == "decode"
    assert plan_cuda(card, m=32, n=8192, k=8192)[0] != "decode"


@pytest.mark.parametrize(("rows", "tokens"), [(128, 16), (2048, 32), (4096, 64), (32768, 128)])
def test_cuda_tiles_of_experts_suit_their_rows(rows, tokens):
    _, reason, _, room = plan_cuda(stack=128, m=rows, k=2048, n=1536, ragged=True)
    assert f"tiles have {tokens} tokens" in reason
    assert room == 0


def test_cuda_needs_a_workspace_only_to_encode_activations():
    assert plan_cuda(m=16)[2] == plan_cuda(m=512)[2] == 0
    assert plan_cuda(m=1, activations="int8")[2] == 0
    assert 4096 < plan_cuda(m=512, activations="int8")[2] < 4400
    assert plan_cuda(m=512, k=4097)[2] > 2 * 4097


@pytest.mark.parametrize(
    ("card", "changes", "message"),
    [
        ("H100", {"format": "int7"}, "unknown format int7"),
        ("H100", {"kernel": "wgmma", "activations": "int16"}, "does not take int16"),
        ("A100", {"kernel": "wgmma"}, "needs a Hopper GPU"),
        ("P40", {"kernel": "mma"}, "needs sm_75"),
    ],
)
def test_cuda_plan_that_cannot_be_made(card, changes, message):
    with pytest.raises(ValueError, match=message):
        plan_cuda(card, **changes)
