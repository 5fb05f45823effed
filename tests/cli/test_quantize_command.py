"""`jaxq quantize`: the result, and the files around it."""

import errno
import json
import os
import re
import resource
import shutil
import signal

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxq
import jaxq.io
import oracle
from fake_hub import serve
from foreign import write_folder
from jaxq._src.cli.main import main
from jaxq._src.cli.quantize.destination import Destination

MARK = {"quantization_config": {"quant_method": "jaxq"}}


def relative_error(qw, w):
    exact = oracle.float64(w)
    return np.linalg.norm(oracle.float64(jaxq.dequantize(qw)) - exact) / np.linalg.norm(exact)


def test_to_a_folder(cli, source, tensors, tmp_path):
    out = tmp_path / "new" / "small"
    options = "--format", "int4", "--group-size", 32, "--rule", "*.down.*=float"
    assert "Quantized 2 of 5 tensors" in cli("quantize", source, out, *options)
    result = jaxq.io.read(out)
    assert result.keys() == tensors.keys() == jaxq.load(out).keys()
    expected = jaxq.quantize(tensors["model.up.weight"].T, "int4", group_size=32)
    jax.tree.map(oracle.assert_same_bits, result["model.up.weight"], expected)
    assert result["model.embed_tokens.weight"].format == "int8"
    embedding = tensors["model.embed_tokens.weight"].T
    assert relative_error(result["model.embed_tokens.weight"], embedding) < 0.01
    oracle.assert_same_bits(result["model.down.weight"], tensors["model.down.weight"].T)
    oracle.assert_same_bits(result["model.conv.weight"], tensors["model.conv.weight"])
    assert json.loads((out / "config.json").read_text()) == {"model_type": "llama", **MARK}
    assert (out / "tokenizer.json").read_text() == "{}"


def test_takes_large_matrices_in_pieces(cli, source, tensors, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxq._src.quantize.pieces.PIECE_WEIGHTS", 64 * 32)
    monkeypatch.setattr("jaxq._src.io.own.plain_codes._BYTES_AT_ONCE", 64 * 32)
    out = tmp_path / "small.safetensors"
    options = "--format", "int8", "--group-size", 32, "--asymmetric", "--embeddings", "float"
    cli("quantize", source, out, *options)
    result = jaxq.load(out)
    assert repr(result["model.up.weight"]) == "QArray(int8[64, 40], groups of 32, with zeros)"
    assert relative_error(result["model.up.weight"], tensors["model.up.weight"].T) < 0.01
    assert isinstance(result["model.embed_tokens.weight"], jax.Array)


def test_formats_with_a_table_or_byte_scales(cli, source, tensors, tmp_path):
    options = "--format", "lut4", "--embeddings", "nvfp4", "--rule", "*.down.*=float"
    cli("quantize", source / "model.safetensors", tmp_path / "out", *options)
    result = jaxq.load(tmp_path / "out")
    for name, format in {"model.up.weight": "lut4", "model.embed_tokens.weight": "nvfp4"}.items():
        assert result[name].format == format
        assert relative_error(result[name], tensors[name].T) < 0.11
    assert (tmp_path / "out" / "tokenizer.json").is_file()
    assert re.search(r"up.weight +\[64, 40\] +lut4 +lut4", cli("inspect", tmp_path / "out"))


def test_fetches_the_tokenizer_of_a_hub_name(cli, source, tmp_path, monkeypatch):
    serve(monkeypatch, {"owner/model@v2": source}, tmp_path / "cache")
    cli("quantize", "owner/model", tmp_path / "out", "--revision", "v2", "--format", "int8")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_spares_and_avoids_the_shards_of_an_index(cli, source, tensors, tmp_path):
    split = write_folder(tmp_path / "split", tensors, shards=2)
    index, shard = split / "model.safetensors.index.json", next(split.glob("*-of-*"))
    assert "would replace" in cli("quantize", index, shard, status=1)
    assert "would hide the result" in cli("quantize", source, split, status=1)


@pytest.mark.filterwarnings("default")
def test_a_stack_to_sub1_by_a_rule(rng, tmp_path, capsys):
    w = oracle.sparse_weights(rng, (2, 40, 3)).dense.astype(np.float32)
    source, out = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    safetensors.numpy.save_file({"experts": w}, source)
    assert main(["quantize", str(source), str(out), "--rule", "experts=sub1"]) == 0
    assert "jaxq: warning: rounding to 2 bits or fewer" in capsys.readouterr().err
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.load(out)["experts"]), w)


