"""Hugging Face folders, against compressed-tensors' decoder and the layouts' definitions."""

import json
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from foreign import (
    FIXTURES,
    awq_layer,
    bit_streams,
    bitnet_layer,
    compressed_settings,
    gptq_layer,
    gptqmodel_layer,
    packed_layer,
    prefixed,
    write_folder,
)
from jaxq._src.io.hugging_face.rotation import rotation_of
from jaxq.io import BadFileError, open_source, read
from oracle import BF16, F16, F32, assert_product, assert_same_bits, normal

K, N = 352, 32  # The last group of 64 or more is short.
GROUPS = np.arange(K) // 64
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}


def read_layer(folder, parts, settings, shards=1):
    source = open_source(write_folder(folder, prefixed("up", parts), settings, shards))
    assert list(source) == ["up.weight"]
    entry, qw = source.entries["up.weight"], source["up.weight"]
    assert (entry.shape, entry.format) == (qw.shape, qw.format)
    assert entry.nbytes == sum(array.nbytes for array in parts.values())
    return qw


def assert_equals(qw, w):
    np.testing.assert_array_equal(jaxq.dequantize(qw), w)


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        *((scheme, "int4") for scheme in ("int4", "int4-zeros")),
        ("int3", "int3"),
        *(("int8", "int8"), ("fp8", "fp8"), ("fp8-blocks", "fp8")),
    ],
)
def test_matches_compressed_tensors_on_llmcompressor_files(scheme, format):
    ((name, expected),) = load_file(FIXTURES / f"{scheme}.safetensors").items()
    source = open_source(FIXTURES / scheme)
    assert all(name.endswith(".weight") for name in source)
    assert source[name].format == format
    assert (source[name].zeros is not None) == scheme.endswith("zeros")
    np.testing.assert_array_equal(jaxq.dequantize(source[name], BF16), expected.T, strict=True)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("bits", "format"), [(2, "int2"), (3, "int3"), (4, "int4"), (8, "int8")])
def test_gptq(tmp_path, rng, bits, format, version):
    parts, w = gptq_layer(rng, K, N, bits, GROUPS, version=version)
    settings = GPTQ | {"bits": bits} | ({"checkpoint_format": "gptq_v2"} if version == 2 else {})
    qw = read_layer(tmp_path, parts, settings, shards=version)
    assert (qw.format, qw.group_size, qw.transform) == (format, 64, None)
    assert_equals(qw, w)


@pytest.mark.parametrize(("size", "kept"), [(-1, -1), (1024, -1), (256, 128), (96, 32), (16, 16)])
def test_symmetric_gptq_in_other_groups_without_g_idx(tmp_path, rng, size, kept):
    parts, w = gptq_layer(rng, K, N, 4, np.arange(K) // (size if size > 0 else K), symmetric=True)
    assert (parts["qzeros"] == 0x77777777).all()
    del parts["g_idx"]
    qw = read_layer(tmp_path, parts, GPTQ | {"group_size": size, "sym": True})
    assert (qw.group_size, qw.zeros) == (kept, None)
    assert_equals(qw, w)


def test_act_order_follows_g_idx_whatever_the_config_says(tmp_path, rng):
    parts, w = gptq_layer(rng, K, N, 4, rng.permutation(GROUPS))
    qw, x = read_layer(tmp_path, parts, GPTQ | {"desc_act": False}), normal(rng, (8, K))
    assert qw.format == "int4"
    assert_equals(qw, w)
    assert_product(x @ qw, x, w)


def test_gptq_v1_wraps_its_largest_zero_and_warns(tmp_path, rng):
    parts, _ = gptq_layer(rng, K, N, 4, GROUPS)
    parts["qzeros"] = bit_streams(np.full((6, N), 15), 4)
    with pytest.warns(UserWarning, match="ambiguous"):
        qw = read_layer(tmp_path, parts, GPTQ)
    assert (jaxq.to_codes(qw)[2] == -8).all()


@pytest.mark.parametrize(("version", "label"), [(1, "gptq_v2"), (2, "gptq")])
def test_symmetric_gptq_of_the_other_version_warns(tmp_path, rng, version, label):
    parts, _ = gptq_layer(rng, K, N, 4, GROUPS, symmetric=True, version=version)
    with pytest.warns(UserWarning, match=f"probably not GPTQ version {3 - version}"):
        read_layer(tmp_path, parts, GPTQ | {"sym": True, "checkpoint_format": label})


@pytest.mark.parametrize(("bits", "release"), [(2, 7), (3, 7), (3, 6), (3, 5), (4, 7), (8, 2)])
def test_gptqmodel_zeros_of_0(tmp_path, rng, bits, release):
    parts, w = gptqmodel_layer(rng, K, N, bits, GROUPS, old=release < 7)
    settings = GPTQ | {"bits": bits, "meta": {"quantizer": [f"gptqmodel:{release}.0.3"]}}
    assert_equals(read_layer(tmp_path, parts, settings), w)


def sylvester(size):
    return np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)])


