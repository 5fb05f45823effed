"""Rounds a low-rank update into packed weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxq._src.accelerate.adapters import Adapter
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.array.codes import dequantize, to_codes
from jaxq._src.array.joining import stack
from jaxq._src.array.packing import pack
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import shard, sharding_of
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import PER_CHANNEL, TileFormat, pad_axis
from jaxq._src.formats.scales import E4M3_SCALES
from jaxq._src.quantize.pieces import Rounding
from jaxq._src.quantize.rounding import round_weights
from jaxq._src.quantize.rules import Rule, Scheme, parse_rule
from jaxq._src.quantize.search import divide
from jaxq._src.runtime.checks import is_finite_float32, require
from jaxq._src.runtime.meshes import constrain

# Rounding to the nearest code keeps over 90% of a Gaussian update of this many steps, in RMS.
_LARGE_UPDATE = 0.4


def merge_into(
    kernel: PackedKernel, adapter: Adapter, format: Rule, key: jax.Array, name: str
) -> PackedKernel:
    """In the kernel's own format, unless `format` gives another. `name` is for errors."""
    scheme = parse_rule(format, kernel.scheme, "format") or kernel.scheme
    for factor in (adapter.a, adapter.b):
        require(factor, is_finite_float32, f"the adapter of {name} holds NaN or Inf")
    operands: Any = kernel.matrix, adapter.a, adapter.b
    if (sharding := sharding_of(kernel.matrix)) is not None:
        whole = NamedSharding(sharding.mesh, jax.P())
        operands = jax.tree.map(lambda leaf: constrain(leaf, whole), operands)
    qw, a, b = operands
    qw = merge_adapter(qw, adapter._replace(a=a, b=b), scheme, key)
    if sharding is not None:
        qw = shard(qw, sharding)
    return dataclasses.replace(kernel, matrix=qw, activations=scheme.activations)


def merge_adapter(qw: QArray, adapter: Adapter, scheme: Scheme, key: jax.Array) -> QArray:
    """`dequantize(qw)` plus the update, in `scheme`. It keeps any input transform."""
    if qw.ndim > 2:  # One float matrix at a time.
        merged = []
        for i, one_key in enumerate(jax.random.split(key, qw.shape[0])):
            one, a, b = jax.tree.map(lambda leaf, i=i: leaf[i], (qw, adapter.a, adapter.b))
            merged.append(merge_adapter(one, Adapter(a, b, adapter.scale), scheme, one_key))
        return stack(merged)
    # sub1 cannot be packed under jit.
    merge = _traced_merge if isinstance(get_format(scheme.format), TileFormat) else _merge_matrix
    return merge(qw, adapter, scheme, key)


def _merge_matrix(qw: QArray, adapter: Adapter, scheme: Scheme, key: jax.Array) -> QArray:
    a, b = adapter.a.astype(jnp.float32), adapter.scale * adapter.b.astype(jnp.float32)
    if qw.transform is not None:
        a = qw.transform.dual().apply(a.T).T
    update = jnp.matmul(a, b, precision="highest")
    old, codec = dataclasses.replace(qw, transform=None), get_format(scheme.format)
    old_scheme = old.format, old.group_size, old.zeros is None
    same_grid = old_scheme == (scheme.format, scheme.group_size, scheme.symmetric)
    if same_grid and isinstance(codec, TileFormat):
        new = _on_same_levels(old, codec, update, key)
    else:
        new = round_weights(dequantize(old) + update, codec, scheme.group_size, scheme.symmetric)
    return dataclasses.replace(new, transform=qw.transform)


_traced_merge: Callable[..., QArray] = jax.jit(_merge_matrix, static_argnums=2)


def _on_same_levels(old: QArray, codec: TileFormat, update: jax.Array, key: jax.Array) -> QArray:
    """Old and new groups are mixed, so they must share lut4's table and nvfp4's float scale."""
    factors = jnp.ones_like(old.channel_scales)
    if codec.scale_type is E4M3_SCALES:
        factors = jnp.frexp(old.channel_scales)[0]
        factors = jnp.where(factors == 0, 1, factors)
    old = dataclasses.replace(old, channel_scales=old.channel_scales / factors)
    update /= factors[None]
    rounding = Rounding(codec, old.group_size, old.zeros is None)
    new = rounding.on_device(dequantize(old) + update, old.levels)
    merged = _keep_small_updates(old, new, update, key)
    return dataclasses.replace(merged, channel_scales=merged.channel_scales * factors)


def _keep_small_updates(old: QArray, new: QArray, update: jax.Array, key: jax.Array) -> QArray:
    """`new`, but for the groups whose update is so small that the nearest codes would lose it.

    Those keep their scale, and each code moves with a probability that makes it right on average.
    """
    (k, n), codec = old.shape, old.codec
    length = k if old.group_size == PER_CHANNEL else old.group_size
    (codes, scales, zeros), (new_codes, new_scales, new_zeros) = to_codes(old), to_codes(new)
    codes, new_codes, update = (
        pad_axis(values.astype(jnp.float32), 0, length).reshape(-1, length, n)
        for values in (codes, new_codes, update)
    )
    aims = codes + divide(update, scales[:, None])
    below, above = codec.levels.around(aims, old.levels)
    chances = jax.random.uniform(key, aims.shape, jnp.float32)
    moved = jnp.where(chances * (above - below) < aims - below, above, below)
    units = jnp.square(_step_at(codes, old) * scales[:, None]).sum(axis=1)
    is_small = jnp.square(update).sum(axis=1) <= _LARGE_UPDATE**2 * units
    codes = jnp.where(is_small[:, None], moved, new_codes)
    scales, zeros = jax.tree.map(
        lambda kept, found: jnp.where(is_small, kept, found),
        (scales, zeros),
        (new_scales, new_zeros),
    )
    codes = codes.reshape(-1, n)[:k]
    merged: QArray = pack(codes, scales, zeros, codec, old.group_size, old.levels)
    return merged


def _step_at(codes: jax.Array, qw: QArray) -> jax.Array:
    """The distance to the next level up, or from the highest, to the next one down."""
    around = qw.codec.levels.around
    _, above = around(codes, qw.levels)
    below, _ = around(codes - 2.0**-10 * jnp.abs(codes), qw.levels)
    return jnp.where(above > codes, above - codes, codes - below)
