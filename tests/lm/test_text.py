"""Tokenizers, chat templates, and text that is streamed."""

import json

import numpy as np
import pytest

import jaxq
from foreign import prefixed, write_gguf
from jaxq._src.lm.text.pieces import Pieces
from jaxq._src.lm.text.tokenizer import Tokenizer
from language_models import MODELS, TOKENS, copy_model

HELLO = [{"role": "user", "content": "hé"}]


def tokenizer_with(folder, template):
    return Tokenizer.of_folder(copy_model(folder, template=template), {})


def streamed(decode, tokens, stops=()):
    pieces, texts = Pieces(decode, stops), []
    for token in tokens:
        texts.append(pieces.add(token))
        if pieces.has_stopped:
            break
    return [*texts, pieces.finish()]


def test_pieces_are_whole_characters_however_tokens_cut_the_bytes(rng):
    for _ in range(300):
        text = "".join(rng.choice(list("ab é€😀"), 12))
        stops = ["".join(rng.choice(list("ab€"), size)) for size in (2, 3)]
        data = text.encode()
        cuts = [0, *np.unique(rng.integers(1, len(data), 9)), len(data)]

        def decode(tokens, data=data, cuts=cuts):
            return b"".join(data[cuts[i] : cuts[i + 1]] for i in tokens).decode(errors="replace")

        assert "".join(streamed(decode, range(len(cuts) - 1))) == text
        starts = [text.index(stop) for stop in stops if stop in text] or [len(text)]
        stopped = "".join(streamed(decode, range(len(cuts) - 1), stops))
        assert stopped in [text[:start] for start in starts]


def test_pieces_with_a_token_for_each_byte(tmp_path):
    tokenizer = tokenizer_with(tmp_path, None)
    tokens = [TOKENS.index(f"<0x{byte:02X}>") for byte in "ü€😀".encode()]
    tokens = [*tokens[:5], 1, *tokens[5:], *tokenizer.encode(" ab")]
    assert streamed(tokenizer.decode, tokens[:5]) == ["", "ü", "", "", "€", ""]
    assert "".join(streamed(tokenizer.decode, tokens)) == "ü€😀 ab"
    assert "".join(streamed(tokenizer.decode, tokens[:4])) == "ü"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% generation %}{{ (messages[0].content|tojson)[1:-1] }}{% endgeneration %}", "hé"),
        ("{% for m in messages %}{{ eos_token }}{% break %}{% endfor %}{{ word }}", "</s>yes"),
        ([{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}], "b"),
    ],
)
def test_what_transformers_offers_a_template(tmp_path, template, expected):
    tokenizer = tokenizer_with(tmp_path, template)
    assert tokenizer.encode_chat(HELLO, word="yes") == tokenizer.encode(expected)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "attribute '__class__' of 'list' object is unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('roles must\\nalternate') }}", r"failed: roles must\\nalternate"),
        ("{% if %}", "the chat template failed"),
        (None, "has no chat template"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_fails_in_one_line(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        tokenizer_with(tmp_path, template).encode_chat(HELLO)


def test_a_template_file_wins_and_all_ends_count(tmp_path):
    copy_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("z", encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    tokenizer = Tokenizer.of_folder(tmp_path, {"eos_token_id": 9})
    assert tokenizer.chat_template == "z"
    assert tokenizer.text_stop_tokens == {2, 7, 8, 9}


def test_a_missing_or_damaged_tokenizer(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"llama has no tokenizer\.json"):
        Tokenizer.of_folder(MODELS / "llama", {}).encode("a")
    with pytest.raises(FileNotFoundError, match=r"llama\.gguf has no tokenizer"):
        Tokenizer.of_gguf(jaxq.io.open_source(MODELS / "llama.gguf")).encode("a")
    (tmp_path / "tokenizer.json").write_text("version 1")
    with pytest.raises(jaxq.io.BadFileError, match=r"tokenizer\.json cannot be read"):
        Tokenizer.of_folder(tmp_path, {}).encode("a")


@pytest.mark.parametrize(
    ("keys", "space", "expected"),
    [
        ({"model": "gpt2", "pre": "smollm"}, "Ġ", ["Ġab", "Ġab", "1", "2"]),
        ({"model": "gpt2", "pre": "llama-bpe"}, "Ġ", ["<s>", "Ġab", "Ġab", "12"]),
        ({"model": "gpt2", "pre": "qwen2"}, "Ġ", ["Ġab", "Ġab", "1", "2"]),
        ({"model": "gpt2", "pre": "gpt-4o"}, "Ġ", ["Ġab", "Ġab", "12"]),
        ({"model": "llama"}, "▁", ["<s>", "▁", "▁ab", "▁ab", "12"]),
    ],
    ids=["smollm", "llama3", "qwen2", "gpt-oss", "sentencepiece"],
)
def test_tokenizer_from_gguf_metadata(tmp_path, keys, space, expected):
    tokens = ["<s>", "</s>", space, "a", "b", "1", "2", "ab", f"{space}ab", "12"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)] if space == "▁" else byte_tokens(tokens)
    keys = keys | {
        "tokens": tokens,
        "token_type": np.int32([3, 3] + [1] * (len(tokens) - 2)),
        "scores": -np.arange(len(tokens), dtype=np.float32),
        "merges": ["a b", f"{space} ab", "1 2"],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    template = {"tokenizer.chat_template": "{{ messages[0].content + eos_token }}"}
    path = write_gguf(tmp_path / "a.gguf", {}, prefixed("tokenizer.ggml", keys) | template)
    tokenizer = Tokenizer.of_gguf(jaxq.io.open_source(path))
    assert [tokens[i] for i in tokenizer.encode(" ab ab12")] == expected
    assert tokenizer.decode(tokenizer.encode("ab é!")) == "ab é!"
    assert tokenizer.encode_chat(HELLO)[-1:] == list(tokenizer.stop_tokens) == [1]


def byte_tokens(known):
    """GPT-2's characters for the 256 bytes."""
    codes = [*range(33, 127), *range(161, 173), *range(174, 324)]
    return [chr(code) for code in codes if chr(code) not in known]
