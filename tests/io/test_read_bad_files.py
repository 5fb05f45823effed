"""Damaged and unsupported checkpoints give an error that names the file and the cause."""

import copy
import json
import struct
import sys
import tracemalloc

import numpy as np
import pytest

from foreign import (
    awq_layer,
    bitnet_layer,
    compressed_settings,
    gguf_bytes,
    gptq_layer,
    packed_layer,
    plain,
    prefixed,
    random_blocks,
    write_folder,
)
from foreign_floats import E4M3, WRITERS
from jaxq._src.array.qarray import QArray
from jaxq.io import BadFileError, open_source, read

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 270000000\n"
VECTOR = {"w": plain(np.ones(8, np.float32))}
GOOD = gguf_bytes(VECTOR)
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
GROUPS = np.arange(64) // 32
EXTREMES = [0, 1, 3, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
JSON_VALUES = [None, True, -1, 0, 3, 16, 2**70, 0.5, "", "x", [], [0], [[]], {}, {"x": 1}]


def layouts(rng):
    packed = compressed_settings({"num_bits": 4, "group_size": 32, "symmetric": False})
    blocks = {"strategy": "block", "block_structure": [4, 32], "type": "int"}
    bytewise = {"weight": np.ones((8, 64), np.int8), "weight_scale": np.ones((2, 2), np.float32)}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "dynamic": None}
    return {
        "gptq": (gptq_layer(rng, 64, 8, 4, GROUPS)[0], gptq),
        "awq": (awq_layer(rng, 64, 8, 32)[0], {"quant_method": "awq", "bits": 4, "group_size": 32}),
        "packed": (packed_layer(rng, 64, 8, 4, GROUPS)[0], packed | {"transform_config": {}}),
        "bytewise": (bytewise, compressed_settings(blocks, format="int-quantized")),
        "bitnet": (bitnet_layer(rng, 64, 8, 1)[0], {"quant_method": "bitnet"}),
        **{
            name: WRITERS[writer](rng, 64, 8)[:2]
            for name, writer in {
                "fp8": "fp8 blocks",
                "nvfp4": "modelopt nvfp4",
                "ct-nvfp4": "compressed nvfp4",
                "ct-mxfp4": "compressed mxfp4",
                "mlx": "mlx 4",
                "mlx-mxfp8": "mlx mxfp8",
                "bnb-4": "nf4 nested",
                "bnb-8": "bitsandbytes int8",
                "comfy": "comfy nvfp4",
                "gpt-oss": "gpt-oss",
            }.items()
        },
    }


