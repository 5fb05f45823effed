"""`jaxq generate`, `chat`, `evaluate` and `quantize --calibrate`, and the examples over them."""

import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import evaluate
import generate
import jaxq.lm
from jaxq._src.cli import models
from jaxq._src.cli.main import main
from jaxq._src.lm import fitting, loading
from language_models import MODELS, TOKENS, copy_model, float_model

FLOAT = "--format", "none", "--dtype", "float32"
TEXT = "the quick brown fox jumps over the lazy dog\n" * 12


@pytest.fixture(autouse=True)
def no_compilation_cache(monkeypatch):
    monkeypatch.setattr(models, "_keep_compiled_programs", lambda: None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = copy_model(tmp_path_factory.mktemp("model"))
    (folder / "text.txt").write_text(TEXT, encoding="utf-8-sig")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return jaxq.lm.load(folder, None, "float32")


def test_generate(folder, model, capsys, cli, monkeypatch):
    assert main(["generate", str(folder), "hi", "--max-new-tokens=9", *FLOAT]) == 0
    out, err = capsys.readouterr()
    assert out == model.generate("hi", 9, chat=True) + "\n"
    assert re.search(r"^8 prompt tokens in .* s; \d tokens, [\d.]+ tokens/s on", err, re.MULTILINE)
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi"))
    out = cli("generate", folder, "-", "--raw", "--max-new-tokens=1", *FLOAT)
    assert out == model.generate("hi", 1) + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["FOLDER", " "], "the prompt is empty"),
        (["FOLDER", "a" * 300], "306 tokens, which leaves no room in the model's context of 256"),
        (["FOLDER", "a", "--top-p=2"], "top_p must be from 0 to 1"),
        (["FOLDER", "a", "--mesh=99"], "a mesh of 99 devices"),
        ([MODELS / "llama", "a"], "llama has no tokenizer.json"),
        (["absent", "a"], "absent: No such file"),
    ],
)
def test_a_mistake_is_one_line_before_any_weight_is_read(
    folder, cli, monkeypatch, arguments, message
):
    monkeypatch.setattr(models, "load_checkpoint", None)
    err = cli("generate", *(folder if a == "FOLDER" else a for a in arguments), status=1)
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.filterwarnings("default:the model's context is full")
def test_chat_keeps_its_cache_and_forgets_what_does_not_fit(folder, model, capsys, monkeypatch):
    lines = ["hello", "and you", "x" * 230]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n\n".join(lines)))
    assert main(["chat", str(folder), "--max-new-tokens=4", "--system=be brief", *FLOAT]) == 0
    out, err = capsys.readouterr()
    system = {"role": "system", "content": "be brief"}
    first, second, third = ({"role": "user", "content": line} for line in lines)
    replies = [model.generate([system, first], 4)]
    answered = [system, first, {"role": "assistant", "content": replies[0]}, second]
    replies += [model.generate(answered, 4), model.generate([system, third], 4)]
    assert out == "".join(f"{reply}\n" for reply in replies)
    assert err.count("forgets the oldest turns") == 1
    cached = re.findall(r"\((\d+) cached\)", err)
    assert int(cached[0]) >= len(model.tokenizer.encode_chat([system, first]))


