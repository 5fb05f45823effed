"""Builds a tokenizer from a GGUF file's metadata."""

import json
from typing import Any

import tokenizers

Metadata = dict[str, Any]

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # Types of tokens that are matched whole.
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A file only names the way its text is cut into words.
_WORD_SPLITTERS = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": [
        {
            "type": "Split",
            "pattern": {"Regex": _LLAMA3_WORDS},
            "behavior": "Isolated",
            "invert": False,
        },
        _BYTES | {"use_regex": False},
    ],
}
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")


def build_tokenizer(metadata: Metadata) -> tokenizers.Tokenizer:
    kind, tokens = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is {kind!r}, but only 'gpt2' and 'llama' are supported")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    parts = (_byte_level if kind == "gpt2" else _sentencepiece)(metadata, vocabulary)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts["added_tokens"] = [
        {"id": index, "content": tokens[index], "special": bool(role != _USER_DEFINED), **flags}
        for index, role in enumerate(metadata.get("tokenizer.ggml.token_type", ()))
        if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    usual = kind == "llama" or metadata.get("tokenizer.ggml.pre") == "llama-bpe"
    if metadata.get("tokenizer.ggml.add_bos_token", usual):
        first = metadata["tokenizer.ggml.bos_token_id"]
        parts["post_processor"] = _prepend(tokens[first], first)
    return tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", **parts}))


def special_tokens(metadata: Metadata) -> dict[str, str]:
    """Under tokenizer_config.json's names."""
    ids = {name: metadata.get(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    return {name: metadata["tokenizer.ggml.tokens"][i] for name, i in ids.items() if i is not None}


def stop_tokens(metadata: Metadata) -> tuple[int, ...]:
    ids = {metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")}
    ids |= {i for i, token in enumerate(metadata["tokenizer.ggml.tokens"]) if token in _TURN_ENDS}
    return tuple(sorted(ids - {None}))


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> dict[str, Any]:
    if (words := metadata.get("tokenizer.ggml.pre", "gpt-2")) not in _WORD_SPLITTERS:
        known = ", ".join(_WORD_SPLITTERS)
        raise ValueError(f"tokenizer.ggml.pre is {words!r}, but only {known} are supported")
    model = {"type": "BPE", "vocab": vocabulary, "merges": metadata["tokenizer.ggml.merges"]}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _WORD_SPLITTERS[words]},
        "model": model | {"ignore_merges": words == "llama-bpe"},
        "decoder": _BYTES,
    }


def _sentencepiece(metadata: Metadata, vocabulary: dict[str, int]) -> dict[str, Any]:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    scores = metadata["tokenizer.ggml.scores"]
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _prepend(token: str, index: int) -> dict[str, Any]:
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
