"""fp8, FP4, NF4 and MLX checkpoints, against encoders written from the layouts' definitions."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxq
from foreign import prefixed, write_folder
from foreign_floats import WRITERS, bitsandbytes, mlx_affine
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
    with pytest.raises(BadFileError, match="fused fp8 experts of llama4"):
        read(write_folder(tmp_path, tensors, settings, config={"model_type": "llama4"}))
