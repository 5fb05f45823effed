"""Writers of the layouts with a row of codes for each channel, without any of jaxq's code.

Each takes (rng, K, N), and gives a layer's tensors, the settings, and float64 weights [..., N, K].
"""

import json
from functools import partial

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

from foreign import bit_streams, compressed_settings
from oracle import NF4_LEVELS

E4M3 = float8_e4m3fn
BNB_FP4 = np.float32([sign * v / 12 for sign in (1, -1) for v in (0, 0.0625, 8, 12, 4, 6, 2, 3)])


def as_json(**fields):
    return np.frombuffer(json.dumps(fields).encode(), np.uint8)


def spread(scales, shape, rows, inputs):
    """Each weight's scale, where blocks of `rows` by `inputs` share one."""
    n, k = shape[-2:]
    return scales.astype(np.float64)[..., np.arange(n) // rows, :][..., np.arange(k) // inputs]


def grid(shape, rows, inputs):
    return *shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // inputs)


def nibbles(codes, high_first=False):
    even, odd = codes[..., ::2], codes[..., 1::2]
    return (even * 16 + odd if high_first else odd * 16 + even).astype(np.uint8)


def random_scales(rng, shape, dtype=bfloat16):
    return np.array(rng.uniform(0.001, 0.1, shape), bfloat16).astype(dtype)


def fp8_codes(rng, shape, dtype=E4M3):
    codes = (rng.normal(size=shape) * 50).astype(dtype)
    return codes, codes.astype(np.float64)


def microscaled(rng, shape, element):
    """The bytes of the codes, those of their e8m0 scales, and the weights."""
    powers = rng.integers(112, 130, grid(shape, 1, 32), np.uint8)
    if element == "fp8":
        data, values = fp8_codes(rng, shape)
    else:
        codes = rng.integers(16, size=shape, dtype=np.uint8)
        data, values = nibbles(codes), codes.view(float4_e2m1fn).astype(np.float64)
    return data, powers, values * spread(powers.view(float8_e8m0fnu), shape, 1, 32)


def nvfp4(rng, shape, high_first=False):
    """With scales that are subnormal, zero or negative too."""
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    blocks = grid(shape, 1, 16)
    scales = rng.integers(127, size=blocks, dtype=np.uint8) | np.uint8(128) * (
        rng.random(blocks) < 0.1
    )
    w = codes.view(float4_e2m1fn).astype(np.float64) * spread(scales.view(E4M3), shape, 1, 16)
    return nibbles(codes, high_first), scales.view(E4M3), w


def tiled(scales):
    rows, count = scales.shape
    width = -(-count // 4)
    flat = np.zeros(-(-rows // 128) * 512 * width, scales.dtype)
    r, c = np.indices(scales.shape)
    flat[512 * (width * (r // 128) + c // 4) + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4] = scales
    return flat.reshape(-1, 4 * width)


def fp8_blocks(rng, k, n, name="weight_scale_inv", dtype=np.float32, stack=()):
    codes, values = fp8_codes(rng, shape := (*stack, n, k))
    scales = random_scales(rng, grid(shape, 128, 128), dtype)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e4m3"}
    w = values * spread(scales, shape, 128, 128)
    return {"weight": codes, name: scales}, None if name == "scale" else settings, w


def fp8_tensor(rng, k, n, name, settings, dtype=E4M3, **others):
    codes, values = fp8_codes(rng, (n, k), dtype)
    scale = np.float32(0.0123)
    return {"weight": codes, name: scale} | others, settings, values * np.float64(scale)


def fp8_channels(rng, k, n):
    codes, values = fp8_codes(rng, (n, k))
    scales = random_scales(rng, (n,), np.float32)
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    return {"weight": codes, "weight_scale": scales}, settings, values * scales[:, None]


def fp4_among_fp8(rng, k, n):
    data, powers, w = microscaled(rng, (n, k), "fp4")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    return {"weight": data.view(np.int8), "scale": powers.view(float8_e8m0fnu)}, settings, w


def modelopt(rng, k, n, algorithm):
    settings = {"quant_method": "modelopt", "quant_algo": algorithm}
    if algorithm == "MXFP8":
        data, powers, w = microscaled(rng, (n, k), "fp8")
        return {"weight": data, "weight_scale": powers}, settings, w
    if algorithm == "MIXED_PRECISION":
        listed = {"attention": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4"}}
        settings["quantized_layers"] = listed
    data, scales, w = nvfp4(rng, (n, k))
    factor = np.float32(1.23e-4)
    return {"weight": data, "weight_scale": scales, "weight_scale_2": factor}, settings, w * factor


def compressed(rng, k, n, format):
    scheme = {"type": "float", "num_bits": int(format[-1]), "strategy": "group", "group_size": 32}
    if format == "nvfp4":
        data, scales, w = nvfp4(rng, (n, k))
        parts, w = {"weight_global_scale": np.float32([1234])}, w / 1234
        scheme |= {"strategy": "tensor_group", "group_size": 16}
    else:
        (data, scales, w), parts = microscaled(rng, (n, k), format[2:]), {}
    parts |= {"weight" if format == "mxfp8" else "weight_packed": data, "weight_scale": scales}
    schemes = scheme, {"type": "float", "num_bits": 8, "strategy": "channel"}
    return parts, compressed_settings(*schemes, format="mixed-precision"), w


def auto_round(rng, k, n, format):
    parts, _, w = compressed(rng, k, n, format)
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}
    settings |= {"bits": 4, "data_type": format[:2] + "_fp", "sym": True, "act_bits": 4}
    settings["group_size"] = 16 if format == "nvfp4" else 32
    return parts, settings | ({"extra_config": {"up": {"bits": 8}}} if "8" in format else {}), w


def auto_round_fp8(rng, k, n):
    parts, settings, w = fp8_blocks(rng, k, n)
    own = {"bits": 8, "data_type": "fp", "group_size": [128, 128], "sym": True}
    return parts, settings | own | {"autoround_version": "0.16.1"}, w


def gpt_oss(rng, k, n, joint="_"):
    data, powers, w = microscaled(rng, (2, n, k), "fp4")
    parts = {f"proj{joint}blocks": data.reshape(2, n, -1, 16), f"proj{joint}scales": powers}
    return parts, {"quant_method": "mxfp4"} if joint == "_" else None, w


def comfy(rng, k, n, format):
    parts = {"comfy_quant": as_json(format=format)}
    if format == "nvfp4":
        data, scales, w = nvfp4(rng, (n, k), high_first=True)
        parts, w = parts | {"weight_scale_2": np.float32(0.375)}, w * 0.375
    else:
        data, scales, w = microscaled(rng, (n, k), "fp8")
    return parts | {"weight": data, "weight_scale": tiled(scales)}, None, w


def bitsandbytes(rng, k, n, kind, size=64, nested=False, storage=np.uint8):
    codes, count = rng.integers(16, size=n * k + n * k % 2), -(-n * k // size)
    levels = NF4_LEVELS if kind == "nf4" else BNB_FP4
    state = {"quant_type": kind, "blocksize": size, "dtype": "bfloat16", "shape": [n, k]}
    peaks = random_scales(rng, count, np.float32)
    parts = {"absmax": peaks, "quant_map": levels}
    if nested:  # These have few bits, so that their sums are exact in float16.
        indices, table = rng.integers(256, size=count), np.arange(-128, 128, dtype="f4") / 128
        outer = 2.0 ** rng.integers(-6, -4, -(-count // 256))
        parts |= {"absmax": indices.astype("u1"), "nested_absmax": outer.astype("f4")}
        parts["nested_quant_map"] = table
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.0625}
        peaks = table[indices] * outer.repeat(256)[:count] + 0.0625
    parts[f"quant_state.bitsandbytes__{kind}"] = as_json(**state)
    parts = {f"weight.{name}": array for name, array in parts.items()}
    parts["weight"] = nibbles(codes, high_first=True).view(storage)[:, None]
    w = levels[codes[: n * k]].astype(np.float64) * peaks.repeat(size)[: n * k]
    return parts, {"quant_method": "bitsandbytes", "load_in_4bit": True}, w.reshape(n, k)


def bitsandbytes_int8(rng, k, n):
    codes, peaks = rng.integers(-127, 128, (n, k), np.int8), random_scales(rng, n, np.float32)
    parts = {"weight": codes, "SCB": peaks, "weight_format": np.uint8(0)}
    w = codes * peaks.astype(np.float64)[:, None] / 127
    return parts, {"quant_method": "bitsandbytes", "load_in_8bit": True}, w


def mlx_affine(rng, k, n, bits, stack=()):
    """Its zeros are whole numbers of quarter steps, which float16 holds."""
    codes = rng.integers(2**bits, size=(shape := (*stack, n, k)))
    blocks = grid(shape, 1, 32)
    scales = random_scales(rng, blocks, np.float32) * rng.choice(np.float32([-1, 1]), blocks)
    biases = -scales * rng.integers(2 ** (bits + 2), size=blocks).astype(np.float32) / 4
    scales[..., 0, 0] = 0  # A constant group.
    biases[..., 0, 0] = 0.0625
    words = bit_streams(codes.reshape(-1, k), bits).view(np.uint32).reshape(*stack, n, -1)
    w = codes * spread(scales, shape, 1, 32) + spread(biases, shape, 1, 32)
    settings = {"bits": bits, "group_size": 32, "mode": "affine"}
    return {"weight": words, "scales": scales, "biases": biases}, settings, w


def mlx_floats(rng, k, n, mode):
    if mode == "nvfp4":
        data, scales, w = nvfp4(rng, (2, n, k))
        peaks = np.float32([0.5, 3])
        parts, w = {"global_scale": peaks}, w * peaks[:, None, None].astype(float) / (6 * 448)
    else:
        (data, scales, w), parts = microscaled(rng, (n, k), mode[2:]), {}
    parts |= {"weight": data.view(np.uint32), "scales": scales.view(np.uint8)}
    return (
        parts,
        {"bits": int(mode[-1]), "group_size": 16 if mode == "nvfp4" else 32, "mode": mode},
        w,
    )


_FP8, _MODELOPT = {"quant_method": "fp8"}, {"quant_method": "modelopt", "quant_algo": "FP8"}
_LABEL = as_json(format="float8_e4m3fn")
WRITERS = {
    "fp8 blocks": fp8_blocks,
    "fp8 blocks, e8m0": partial(fp8_blocks, dtype=float8_e8m0fnu),
    "fp8 blocks, unlabelled": partial(fp8_blocks, name="scale"),
    "fp8 blocks, stacked": partial(fp8_blocks, stack=(2,)),
    "fp8 tensor": partial(fp8_tensor, name="weight_scale", settings=_FP8),
    "fp8 tensor, inverse": partial(fp8_tensor, name="weight_scale_inv", settings=_FP8),
    "fp8 tensor, Mistral": partial(fp8_tensor, name="qscale_weight", settings=None),
    "fp8 with experts in mxfp4": fp4_among_fp8,
    "modelopt fp8": partial(fp8_tensor, name="weight_scale", settings=_MODELOPT),
    "modelopt by channel fp8": fp8_channels,
    "modelopt mxfp8": partial(modelopt, algorithm="MXFP8"),
    "modelopt nvfp4": partial(modelopt, algorithm="NVFP4"),
    "modelopt mixed nvfp4": partial(modelopt, algorithm="MIXED_PRECISION"),
    **{f"compressed {f}": partial(compressed, format=f) for f in ("mxfp4", "nvfp4", "mxfp8")},
    **{f"auto-round {f}": partial(auto_round, format=f) for f in ("mxfp4", "nvfp4", "mxfp8")},
    "auto-round fp8": auto_round_fp8,
    "gpt-oss": gpt_oss,
    "gpt-oss, original": partial(gpt_oss, joint="."),
    "comfy old fp8": partial(fp8_tensor, name="scale_weight", settings=None),
    "comfy e5m2 fp8": partial(fp8_tensor, name="scale_weight", settings=None, dtype=float8_e5m2),
    "comfy fp8": partial(fp8_tensor, name="weight_scale", settings=None, comfy_quant=_LABEL),
    **{f"comfy {format}": partial(comfy, format=format) for format in ("nvfp4", "mxfp8")},
    "nf4": partial(bitsandbytes, kind="nf4"),
    "nf4 nested": partial(bitsandbytes, kind="nf4", nested=True),
    "nf4 as bfloat16": partial(bitsandbytes, kind="nf4", size=256, storage=bfloat16),
    "bitsandbytes fp4": partial(bitsandbytes, kind="fp4"),
    "bitsandbytes int8": bitsandbytes_int8,
    **{f"mlx {bits}": partial(mlx_affine, bits=bits) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx experts 4": partial(mlx_affine, bits=4, stack=(2,)),
    **{f"mlx {mode}": partial(mlx_floats, mode=mode) for mode in ("mxfp4", "mxfp8", "nvfp4")},
}
