"""Turns a GGUF file's metadata into the files that a tokenizer has on the Hub."""

from typing import Any

Metadata = dict[str, Any]

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # Types of tokens that are matched whole.
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS_APART = [{"type": "Digits", "individual_digits": True}, _BYTES]
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS, _SIGNS_OR_PATH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _split_into(*words: str) -> list[dict[str, Any]]:
    pattern = {"Regex": "|".join([*words, _SPACES])}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


# A file only names the way its text is cut into words.
_WORD_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES],
    **dict.fromkeys(("smollm", "refact", "starcoder"), _DIGITS_APART),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "dbrx", "smaug-bpe"),
        _split_into(_CONTRACTION, _LEAD + r"\p{L}+", _DIGITS, _SIGNS),
    ),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), _split_into(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SIGNS)
    ),
    "gpt-4o": _split_into(*(f"{w}{_CONTRACTION}?" for w in _CASED_WORDS), _DIGITS, _SIGNS_OR_PATH),
    "tekken": _split_into(*_CASED_WORDS, _DIGIT, _SIGNS_OR_PATH),
}
_OPEN_WITH_BOS = "llama-bpe", "llama3", "tekken"
_TAKE_WHOLE_WORDS = *_OPEN_WITH_BOS, "gpt-4o"  # A word in the vocabulary is not built by merges.
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<end_of_turn>", "<|return|>", "<|call|>"),
)


def tokenizer_json(metadata: Metadata) -> dict[str, Any]:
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
    usual = kind == "llama" or metadata.get("tokenizer.ggml.pre") in _OPEN_WITH_BOS
    if metadata.get("tokenizer.ggml.add_bos_token", usual):
        first = metadata["tokenizer.ggml.bos_token_id"]
        parts["post_processor"] = _prepend(tokens[first], first)
    return {"version": "1.0", **parts}


def tokenizer_config_json(metadata: Metadata) -> dict[str, Any]:
    ids = {name: metadata.get(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    tokens = {
        name: metadata["tokenizer.ggml.tokens"][i] for name, i in ids.items() if i is not None
    }
    return tokens | {"chat_template": metadata.get("tokenizer.chat_template")}


def stop_tokens(metadata: Metadata) -> tuple[int, ...]:
    ids = {metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")}
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    ids |= {i for i, token in enumerate(tokens) if token in _TURN_ENDS}
    return tuple(sorted(i for i in ids if isinstance(i, int)))


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> dict[str, Any]:
    if (words := metadata.get("tokenizer.ggml.pre", "gpt-2")) not in _WORD_SPLITTERS:
        known = ", ".join(_WORD_SPLITTERS)
        raise ValueError(f"tokenizer.ggml.pre is {words!r}, but only {known} are supported")
    model = {"type": "BPE", "vocab": vocabulary, "merges": metadata["tokenizer.ggml.merges"]}
    return {
        "normalizer": {"type": "NFC"} if "qwen" in words else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _WORD_SPLITTERS[words]},
        "model": model | {"ignore_merges": words in _TAKE_WHOLE_WORDS},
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
    decoders: list[Metadata] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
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
