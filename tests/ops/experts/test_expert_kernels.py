"""`expert_mlp`'s CUDA kernels: the sort, the gate and the sum, with few rows and with many."""

import jax
import pytest

import jaxq
from expert_cases import check_layer, random_call, random_layer, routings
from jaxq._src.runtime import native
from oracle import BF16, F16, F32, Scheme
from ragged_cases import SCHEMES, spoil

pytestmark = pytest.mark.gpu

SIZES = 64, 264, 80, 136
# With two choices each: too few rows to sort, few for each expert, and enough for a GEMM.
every_path = pytest.mark.parametrize("tokens", [1, 7, 40, 700])
GPT_OSS = {"interleaved": True, "clamp": (1.7, 0.9), "bias": BF16}


@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [1, 19])
def test_a_small_call(rng, tokens):
    check_layer(rng, random_layer(rng, (12, 264, 32, 40), bias=BF16), tokens, 3, BF16)


@every_path
@pytest.mark.parametrize(
    "options",
    [
        {"bias": BF16},
        {"apart": True, "gate": "gelu", "bias": F32, "out_dtype": F32},
        {"apart": True, "gate": "gelu_tanh", "schemes": (Scheme("int8", -1), Scheme("nf4", 64))},
        {"schemes": (Scheme("mxfp4", 32),), **GPT_OSS},
    ],
    ids=["halves", "apart", "mixed", "gpt-oss"],
)
def test_every_arrangement(rng, tokens, options):
    check_layer(rng, random_layer(rng, SIZES, **options), tokens, 2, BF16)


@pytest.mark.parametrize("name", [name for name in SCHEMES if name != "sub1"])
def test_every_format(rng, name):
    layer = random_layer(rng, (16, *SIZES[1:]), (SCHEMES[name],))
    for tokens in (2, 100):
        check_layer(rng, layer, tokens, 2, BF16)


@every_path
@pytest.mark.parametrize(("dtype", "activations"), [(F16, None), (F32, None), (F32, "int8")])
def test_other_activations(rng, tokens, dtype, activations):
    layer = random_layer(rng, SIZES, (Scheme(), Scheme("int8", -1)), activations=activations)
    check_layer(rng, layer, tokens, 2, dtype)


@pytest.mark.parametrize(
    ("sizes", "tokens", "top"),
    [
        # A block of the sort takes several rounds. With fewer hidden values, some of so many
        # tokens would cancel to little more than their rounding.
        ((5, 64, 48, 40), 30000, 3),
        ((1100, 24, 8, 40), 300, 11),  # More experts than it has threads.
        ((40, 24, 24, 40), 300, 256),
        ((40, 24, 24, 40), 1, 9),  # Halves that meet inside a tile.
        ((128, 9000, 16, 40), 3, 8),  # A token is more than one vector for each thread.
    ],
    ids=str,
)
def test_sizes_at_the_limits(rng, sizes, tokens, top):
    check_layer(rng, random_layer(rng, sizes), tokens, top, BF16)


@pytest.mark.parametrize("kernel", ["mma", "dp4a"])
def test_the_kernels_of_other_cards(rng, kernel):
    if kernel == "mma" and native.cuda_device()[0] < 75:
        pytest.skip("this card cannot run mma")
    with jaxq.use_kernel(kernel):
        check_layer(rng, random_layer(rng, SIZES, apart=True, bias=BF16), 40, 2, BF16)


@every_path
def test_experts_without_rows_do_not_matter(rng, tokens):
    layer = random_layer(rng, SIZES)
    x, even, weights = random_call(rng, layer, (tokens,), 2, BF16)
    choices = routings(rng, even, SIZES[0])[1]
    idle = set(range(SIZES[0])) - set(choices.ravel().tolist())
    matrices = jax.device_put([spoil(qw, idle) for qw in layer.arrays[0]])
    layer.check(layer.run(x, choices, weights, matrices, layer.biases), x, choices, weights)