@pytest.mark.parametrize(("k", "act_order"), [(128, False), (128, True), (192, False), (192, True)])
def test_gptqmodel_rotates_the_inputs_of_down_proj(tmp_path, rng, k, act_order):
    groups = np.arange(k) // 64
    parts, w = gptq_layer(rng, k, N, 4, rng.permutation(groups) if act_order else groups)
    # transformers leaves out the keys that it does not know.
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ | {"rotation": "random"}))
    tensors = prefixed("mlp.down_proj", parts) | prefixed("mlp.up_proj", parts)
    result = read(write_folder(tmp_path, tensors, GPTQ))
    twelve = np.ones((12, 12))
    twelve[0, 1:] = -1
    twelve[1:, 1:] = [np.roll([1, -1, 1, -1, -1, -1, 1, 1, 1, -1, 1], shift) for shift in range(11)]
    signs = sylvester(k) if k == 128 else np.kron(twelve, sylvester(16))
    qw, rotated, x = result["mlp.down_proj.weight"], signs.T @ w / np.sqrt(k), normal(rng, (2, k))
    assert qw.format == "int4"
    assert np.abs(jaxq.dequantize(qw) - rotated).max() <= 1e-6 * np.abs(rotated).max()
    assert_product(x @ qw, x, rotated)
    assert_equals(result["mlp.up_proj.weight"], w)
    tensors = prefixed("mlp.down_proj", gptq_layer(rng, K, N, 4, GROUPS)[0])
    with pytest.raises(BadFileError, match="no Hadamard matrix for 352 inputs"):
        read(write_folder(tmp_path, tensors, GPTQ))


def test_the_small_hadamard_matrices_are_gptqmodels():
    """The checksums are of the tables in its release 7.7.0, as int8."""
    checksums = {
        12: 0x199D9CF8,
        20: 0x2EC98718,
        28: 0x4FAEC5DE,
        36: 0xFAA1A998,
        40: 0x106A8AC2,
        52: 0x873DFE2F,
        60: 0xF8F28D4,
        108: 0xD6EA8D33,
        140: 0x9F729054,
        156: 0x8186E966,
        172: 0x51A9EA1A,
    }
    for order, checksum in checksums.items():
        mixing = rotation_of(order).mixing
        np.testing.assert_array_equal(mixing.astype(int) @ mixing.T, order * np.eye(order))
        assert zlib.crc32(mixing.tobytes()) == checksum
    assert [len(rotation_of(k).mixing) for k in (14336, 11008, 5120, 3072)] == [28, 172, 40, 12]


def test_settings_that_only_steer_gptqmodel(tmp_path, rng):
    parts, w = gptq_layer(rng, K, N, 8, GROUPS)
    own = {"bits": 8, "hessian": {"chunk_size": 4}, "fallback": {"strategy": "rtn"}, "mse": 2.4}
    settings = GPTQ | {"dynamic": {"+:up": own}, "activation": {"dtype": "fp8"}}
    assert_equals(read_layer(tmp_path, parts, settings), w)


@pytest.mark.parametrize(("suffix", "version"), [(":auto_gptq", 1), ("", 2), (":auto_awq", None)])
def test_auto_round_with_settings_for_single_layers(tmp_path, rng, suffix, version):
    bits = 8 if version else 4
    parts, w = (
        gptq_layer(rng, K, N, 8, GROUPS, version=version) if version else awq_layer(rng, K, N, 64)
    )
    parts.pop("g_idx", None)
    own = {"up": {"bits": bits, "group_size": 64}, "head": {"bits": 16, "data_type": "fp"}}
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False}
    settings |= {"packing_format": "auto_round" + suffix, "extra_config": own, "iters": 200}
    assert_equals(read_layer(tmp_path, parts, settings), w)


@pytest.mark.parametrize(("bits", "format"), [(5, "int5"), (6, "int6"), (7, "int8")])
def test_auto_round_of_other_widths_chosen_by_a_pattern(tmp_path, rng, bits, format):
    parts, w = gptq_layer(rng, K, N, bits, GROUPS, symmetric=True)
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 64}
    settings |= {"packing_format": "auto_round:auto_gptq", "extra_config": {".*p": {"bits": bits}}}
    qw = read_layer(tmp_path, parts, settings)
    assert qw.format == format
    assert_equals(qw, w)


