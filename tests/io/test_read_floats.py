"""fp8, FP4, NF4 and MLX checkpoints, against encoders written from the layouts' definitions."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxq
from foreign import prefixed, write_folder
from foreign_floats import (
    WRITERS,
    bitsandbytes,
    fp8_codes,
    mlx_affine,
    nibbles,
    nvfp4,
    random_scales,
    spread,
)
from jaxq._src.io.hugging_face.neutral import NEUTRAL_PARTS
from jaxq._src.io.scales import to_half
from jaxq.io import BadFileError, open_source, read
from oracle import F32, assert_product, assert_same_bits, normal

K, N = 160, 137  # The last block, tile and run of channels are short.
# The first word that a writer's name holds gives its format.
FORMATS = {
    **{name: name for name in ("mxfp4", "nvfp4", "fp8", "nf4", "int8")},
    "gpt-oss": "mxfp4",
    "fp4": "lut4",
    **{f" {bits}": f"int{bits}" for bits in (2, 3, 4, 5, 6, 8)},
}


@pytest.fixture(autouse=True)
def several_threads(monkeypatch):
    monkeypatch.setattr("jaxq._src.io.tiles._LEAST_WEIGHTS", 1)
    monkeypatch.setattr("jaxq._src.io.tiles._LEAST_CHANNELS", 48)


def assert_holds(qw, w):
    """The writers' group scales are exact in float16, so only float32's own rounding is left."""
    np.testing.assert_allclose(jaxq.dequantize(qw), w.mT, rtol=2**-22)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_layer_keeps_its_codes(tmp_path, rng, writer):
    parts, settings, w = WRITERS[writer](rng, K, N)
    source = open_source(write_folder(tmp_path, prefixed("up", parts), settings, shards=2))
    ((name, entry),) = source.entries.items()
    qw = source[name]
    assert name == ("up.proj" if "gpt-oss" in writer else "up.weight")
    assert (entry.shape, entry.format) == (qw.shape, qw.format)
    assert qw.format == next(FORMATS[word] for word in FORMATS if word in writer)
    assert entry.nbytes == sum(array.nbytes for array in parts.values())
    assert_holds(qw, w)


@pytest.mark.parametrize("writer", ["modelopt nvfp4", "compressed mxfp4", "bitsandbytes fp4"])
def test_the_kernels_take_what_is_imported(tmp_path, rng, writer):
    parts, settings, w = WRITERS[writer](rng, K, N)
    x = normal(rng, (2, K))
    assert_product(
        x @ read(write_folder(tmp_path, prefixed("up", parts), settings))["up.weight"], x, w.T
    )


@pytest.mark.parametrize("writer", WRITERS)
def test_memory_is_near_the_files(tmp_path, rng, writer):
    parts, settings, _ = WRITERS[writer](rng, 1024, 16)
    source = open_source(write_folder(tmp_path, prefixed("up", parts), settings))
    ((name, entry),) = source.entries.items()
    assert source[name].bits_per_weight <= 8 * entry.nbytes / np.prod(entry.shape) + 0.6


def test_scales_are_rounded_to_the_nearest_float16(rng):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    for exact in (halves, -halves):
        assert_same_bits(to_half(exact.astype(F32)), exact)
    values = (rng.normal(size=10**5) * 2.0 ** rng.integers(-30, 13, 10**5)).astype(F32)
    error, least = (np.abs(h - values) for h in (to_half(values), values.astype(np.float16)))
    assert (error <= least + 2**-37).all()  # Subnormal ones are first rounded to that.


@pytest.mark.parametrize(("k", "group_size"), [(48, 16), (32, 32), (40, None), (33, None)])
def test_bitsandbytes_blocks_that_cross_rows(tmp_path, rng, k, group_size):
    parts, _, w = bitsandbytes(rng, k, N, "nf4")
    source = open_source(write_folder(tmp_path, prefixed("up", parts)))
    if group_size is not None:
        assert (source["up.weight"].format, source["up.weight"].group_size) == ("nf4", group_size)
        assert_holds(source["up.weight"], w)
        return
    with pytest.warns(UserWarning, match="rounded to int8"):
        error = np.abs(jaxq.dequantize(source["up.weight"]) - w.T)
    assert (error <= (0.5 / 127 + 2**-11) * np.abs(w).max(axis=1)).all()


def test_mlx_layers_with_settings_of_their_own(tmp_path, rng):
    own, _, w_own = mlx_affine(rng, K, N, 8)
    usual, settings, w_usual = WRITERS["mlx mxfp4"](rng, K, N)
    experts = normal(rng, (2, 3, 4))
    tensors = prefixed("a", own) | prefixed("b", usual) | {"c.switch_mlp.up.weight": experts}
    settings |= {"a": {"bits": 8, "group_size": 32}, "b": True, "c.switch_mlp.up": False}
    left_over = {"quantization_config": {"quant_method": "fp8"}}
    result = read(
        write_folder(tmp_path, tensors, config={"quantization": settings, "text_config": left_over})
    )
    assert_holds(result["a.weight"], w_own)
    assert_holds(result["b.weight"], w_usual)
    assert_same_bits(result["c.switch_mlp.up.weight"], experts.mT)


def test_modelopt_settings_in_a_file_of_their_own(tmp_path, rng):
    parts, _, w = WRITERS["modelopt nvfp4"](rng, K, N)
    others = {"input_scale": np.float32(2), "k_scale": np.float32(3), "bias": np.ones(N, F32)}
    settings = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    result = read(write_folder(tmp_path, prefixed("up", parts | others)))
    assert_holds(result.pop("up.weight"), w)
    assert result.keys() == prefixed("up", others).keys()


def test_comfy_settings_in_the_header_of_a_file_with_a_prefix(tmp_path, rng):
    parts, _, w = WRITERS["comfy nvfp4"](rng, K, N)
    del parts["comfy_quant"]
    listed = json.dumps({"format_version": "1.0", "layers": {"up": {"format": "nvfp4"}}})
    tensors = {name: np.array(array) for name, array in prefixed("model.up", parts).items()}
    save_file(tensors, path := tmp_path / "a.safetensors", {"_quantization_metadata": listed})
    assert_holds(read(path)["model.up.weight"], w)


def test_fp8_is_plain_only_where_nothing_is_scaled(tmp_path, rng):
    parts, _, w = WRITERS["comfy old fp8"](rng, K, N)
    codes, norm = parts["weight"], {"norm.scale": np.ones(4, F32)}
    bare = {"text.up.weight": codes} | norm
    assert_same_bits(read(write_folder(tmp_path, bare))["text.up.weight"], codes.T)
    marked = prefixed("image.up", parts) | {"image.scaled_fp8": codes[0, :0]}
    result = read(write_folder(tmp_path, marked | bare))
    assert_holds(result.pop("image.up.weight"), w)
    assert result.keys() == bare.keys()
    with pytest.raises(BadFileError, match=r"'image\.down\.scale_weight' is missing"):
        read(write_folder(tmp_path, marked | {"image.down.weight": codes}))
    kept = {"image.out.weight": np.ones((2, 2), F32), "image.out.scale_weight": np.float32(1)}
    assert "image.out.weight" in read(write_folder(tmp_path, marked | kept))
    with pytest.raises(BadFileError, match=r"'image\.out\.scale_weight' belongs"):
        read(write_folder(tmp_path, marked | kept | {"image.out.scale_weight": np.float32(2)}))
    blocks, _, _ = WRITERS["fp8 blocks, unlabelled"](rng, K, N)
    with pytest.raises(BadFileError, match=r"'text\.up\.scale' is missing"):
        read(write_folder(tmp_path, prefixed("up", blocks) | bare))


def test_fused_fp8_experts(tmp_path, rng):
    parts, settings, w = WRITERS["fp8 blocks, stacked"](rng, K, N)
    tensors = {name.replace("weight", "experts.up_proj"): array for name, array in parts.items()}
    assert_holds(read(write_folder(tmp_path, tensors, settings))["experts.up_proj"], w)
    with pytest.raises(BadFileError, match="fused experts of llama4 may be"):
        read(write_folder(tmp_path, tensors, settings, config={"model_type": "llama4"}))


def fused_stack(rng, k, n, algorithm):
    """The tensors by their endings, the settings, and weights [E, N, K]."""
    if algorithm == "blocks":
        parts, settings, w = WRITERS["fp8 blocks, stacked"](rng, k, n)
        return {"": parts["weight"], "_scale_inv": parts["weight_scale_inv"]}, settings, w
    if algorithm == "NVFP4":
        codes, scales, w = nvfp4(rng, (2, n, k))
        parts, w = {"_weight_scale": scales, "_weight_scale_2": np.float32(0.25)}, w / 4
    else:
        (codes, w), scales = fp8_codes(rng, (2, n, k)), random_scales(rng, (2, n), F32)
        parts, w = {"_weight_scale": scales}, w * scales[..., None]
    return parts | {"": codes}, {"quant_method": "modelopt", "quant_algo": algorithm}, w


@pytest.mark.parametrize("algorithm", ["blocks", "NVFP4", "FP8_PER_CHANNEL_PER_TOKEN"])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_a_square_stack_lies_as_its_partner_does(tmp_path, rng, algorithm, inputs_first):
    tensors, expected = {}, {}
    for name, n in {"experts.gate_up_proj": 2 * K, "experts.down_proj": K}.items():
        parts, settings, expected[name] = fused_stack(rng, K, n, algorithm)
        for ending, array in (parts | {"_input_scale": np.float32(2)}).items():
            tensors[name + ending] = array.mT if inputs_first and array.ndim == 3 else array
    result = read(write_folder(tmp_path, tensors, settings, config={"model_type": "qwen3_vl_moe"}))
    # jaxq.lm passes over the tensors whose last name is a neutral one.
    result = {n: t for n, t in result.items() if not NEUTRAL_PARTS.fullmatch(n.rpartition(".")[2])}
    assert result.keys() == expected.keys()
    for name, w in expected.items():
        assert_holds(result[name], w)


def test_modelopt_awq_scales_the_inputs(tmp_path, rng):
    codes, scales = rng.integers(-8, 8, (138, K)), random_scales(rng, (138, K // 32), F32)
    factors, x = random_scales(rng, K) * 50, normal(rng, (2, K))
    parts = {"weight": nibbles(codes.T % 16).T, "weight_scale": scales, "pre_quant_scale": factors}
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "group_size": 32}
    settings |= {"has_zero_point": False, "pre_quant_scale": True}
    (qw,) = read(write_folder(tmp_path, prefixed("up", parts), settings)).values()
    w = codes * spread(scales, codes.shape, 1, 32) * factors.astype(np.float64)
    assert (qw.format, qw.group_size) == ("int4", 32)
    assert_holds(qw, w)
    assert_product(x @ qw, x, w.T)


@pytest.mark.parametrize(("k", "n", "size"), [(64, 48, 128), (K, 48, 64), (64, N, 64), (K, N, 64)])
def test_modelopt_blocks_without_their_axes_of_size_1(tmp_path, rng, k, n, size):
    codes, values = fp8_codes(rng, (n, k))
    scales = random_scales(rng, (-(-n // size), -(-k // size)), F32)
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": size}
    parts = {"weight": codes, "weight_scale": scales.squeeze()}
    (qw,) = read(write_folder(tmp_path, prefixed("up", parts), settings)).values()
    assert_holds(qw, values * spread(scales, (n, k), size, size))


def test_modelopt_experts_with_one_scale_each(tmp_path, rng):
    (codes, values), scales = fp8_codes(rng, (2, N, K)), np.float32([0.5, 3])
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    (qw,) = read(
        write_folder(tmp_path, {"up": codes, "up_weight_scale": scales}, settings)
    ).values()
    assert_holds(qw, values * scales[:, None, None])


def test_unlabelled_channel_scales_as_many_as_the_blocks(tmp_path, rng):
    (codes, values), scales = fp8_codes(rng, (2, 256)), np.float32([0.5, 3])
    (qw,) = read(write_folder(tmp_path, {"up.weight": codes, "up.scale": scales})).values()
    assert_holds(qw, values * scales[:, None])