def test_ctrl_c_stops_at_once_and_programs_are_kept(folder, tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(Path(jaxq.__file__).parents[1])}
    environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k} | variables
    command = [sys.executable, "-P", "-m", "jaxq", "chat", folder, "--max-new-tokens=1", *FLOAT]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell's background jobs ignore the signal, and their children would too.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        signal.signal(signal.SIGINT, before)
        print("hi", file=process.stdin, flush=True)
        assert any("tokens/s" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()
    assert any((tmp_path / "jaxq").iterdir())


def figures(out):
    return {
        name: float(value) for name, value in re.findall(r"^(\D+?) +([\d.]+)$", out, re.MULTILINE)
    }


def log_softmax(model, chunks):
    logits = np.float64(np.concatenate([model.logits(chunk[None]) for chunk in chunks]))[:, 32:-1]
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def test_calibrating_and_evaluating(folder, model, cli, tmp_path):
    text, options = folder / "text.txt", ("--format=int3", "--embeddings=float")
    # One matrix is enough, and each further shape would be compiled.
    only_out = [f"--rule={others}=float" for others in ("*.[qkv]_proj", "*.mlp.*", "lm_head")]
    cli("quantize", folder, tmp_path / "rounded", *options, *only_out)
    cli("quantize", folder, tmp_path / "fitted", *options, *only_out, "--calibrate", text)
    assert not list(tmp_path.glob(".*calibration"))
    chunks = np.reshape(model.tokenizer.encode(TEXT)[:128], (2, 64))
    log_p, scores = log_softmax(model, chunks), {}
    for name in ("rounded", "fitted"):
        log_q = log_softmax(jaxq.lm.load(tmp_path / name, dtype="float32"), chunks)
        sizes = "--chunks=2", "--chunk-tokens=64", "--dtype=float32"
        found = figures(cli("evaluate", tmp_path / name, text, "--reference", folder, *sizes))
        loss = -np.take_along_axis(log_q, chunks[:, 33:, None], axis=-1).mean()
        scores[name] = (np.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean()
        assert found["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)
        assert found["mean KL"] == pytest.approx(scores[name], abs=2e-5)
    assert 0 < scores["fitted"] < scores["rounded"]
    assert "quantized already" in cli(
        "generate", tmp_path / "fitted", "a", "--format=int4", status=1
    )


def test_a_text_that_cannot_be_scored(folder, cli, tmp_path):
    (text := tmp_path / "text").write_text("été", encoding="utf-16")
    assert "is not UTF-8 text" in cli("evaluate", folder, text, status=1)
    text.write_text("")
    assert "the text has 0 tokens" in cli("evaluate", folder, text, status=1)


def assert_alike(a, b):
    np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=1e-6 * (a.dtype == np.float32))


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoe.gguf"])
def test_what_quantize_wrote_is_what_load_would_make(cli, tmp_path, name):
    rules = {"*down*": "int8", "*": None}
    pattern = "*down_exps.weight" if name.endswith(".gguf") else "*down_proj"
    cli("quantize", MODELS / name, tmp_path, f"--rule={pattern}=int8", "--rule=*=float")
    written, loaded = jaxq.lm.load(tmp_path), jaxq.lm.load(MODELS / name, rules=rules)
    assert written.config == float_model(name).config
    # The two compile the search apart, so a scale's last bit may differ. A code may not.
    jax.tree.map(assert_alike, written.params, loaded.params)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]


def test_bits_and_the_rules_that_it_prints(folder, cli, tmp_path):
    rules = [f"--rule={others}=float" for others in ("*.[qkv]_proj", "*.mlp.*", "lm_head")]
    printed = cli("quantize", folder, tmp_path / "a", "--bits=7.5", "--embeddings=float", *rules)
    rules = shlex.split(printed.partition("\n\n")[0].replace("\\\n", ""))
    cli("quantize", folder, tmp_path / "b", "--embeddings=float", *rules)
    chosen, again = (jaxq.lm.load(tmp_path / name).params for name in "ab")
    jax.tree.map(assert_alike, chosen, again)
    assert chosen["model.layers.0.self_attn.o_proj.weight"].matrix.bits_per_weight <= 7.5


def test_sampled_text_joins_the_calibration(folder, model, cli, tmp_path, monkeypatch):
    given = {}
    # Calibration has tests of its own, and the float model's programs are compiled already.
    monkeypatch.setattr(fitting, "pack", lambda _, params, **kw: given.update(kw) or params)
    monkeypatch.setattr(loading, "load_checkpoint", lambda *_: model)
    assert "needs calibration" in cli("quantize", folder, tmp_path, "--tune", status=1)
    options = "--sample=2", "--tune", "--calibrate", folder / "text.txt"
    cli("quantize", folder, tmp_path / "out", *options)
    *_, document, chat = given["calibration"]
    assert len(given["calibration"]) == 4
    assert document.shape == chat.shape == (1, model.config.context)
    assert chat[0, :3].tolist() == [TOKENS.index(token) for token in ("<s>", "u", ":")]
    assert given["tune"] is True
    assert given["resume"].parent == tmp_path


def test_the_examples(folder, cli, capsys):
    flags = ["--model", str(folder), "--max-new-tokens", "3", "--seed", "1", "--temperature", "0"]
    command = generate.command(["hi", *flags, "--format", "none", "--raw"])
    assert cli(*command) == jaxq.lm.load(folder, None).generate("hi", 3) + "\n"
    assert "--group-size=32" in generate.command(flags)

    text = str(folder / "text.txt")
    evaluate.main([text, "--model", str(folder), "--chunks", "2", "--schemes"])
    name, perplexity, *_ = capsys.readouterr().out.splitlines()[1].split()
    expected = figures(cli("evaluate", folder, text, "--reference=none", *FLOAT))["perplexity"]
    assert (name, float(perplexity)) == ("float32", pytest.approx(expected, rel=1e-4))
