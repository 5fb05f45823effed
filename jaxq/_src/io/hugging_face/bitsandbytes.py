"""bitsandbytes: NF4 and FP4 in blocks of the flattened matrix, and int8 by channel."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL, ceil_div
from jaxq._src.formats.levels import NORMAL_FLOAT, TABLE_SIZE
from jaxq._src.io.codes import Codes
from jaxq._src.io.columns import columns, nibbles_high_first
from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, Layers, finite, part_of, read_scales
from jaxq._src.io.hugging_face.settings import Settings, choice, refuse_unknown
from jaxq._src.io.json_file import parse_object
from jaxq._src.io.repack import Quantized, Reader

_STATE, _TYPES = ".quant_state.bitsandbytes__", ("nf4", "fp4")
_STATE_KEYS = (
    "quant_type",
    "blocksize",
    "shape",
    "nested_blocksize",
    "nested_dtype",
    "nested_offset",
)
# Each layer's own state repeats these.
_KEYS = (
    *("load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit"),
    *("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage"),
)


def bitsandbytes_layers(shards: Shards, settings: Settings) -> Layers:
    refuse_unknown(settings, _KEYS)
    choice(settings, "bnb_4bit_quant_type", _TYPES, "fp4")
    names, describe = unlabelled_bitsandbytes_layers(shards)
    return list(dict.fromkeys(names + shards.weights_of(np.int8, np.uint8))), describe


def unlabelled_bitsandbytes_layers(shards: Shards) -> Layers:
    states = {name.partition(_STATE)[0]: name for name in shards.tensors if _STATE in name}

    def describe(name: str) -> Layer:
        if name in states:
            return _four_bits(shards, name, states[name])
        if name in shards.tensors and shards.tensors[name].dtype == np.uint8:
            raise ValueError(f"'{printable(name + _STATE)}nf4' or '...__fp4' is missing")
        return _eight_bits(shards, name)

    return list(dict.fromkeys([*states, *shards.weights_with("SCB")])), describe


def _eight_bits(shards: Shards, name: str) -> Layer:
    peaks, order = part_of(name, "SCB"), part_of(name, "weight_format")
    n, k = shards.expect(name, np.int8, (None, None)).shape
    shards.expect(peaks, jnp.floating, (n,))
    if order in shards.tensors and shards.read_bytes(order).any():
        raise ValueError(f"'{printable(order)}' is not 0, and jaxq reads only rows in order")

    def open() -> Reader:
        rows, scales = shards.read(name).view(np.uint8), read_scales(shards, peaks) / 127
        return lambda _, channels: Codes(columns(rows[channels]), scales[None, channels])

    weights = Quantized("bitsandbytes int8", (k, n), "int8", PER_CHANNEL, open)
    return Layer(weights, (name, peaks, order))


def _four_bits(shards: Shards, name: str, state_name: str) -> Layer:
    try:
        state = parse_object(shards.read_bytes(state_name).tobytes())
        refuse_unknown(state, _STATE_KEYS)
        kind, size = choice(state, "quant_type", _TYPES), _size(state.get("blocksize"), "blocksize")
        if not isinstance(shape := state.get("shape"), list) or len(shape) != 2:
            raise ValueError(f"shape must be [N, K], got {printable(shape)}")
        n, k = (_size(length, "shape") for length in shape)
    except ValueError as error:
        raise ValueError(f"'{printable(state_name)}': {error}") from None
    # Its bytes may be labelled as any type, and then be padded to a whole number of those.
    info = shards.expect(name, (jnp.integer, jnp.floating), (None, 1), (None,), (1, None))
    if not 0 <= info.nbytes - ceil_div(n * k, 2) < info.dtype.itemsize:
        raise ValueError(f"it has {info.nbytes} bytes, which do not fit its shape, {[n, k]}")
    open_scales, scale_parts = _block_scales(shards, name, state, ceil_div(n * k, size))
    shards.expect(table := f"{name}.quant_map", jnp.floating, (TABLE_SIZE,))
    levels = shards.read(table).astype(np.float32)
    if not 0.5 <= np.abs(levels).max() <= 128:
        raise ValueError(f"'{printable(table)}' must hold levels whose largest is about 1")
    # Blocks cross rows unless their size divides K. Runs of this length lie within both.
    block = math.gcd(k, size)

    def open() -> Reader:
        data, scales_at = shards.read_bytes(name), open_scales()

        def read(_: int, channels: slice) -> Codes:
            first, width = channels.start * k, channels.stop - channels.start
            run = data[first // 2 : ceil_div(channels.stop * k, 2)]
            if k % 2:
                codes = nibbles_high_first(run[:, None])[: width * k].reshape(width, k).T
            else:
                codes = nibbles_high_first(columns(run.reshape(width, -1)))
            starts = np.arange(0, k, block)[:, None] + k * np.arange(width) + first
            return Codes(codes, scales_at(starts // size))

        return read

    is_nf4 = np.allclose(levels, NORMAL_FLOAT.values, rtol=0, atol=1e-6)
    format, own = ("nf4", None) if is_nf4 else ("lut4", levels)
    weights = Quantized(f"bitsandbytes {kind}", (k, n), format, block, open, own)
    return Layer(weights, (name, state_name, table, *scale_parts))


def _block_scales(
    shards: Shards, name: str, state: Settings, count: int
) -> tuple[Callable[[], Callable[[np.ndarray], np.ndarray]], tuple[str, ...]]:
    """A function that opens the scales for look-up by block, and the tensors that they are in."""
    peaks, outer, table = (f"{name}.{p}" for p in ("absmax", "nested_absmax", "nested_quant_map"))
    if "nested_blocksize" not in state:
        shards.expect(peaks, jnp.floating, (count,))

        def open_plain() -> Callable[[np.ndarray], np.ndarray]:
            scales = shards.read(peaks)
            return lambda blocks: finite(scales[blocks].astype(np.float32), peaks)

        return open_plain, (peaks,)

    size, offset = _size(state["nested_blocksize"], "nested_blocksize"), state.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) < 1e38:
        raise ValueError(f"nested_offset must be a finite number, got {printable(offset)}")
    shards.expect(peaks, np.uint8, (count,))
    shards.expect(outer, jnp.floating, (ceil_div(count, size),))
    shards.expect(table, jnp.floating, (256,))

    def open_nested() -> Callable[[np.ndarray], np.ndarray]:
        codes, levels, scales = (
            shards.read(peaks),
            *(read_scales(shards, n) for n in (table, outer)),
        )
        return lambda blocks: levels[codes[blocks]] * scales[blocks // size] + np.float32(offset)

    return open_nested, (peaks, outer, table)


def _size(value: object, name: str) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError(f"{name} must be a positive integer, got {printable(value)}")
    return value
