"""Checks the arguments of a layer of experts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._src.runtime.checks import as_array, as_float_array

_LARGEST = 2**31 - 1


def as_routing(x: jax.Array, choices: ArrayLike, weights: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The choices become int32. Wider types are clamped, so that they cannot wrap into range."""
    if isinstance(choices, np.ndarray) and choices.dtype.kind in "iu" and choices.itemsize == 8:
        choices = choices.astype(np.int64).clip(-1, _LARGEST).astype(np.int32)
    choices, weights = as_array(choices, "choices"), as_float_array(weights, "weights")
    if not jnp.issubdtype(choices.dtype, jnp.integer):
        raise TypeError(f"choices must have an integer dtype, got {choices.dtype}")
    if choices.ndim == 0 or choices.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"choices has shape {choices.shape}, but x of shape {x.shape} needs "
            f"[{''.join(f'{size}, ' for size in x.shape[:-1])}top]"
        )
    if weights.shape != choices.shape:
        raise ValueError(f"weights has shape {weights.shape}, but choices has {choices.shape}")
    if choices.dtype.itemsize == 8:
        choices = choices.astype(jnp.int64).clip(-1, _LARGEST)
    return choices.astype(jnp.int32), weights


def one_or_two(value: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        return (value,)
    if len(value) != 2:
        raise ValueError(f"{name} must be one stack, or a pair (gate, up); got {len(value)} items")
    return tuple(value)


def check_shapes(
    x: tuple[int, ...], ups: Sequence[tuple[int, ...]], down: tuple[int, ...], interleaved: bool
) -> None:
    if len(down) != 3 or down[0] == 0:
        raise ValueError(f"down must be a stack [E, H, N] of one or more experts, got shape {down}")
    if not x:
        raise ValueError("x must have shape [..., K], but is a scalar")
    experts, inner, _ = down
    needed = experts, x[-1], inner * 2 // len(ups)
    if any(shape != needed for shape in ups):
        raise ValueError(
            f"gate_up has shape {' and '.join(map(str, ups))}, but x of shape {x} and down of "
            f"shape {down} need {needed}{' for each' if len(ups) == 2 else ''}"
        )
    if interleaved and len(ups) == 2:
        raise ValueError("interleaved is for one gate_up matrix, not a pair")