LAYOUTS = list(layouts(np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"GGML" + GOOD[4:], "not a GGUF file"),
        (GOOD[:-1], "tensor 'w': the file is truncated"),
        (GOOD[:10], "truncated: it ends inside its header"),
        (gguf_bytes(VECTOR, version=4), "version 4 is newer"),
        (gguf_bytes(VECTOR, version=3 << 24), "big-endian"),
        (GOOD[:8] + struct.pack("<Q", 2**60) + GOOD[16:], f"claims {2**60} tensors"),
        (GOOD[:24] + struct.pack("<Q", 2**40) + GOOD[32:], "bytes of text, which exceeds"),
        (gguf_bytes({"w": (0, (2**40, 2**40), b"")}), "truncated or corrupt"),
        (gguf_bytes({"w": (0, (0, 2**63), b"")}), "is empty"),
        (gguf_bytes({"w": (0, (1,) * 9, bytes(4))}), "has 9 axes"),
        (gguf_bytes({"w": (2, (2, 48), bytes(54))}), "whole Q4_0 blocks"),
        (gguf_bytes({"w\x1b[2J\n": (999, (1,), b"")}), r"'w\\x1b\[2J\\n': its type, 999, is unk"),
        (gguf_bytes({"v": (0, (8,), b""), **VECTOR}), "overlaps"),
        (gguf_bytes(VECTOR | {"v": VECTOR["w"]}).replace(b"v", b"w"), "'w' occurs twice"),
        (gguf_bytes(VECTOR, {"general.alignment": 24}), "power of two"),
        (gguf_bytes(VECTOR, {"split.count": 2}), "one of 2 shards"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gguf(tmp_path, content, message):
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(BadFileError, match=rf"a\.gguf: .*{message}"):
        open_source(tmp_path / "a.gguf")


def test_other_gguf_types_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    (tmp_path / "a.gguf").write_bytes(gguf_bytes({"w": (21, (1, 256), bytes(110))}))
    with pytest.raises(BadFileError, match="`io` extra"):
        read(tmp_path / "a.gguf")


def test_gguf_truncated_after_it_was_opened(tmp_path):
    (tmp_path / "a.gguf").write_bytes(GOOD)
    source = open_source(tmp_path / "a.gguf")
    (tmp_path / "a.gguf").write_bytes(b"")
    with pytest.raises(BadFileError, match="truncated after"):
        source["w"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (SHARD, None, f"{SHARD}' is missing"),
        (SHARD, LFS_POINTER, f"{SHARD}: .*Git LFS pointer"),
        (SHARD, -1, f"{SHARD}: .*truncated"),
        (INDEX, None, f"{INDEX} is missing"),
        (INDEX, -1, f"{INDEX}: it is not valid JSON"),
        (INDEX, b'{"weight_map": {"a": 1}}', "weight_map must map"),
        (INDEX, json.dumps({"weight_map": {"z": SHARD}}).encode(), f"{SHARD}: it lacks 'z'"),
        ("config.json", None, "'up.qweight' belongs to a quantized layer"),
        ("config.json", b'{"quantization_config": {}}', "config.json: quant_method is missing"),
        ("config.json", b"[]", "config.json: it does not hold a JSON object"),
        ("config.json", b"[" * 10**5, "config.json: it is not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_in_a_folder(tmp_path, rng, name, content, message):
    parts, settings = layouts(rng)["gptq"]
    file = write_folder(tmp_path, prefixed("up", parts), settings, shards=2) / name
    if content is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-1] if content == -1 else content)
    with pytest.raises(BadFileError, match=message):
        open_source(tmp_path)


def test_index_cannot_point_outside_its_folder(tmp_path):
    outside = write_folder(tmp_path, {"a": np.ones(1, np.float32)}) / "model.safetensors"
    (folder := tmp_path / "inner").mkdir()
    for shard in ("../model.safetensors", r"..\model.safetensors", str(outside), "..", ""):
        (folder / INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises(BadFileError, match="outside its folder"):
            read(folder)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no model.safetensors"),
        (["pytorch_model.bin"], "pickles, which jaxq never opens"),
        (["a.gguf", "b.gguf"], "several GGUF files; name one of a.gguf, b.gguf"),
        (["a.safetensors", "b.safetensors"], "several checkpoints"),
    ],
)
def test_folder_without_one_checkpoint(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(BadFileError, match=message):
        read(tmp_path)


ROTATED = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("layout", "changes", "tensors", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, {}, "config.json: quant_method 'hqq' is unknown"),
        ("gptq", {"bits": 5}, {}, "bits '5'"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 0}, {}, "group_size must be"),
        ("gptq", {"group_size": 64}, {}, r"'up.scales' has shape \[2, 8\], not \[1, 8\]"),
        ("gptq", {}, {"qzeros": None}, "'up.qzeros' is missing"),
        ("gptq", {}, {"g_idx": GROUPS + 1}, "groups from 0 to 1"),
        ("gptq", {}, {"scales": np.full((2, 8), np.inf, np.float16)}, "NaN or Inf"),
        ("gptq", {"format": "gptq_p"}, {}, "format 'gptq_p'"),
        ("gptq", {"rotation": "learned"}, {}, "rotation 'learned'"),
        ("gptq", {"dynamic": {"(": {"bits": 8}}}, {}, "dynamic holds an invalid regular expr"),
        ("awq", {"version": "gemv"}, {}, "version 'gemv'"),
        ("awq", {}, {"qweight": np.ones((64, 1), np.float32)}, "is float32, not int32"),
        ("packed", {"format": "marlin-24"}, {}, "format 'marlin-24"),
        ("packed", {"sparsity_config": {"format": "sparse-bitmask"}}, {}, "sparse tensors"),
        ("packed", {"transform_config": ROTATED}, {}, "rotates activations"),
        ("packed", {}, {"weight_shape": np.array([8, 2**40])}, "fit none of the config_groups"),
        ("packed", {}, {"weight_zero_point": None}, "weight_zero_point' is missing"),
        ("packed", {}, {"weight_packed": None}, "'up.weight_.*' belongs to a quantized"),
        ("nvfp4", {"quant_algo": "NVFP4_SVD"}, {}, "quant_algo 'NVFP4_SVD'"),
        ("nvfp4", {}, {"pre_quant_scale": np.ones(8, "f4")}, "'up.pre_quant_scale' has shape"),
        ("nvfp4", {}, {"pre_quant_scale": np.zeros(64, "f4")}, "'up.pre_quant_scale' holds 0"),
        ("fp8", {}, {"pre_quant_scale": np.ones(64, "f4")}, "'up.pre_quant_scale' is no part"),
        ("ct-nvfp4", {}, {"weight_global_scale": np.zeros(1, "f4")}, "global_scale' is a divisor"),
        ("fp8", {"weight_block_size": [128]}, {}, "weight_block_size must list two"),
        ("fp8", {"scale_fmt": "log"}, {}, "scale_fmt 'log'"),
        ("fp8", {}, {"weight": np.full((8, 64), np.nan, E4M3)}, "codes hold NaN"),
        ("fp8", {}, {"weight": np.ones((8, 64), "f4")}, "'up.weight_scale_inv' belongs to a quant"),
        ("mlx", {"mode": "ternary"}, {}, "mode 'ternary'"),
        ("mlx", {"down": {"bits": 2, "group_size": 64}}, {}, "'down', which is no layer"),
        ("bnb-8", {}, {"weight_format": np.uint8(1)}, "'up.weight_format' is not 0"),
        ("bitnet", {}, {"weight": np.full((2, 64), 3, np.uint8)}, "the code 3"),
        ("bitnet", {}, {"weight_scale": np.float32([0])}, "NaN or Inf"),
    ],
)
def test_unsupported_or_inconsistent_layer(tmp_path, rng, layout, changes, tensors, message):
    parts, settings = layouts(rng)[layout]
    parts = {name: array for name, array in (parts | tensors).items() if array is not None}
    with pytest.raises(BadFileError, match=message):
        read(write_folder(tmp_path, prefixed("up", parts), settings | changes))


