"""The plans for real cards, and for machines with several kinds. None of this needs a GPU."""

import itertools
import re
from types import SimpleNamespace

import jax
import pytest

import jaxq
from jaxq._src.ops.matmul.plan import DEQUANTIZE, plan_matmul
from jaxq._src.runtime import native
from oracle import ACTIVATIONS, BF16, FORMATS, FP4_FORMATS, WITHOUT_ZEROS, abstract_qarray

KB = 1024
# As native.cuda_card describes them. sm_86 and sm_87 run the code for sm_80.
CARDS = {
    "P40": (61, 30, 48 * KB, False),
    "V100": (70, 80, 96 * KB, False),
    "T4": (75, 40, 64 * KB, False),
    "RTX 2060": (75, 30, 64 * KB, False),
    "RTX 2080 Ti": (75, 68, 64 * KB, False),
    "A100": (80, 108, 163 * KB, False),
    "Jetson AGX Orin": (80, 16, 163 * KB, False),
    "RTX 3060": (80, 28, 99 * KB, False),
    "RTX 3090": (80, 82, 99 * KB, False),
    "RTX 4060": (89, 24, 99 * KB, False),
    "L4": (89, 58, 99 * KB, False),
    "RTX 4090": (89, 128, 99 * KB, False),
    "H100 PCIe": (90, 114, 227 * KB, True),
    "H100": (90, 132, 227 * KB, True),
    "B200": (100, 148, 227 * KB, False),
    "RTX 5060": (120, 30, 99 * KB, False),
    "RTX 5090": (120, 170, 99 * KB, False),
    "RTX PRO 6000": (120, 188, 99 * KB, False),
}
SHAPES = [(100, 24), (2048, 768), (4096, 4096), (4096, 28672), (14336, 4096)]  # (K, N)

every_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


def schemes():
    """Each format with its smallest and its largest stages."""
    for format in FORMATS:
        largest = 32 if format in FP4_FORMATS else -1
        yield {"format": format, "group_size": largest, "has_zeros": False}
        for group_size in (16, 32):
            yield {
                "format": format,
                "group_size": group_size,
                "has_zeros": format not in WITHOUT_ZEROS,
            }


def calls():
    for scheme in schemes():
        kinds = [("float", "bfloat16"), ("float", "float32")]
        if scheme["group_size"] != 16:
            kinds += [(activations, "bfloat16") for activations in ACTIVATIONS[scheme["format"]]]
        for (activations, dtype), (k, n) in itertools.product(kinds, SHAPES):
            yield scheme | {"activations": activations, "x_dtype": dtype, "k": k, "n": n}


def fits(resources, card):
    threads, most_threads, shared_bytes, cluster = resources
    architecture, _, most_shared_bytes, _ = card
    return (
        0 < threads <= most_threads <= 1024
        and shared_bytes <= most_shared_bytes
        and cluster <= (8 if architecture >= 90 else 1)
    )


@every_card
def test_every_matmul_fits(card):
    sizes = [{"m": m, "stack": 1} for m in (1, 2, 16, 33, 500)]
    sizes += [{"m": m, "stack": 64, "ragged": True} for m in (8, 300, 5000)]
    for call, size in itertools.product(calls(), sizes):
        resources = native.module("cpu").cuda_resources(device=card, kernel="auto", **call, **size)
        assert fits(resources, card), (call, size, resources)


@pytest.mark.parametrize("name", [name for name, card in CARDS.items() if card[0] >= 80])
def test_every_fused_matmul_fits(name):
    forms = [{"m": m, "parts": 2, "gated": True} for m in (1, 2, 16)]
    forms += [{"m": m, "parts": 3, "gated": False} for m in (1, 16, 200)]
    for scheme, (k, n), form in itertools.product(schemes(), SHAPES, forms):
        resources = native.module("cpu").fused_cuda_resources(
            device=CARDS[name], k=k, n=n, **scheme, **form
        )
        assert fits(resources, CARDS[name]), (scheme, k, n, form, resources)


def test_attention_over_a_cache_fits_every_card_that_runs_it():
    least = min(shared for architecture, _, shared, _ in CARDS.values() if architecture >= 80)
    needs = native.module("cpu").cached_attention_shared_bytes
    for dim, size, rows in itertools.product((64, 128, 256), (1, 2), (1, 16, 17, 1000)):
        assert needs(dim=dim, element_bytes=size, rows=rows) <= least


