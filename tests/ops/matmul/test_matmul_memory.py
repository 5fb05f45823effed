"""The temporary memory of compiled programs. Nothing here runs, so the matrices can be large."""

import jax
import jax.numpy as jnp
import pytest

import jaxq
from oracle import BF16, DTYPES, FORMATS, abstract_qarray

WIDTH = 16384
LAYERS = 16


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def tokens(m, dtype=BF16):
    return jax.ShapeDtypeStruct((m, WIDTH), dtype)


def unrolled(x, layers):
    for qw in layers:
        x = jnp.tanh(x @ qw)
    return x


def looped(x, layers):
    return jax.lax.fori_loop(0, 3, lambda _, x: unrolled(x, layers), x)


def scanned(x, stack):
    return jax.lax.scan(lambda x, qw: (jnp.tanh(x @ qw), None), x, stack)[0]


def gradient_of(model):
    return jax.grad(lambda x, layers: model(x, layers).astype(jnp.float32).sum())


@pytest.mark.parametrize("format", FORMATS)
def test_few_tokens_need_no_large_temporary(format):
    qw = abstract_qarray((WIDTH, WIDTH), format)
    inputs = [tokens(m, dtype) for m in (1, 16) for dtype in DTYPES]
    used = temporary_bytes(lambda inputs, qw: [x @ qw for x in inputs], inputs, qw)
    assert used < qw.nbytes / 16


def test_vmap_does_not_copy_the_weights():
    qw = abstract_qarray((WIDTH, WIDTH))
    assert temporary_bytes(jax.vmap(jaxq.matmul, (0, None)), tokens(16), qw) < qw.nbytes / 16


@pytest.mark.parametrize(
    ("model", "stacked"),
    [
        pytest.param(unrolled, False, id="unrolled"),
        pytest.param(looped, False, id="fori_loop"),
        pytest.param(scanned, True, id="scan"),
        pytest.param(gradient_of(unrolled), False, id="grad-unrolled"),
        pytest.param(gradient_of(scanned), True, id="grad-scan"),
    ],
)
def test_one_float_matrix_is_alive_at_a_time(model, stacked):
    if stacked:
        layers = abstract_qarray((LAYERS, WIDTH, WIDTH))
    else:
        layers = [abstract_qarray((WIDTH, WIDTH))] * LAYERS
    matrix_bytes = WIDTH * WIDTH * (4 if jax.default_backend() == "cpu" else 2)
    with jaxq.use_kernel("dequantize"):
        assert temporary_bytes(model, tokens(256), layers) < 2 * matrix_bytes


@pytest.mark.parametrize("kind", ["matrix", "stack", "experts"])
def test_the_gradient_holds_no_whole_float_matrix(kind):
    k, n = 4096, 128256
    qw = abstract_qarray((k, n) if kind == "matrix" else (2, k, n))
    sizes = jnp.array([3, 5])
    multiply = (lambda x, qw: jaxq.ragged_dot(x, qw, sizes)) if kind == "experts" else jaxq.matmul
    x = jax.ShapeDtypeStruct((8, k), jnp.float32)
    # In bytes a weight, where float32 takes 4. A matrix of a stack is copied, packed.
    assert temporary_bytes(gradient_of(multiply), x, qw) < k * n * (1 if kind == "matrix" else 1.5)


def layers_copied_by_a_scan():
    stack = abstract_qarray((LAYERS, WIDTH, WIDTH))
    return temporary_bytes(scanned, tokens(1), stack) / (stack.nbytes / LAYERS)


@pytest.mark.gpu
def test_scan_reads_the_weights_in_place():
    assert layers_copied_by_a_scan() < 0.1


def test_scan_copies_one_layer_at_most():
    # On a CPU, XLA cannot hand a custom call a slice of a buffer.
    assert layers_copied_by_a_scan() < 1.1
