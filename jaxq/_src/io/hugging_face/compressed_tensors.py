"""compressed-tensors, which llmcompressor writes: integers, fp8 and FP4, also in one model."""

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.codes import Codes
from jaxq._src.io.columns import bytes_of, centre, columns, stream
from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.compressed_schemes import Scheme, read_schemes
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import (
    Layer,
    Layers,
    in_order_of,
    layer_name,
    part_of,
    scale_columns,
)
from jaxq._src.io.hugging_face.scaled import FLOAT8, Scaled
from jaxq._src.io.hugging_face.settings import Settings
from jaxq._src.io.repack import Quantized, Reader, integer_format


def compressed_layers(shards: Shards, settings: Settings) -> Layers:
    schemes = read_schemes(settings)
    names = shards.weights_with("weight_packed") + shards.weights_of(*FLOAT8, np.int8)
    return names, lambda name: _describe(shards, name, schemes)


def _describe(shards: Shards, name: str, schemes: list[Scheme]) -> Layer:
    packed, shape, g_idx = (f"{name}_{part}" for part in ("packed", "shape", "g_idx"))
    codes = packed if packed in shards.tensors else name
    kinds = (np.int32, np.uint8) if codes == packed else (np.int8, *FLOAT8)
    info = shards.expect(codes, kinds, (None, None))
    n, k = info.shape
    if info.dtype == np.int32:
        shards.expect(shape, np.integer, (2,))
        n, k = shards.read(shape).tolist()
        _, width = shards.expect(packed, np.int32, (n, None)).shape
        schemes = [s for s in schemes if not s.is_float and width in s.packed_widths(k)]
    elif info.dtype == np.int8:
        schemes = [s for s in schemes if not s.is_float]
    else:
        bits = 4 if codes == packed else 8
        k, schemes = k * 8 // bits, [s for s in schemes if s.is_float and s.bits == bits]
    scheme = _only_match(shards, name, schemes, n, k, is_packed=codes == packed)
    describe = _floats if scheme.is_float else _integers
    layer = describe(shards, name, codes, scheme, n, k).with_parts(shape, f"{name}_zero_point")
    if g_idx in shards.tensors and (shards.read(g_idx) == -1).any():  # Unused.
        return layer.with_parts(g_idx)
    return in_order_of(layer, shards, g_idx)


def _only_match(
    shards: Shards, name: str, schemes: list[Scheme], n: int, k: int, is_packed: bool
) -> Scheme:
    """Shapes choose the scheme first: `targets` may name classes that only the model knows."""
    scales = f"{name}_scale"
    stored = shards.expect(scales, (jnp.floating, np.uint8), (), (1,), (None, None)).shape
    schemes = [s for s in schemes if s.scales_shape(n, k) == (stored if stored[1:] else (1, 1))]
    if not schemes:
        raise ValueError(
            f"its shapes, with {list(stored)} for '{printable(scales)}', fit none of the "
            "config_groups in config.json"
        )
    layer = layer_name(name)
    schemes = [s for s in schemes if any(target.match(layer) for target in s.targets)] or schemes
    if is_packed and len({scheme.bits for scheme in schemes}) > 1:
        raise ValueError("its shapes fit several config_groups, with different num_bits")
    if len({scheme.spans(n, k) for scheme in schemes}) > 1:
        raise ValueError("its shapes fit several config_groups, with different groups or blocks")
    return max(schemes, key=lambda scheme: (scheme.bits, scheme.symmetric))


def _floats(shards: Shards, name: str, codes: str, scheme: Scheme, n: int, k: int) -> Layer:
    scales, zeros = f"{name}_scale", f"{name}_zero_point"
    if zeros in shards.tensors and shards.read(zeros).astype(np.float32).any():
        raise ValueError(f"'{printable(zeros)}' is not 0, which a float format cannot hold")
    element = "fp8"
    if scheme.bits == 4:
        dtype = shards.tensors[scales].dtype
        is_e4m3 = dtype == jnp.float8_e4m3fn or (dtype == np.uint8 and scheme.has_global_scale)
        element = "nvfp4" if is_e4m3 else "mxfp4"
    factor = part_of(name, "weight_global_scale") if scheme.has_global_scale else None
    spans = scheme.channels, scheme.block
    return Scaled(codes, scales, element, spans, factor, np.reciprocal).describe(shards)


def _integers(shards: Shards, name: str, codes: str, scheme: Scheme, n: int, k: int) -> Layer:
    scales, points, grid = f"{name}_scale", f"{name}_zero_point", scheme.scales_shape(n, k)
    stored_shape = shards.expect(scales, jnp.floating, (), (1,), grid).shape
    is_packed, has_zeros = codes != name, points in shards.tensors
    zeros_packed = has_zeros and is_packed and shards.tensors[points].dtype == np.int32
    if zeros_packed:
        widths = scheme.packed_widths(grid[0])
        shards.expect(points, np.int32, *((width, grid[1]) for width in widths))
    elif has_zeros or not scheme.symmetric:
        shards.expect(points, np.int8, stored_shape)

    def open() -> Reader:
        rows, sizes = shards.read_bytes(codes).reshape(n, -1), shards.read(scales).reshape(grid)
        zeros = shards.read(points) if has_zeros else None
        if zeros is not None:
            zeros = _unpack(bytes_of(zeros), scheme, grid[0]) if zeros_packed else zeros
            zeros = None if scheme.symmetric and not zeros.any() else zeros.reshape(grid)

        def read(_: int, channels: slice) -> Codes:
            own = np.arange(channels.start, channels.stop) // scheme.spans(n, k)[0]
            data = columns(rows[channels])
            return Codes(
                _unpack(data, scheme, k) if is_packed else _in_range(data.view(np.int8), scheme),
                scale_columns(sizes[own], scales),
                None if zeros is None else zeros[own].T,
            )

        return read

    stored, format = (
        f"{'packed ' if is_packed else ''}int{scheme.bits}",
        integer_format(scheme.bits),
    )
    return Layer(Quantized(stored, (k, n), format, scheme.block, open), (codes, scales))


def _unpack(data: np.ndarray, scheme: Scheme, count: int) -> np.ndarray:
    """The bytes of a column of words for each channel -> int8 [count, n]."""
    bits, n = scheme.bits, data.shape[1]
    if len(data) == 4 * scheme.packed_widths(count)[0]:
        return centre(stream(data, bits, count), bits)
    words = data.reshape(-1, 4, n).swapaxes(0, 1).reshape(4, -1)  # Each is a stream of its own.
    values = stream(words, bits, 32 // bits).reshape(32 // bits, -1, n).swapaxes(0, 1)
    return centre(values.reshape(-1, n)[:count], bits)


def _in_range(codes: np.ndarray, scheme: Scheme) -> np.ndarray:
    if not -(2 ** (scheme.bits - 1)) <= codes.min() <= codes.max() < 2 ** (scheme.bits - 1):
        raise ValueError(f"it holds codes that do not fit num_bits, {scheme.bits}")
    return codes
