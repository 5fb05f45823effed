"""Other programs' layouts, written and decoded a value at a time, without any of jaxq's code."""

import json
import struct
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parents[1] / "io" / "imports"

# The id, the weights and bytes in a block, and where its float16 scale lies.
BLOCKS = {
    "Q4_0": (2, 32, 18, 0),
    "Q8_0": (8, 32, 34, 0),
    "TQ1_0": (34, 256, 54, 52),
    "TQ2_0": (35, 256, 66, 64),
    "Q1_0": (41, 128, 18, 0),
    "Q2_0": (42, 64, 18, 0),
    "PQ2_0": (142, 128, 34, 0),
    "PTQ1_0": (143, 128, 28, 26),
}
_TRIT_RUNS = {
    "TQ1_0": [(0, 0, 32, 5), (32, 160, 16, 5), (48, 240, 4, 4)],
    "PTQ1_0": [(0, 0, 16, 5), (16, 80, 8, 5), (24, 120, 2, 4)],
}
_VALUE_TYPES = {"uint8": 0, "uint32": 4, "int32": 5, "float32": 6, "bool": 7}


def _level(kind, block, e):
    match kind:
        case "Q4_0":
            return (block[2 + e % 16] >> 4 * (e // 16)) % 16 - 8
        case "Q8_0":
            return (block[2 + e] + 128) % 256 - 128
        case "Q1_0":
            return 1 if block[2 + e // 8] >> e % 8 & 1 else -1
        case "Q2_0" | "PQ2_0":
            return (block[2 + e // 4] >> 2 * (e % 4)) % 4 - 1
        case "TQ2_0":
            return (block[e // 128 * 32 + e % 32] >> 2 * (e % 128 // 32)) % 4 - 1
    for offset, first, count, digits in _TRIT_RUNS[kind]:
        if e < first + count * digits:
            n, m = divmod(e - first, count)
            return 3 * (block[offset + m] * 3**n % 256) // 256 - 1
    raise AssertionError


def random_blocks(rng, kind, shape, magnitude=1.0):
    """A tensor (id, shape, bytes) for `gguf_bytes`, and its float64 weights [..., N, K]."""
    type_id, size, nbytes, at = BLOCKS[kind]
    blocks = rng.integers(256, size=(np.prod(shape) // size, nbytes), dtype=np.uint8)
    scales = (magnitude * rng.normal(size=(len(blocks), 1))).astype("<f2")
    blocks[:, at : at + 2] = scales.view(np.uint8)
    levels = [[_level(kind, block, e) for e in range(size)] for block in blocks.tolist()]
    return (type_id, shape, blocks.tobytes()), (levels * scales.astype(np.float64)).reshape(shape)


def plain(array):
    ids = {"float32": 0, "float16": 1, "int32": 26, "bfloat16": 30}
    return ids[array.dtype.name], array.shape, array.tobytes()


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_text, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", 9, _VALUE_TYPES[value.dtype.name], len(value)) + value.tobytes()
    value = {bool: np.bool_, int: np.uint32, float: np.float32}[type(value)](value)
    return struct.pack("<I", _VALUE_TYPES[value.dtype.name]) + value.tobytes()


def gguf_bytes(tensors, metadata=None, version=3):
    metadata = metadata or {}
    alignment = metadata.get("general.alignment", 32)
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(metadata))
    header += b"".join(_text(key) + _value(value) for key, value in metadata.items())
    data = b""
    for name, (type_id, shape, content) in tensors.items():
        data += bytes(-len(data) % alignment)
        header += _text(name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, len(data))
        data += content
    return header + bytes(-len(header) % alignment) + data


def write_gguf(path, tensors, metadata=None):
    path.write_bytes(gguf_bytes(tensors, metadata))
    return path


def bit_streams(values, bits, dense=True):
    """Unsigned [rows, count] -> int32 [rows, words]. Unless `dense`, no value spans two words."""
    per_word, count = 32 // bits, values.shape[1]
    places = [i * bits if dense else i // per_word * 32 + i % per_word * bits for i in range(count)]
    size = 4 * ((places[-1] + bits + 31) // 32)
    rows = [sum(v << p for v, p in zip(row, places, strict=True)) for row in values.tolist()]
    return np.array([np.frombuffer(row.to_bytes(size, "little"), "<i4") for row in rows])


def random_layer(rng, k, n, bits, groups, symmetric, magnitude=1.0):
    """Unsigned codes [K, N], zeros and scales [G, N], and the float64 weights [K, N]."""
    count = groups.max() + 1
    codes = rng.integers(2**bits, size=(k, n))
    zeros = rng.integers(1, 2**bits, (count, n))
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scales = (magnitude * rng.uniform(0.5, 2, (count, n))).astype(np.float16)
    return codes, zeros, scales, (codes - zeros[groups]) * scales[groups].astype(np.float64)


def gptqmodel_layer(rng, k, n, bits, groups, old=False):
    """GPTQModel's version 1, with zeros of 0. Its `old` releases differ at 3 bits."""
    codes, zeros, scales, _ = random_layer(rng, k, n, bits, groups, False)
    zeros[:, ::3] = 0
    qzeros = bit_streams(zeros, bits).view(np.uint32)
    if bits != 3:
        qzeros -= np.uint32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    elif old:
        qzeros -= np.uint32([0o4444444444, 0o22222222222, 0o11111111111] * (n // 32))
    else:
        qzeros = bit_streams((zeros - 1) % 8, 3)
    parts = {"qweight": bit_streams(codes.T, bits).T, "qzeros": qzeros.view(np.int32)}
    return parts | {"scales": scales}, (codes - zeros[groups]) * scales[groups].astype(np.float64)


def gptq_layer(rng, k, n, bits, groups, symmetric=False, version=1, magnitude=1.0):
    codes, zeros, scales, w = random_layer(rng, k, n, bits, groups, symmetric, magnitude)
    return {
        "qweight": bit_streams(codes.T, bits).T,
        "qzeros": bit_streams(zeros - (version == 1), bits),
        "scales": scales,
        "g_idx": groups.astype(np.int32),
    }, w


def awq_layer(rng, k, n, group_size):
    codes, zeros, scales, w = random_layer(rng, k, n, 4, np.arange(k) // group_size, False)
    order = [8 * word + j for word in range(n // 8) for j in (0, 2, 4, 6, 1, 3, 5, 7)]
    qweight, qzeros = (bit_streams(values[:, order], 4) for values in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, w


def packed_layer(rng, k, n, bits, groups, symmetric=False, dense=True):
    """compressed-tensors' pack-quantized."""
    codes, zeros, scales, w = random_layer(rng, k, n, bits, groups, symmetric)
    parts = {
        "weight_packed": bit_streams(codes.T, bits, dense),
        "weight_shape": np.array([n, k]),
        "weight_scale": scales.T,
    }
    return parts | (
        {} if symmetric else {"weight_zero_point": bit_streams(zeros, bits, dense).T}
    ), w


def bitnet_layer(rng, k, n, scale):
    """Also gives the unscaled weights [K, N]."""
    trits = rng.integers(-1, 2, (n, k))
    packed = sum((trits[i * n // 4 : (i + 1) * n // 4] + 1) * 4**i for i in range(4))
    return {"weight": packed.astype(np.uint8), "weight_scale": np.float32([scale])}, trits.T


def compressed_settings(*schemes, format="pack-quantized"):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": s} for i, s in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def prefixed(prefix, parts):
    return {f"{prefix}.{name}": array for name, array in parts.items()}


def write_folder(folder, tensors, settings=None, shards=1, config=None):
    """With several shards, the parts of a layer lie in different files."""
    folder.mkdir(exist_ok=True)
    config = (config or {}) | ({} if settings is None else {"quantization_config": settings})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    homes = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def assert_decodes_as(actual, expected, stored):
    """Both are [K, N], and `expected` comes from llama.cpp or the gguf package."""
    peaks = np.abs(expected).reshape(-1, 32, expected.shape[1]).max(axis=1).repeat(32, axis=0)
    if stored in ("Q4_1", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"):
        bound = 2**-10 * peaks  # A scale and a zero each keep 11 bits.
    elif stored in (*BLOCKS, "Q5_0", "IQ4_NL", "MXFP4", "NVFP4"):
        bound = 0
    else:
        bound = (0.5 / 127 + 2**-11) * peaks  # Half a step of int8, and the scale's rounding.
    excess = np.abs(np.asarray(actual, np.float64) - expected) - bound
    assert excess.max() <= 0, f"{stored} is off by {excess.max()} too much"
