"""sub1: QMoE's dictionary code. cc/formats/sub1.h mirrors it.

A matrix is one stream of 16-bit codes. Channel n starts at `starts[n] - starts[0]` and ends once
it has covered K inputs, so any codes may follow it.
"""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats import dictionary
from jaxq._src.formats.layout import PER_CHANNEL, Format, ceil_div
from jaxq._src.formats.levels import Integers

_HIGH = 2  # The symbol of the code 1. That of -1 is 1.

SUB1 = Format("sub1", Integers(-1, 1), PER_CHANNEL, activations=())


@functools.cache
def entries() -> np.ndarray:
    """The dictionary, as uint32 words."""
    try:
        return np.asarray(importlib.import_module("jaxq._cpu").sub1_dictionary())
    except ImportError:
        return np.array(dictionary.sparse_entries(), np.uint32)


def encode(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 [N, K] in -1..1 -> the stream, uint16 [L], and its offsets, int32 [N + 1]."""
    try:
        native = importlib.import_module("jaxq._cpu")
    except ImportError as error:
        raise RuntimeError(
            "packing sub1 needs jaxq's compiled module, which does not load; reinstall jaxq"
        ) from error
    symbols = (codes != 0).view(np.uint8) + (codes > 0)
    stream, offsets = native.encode_sub1(np.ascontiguousarray(symbols))
    return np.asarray(stream), np.asarray(offsets)


def weights(codes: jax.Array, sizes: jax.Array) -> jax.Array:
    """Codes [..., K, N] times the sizes [..., 2, N] of the negative and the positive level."""
    negative, positive = jnp.split(sizes, 2, axis=-2)
    return codes.astype(jnp.float32) * jnp.where(codes < 0, negative, positive)


def lay_out(
    streams: np.ndarray, starts: np.ndarray, k: int, channels: np.ndarray, parts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Streams [S, L] and starts [S, N], anew for the given channels, in parts of one length."""
    spans = [_spans(*matrix, k) for matrix in zip(streams, starts, strict=True)]
    begins, lengths = (np.stack(column)[:, channels] for column in zip(*spans, strict=True))
    by_part = lengths.reshape(len(streams), parts, -1)
    longest = max(by_part.sum(axis=-1).max(), 1)
    moved = by_part.cumsum(axis=-1) - by_part + longest * np.arange(parts)[:, None]
    moved = moved.reshape(lengths.shape)
    padded = np.zeros((len(streams), parts * longest), np.uint16)
    for index, counts in enumerate(lengths):
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        sources, targets = (np.repeat(first[index], counts) + within for first in (begins, moved))
        padded[index, targets] = streams[index, sources]
    return padded, moved.astype(np.int32)


def _spans(stream: np.ndarray, starts: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each channel begins, and how many codes it has without its padding."""
    bounds = np.append(np.clip(starts.astype(np.int64) - starts[0], 0, len(stream)), len(stream))
    covered = np.append(0, (entries()[stream] >> 24).cumsum(dtype=np.int64))
    ends = np.minimum(np.searchsorted(covered, covered[bounds[:-1]] + k), bounds[1:])
    return bounds[:-1], np.maximum(ends - bounds[:-1], 0)


def decode(stream: jax.Array, starts: jax.Array, k: int) -> jax.Array:
    """One matrix's codes, int8 [N, K]."""
    begins = _bounds(starts, len(stream))[:-1]
    words = jnp.asarray(entries())[stream]
    # Not begins[1:]: XLA pads indices that it shards unevenly, and counts the padding too.
    channels = jnp.zeros(len(stream), jnp.int32).at[begins].add(1, mode="drop").cumsum() - 1
    covered = _covered_before(words)  # It may wrap around, which the difference undoes.
    inputs = covered - covered.at[begins[channels]].get(mode="clip")
    return _scatter(words, channels, inputs, (len(starts), k))


def decode_channels(stream: jax.Array, starts: jax.Array, k: int, channels: jax.Array) -> jax.Array:
    """The codes [C, K] of the given channels [C] of one matrix."""
    bounds = _bounds(starts, len(stream))
    longest = min(len(stream), ceil_div(k, 2))
    window = bounds[channels, None] + jnp.arange(longest, dtype=jnp.int32)[None]
    words = jnp.asarray(entries())[stream.at[window].get(mode="clip")]
    words = jnp.where(window < bounds[channels + 1, None], words, 0)
    rows = jnp.arange(channels.shape[0])[:, None]
    return _scatter(words, rows, _covered_before(words), (channels.shape[0], k))


def _bounds(starts: jax.Array, length: int) -> jax.Array:
    """[N + 1], within the stream whatever `starts` holds."""
    offsets = jnp.minimum((starts - starts[0]).view(jnp.uint32), length).astype(jnp.int32)
    return jnp.append(offsets, np.int32(length))


def _covered_before(words: jax.Array) -> jax.Array:
    lengths = words >> 24
    return lengths.cumsum(axis=-1, dtype=jnp.uint32) - lengths


def _scatter(
    words: jax.Array, rows: jax.Array, inputs: jax.Array, shape: tuple[int, int]
) -> jax.Array:
    """Places the non-zeros of entries that start at (rows, inputs), and drops those from K on."""
    k = shape[1]
    fields = jnp.stack([words >> 8 * i for i in range(dictionary.MAX_NONZEROS)], axis=-1)
    symbols = fields >> 5 & 3
    places = jnp.minimum(inputs, k)[..., None] + (fields & 31)
    places = jnp.where(symbols == 0, k, places).astype(jnp.int32)
    codes = jnp.where(symbols == _HIGH, np.int8(1), np.int8(-1))
    return jnp.zeros(shape, jnp.int8).at[rows[..., None], places].set(codes, mode="drop")