def is_scale(name):
    return name.endswith(
        ("scale", "scale_2", "scale_inv", "scales", "biases", "SCB", "absmax", "map")
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tensor_and_setting_is_accounted_for(tmp_path, rng, layout):
    parts, settings = layouts(rng)[layout]

    def refusal(parts, settings=settings):
        with pytest.raises(BadFileError) as error:
            read(write_folder(tmp_path, prefixed("up", parts), settings))
        return error.value.cause

    if layout != "gpt-oss":  # Its experts are no layer of their own.
        assert "'up.smoothing'" in refusal(parts | {"smoothing": np.ones(64, "f4")})
    if settings is not None:
        assert "'twist'" in refusal(parts, settings | {"twist": 3})
    for name in parts.keys() - {"g_idx", "weight_format"}:
        cause = refusal({key: array for key, array in parts.items() if key != name})
        assert f"'up.{name}'" in cause or name in ("weight", "weight_packed", "comfy_quant")
    for name in filter(is_scale, parts):
        array = parts[name]
        longer = np.resize(array, (*array.shape[:-1], array.size + 1))
        assert f"'up.{name}'" in refusal(parts | {name: longer})
        if array.dtype != np.uint8 or name != "weight.absmax":  # That one's bytes are indices.
            spoiled = np.array(array)
            spoiled.flat[0] = 255 if array.dtype == np.uint8 else np.nan
            assert f"'up.{name}'" in refusal(parts | {name: spoiled})


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": np.ones((8, 8), np.uint32), "scales": np.ones((8, 1), "f2")},
        {"weight": np.ones((8, 8), np.int8), "scale": np.ones(8, "f2")},
        {"kernel": np.ones((8, 8), np.int8), "kernel_scale": np.ones(8, "f4")},
        {"weight._data": np.ones((8, 8), np.int8), "weight._scale": np.ones(8, "f4")},
        {"W_q": np.ones((8, 8), np.uint8)},
        {"weight": np.ones((8, 8), np.uint8), "weight_scale_2": np.ones((), "f4")},
    ],
    ids="+".join,
)
def test_codes_without_settings_are_not_returned_as_numbers(tmp_path, tensors):
    with pytest.raises(BadFileError, match=r"'up\..*' belongs to a quantized layer"):
        read(write_folder(tmp_path, prefixed("up", tensors)))


