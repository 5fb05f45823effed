"""Packs a function's parameters with known weights, and checks `accelerate` against them."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from jaxq._src.accelerate.kernels import PackedKernel
from oracle import F32, Scheme, float64, normal, random_weights, tolerance


def is_packed(node):
    return isinstance(node, PackedKernel)


def abstract(shapes, dtype=F32):
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, dtype), shapes, is_leaf=lambda n: type(n) is tuple
    )


def packed_and_float(rng, fn, shapes, *args, dtype=F32, **options):
    """What `pack` gives for parameters of these shapes, with the oracle's weights; and the floats.

    Packing abstract parameters spares compiling a quantizer for every shape.
    """
    planned = jaxq.pack(fn, abstract(shapes, dtype), *args, **options)
    leaves, structure = jax.tree.flatten(planned, is_packed)
    pairs = [_draw(rng, leaf) for leaf in leaves]
    return tuple(structure.unflatten(column) for column in zip(*pairs, strict=True))


def _draw(rng, leaf):
    if not is_packed(leaf):
        return (normal(rng, leaf.shape, leaf.dtype),) * 2
    qw, folding = leaf.matrix, leaf.folding
    weights = random_weights(rng, qw.shape, Scheme(qw.format, qw.group_size, qw.zeros is None))
    order = folding.batch + folding.inputs + folding.outputs
    dense = weights.dense.reshape(*leaf.stack_shape, *folding.sizes(order))
    dense = np.moveaxis(dense, range(-len(order), 0), [axis - len(order) for axis in order])
    kernel = PackedKernel(weights.qw, folding, leaf.dtype, leaf.activations)
    return kernel, dense.reshape(leaf.shape).astype(F32)


def assert_close(actual, expected, dtype=F32, depth=4):
    """Within matmul's tolerance, for each of `depth` products in a row."""
    for y, exact in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert y.shape == exact.shape
        error, size = np.linalg.norm(float64(y) - float64(exact)), np.linalg.norm(float64(exact))
        assert 0 < size < np.inf
        assert error <= depth * tolerance(dtype) * size


def in_floats(fn, *args):
    with jax.default_matmul_precision("highest"):
        return jax.jit(fn)(*args)


def check(rng, fn, shapes, *args, **options):
    """Packs, runs and compares with `fn` on the float weights. Returns the packed parameters."""
    packed, floats = packed_and_float(rng, fn, shapes, *args, **options)
    y, expected = jax.jit(jaxq.accelerate(fn))(packed, *args), in_floats(fn, floats, *args)
    assert jax.tree.map(jnp.result_type, y) == jax.tree.map(jnp.result_type, expected)
    assert_close(y, expected)
    return packed


def lowered_for_cuda(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def launches(text):
    return re.findall(r"custom_call @jaxq_(\w+)_v\d", text)


def fusions(fn, packed, *args):
    """What `report` says was fused, without the weights' names."""
    return re.findall(r"^fused: (.*?) \(", jaxq.report(fn, packed, *args), re.MULTILINE)