@pytest.mark.parametrize("name", ["T4", "A100", "RTX 4060", "RTX 4090", "RTX 5090"])
def test_shared_memory_never_changes_the_order_of_summation(name):
    """More tokens take more of it, but must give each token the same bits."""
    for call in calls():
        plans = [
            native.module("cpu").plan_cuda(device=CARDS[name], kernel="auto", stack=1, m=m, **call)
            for m in (1, 3, 16)
        ]
        assert len({re.search(r"in (\d+) slices", plan[1])[1] for plan in plans}) == 1, call


@pytest.mark.parametrize(
    ("name", "in_fp8"), [("A100", False), ("L4", True), ("B200", False), ("RTX 5090", True)]
)
def test_fp8_products_only_where_mma_has_them(name, in_fp8):
    planner, card = native.module("cpu"), CARDS[name]
    call = {"format": "fp8", "x_dtype": "bfloat16", "activations": "fp8", "group_size": -1}
    call |= {"stack": 1, "m": 512, "n": 4096, "k": 4096, "has_zeros": False}
    kernel, _, bytes_per_token, _ = planner.plan_cuda(device=card, kernel="auto", **call)
    assert (kernel, bytes_per_token // 4096) == ("mma", 1 if in_fp8 else 2)
    fp8, f16 = (
        planner.plan_attention(keys=4096, head_dim=128, pv=pv, kernel="auto", device=card)
        for pv in ("fp8", "f16")
    )
    assert (fp8 != f16) == in_fp8


@pytest.fixture
def machine(monkeypatch):
    """Pretends that the machine has the named cards. Returns their devices."""

    def install(*names):
        devices = [SimpleNamespace(card=CARDS[name]) for name in names]
        monkeypatch.setattr(native, "cuda_devices", lambda: devices)
        monkeypatch.setattr(native, "cuda_card", lambda device: device.card)
        monkeypatch.setattr(native, "cuda_device", lambda: devices[0].card)
        monkeypatch.setattr(native, "obstacle", lambda platform: None)
        monkeypatch.setattr(native, "usable", lambda platform: True)
        return devices

    return install


def plan(m, kernel="auto", **options):
    return plan_matmul("cuda", m, BF16, abstract_qarray((4096, 4096)), "float", kernel, **options)


def lowered_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("names", [("H100", "T4"), ("T4", "H100"), ("RTX 4060", "A100")], ids=str)
@pytest.mark.parametrize("m", [8, 100])
def test_the_workspace_serves_every_kind_of_card(machine, names, m):
    alone = [machine(name) and plan(m) for name in names]
    machine(*names)
    assert plan(m).workspace_bytes == max(own.workspace_bytes for own in alone)
    assert [plan(m, card=CARDS[name]).reason for name in names] == [own.reason for own in alone]


def test_weights_are_unpacked_only_if_that_suits_every_card(machine):
    machine("A100", "T4")
    assert plan(4096).kernel == DEQUANTIZE
    machine("T4", "H100")
    assert [plan(4096, card=CARDS[name]).kernel for name in ("T4", "H100")] == ["mma", "wgmma"]
    assert plan(4096).workspace_bytes >= 4096 * 4096 * 2  # The T4 takes x in float16.


def test_a_forced_kernel_needs_only_one_card_that_has_it(machine):
    machine("A100", "H100")
    assert plan(100, "wgmma").kernel == "wgmma"
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        plan(100, "wgmma", card=CARDS["A100"])
    machine("A100", "T4")
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        plan(100, "wgmma")


def test_attention_has_room_for_the_card_that_needs_the_most(machine):
    q = jax.ShapeDtypeStruct((1, 512, 2, 64), BF16)

    def workspace(*names):
        machine(*names)
        text = lowered_for_cuda(lambda q: jaxq.dot_product_attention(q, q, q), q)
        return int(re.search(r"tensor<(\d+)xui8>", text)[1])

    assert workspace("H100") < workspace("A100") == workspace("H100", "A100")


@pytest.mark.parametrize(("name", "type"), [("T4", "f16"), ("A100", "bf16")])
def test_unpacked_weights_have_a_type_that_the_tensor_cores_take(machine, name, type):
    machine(name)
    x, qw = jax.ShapeDtypeStruct((4096, 256), BF16), abstract_qarray((256, 64))
    assert f"tensor<64x256x{type}>" in lowered_for_cuda(lambda x, qw: x @ qw, x, qw)