def test_settings_of_a_multimodal_model(tmp_path, rng):
    parts, w = gptq_layer(rng, K, N, 4, GROUPS)
    config = {"text_config": {"quantization_config": GPTQ}}
    assert_equals(
        read(write_folder(tmp_path, prefixed("up", parts), config=config))["up.weight"], w
    )


def test_files_that_other_tools_left_do_not_count(tmp_path):
    write_folder(tmp_path, {name: np.zeros(1, F32) for name in "ab"}, shards=2)
    write_folder(tmp_path, {"a": np.ones(1, F32)})
    (tmp_path / "quantize_config.json").write_text('{"per_channel": true, "reduce_range": true}')
    assert {name: array.tolist() for name, array in read(tmp_path).items()} == {"a": [1]}


def test_gptq_layers_with_settings_of_their_own(tmp_path, rng):
    parts, w = gptq_layer(rng, K, N, 8, GROUPS)
    dynamic = {"+:up": {"bits": 8, "group_size": 64}}
    assert_equals(read_layer(tmp_path, parts, GPTQ | {"group_size": 128, "dynamic": dynamic}), w)


@pytest.mark.parametrize("size", [8, 64])
def test_groups_that_no_format_holds_are_rounded_to_int8(tmp_path, rng, size):
    groups = np.arange(K) // 8 if size == 8 else rng.integers(6, size=K)
    parts, w = gptq_layer(rng, K, N, 4, groups)
    with pytest.warns(UserWarning, match="rounded to int8"):
        qw = read_layer(tmp_path, parts, GPTQ | {"group_size": size})
    assert np.abs(jaxq.dequantize(qw) - w).max() <= (0.5 / 127 + 2**-11) * np.abs(w).max()


def test_settings_in_a_file_of_their_own(tmp_path, rng):
    parts, w = gptq_layer(rng, K, N, 4, GROUPS)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "sym": false}')
    file = tmp_path / "gptq_model-4bit-64g.safetensors"
    (write_folder(tmp_path, prefixed("up", parts)) / "model.safetensors").rename(file)
    for path in (tmp_path, file):
        assert_equals(read(path)["up.weight"], w)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_awq_with_an_untidy_config(tmp_path, rng, encoding):
    parts, w = awq_layer(rng, K, N, 64)
    settings = {"quant_method": "AWQ", "bits": 4, "group_size": 64, "version": "GEMM"}
    config = write_folder(tmp_path, prefixed("up", parts), settings) / "config.json"
    config.write_text(config.read_text(), encoding, newline="\r\n")
    assert_equals(read(tmp_path)["up.weight"], w)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("bits", range(1, 9))
def test_packed_compressed_tensors_of_any_width(tmp_path, rng, bits, dense):
    parts, w = packed_layer(rng, K, N, bits, GROUPS, dense=dense)
    parts["weight_g_idx"] = np.full(K, -1, np.int32)
    settings = compressed_settings({"num_bits": bits, "group_size": 64, "symmetric": False})
    assert_equals(read_layer(tmp_path, parts, settings), w)


def test_compressed_tensors_with_several_schemes(tmp_path, rng):
    ordered, w_ordered = packed_layer(rng, K, N, 4, groups := rng.permutation(GROUPS), True)
    ordered["weight_g_idx"] = groups.astype(np.int32)
    early, w_early = packed_layer(rng, K, N, 8, GROUPS, True)
    early["weight_zero_point"] = rng.integers(-128, 128, (N, 6), np.int8)
    offsets = early["weight_zero_point"] * early["weight_scale"].astype(np.float64)
    codes = rng.integers(-128, 128, (N, K), np.int8)
    whole = {"weight": codes, "weight_scale": np.float32([0.25]), "input_scale": np.float32([2])}
    settings = compressed_settings(
        {"num_bits": 4, "group_size": 64},
        {"num_bits": 8, "group_size": 64, "symmetric": False},
        {"num_bits": 8, "strategy": "tensor"},
        format="mixed-precision",
    )
    tensors = prefixed("a", ordered) | prefixed("b", early) | prefixed("c", whole)
    result = read(write_folder(tmp_path, tensors, settings))
    assert sorted(result) == ["a.weight", "b.weight", "c.input_scale", "c.weight"]
    assert_equals(result["a.weight"], w_ordered)
    assert_equals(result["b.weight"], w_early - offsets.T[GROUPS])
    assert_equals(result["c.weight"], codes.T / 4)


