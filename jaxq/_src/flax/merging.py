"""Rounds a low-rank update into packed weights."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq._src.array.codes import dequantize, to_codes
from jaxq._src.array.joining import stack
from jaxq._src.array.packing import pack
from jaxq._src.array.qarray import QArray
from jaxq._src.flax.apply import Adapter
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import PER_CHANNEL, TileFormat, pad_axis
from jaxq._src.quantize.rounding import round_weights
from jaxq._src.quantize.rules import Scheme

# Rounding to the nearest code keeps over 90% of a Gaussian update of this many steps, in RMS.
_LARGE_UPDATE = 0.4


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
        a = qw.transform.apply(a.T).T
    update = jnp.matmul(a, b, precision="highest")
    old, codec = dataclasses.replace(qw, transform=None), get_format(scheme.format)
    new = round_weights(dequantize(old) + update, codec, scheme.group_size, scheme.symmetric)
    same_grid = old.format == new.format and old.group_size == new.group_size
    if same_grid and (old.zeros is None) == scheme.symmetric and isinstance(codec, TileFormat):
        new = _keep_small_updates(old, new, update, key)
    return dataclasses.replace(new, transform=qw.transform)


_traced_merge: Callable[..., QArray] = jax.jit(_merge_matrix, static_argnums=2)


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
    gap = jnp.ones_like(codes)
    if jnp.issubdtype(codec.code_dtype, jnp.floating):
        info = jnp.finfo(codec.code_dtype)  # type: ignore[no-untyped-call]
        exponents = jnp.frexp(jnp.maximum(jnp.abs(codes), float(info.smallest_normal)))[1]
        gap = jnp.ldexp(gap, exponents - 1 - info.nmant)
    steps = jnp.where(update == 0, 0, update / (gap * scales[:, None]))
    moves = jnp.floor(steps + jax.random.uniform(key, steps.shape, jnp.float32))
    units = jnp.square(gap * scales[:, None]).sum(axis=1)
    is_small = jnp.square(update).sum(axis=1) <= _LARGE_UPDATE**2 * units
    codes = jnp.where(is_small[:, None], codec.round(codes + gap * moves), new_codes)
    scales, zeros = jax.tree.map(
        lambda kept, found: jnp.where(is_small, kept, found),
        (scales, zeros),
        (new_scales, new_zeros),
    )
    merged: QArray = pack(codes.reshape(-1, n)[:k], scales, zeros, codec, old.group_size)
    return merged