def test_reads_gguf(cli, rng, tmp_path):
    gguf = pytest.importorskip("gguf")
    w = oracle.normal(rng, (40, 64), oracle.F16)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tensor("blk.0.ffn_up.weight", w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    cli("quantize", tmp_path / "a.gguf", tmp_path / "b.safetensors", "--format", "int8")
    assert relative_error(jaxq.load(tmp_path / "b.safetensors")["blk.0.ffn_up.weight"], w.T) < 0.01


def test_refusals_write_nothing(cli, source, tensors, tmp_path):
    out, weights = tmp_path / "out.safetensors", source / "model.safetensors"
    for arguments, message in [
        ((source, source), "would replace"),
        ((weights, weights), "would replace"),
        ((weights, source), "would replace"),
        ((source, tmp_path / "out.gguf"), "does not write GGUF"),
        ((source, out, "--rule", "upp=int8"), "matches no float matrix"),
        ((source, out, "--rule", "*=float"), "nothing to quantize"),
        ((source, out, "--format", "fp8", "--asymmetric"), "no zero points"),
    ]:
        assert message in cli("quantize", *arguments, status=1)
    tensors["model.down.weight"][3, 3] = np.nan
    safetensors.numpy.save_file(tensors, weights)
    error = cli("quantize", source, out, "--format", "int8", status=1)
    assert "float: tensor 'model.down.weight': it holds NaN" in error
    assert list(tmp_path.iterdir()) == [source]


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def test_every_spelling_of_the_source_is_spared(cli, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "alias").symlink_to(source)
    before = contents(tmp_path)
    for spelling in ("new/../float", "alias", "~/float", "new/../alias/model.safetensors"):
        assert "would replace" in cli("quantize", source, spelling, status=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_source_that_links_into_the_destination_is_spared(cli, source, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (source / name).rename(tmp_path / "blob")
    (out / name).symlink_to("../blob")
    (source / name).symlink_to(f"../out/{name}")
    before = contents(tmp_path)
    assert "would replace" in cli("quantize", source, out, status=1)
    assert contents(tmp_path) == before


def test_a_destination_that_links_into_the_source_gets_files_of_its_own(cli, source, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "config.json").symlink_to(source / "config.json")
    before = contents(source)
    cli("quantize", source, out)
    assert contents(source) == before
    assert json.loads((out / "config.json").read_text()).items() >= MARK.items()


def test_a_tilde_is_the_home_folder(cli, source, tmp_path, monkeypatch):
    monkeypatch.chdir(source)
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("quantize", "~/float", "~/out")
    assert (tmp_path / "out" / "model.safetensors").is_file()
    assert not (source / "~").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(source, tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    handler = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        main(["quantize", str(source), str(tmp_path / "new" / "out")])
    assert signal.signal(number, handler) == signal.SIG_DFL
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_failed_write_names_the_file_and_keeps_the_old_result(
    cli, source, tensors, tmp_path, name
):
    cli("quantize", source, out := tmp_path / "out")
    before = contents(out)
    (source / "config.json").write_text("{}")
    safetensors.numpy.save_file(tensors | {"large": np.zeros(2**19)}, source / name)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        error = cli("quantize", source, out, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error == f"jaxq: error: {out / name}: {os.strerror(errno.EFBIG)}\n"
    assert contents(out) == before


def test_one_shard_is_refused(cli, tensors, tmp_path):
    split = write_folder(tmp_path / "split", tensors, shards=2)
    shard = shutil.copy(next(split.glob("*-of-*")), tmp_path)
    assert "only part of a model" in cli("quantize", shard, tmp_path / "out", status=1)
    index = split / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("-of-", "_"))
    shards = list(split.glob("*-of-*"))
    renamed = [path.rename(split / path.name.replace("-of-", "_")) for path in shards]
    assert "only part of a model" in cli("quantize", renamed[0], tmp_path / "out", status=1)
    assert "Quantized 3 of 5" in cli("quantize", index, tmp_path / "out")


def test_all_that_is_not_weights_is_copied(cli, source):
    copied = ["vocab.txt", "spiece.model", "chat_template.json", "1_Pooling/config.json", "LICENSE"]
    weights = ["pytorch_model.bin", "onnx/model.onnx", "pytorch_model.bin.index.json"]
    for name in (*copied, *weights, ".git/HEAD", "._vocab.txt"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "loop").symlink_to(source)
    for _ in range(2):  # The second time, the source holds the destination.
        out = cli("quantize", source, source / "small")
    assert all(name in out for name in weights)
    result = contents(source / "small")
    assert {name: result.pop(name).decode() for name in copied} == {name: name for name in copied}
    assert result.keys() == {"1_Pooling", "config.json", "model.safetensors", "tokenizer.json"}


def test_another_quantizer_s_settings_are_dropped(cli, source, tmp_path):
    config = {"text_config": {"width": 4, "quantization_config": None}, "compression_config": None}
    (source / "config.json").write_text(json.dumps(config))
    cli("quantize", source, tmp_path / "out")
    result = json.loads((tmp_path / "out" / "config.json").read_text())
    assert result == {"text_config": {"width": 4}, **MARK}


def test_jaxq_s_own_file_keeps_its_tree(cli, rng, tmp_path):
    table, w = (oracle.normal(rng, (64, 40), oracle.BF16) for _ in range(2))
    layers = [{"kernel": w, "kernel:codes": np.arange(3, dtype=np.int32)}, (None, "gelu")]
    tree = {"head": {"weight": table}, "embed": {"weight": table}, 7: layers, "step": 12}
    jaxq.save(tmp_path / "a.safetensors", tree | {"key": jax.random.key(5)})
    cli("quantize", tmp_path / "a.safetensors", tmp_path / "out")
    result = jaxq.load(tmp_path / "out")
    assert list(result) == [*tree, "key"]
    assert result["head"]["weight"] is result["embed"]["weight"]
    jax.tree.map(oracle.assert_same_bits, result["head"]["weight"], jaxq.quantize(table, "int8"))
    jax.tree.map(oracle.assert_same_bits, result[7][0]["kernel"], jaxq.quantize(w, "int4"))
    assert result[7][0]["kernel:codes"].tolist() == [0, 1, 2]
    assert (result[7][1], result["step"]) == ((None, "gelu"), 12)
    assert result["key"] == jax.random.key(5)


def test_a_file_may_be_staged_twice(tmp_path):
    """As config.json is, when the source's folder has one beside a GGUF file's metadata."""
    destination = Destination(tmp_path)
    with destination.all_or_nothing():
        for text in ("first", "second"):
            with destination.writing("config.json") as path:
                path.write_text(text)
    assert contents(tmp_path) == {"config.json": b"second"}