def test_schemes_that_shapes_cannot_tell_apart_are_refused(tmp_path, rng):
    parts, _ = packed_layer(rng, 192, N, 4, np.arange(192) // 96, True)
    settings = compressed_settings(*({"num_bits": 4, "group_size": size} for size in (128, 96)))
    with pytest.raises(BadFileError, match="several config_groups, with different groups"):
        read_layer(tmp_path, parts, settings)
    settings["config_groups"]["group_1"]["targets"] = ["re:u.$"]
    assert read_layer(tmp_path, parts, settings).group_size == 32


@pytest.mark.parametrize(
    ("settings", "scale"), [({}, 1 / 8), ({"linear_class": "autobitlinear"}, 8)]
)
def test_bitnet_scale_divides_or_multiplies(tmp_path, rng, settings, scale):
    parts, trits = bitnet_layer(rng, K, N, 8)
    qw = read_layer(tmp_path, parts, {"quant_method": "bitnet"} | settings)
    assert qw.format == "ternary"
    assert_equals(qw, trits * scale)


@pytest.mark.parametrize(
    ("listed", "kept"),
    [
        (None, ["lm_head"]),
        ([], []),
        (["lm_head", "layers.*.down"], ["lm_head", "layers.1.down", "layers.11.down"]),
        (["layers.1", "head"], ["lm_head", "layers.1.down", "layers.1.down_2"]),
        (["1.down"], ["layers.1.down", "layers.11.down"]),
    ],
)
def test_online_bitnet_is_rounded_as_its_layers_would(tmp_path, rng, listed, kept):
    w, kept = normal(rng, (N, K), BF16), [*kept, "embed_tokens"]
    names = "layers.1.down", "layers.1.down_2", "layers.11.down", "lm_head", "embed_tokens"
    settings = {"quant_method": "bitnet", "linear_class": "autobitlinear"}
    settings |= {"quantization_mode": "online", "modules_to_not_convert": listed}
    result = read(write_folder(tmp_path, {f"{name}.weight": w for name in names}, settings))
    mean = np.abs(w.astype(np.float64)).mean()
    expected = np.round(w.T / mean).clip(-1, 1) * mean
    for name in names:
        if name in kept:
            assert_same_bits(result[f"{name}.weight"], w.T)
        else:
            np.testing.assert_allclose(jaxq.dequantize(result[f"{name}.weight"]), expected, 1e-6)


@pytest.mark.parametrize("shards", [1, 3])
def test_float_matrices_are_transposed(tmp_path, rng, shards):
    matrices = {"up.weight": normal(rng, (3, 5), BF16), "embed.weight": normal(rng, (7, 5), F16)}
    others = {
        "up.bias": normal(rng, (3,), F32),
        "experts.up_proj_bias": normal(rng, (2, 3), F32),
        "conv.weight": normal(rng, (2, 3, 4), F32),
        "position_ids": np.arange(4, dtype=np.int32)[None],
        "steps": np.array([2**40]),
        "attn.c_attn.weight": normal(rng, (2, 6), F32),  # GPT-2's is [K, N] already.
        "dense.kernel": normal(rng, (2, 6), F32),  # So is Flax's.
    }
    result = read(write_folder(tmp_path, matrices | others, None, shards, {"model_type": "gpt2"}))
    assert result.keys() == matrices.keys() | others.keys()
    for name, array in result.items():
        assert_same_bits(array, matrices[name].T if name in matrices else others[name])


def test_own_files_are_not_transposed(tmp_path, rng):
    parts, w = gptq_layer(rng, K, N, 4, GROUPS)
    tree = {"qw": read_layer(tmp_path / "gptq", parts, GPTQ), "float": normal(rng, (2, 3))}
    jaxq.save(tmp_path / "model.safetensors", tree)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert_equals(read(path)["qw"], w)
        assert_same_bits(read(path)["float"], tree["float"])


@pytest.mark.parametrize("name", ["best-of-5", "model-00001-of-00001"])
def test_a_lone_file_needs_no_index(tmp_path, name):
    file = write_folder(tmp_path, {"a": np.ones(1, F32)}) / "model.safetensors"
    file.rename(file.with_stem(name))
    assert list(read(tmp_path)) == ["a"]


def test_shards_may_be_links_as_in_the_hub_cache(tmp_path):
    folder = write_folder(
        tmp_path / "snapshot", {"a": np.ones(1, F32), "b": np.ones(1, F32)}, None, 2
    )
    for file in list(folder.iterdir()):
        file.symlink_to(file.rename(tmp_path / file.name))
    assert list(read(folder)) == ["a", "b"]
    assert open_source(folder).metadata == json.loads((tmp_path / "config.json").read_text())
