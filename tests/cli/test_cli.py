"""The `jaxq` command."""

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
from jaxq._src.cli import bench, check, samples
from jaxq._src.cli.main import main
from jaxq._src.formats import FORMATS
from jaxq._src.quantize.rules import Scheme
from jaxq._src.runtime import native

VERSION_1 = Path(__file__).parents[1] / "io" / "data" / "version1.safetensors"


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


@pytest.fixture
def short_check(monkeypatch):
    monkeypatch.setattr(bench, "_MOST_COPIES", 2)
    monkeypatch.setattr(check, "_SCHEMES", [Scheme.create("int4")])
    monkeypatch.setattr(check, "_PAIRS", [("int4", "int8")])
    monkeypatch.setattr(check, "_OTHER_CHECKS", {"fused matmul": check._fused_matmuls})


@pytest.mark.usefixtures("short_check")
def test_bench_checks_the_kernels(cli):
    out = cli("bench", "--check", "--shape", "256x48", "--tokens", 3)
    assert jax.devices()[0].device_kind in out
    assert re.search(r"^matmul\S* .* \d+ +\S+e-0\d +\de-03 +ok$", out, re.MULTILINE)
    assert re.search(r"^fused matmul .* ok$", out, re.MULTILINE)
    assert "FAILED" not in out


@pytest.mark.usefixtures("short_check")
@pytest.mark.parametrize("factor", [1.02, float("nan")])
def test_bench_reports_a_wrong_kernel(factor, capsys, monkeypatch):
    monkeypatch.setattr(check, "_OTHER_CHECKS", {})
    monkeypatch.setattr(check, "matmul", lambda x, qw, activations: factor * (x @ qw))
    assert main(["bench", "--check"]) == 1
    out, err = capsys.readouterr()
    assert re.search(r"^matmul.* FAILED: \S+ by \w+, M=\d+$", out, re.MULTILINE)
    assert "the check failed for: matmul" in err


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:jaxq.*falls back")  # Attention does before sm_80.
def test_the_whole_check_passes(capsys):
    check.check_kernels()
    rows = re.findall(r"^(\w.*?)  .* ok$", capsys.readouterr().out, re.MULTILINE)
    assert {"matmul, dp4a", "matmul, gather", "experts", "attention over a cache"} <= set(rows)


@pytest.mark.parametrize("format", FORMATS)
def test_bench_has_weights_for_every_format(format, rng):
    scheme = Scheme.create(format)
    qw = samples.random_weights(rng, 192, 16, scheme)
    assert (qw.format, qw.group_size, qw.shape) == (format, scheme.group_size, (192, 16))


@pytest.mark.parametrize(
    "line", ["", "bench --shape 12", "bench --tokens 0", "quantize a b --rule up=int7"]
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
