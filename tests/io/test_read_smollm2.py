"""SmolLM2 as llama.cpp and llmcompressor quantize it. Opt-in, since it needs both, and minutes:

python tests/imports/make.py --smollm2 DIR
JAXQ_SMOLLM2=DIR pytest tests/test_read_smollm2.py
"""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq.lm
from foreign import assert_decodes_as
from jaxq.io import open_source

if "JAXQ_SMOLLM2" not in os.environ:
    pytest.skip("JAXQ_SMOLLM2 is not set", allow_module_level=True)


pytestmark = pytest.mark.filterwarnings("ignore:.*rounded to int8")

FOLDER = Path(os.environ["JAXQ_SMOLLM2"])
PROMPT = "The capital of France is"


def continuation(path):
    return jaxq.lm.load(path, dtype="float32").generate(PROMPT, 8)


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q4_0", "Q8_0"])
def test_gguf_decodes_as_in_llama_cpp(kind):
    source = open_source(FOLDER / f"{kind}.gguf")
    with np.load(FOLDER / f"{kind}.npz") as decoded:
        assert set(decoded) == set(source)
        for name, entry in source.entries.items():
            if entry.format:
                assert_decodes_as(jaxq.dequantize(source[name]), decoded[name].T, entry.stored)
            else:
                np.testing.assert_array_equal(source[name], decoded[name])


@pytest.mark.parametrize("scheme", ["int4-zeros", "int8", "fp8"])
def test_folder_decodes_as_in_compressed_tensors(scheme):
    source, decoded = open_source(FOLDER / scheme), load_file(FOLDER / f"{scheme}.safetensors")
    assert set(decoded) == {name for name, entry in source.entries.items() if entry.format}
    for name, w in decoded.items():
        np.testing.assert_array_equal(jaxq.dequantize(source[name], w.dtype), w.T, name)


@pytest.mark.parametrize("name", ["Q4_K_M.gguf", "int4-zeros"])
def test_generates_what_llama_cpp_or_transformers_does(name):
    expected = (FOLDER / name).with_suffix(".txt").read_text()
    assert (PROMPT + continuation(FOLDER / name)).strip() == expected.strip()


def test_gguf_tokenizer_equals_the_original():
    names = FOLDER / "Q4_0.gguf", "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = (jaxq.lm.load(name, None).tokenizer for name in names)
    text = Path(__file__).read_text() + " 12345 naïve 日本語 🙂\r\n"
    messages = [{"role": "user", "content": text}]
    assert ours.encode_chat(messages) == theirs.encode_chat(messages)
    assert set(theirs.stop_tokens) <= set(ours.stop_tokens)
