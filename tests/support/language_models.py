"""The tiny models of tests/lm/models, changed copies of them, and a tokenizer to go with them."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import jaxq.lm

MODELS = Path(__file__).parents[1] / "lm" / "models"
EXPECTED = dict(np.load(MODELS / "logits.npz"))
IDS = EXPECTED.pop("ids")

TOKENS = ["<pad>", "<s>", "</s>", *" \n:éabcdefghijklmnopqrstuvwxyz"]
TOKENS += [f"<0x{byte:02X}>" for byte in "ü€😀".encode()]
TOKENS += [f"w{index}" for index in range(48 - len(TOKENS))]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@functools.cache
def float_model(name):
    return jaxq.lm.load(MODELS / name, None, "float32")


def tensors_of(name):
    return load_file(MODELS / name / "model.safetensors")


def copy_model(folder, name="mistral", tensors=None, template=TEMPLATE, **changes):
    """With a tokenizer that has a token for each letter, and for a few bytes."""
    shutil.copytree(MODELS / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    if tensors is not None:
        tensors = {key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [
            {"id": i, "content": TOKENS[i], "special": True, **flags} for i in (0, 1, 2)
        ],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_logits(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance)
