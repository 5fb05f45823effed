"""QMoE's tensors: `w_comp`, `row_off` and `ter_minmax`. Its rows are jaxq's channels."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._src.array.packing import from_streams
from jaxq._src.array.qarray import QArray
from jaxq._src.array.streams import lows_of
from jaxq._src.formats import sub1
from jaxq._src.io.checks import as_size, check_exportable, narrow_scales
from jaxq._src.io.streams import check_stream, strip_padding


def from_qmoe(w_comp: ArrayLike, row_off: ArrayLike, ter_minmax: ArrayLike, k: int) -> QArray:
    """sub1 weights [K, N], with the stream as it is. A corrupt one is refused.

    Args:
        w_comp: int16 or uint16 [codes].
        row_off: integers [N + 1]. Row r has the codes from `row_off[r]` up to `row_off[r + 1]`.
        ter_minmax: floats [2 * N] or [N, 2]: each row's minimum and maximum.
        k: the number of inputs, which QMoE does not store.
    """
    stream, offsets, levels = map(np.asarray, (w_comp, row_off, ter_minmax))
    if stream.dtype not in (np.int16, np.uint16):
        raise TypeError(f"w_comp must be int16 or uint16, got {stream.dtype}")
    if not jnp.issubdtype(levels.dtype, jnp.floating):
        raise TypeError(f"ter_minmax must have a floating-point dtype, got {levels.dtype}")
    stream, k = stream.view(np.uint16), as_size(k, "k")
    check_stream(stream, offsets, k, "w_comp", "row_off")
    n = len(offsets) - 1
    if levels.shape not in ((2 * n,), (n, 2)):
        raise ValueError(f"ter_minmax has shape {levels.shape}, but {n} rows need {(2 * n,)}")
    with np.errstate(over="ignore"):
        levels = levels.astype(np.float32).reshape(n, 2)
    if not np.isfinite(levels).all():
        raise ValueError("ter_minmax holds NaN or Inf, or values too large for float32")
    return from_streams(
        codes=jnp.array(stream),
        channel_scales=jnp.asarray(levels[:, 1]),
        lows=jnp.asarray(levels[:, 0]),
        starts=jnp.asarray(offsets[:-1].astype(np.int32)),
        k=k,
    )


def to_qmoe(qw: QArray, *, round_scales: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`w_comp` (int16), `row_off` (int32) and `ter_minmax` (bfloat16) of one sub1 matrix.

    Levels that bfloat16 cannot hold exactly are refused, unless `round_scales` is set.
    """
    check_exportable(qw, sub1.SUB1.name, "QMoE")
    if qw.ndim != 2:
        raise ValueError(f"QMoE holds one matrix, but qw is {qw!r}; take one from the stack: qw[i]")
    levels = np.stack([lows_of(qw), qw.channel_scales], axis=-1).reshape(-1)
    levels = narrow_scales(levels, jnp.bfloat16, round_scales, "QMoE")
    stream, offsets = strip_padding(np.asarray(qw.codes), np.asarray(qw.starts), qw.shape[0])
    check_stream(stream, offsets, qw.shape[0], "qw.codes", "qw.starts")
    return stream.view(np.int16), offsets, levels
