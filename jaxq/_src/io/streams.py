"""sub1 as files hold it: rows of codes without padding, and a table of N + 1 offsets."""

import numpy as np

from jaxq._src.formats import sub1
from jaxq._src.formats.dictionary import MAX_NONZEROS

_MOST_CODES = 2**31 - 1


def check_stream(
    stream: np.ndarray, offsets: np.ndarray, k: int, stream_name: str, offsets_name: str
) -> None:
    """Raises unless the offsets cut the uint16 stream into rows of exactly `k` inputs."""
    if stream.ndim != 1 or not 0 < stream.size <= _MOST_CODES:
        raise ValueError(
            f"{stream_name} must be a vector of 1 to 2^31 - 1 codes, got shape {stream.shape}"
        )
    _check_offsets(offsets, len(stream), stream_name, offsets_name)
    offsets = offsets.astype(np.int64)
    covered = np.diff(_covered_before(stream)[offsets])
    if (wrong := np.flatnonzero(covered != k + k % 2)).size:
        raise ValueError(
            f"{stream_name} is corrupt, or K is not {k}: the codes of row {wrong[0]} cover "
            f"{covered[wrong[0]]} inputs"
        )
    if k % 2:
        last = sub1.entries()[stream[offsets[1:] - 1]]
        places = np.stack([last >> 8 * i & 31 for i in range(MAX_NONZEROS)])
        if (wrong := np.flatnonzero(places.max(axis=0) == (last >> 24) - 1)).size:
            raise ValueError(
                f"{stream_name} is corrupt, or K is not {k}: row {wrong[0]} has a weight after "
                "its last input"
            )


def strip_padding(stream: np.ndarray, starts: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """A QArray's codes and starts -> only the codes that cover inputs, and their offsets."""
    bounds = np.append(starts.astype(np.int64) - starts[0], len(stream)).clip(0, len(stream))
    begins, covered = bounds[:-1], _covered_before(stream)
    ends = np.minimum(np.searchsorted(covered, covered[begins] + k), bounds[1:])
    counts = np.maximum(ends - begins, 0)
    offsets = np.append(0, counts.cumsum())
    kept = np.arange(offsets[-1]) + np.repeat(begins - offsets[:-1], counts)
    return stream[kept], offsets.astype(np.int32)


def join_streams(codes: np.ndarray, starts: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """A stack's codes and starts -> its streams end to end, and each one's offsets [..., N + 1]."""
    pieces = [strip_padding(codes[i], starts[i], k) for i in np.ndindex(starts.shape[:-1])]
    for stream, offsets in pieces:
        check_stream(stream, offsets, k, "its stream", "its offset table")
    streams, tables = zip(*pieces, strict=True)
    return np.concatenate(streams), np.stack(tables).reshape(*starts.shape[:-1], -1)


def split_streams(joined: np.ndarray, offsets: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `join_streams`, which refuses corrupt streams and offsets."""
    tables = offsets.reshape(-1, offsets.shape[-1])
    lengths = tables[:, -1].astype(np.int64)
    if lengths.min() < 1 or lengths.sum() != len(joined):
        raise ValueError(f"its offset table does not span the {len(joined)} codes of its stream")
    streams = np.split(joined, lengths.cumsum()[:-1])
    for stream, table in zip(streams, tables, strict=True):
        check_stream(stream, table, k, "its stream", "its offset table")
    padded = np.zeros((len(streams), lengths.max()), np.uint16)
    for row, stream in zip(padded, streams, strict=True):
        row[: len(stream)] = stream
    return padded.reshape(*offsets.shape[:-1], -1), offsets[..., :-1].copy()


def _check_offsets(offsets: np.ndarray, length: int, stream_name: str, name: str) -> None:
    if offsets.dtype.kind not in "iu":
        raise TypeError(f"{name} must have an integer dtype, got {offsets.dtype}")
    if offsets.ndim != 1 or len(offsets) < 2:
        raise ValueError(f"{name} must have shape [N + 1] with N >= 1, got {offsets.shape}")
    if offsets[0] != 0 or offsets[-1] != length:
        raise ValueError(
            f"{name} must run from 0 to the {length} codes of {stream_name}, but runs from "
            f"{offsets[0]} to {offsets[-1]}"
        )
    if (wrong := np.flatnonzero(offsets[1:] <= offsets[:-1])).size:
        row = wrong[0]
        raise ValueError(
            f"{name} must increase, but row {row} runs from {offsets[row]} to {offsets[row + 1]}"
        )


def _covered_before(stream: np.ndarray) -> np.ndarray:
    """[L + 1]: how many inputs the codes before each place stand for."""
    return np.append(0, (sub1.entries() >> 24)[stream].cumsum(dtype=np.int64))
