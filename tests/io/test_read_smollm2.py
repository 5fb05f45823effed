"""SmolLM2 as llama.cpp and llmcompressor quantize it. Opt-in, since it needs both, and minutes:

python tests/imports/make.py --smollm2 DIR
JAXQ_SMOLLM2=DIR pytest tests/test_read_smollm2.py
"""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxq
from foreign import assert_decodes_as
from jaxq.io import open_source

if "JAXQ_SMOLLM2" not in os.environ:
    pytest.skip("JAXQ_SMOLLM2 is not set", allow_module_level=True)


from checkpoint import DEFAULT_MODEL, find_model, load_model
from decoding import Sampling, decode, prefill
from tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*rounded to int8")

FOLDER = Path(os.environ["JAXQ_SMOLLM2"])
PROMPT = "The capital of France is"


def continuation(path):
    tokenizer, sampling, key = Tokenizer(path), Sampling(8), jax.random.key(0)
    model, prompt = load_model(path, jnp.float32), jnp.array([tokenizer.encode(PROMPT)])
    generation = decode(model, prefill(model, prompt, sampling, key), sampling, key)
    return tokenizer.decode(generation.tokens[0].tolist())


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
    ours, theirs = Tokenizer(FOLDER / "Q4_0.gguf"), Tokenizer(find_model(DEFAULT_MODEL))
    text = Path(__file__).read_text() + " 12345 naïve 日本語 🙂\r\n"
    assert ours.encode_chat(text) == theirs.encode_chat(text)
    assert set(theirs.stop_tokens) <= set(ours.stop_tokens)
