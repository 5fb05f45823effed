"""A QArray's input transform: `matmul` applies it and `dequantize` folds it in."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.linalg

import jaxq
from jaxq._src.accelerate.adapters import Adapter
from jaxq._src.accelerate.merging import merge_adapter
from jaxq._src.array.transform import ExtendedTransform, InputTransform
from jaxq._src.io.hugging_face.rotation import rotation_of
from jaxq._src.quantize import rules
from oracle import (
    DTYPES,
    F16,
    F32,
    LOW_BIT_SCHEMES,
    Scheme,
    abstract_qarray,
    assert_product,
    normal,
    random_weights,
    weights_of,
)

K, N = 192, 70


def transformed_weights(rng, permute=True, flip=True, block=64, scheme=None):
    """A QArray with a transform, and the float64 matrix that it stands for."""
    weights = random_weights(rng, (K, N), scheme)
    permutation = rng.permutation(K).astype(np.int32) if permute else None
    signs = rng.choice([-1, 1], K).astype(np.int8) if flip else None
    matrix = np.eye(K)[:, permutation] if permute else np.eye(K)
    matrix = matrix * signs if flip else matrix
    matrix = matrix @ np.kron(np.eye(K // block), scipy.linalg.hadamard(block) / block**0.5)
    qw = dataclasses.replace(weights.qw, transform=InputTransform(permutation, signs, block))
    return qw, matrix @ weights.dense


@pytest.mark.parametrize("steps", [(True, False, 1), (False, True, 32), (True, True, 64)], ids=str)
def test_matmul_and_dequantize(rng, steps):
    qw, dense = transformed_weights(rng, *steps)
    inputs = [normal(rng, (2, 3, K), dtype) for dtype in DTYPES]
    inputs += [normal(rng, K), normal(rng, (0, K))]
    run = jax.jit(lambda inputs, qw: ([x @ qw for x in inputs], jaxq.dequantize(qw)))
    results, dequantized = run(inputs, qw)
    for y, x in zip(results, inputs, strict=True):
        assert_product(y, x, dense)
    assert np.linalg.norm(np.asarray(dequantized) - dense) <= 1e-6 * np.linalg.norm(dense)


@pytest.mark.parametrize("scheme", LOW_BIT_SCHEMES, ids=str)
def test_low_bit_formats(rng, scheme):
    qws, matrices = zip(*(transformed_weights(rng, scheme=scheme) for _ in range(2)), strict=True)
    run = jax.jit(lambda x, qws: (x @ jaxq.stack(qws), jaxq.dequantize(qws[0])))
    x, dense = normal(rng, (4, K)), matrices[0]
    y, dequantized = run(x, qws)
    assert_product(y, x, np.stack(matrices))
    assert np.linalg.norm(np.asarray(dequantized) - dense) <= 1e-6 * np.linalg.norm(dense)


def extended_weights(rng):
    """As `transformed_weights`, with every step of an ExtendedTransform."""
    qw, _ = transformed_weights(rng, block=16, scheme=Scheme("int8", 32))
    first, factors = qw.transform, rng.uniform(0.5, 2, K).astype(F32)
    mixing, order = rotation_of(K).mixing, rng.permutation(K).astype(np.int32)
    matrix = np.diag(factors.astype(float))[:, first.permutation] * first.signs
    matrix = (matrix @ np.kron(mixing, scipy.linalg.hadamard(16)).T / K**0.5)[:, order]
    dense = matrix @ weights_of(dataclasses.replace(qw, transform=None)).dense
    transform = ExtendedTransform(**vars(first), factors=factors, mixing=mixing, reordering=order)
    return dataclasses.replace(qw, transform=transform), dense


def test_an_extended_transform_in_products_files_and_exports(rng, tmp_path):
    pytest.importorskip("flatbuffers")
    qws, matrices = zip(*(extended_weights(rng) for _ in range(2)), strict=True)
    jaxq.save(path := tmp_path / "a.safetensors", jaxq.stack(qws))
    stack, dense = jaxq.load(path), np.stack(matrices)
    inputs, cotangent = [normal(rng, (4, K), dtype) for dtype in DTYPES], normal(rng, (4, N))

    @jax.jit
    def run(inputs, qw):
        x = inputs[0].astype(F32)
        ragged = jaxq.ragged_dot(x, qw, np.array([1, 3]))
        gradient = jax.vjp(lambda x: x @ qw[1], x)[1](cotangent)[0]
        return [x @ qw for x in inputs], ragged, gradient, jaxq.dequantize(qw)

    program = jax.export.export(run, disabled_checks=jaxq.export.disabled_checks())(inputs, stack)
    program = jax.export.deserialize(program.serialize())
    products, ragged, gradient, dequantized = program.call(inputs, stack)
    for y, x in zip(products, inputs, strict=True):
        assert_product(y, x, dense)
    assert_product(ragged[1:], inputs[0][1:].astype(F32), dense[1])
    assert_product(gradient, cotangent, dense[1].T)
    assert np.linalg.norm(np.asarray(dequantized) - dense) <= 1e-6 * np.linalg.norm(dense)


def test_an_update_is_merged_through_an_extended_transform(rng):
    qw, dense = extended_weights(rng)
    a, b = normal(rng, (K, 2)), normal(rng, (2, N)) * dense.std().astype(F32)
    merged = merge_adapter(qw, Adapter(a, b, 1.0), rules.Scheme.create("int8"), jax.random.key(0))
    error = jaxq.dequantize(merged) - dense - a @ b
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(a @ b)


def test_float16_that_would_overflow_once_it_is_rotated(rng):
    weights, x = random_weights(rng, (256, 16), magnitude=1e-3), np.full((2, 256), 6000, F16)
    qw = dataclasses.replace(weights.qw, transform=InputTransform(hadamard_block=256))
    y = x @ qw
    assert y.dtype == F16
    assert_product(y, x, scipy.linalg.hadamard(256) / 16 @ weights.dense)


def test_to_codes_refuses_to_drop_a_transform(rng):
    with pytest.raises(ValueError, match="has an input transform"):
        jaxq.to_codes(transformed_weights(rng)[0])


def test_grad(rng):
    (qw, dense), cotangent = transformed_weights(rng), normal(rng, (5, N))
    grad = jax.jit(jax.grad(lambda x, qw: ((x @ qw) * cotangent).sum()))
    assert_product(grad(normal(rng, (5, K)), qw), cotangent, dense.T)


def test_each_matrix_of_a_stack_has_its_own(rng):
    qws, matrices = zip(*(transformed_weights(rng) for _ in range(3)), strict=True)

    @jax.jit
    def run(x, qws):
        stack = jaxq.stack(qws)
        return x @ stack, jax.vmap(lambda qw: x @ qw)(stack), jax.lax.map(lambda qw: x @ qw, stack)

    x = normal(rng, (4, K))
    for y in run(x, qws):
        assert_product(y, x, np.stack(matrices))


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (InputTransform(permutation=np.arange(K - 1, dtype=np.int32)), ValueError, "permutation"),
        (InputTransform(signs=np.ones(K, F32)), TypeError, "signs must be int8"),
        (InputTransform(hadamard_block=48), ValueError, "hadamard_block"),
        (InputTransform(hadamard_block=128), ValueError, "hadamard_block"),
        (InputTransform(hadamard_block=0), ValueError, "hadamard_block"),
    ],
)
def test_bad_transforms(transform, error, message):
    qw = dataclasses.replace(abstract_qarray((K, N)), transform=transform)
    with pytest.raises(error, match=rf"qw\.transform\.{message}"):
        jax.eval_shape(jaxq.matmul, np.ones(K, F32), qw)
