"""Random weights, to time and to check the kernels with."""

import numpy as np

from jaxq._src.array.from_codes import from_codes
from jaxq._src.array.qarray import QArray
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import count_groups
from jaxq._src.formats.levels import TABLE_SIZE, LookedUp
from jaxq._src.quantize.rules import Scheme

_SUB1_ZEROS = 0.885  # The share that its dictionary was made for.


def random_weights(rng: np.random.Generator, k: int, n: int, scheme: Scheme) -> QArray:
    """From codes, since the quantizer's search would take longer than the measurement."""
    codec = get_format(scheme.format)
    if isinstance(codec.levels, LookedUp):
        codes = rng.integers(TABLE_SIZE, size=(k, n), dtype=np.int8)
    else:
        limit = min(int(codec.max_code), 127)
        codes = rng.integers(-limit, limit, (k, n), np.int8, endpoint=True).astype(codec.code_dtype)
    if scheme.format == "sub1":
        codes = np.where(codes < 0, -1, 1) * (rng.random((k, n), np.float32) > _SUB1_ZEROS)
    shape = count_groups(k, scheme.group_size), n
    # Powers of two, which every type of scale holds.
    scales = np.exp2(rng.integers(-8, -5, shape), dtype=np.float32)
    zeros = None if scheme.symmetric else rng.uniform(-1, 1, shape).astype(np.float32)
    levels = np.linspace(-1, 1, TABLE_SIZE) if codec.levels.has_own_table else None
    return from_codes(
        codes, scales, scheme.format, zeros, group_size=scheme.group_size, levels=levels
    )
