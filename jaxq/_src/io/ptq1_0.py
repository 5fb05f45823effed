"""GGUF's PTQ1_0: blocks of 128 ternary weights in 26 bytes, and then a float16 scale."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._src.array.codes import to_codes
from jaxq._src.array.qarray import QArray
from jaxq._src.formats import TERNARY
from jaxq._src.formats.layout import PER_CHANNEL, ceil_div, pad_axis
from jaxq._src.formats.ternary import DIGITS_PER_BYTE, join_digits
from jaxq._src.io.checks import as_size, check_exportable, narrow_scales
from jaxq._src.io.gguf.tensor_types import PTQ1_0_ID, block_type

_BLOCK_K, _BLOCK_BYTES, _CODE_BYTES = 128, 28, 26
# A block has three runs of bytes. Digit n of a run's byte m is its weight n * bytes + m.
_RUN_BYTES = (16, 8, 2)


def from_ptq1_0(data: ArrayLike, k: int | None = None) -> QArray:
    """Ternary weights [..., K, N] in groups of 128, without loss.

    Args:
        data: uint8 [..., N, 28 * blocks]: a row of blocks for each channel, as GGUF stores them.
        k: the number of inputs, if the last block holds padding. By default 128 * blocks.
    """
    data = np.asarray(data)
    if data.dtype != np.uint8:
        raise TypeError(f"data must be an array of uint8, got {data.dtype}")
    if data.ndim < 2 or data.size == 0 or data.shape[-1] % _BLOCK_BYTES:
        raise ValueError(
            f"data must have shape [..., N, 28 * blocks] and not be empty, got {data.shape}"
        )
    count = data.shape[-1] // _BLOCK_BYTES
    k = count * _BLOCK_K if k is None else as_size(k, "k")
    if ceil_div(k, _BLOCK_K) != count:
        raise ValueError(f"k={k} needs {ceil_div(k, _BLOCK_K)} blocks a row, but data has {count}")
    shape = *data.shape[:-1], k
    return block_type(PTQ1_0_ID).describe(shape, lambda: data).load()


def to_ptq1_0(qw: QArray, *, round_scales: bool = False) -> np.ndarray:
    """The blocks, uint8 [..., N, 28 * blocks], of ternary weights in groups of 128 or per channel.

    If K is not a multiple of 128, zero weights fill each row's last block. Scales that float16
    cannot hold exactly are refused, unless `round_scales` is set.
    """
    check_exportable(qw, TERNARY.name, "PTQ1_0")
    if qw.group_size not in (_BLOCK_K, PER_CHANNEL):
        raise ValueError(f"PTQ1_0 has one scale for 128 weights, but qw is {qw!r}")
    codes, scales, _ = to_codes(qw)
    halves = narrow_scales(np.asarray(scales).mT, np.dtype("<f2"), round_scales, "PTQ1_0")
    code_bytes = np.asarray(_encode(codes))
    halves = np.broadcast_to(halves, code_bytes.shape[:-1])[..., None].copy()
    blocks = np.concatenate([code_bytes, halves.view(np.uint8)], axis=-1)
    return blocks.reshape(*blocks.shape[:-2], -1)


@jax.jit
def _encode(codes: jax.Array) -> jax.Array:
    """Codes [..., K, N] -> [..., N, blocks, 26]. A block's two spare digits are 0."""
    channels = pad_axis(codes.mT, -1, _BLOCK_K)
    digits = channels.reshape(*channels.shape[:-1], -1, _BLOCK_K) + 1
    digits = pad_axis(digits, -1, DIGITS_PER_BYTE * _CODE_BYTES)
    runs = jnp.split(digits, DIGITS_PER_BYTE * np.cumsum(_RUN_BYTES[:-1]), axis=-1)
    joined = [join_digits(run.reshape(*run.shape[:-1], DIGITS_PER_BYTE, -1), -2) for run in runs]
    return jnp.concatenate(joined, axis=-1).astype(jnp.uint8)
