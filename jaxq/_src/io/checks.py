"""Checks that several layouts share."""

import operator
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxq._src.array.qarray import QArray, check_qarray


def as_size(value: Any, name: str) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if size < 1:
        raise ValueError(f"{name} must be positive, got {size}")
    return size


def check_exportable(qw: QArray, format: str, layout: str) -> None:
    check_qarray(qw)
    if qw.format != format:
        raise ValueError(f"{layout} holds {format} weights, but qw is {qw!r}")
    if qw.transform is not None:
        raise ValueError(f"qw has an input transform, which {layout} cannot hold")


def narrow_scales(scales: np.ndarray, dtype: DTypeLike, may_round: bool, layout: str) -> np.ndarray:
    """Casts to the type that `layout` stores, and raises at a loss that was not allowed."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow: np.ndarray = scales.astype(dtype)
    stored = narrow.astype(np.float32)
    if not np.isfinite(stored).all():
        raise ValueError(f"qw has scales that are NaN or too large for {layout}'s {narrow.dtype}")
    if not may_round and (lost := stored != scales).any():
        raise ValueError(
            f"qw has scales, such as {scales[lost][0]!s}, that {layout}'s {narrow.dtype} cannot "
            "hold exactly; pass round_scales=True to round them"
        )
    return narrow