@pytest.fixture
def refuses():
    """Whether a checkpoint is refused. Either way it takes little memory, and errors are text."""

    def check(path):
        message = None
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        try:
            for entry in open_source(path).entries.values():
                tensor = entry.load()
                assert isinstance(tensor, QArray) or tensor.shape == entry.shape
        except BadFileError as error:
            message = str(error)
        assert tracemalloc.get_traced_memory()[1] - before < 2**24
        assert message is None or (message.startswith(str(path)) and message.isprintable())
        return message is not None

    tracemalloc.start()
    yield check
    tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:.*rounded to int8")
def test_mutated_gguf_headers(tmp_path, rng, refuses):
    tensors = {kind: random_blocks(rng, kind, (2, 128))[0] for kind in ("Q4_0", "Q2_0", "PTQ1_0")}
    hadamard = {
        "version": 1,
        "block_size": 64,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": np.int32([128]),
        "sign_values": np.ones(128, np.uint8),
        "weight_names": ["PTQ1_0"],
    }
    keys = {"general.alignment": 32, "split.count": 1, "words": ["a", "b"], "scale": 0.5}
    keys |= prefixed("prism.hadamard", hadamard)
    good, path = gguf_bytes(tensors | VECTOR, keys), tmp_path / "a.gguf"
    header = good.index(tensors["Q4_0"][2])
    path.write_bytes(good)
    assert not refuses(path)
    for length in rng.choice(len(good), 100, replace=False):
        path.write_bytes(good[:length])
        assert refuses(path), length
    outcomes = set()
    for _ in range(600):
        mutant = bytearray(good)
        for _ in range(rng.integers(1, 3)):
            value = EXTREMES[rng.integers(len(EXTREMES))] if rng.integers(2) else rng.integers(48)
            size, place = rng.choice([1, 4, 8]), rng.integers(header)
            mutant[place : place + size] = int(value).to_bytes(8, "little")[:size]
        path.write_bytes(mutant)
        outcomes.add(refuses(path))
    assert outcomes == {False, True}


def mutated(rng, value):
    """Replaces one value, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.integers(10) == 0:
        return JSON_VALUES[rng.integers(len(JSON_VALUES))]
    keys, value = list(value if isinstance(value, dict) else range(len(value))), copy.copy(value)
    key = keys[rng.integers(len(keys))]
    value[key] = mutated(rng, value[key])
    return value


@pytest.mark.filterwarnings("ignore:.*(rounded to int8|ambiguous)")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mutated_folders(tmp_path, rng, refuses, layout):
    parts, settings = layouts(rng)[layout]
    assert not refuses(write_folder(tmp_path, prefixed("up", parts), settings))
    outcomes = set()
    for _ in range(40):
        outcomes.add(refuses(write_folder(tmp_path, prefixed("up", parts), mutated(rng, settings))))
    for name, part in parts.items():
        array = np.atleast_1d(part)
        reshaped = [array.T, array.ravel(), array[None], array[:0], array[:1], array.ravel()[0]]
        with np.errstate(invalid="ignore"):
            retyped = [array.astype(dtype) for dtype in ("u1", "i8", "f4", "?")]
        for other in (*reshaped, *retyped):
            tensors = prefixed("up", parts | {name: other})
            outcomes.add(refuses(write_folder(tmp_path, tensors, settings)))
    assert True in outcomes


def test_mutated_indexes(tmp_path, rng, refuses):
    parts, settings = layouts(rng)["gptq"]
    index = write_folder(tmp_path, prefixed("up", parts), settings, shards=2) / INDEX
    fields = json.loads(index.read_text())
    for _ in range(40):
        index.write_text(json.dumps(mutated(rng, fields)))
        assert refuses(tmp_path)
