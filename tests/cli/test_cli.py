"""The `jaxq` command."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxq
import jaxq.io
import oracle
from fake_hub import serve
from foreign import write_folder
from jaxq._src.cli import bench
from jaxq._src.cli.main import main
from jaxq._src.runtime import native

VERSION_1 = Path(__file__).parents[1] / "io" / "data" / "version1.safetensors"


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        actual = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else out

    return run


@pytest.fixture
def tensors(rng):
    shapes = {"embed_tokens": (40, 64), "up": (40, 64), "down": (40, 64), "conv": (2, 3, 4)}
    shapes["norm"] = (64,)
    return {f"model.{n}.weight": oracle.normal(rng, s, oracle.BF16) for n, s in shapes.items()}


@pytest.fixture
def source(tensors, tmp_path):
    folder = tmp_path / "float"
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer.json").write_text("{}")
    return folder


def relative_error(qw, w):
    exact = oracle.float64(w)
    return np.linalg.norm(oracle.float64(jaxq.dequantize(qw)) - exact) / np.linalg.norm(exact)


def test_info(cli):
    out = cli("info")
    assert re.search(rf"^jax +{re.escape(jax.__version__)}$", out, re.MULTILINE)
    assert jax.devices()[0].device_kind in out
    assert "correct" in out


def test_info_gives_the_cure_for_each_problem(cli, monkeypatch):
    monkeypatch.setattr("jaxq._src.cli.info._test_matmul", lambda: "correct")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(native, "cuda_devices", list)
    monkeypatch.setattr(native, "obstacle", {"cpu": None, "cuda": native._NOT_BUILT["cuda"]}.get)
    out = cli("info")
    assert "Problem: jaxq cannot use its cuda kernels: it was built without CUDA. Reinstall" in out
    assert re.search(r"Problem: .*JAX sees no GPU.*jax\[cuda13\]", out)
    assert "No problems" not in out


def test_inspect(cli, source):
    out = cli("inspect", source)
    assert re.search(r"model.up.weight +\[64, 40\] +bfloat16 +array +5.1 kB +16.00", out)
    assert re.search(r"total +5 +7,768 +15.5 kB", out)
    assert "model.up" not in cli("inspect", source, "--summary")
    assert re.search(r"weights/int4 +\[2, 67, 3\] +int4", cli("inspect", VERSION_1))


def test_inspect_prints_names_as_text(cli, tmp_path):
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"\x1b[2J[red]\n\u202e": np.zeros(0, np.float32)}, path)
    assert r"\x1b[2J[red]\n\u202e" in cli("inspect", path)


def test_inspect_check_reads_the_values(cli, tmp_path):
    path = tmp_path / "a.safetensors"
    jaxq.save(
        path, oracle.random_weights(np.random.default_rng(0), (5, 1), oracle.Scheme("ternary")).qw
    )
    assert "Every tensor can be read" in cli("inspect", path, "--check")
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    cli("inspect", path)
    assert "codes are out of range" in cli("inspect", path, "--check", status=1)


def test_quantize_to_a_folder(cli, source, tensors, tmp_path):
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
    assert json.loads((out / "config.json").read_text()) == {"model_type": "llama"}
    assert (out / "tokenizer.json").read_text() == "{}"


def test_quantize_takes_large_matrices_in_pieces(cli, source, tensors, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxq._src.quantize.pieces.PIECE_WEIGHTS", 64 * 32)
    monkeypatch.setattr("jaxq._src.io.own.plain_layout._BYTES_AT_ONCE", 64 * 32)
    out = tmp_path / "small.safetensors"
    options = "--format", "int8", "--group-size", 32, "--asymmetric", "--embeddings", "float"
    cli("quantize", source, out, *options)
    result = jaxq.load(out)
    assert repr(result["model.up.weight"]) == "QArray(int8[64, 40], groups of 32, with zeros)"
    assert relative_error(result["model.up.weight"], tensors["model.up.weight"].T) < 0.01
    assert isinstance(result["model.embed_tokens.weight"], jax.Array)


def test_quantize_fetches_the_tokenizer_of_a_hub_name(cli, source, tmp_path, monkeypatch):
    serve(monkeypatch, {"owner/model": source}, tmp_path / "cache")
    cli("quantize", "owner/model", tmp_path / "out", "--format", "int8")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_quantize_spares_and_avoids_the_shards_of_an_index(cli, source, tensors, tmp_path):
    split = write_folder(tmp_path / "split", tensors, shards=2)
    index, shard = split / "model.safetensors.index.json", next(split.glob("*-of-*"))
    assert "would replace" in cli("quantize", index, shard, status=1)
    assert "would hide the result" in cli("quantize", source, split, status=1)


@pytest.mark.filterwarnings("default")
def test_quantize_a_stack_to_sub1_by_a_rule(rng, tmp_path, capsys):
    w = oracle.sparse_weights(rng, (2, 40, 3)).dense.astype(np.float32)
    source, out = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    safetensors.numpy.save_file({"experts": w}, source)
    assert main(["quantize", str(source), str(out), "--rule", "experts=sub1"]) == 0
    assert "jaxq: warning: rounding to 2 bits or fewer" in capsys.readouterr().err
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.load(out)["experts"]), w)


def test_quantize_reads_gguf(cli, rng, tmp_path):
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


def test_quantize_refusals_write_nothing(cli, source, tensors, tmp_path):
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


@pytest.mark.parametrize("command", ["inspect", "quantize"])
def test_a_bad_file_gives_one_line(command, cli, tmp_path):
    path, rest = tmp_path / "a.safetensors", [tmp_path / "out"] * (command == "quantize")
    assert re.fullmatch(r"jaxq: error: .*a\.safetensors.*\n", cli(command, path, *rest, status=1))
    path.write_bytes(VERSION_1.read_bytes()[:-9])
    error = cli(command, path, *rest, status=1)
    assert re.fullmatch(r"jaxq: error: .*a\.safetensors: the file is truncated.*\n", error)
    with pytest.raises(jaxq.io.BadFileError):
        cli("--traceback", command, path, *rest)


@pytest.mark.parametrize(
    "options", [["--asymmetric", "--activations", "int8"], ["--format", "sub1"]]
)
def test_bench(options, cli, monkeypatch):
    monkeypatch.setattr(bench, "_MOST_COPIES", 2)
    out = cli("bench", "--shape", "256x48", "--tokens", 3, *options)
    assert re.search(r"^256 +48 +3 +[\d.]+ +[\d.]+ +[\d.]+x +\w", out, re.MULTILINE)


@pytest.mark.parametrize(
    "line", ["", "bench --shape 12", "bench --tokens 0", "quantize a b --rule up=int3"]
)
def test_bad_usage(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert "usage: jaxq" in capsys.readouterr().err


def test_as_a_module_into_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": str(Path(jaxq.__file__).parents[1])}
    command = [sys.executable, "-P", "-m", "jaxq", "inspect", VERSION_1]
    result = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, env=environment, check=False
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
