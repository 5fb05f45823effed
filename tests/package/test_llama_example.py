"""The Llama example on a tiny random checkpoint, against a float64 NumPy forward pass."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxq.nnx
from checkpoint import find_model, is_quantized, load_model
from decoding import Sampling, decode, prefill
from foreign import gptq_layer, plain, prefixed, random_blocks, write_folder, write_gguf
from fusing import SideBySide
from llama import empty_cache

VOCAB, WIDTH, MLP, HEADS, KV_HEADS, HEAD_DIM = 96, 64, 160, 6, 2, 16
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
    "tie_word_embeddings": True,
}
# Puts frequencies in all three bands: kept, blended and stretched.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 48,
}
TOKENS = np.random.default_rng(1).integers(VOCAB, size=(2, 20), dtype=np.int32)
# Each of a GPU's float32 matmuls with packed weights may be off by 1e-3, and nine are chained.
PACKED_TOLERANCE = {"cpu": 1e-5, "gpu": 9e-3}


@pytest.fixture(autouse=True)
def full_precision_float_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


def random_tensors():
    shapes = {"model.embed_tokens": (VOCAB, WIDTH), "model.norm": (WIDTH,)}
    shapes["lm_head"] = (VOCAB, WIDTH)
    for index in range(CONFIG["num_hidden_layers"]):
        layer = {
            "input_layernorm": (WIDTH,),
            "self_attn.q_proj": (HEADS * HEAD_DIM, WIDTH),
            "self_attn.k_proj": (KV_HEADS * HEAD_DIM, WIDTH),
            "self_attn.v_proj": (KV_HEADS * HEAD_DIM, WIDTH),
            "self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM),
            "post_attention_layernorm": (WIDTH,),
            "mlp.gate_proj": (MLP, WIDTH),
            "mlp.up_proj": (MLP, WIDTH),
            "mlp.down_proj": (WIDTH, MLP),
        }
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }


TENSORS = random_tensors()


def write_checkpoint(folder, shards=1, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    if shards == 1:
        save_file(TENSORS, folder / "model.safetensors")
        return folder
    homes = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(TENSORS)}
    for file in set(homes.values()):
        save_file({name: TENSORS[name] for name in homes if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def oracle_frequency(pair, config):
    frequency = config["rope_theta"] ** (-2 * pair / HEAD_DIM)
    if not (rope := config.get("rope_scaling")):
        return frequency
    wavelength, context = 2 * np.pi / frequency, rope["original_max_position_embeddings"]
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    if wavelength < context / high:
        return frequency
    if wavelength > context / low:
        return frequency / rope["factor"]
    kept = (context / wavelength - low) / (high - low)
    return kept * frequency + (1 - kept) * frequency / rope["factor"]


def oracle_logits(tokens, config, tensors=TENSORS):
    """One sequence, a head at a time, with rotary embeddings as complex products."""
    weights = {name.removesuffix(".weight"): w.astype(np.float64) for name, w in tensors.items()}
    frequencies = [oracle_frequency(pair, config) for pair in range(HEAD_DIM // 2)]
    phases = np.exp(1j * np.outer(range(len(tokens)), frequencies))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def rotated(head):
        return (head[:, : HEAD_DIM // 2] + 1j * head[:, HEAD_DIM // 2 :]) * phases

    x = weights["model.embed_tokens"][tokens]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            (h @ weights[f"{layer}.self_attn.{name}_proj"].T).reshape(len(x), -1, HEAD_DIM)
            for name in "qkv"
        )
        attended = []
        for head in range(HEADS):
            shared = head // (HEADS // KV_HEADS)
            scores = (rotated(q[:, head]) @ rotated(k[:, shared]).conj().T).real
            odds = np.tril(np.exp(scores / np.sqrt(HEAD_DIM)))
            attended.append(odds / odds.sum(-1, keepdims=True) @ v[:, shared])
        x = x + np.hstack(attended) @ weights[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return norm(x, "model.norm") @ weights[head].T


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


@jax.jit
def forward(model, tokens):
    return model(tokens)


def generate(model, sampling, seed=0):
    key = jax.random.key(seed)
    generation = decode(model, prefill(model, TOKENS, sampling, key), sampling, key)
    return np.asarray(generation.tokens)[:, : int(generation.length)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"), tie_word_embeddings=False)
    return load_model(folder, jnp.float32)


@pytest.mark.parametrize(
    ("shards", "changes"),
    [(1, {}), (3, {"tie_word_embeddings": False, "rope_scaling": LLAMA3_ROPE})],
    ids=["tied", "split-untied-llama3"],
)
def test_logits_match_float64(tmp_path, shards, changes):
    model = load_model(write_checkpoint(tmp_path, shards, **changes), jnp.float32)
    expected = np.stack([oracle_logits(row, CONFIG | changes) for row in TOKENS])
    assert relative_error(forward(model, TOKENS), expected) < 1e-5


@pytest.mark.parametrize("step", [1, 4])
def test_cached_steps_match_the_full_forward_pass(model, step):
    @jax.jit
    def advance(model, tokens, cache, start):
        hidden, cache = model.hidden_states(tokens, cache, start)
        return model.logits(hidden), cache

    logits, cache = advance(model, TOKENS[:, :8], empty_cache(model.config, 2, 24, "float32"), None)
    pieces = [logits]
    for start in range(8, 20, step):
        logits, cache = advance(model, TOKENS[:, start : start + step], cache, start)
        pieces.append(logits)
    assert relative_error(np.concatenate(pieces, 1), np.asarray(forward(model, TOKENS))) < 1e-5


@pytest.mark.parametrize("format", [None, "int4"])
def test_greedy_generation_takes_the_likeliest_tokens(model, format):
    if format:
        model = jaxq.nnx.quantize_model(model, format, group_size=32)
    tokens = generate(model, Sampling(6))
    logits = forward(model, np.hstack([TOKENS, tokens]))
    np.testing.assert_array_equal(tokens, np.argmax(logits, -1)[:, -7:-1])


def test_quantized_tied_model_stays_near_float_and_generates_in_bfloat16(tmp_path):
    model = load_model(write_checkpoint(tmp_path), jnp.bfloat16)
    small = jaxq.nnx.quantize_model(model, "int8")
    expected = np.stack([oracle_logits(row, CONFIG) for row in TOKENS])
    assert relative_error(forward(small, TOKENS), expected) < 0.05
    assert generate(small, Sampling(3)).shape == (2, 3)


def test_generation_ends_when_every_row_has_stopped(model):
    free = generate(model, Sampling(6))
    stopped = generate(model, Sampling(6, stop_tokens=(int(free[0, 1]), int(free[1, 3]))))
    np.testing.assert_array_equal(stopped, [free[0, [0, 1, 1, 1]], free[1, :4]])


def test_sampling_follows_the_seed(model):
    first, again, other = (generate(model, Sampling(6, 1.0), seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "config.json: model_type is 'gpt2'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "yarn"}}, "rope scaling is 'yarn'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "needs 'factor'"),
        ({"hidden_size": None}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 4}, "cannot share"),
        ({"intermediate_size": 128}, "up_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_bad_config_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_model(write_checkpoint(tmp_path, **changes), jnp.float32)


@pytest.mark.parametrize("name", ["config.json", "model-1.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("version 1")])
def test_missing_or_damaged_file_is_named(tmp_path, name, damage):
    damage(write_checkpoint(tmp_path, shards=2) / name)
    with pytest.raises(ValueError, match=name):
        load_model(tmp_path, jnp.float32)


def test_shard_index_stays_in_its_folder(tmp_path):
    index = write_checkpoint(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}}))
    with pytest.raises(ValueError, match="outside its folder"):
        load_model(tmp_path, jnp.float32)


GGUF_NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}
GGUF_KEYS = {
    "general.architecture": "llama",
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": MLP,
    "llama.block_count": 2,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": KV_HEADS,
    "llama.attention.key_length": HEAD_DIM,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": 500.0,
}


def random_gguf_tensors(rng, tied):
    """GGUF's tensors, and the same weights as Hugging Face orders and names them."""
    stored, weights = {}, {}
    for name, w in TENSORS.items():
        if tied and name == "lm_head.weight":
            continue
        if w.ndim == 1 or "0.mlp.up_proj" in name:
            tensor, weights[name] = plain(w.astype(np.float32)), w
        else:
            kind, size = ("Q8_0", 0.002) if "1.self_attn.v_proj" in name else ("Q4_0", 0.03)
            tensor, weights[name] = random_blocks(rng, kind, w.shape, size)
        if "q_proj" in name or "k_proj" in name:
            heads = weights[name].reshape(-1, HEAD_DIM, WIDTH)
            weights[name] = np.hstack([heads[:, 0::2], heads[:, 1::2]]).reshape(w.shape)
        stored[functools.reduce(lambda s, pair: s.replace(*pair), GGUF_NAMES.items(), name)] = (
            tensor
        )
    return stored, weights


@pytest.mark.parametrize("tied", [True, False])
def test_gguf_of_mixed_types_stays_packed_and_matches_float64(tmp_path, rng, tied):
    stored, weights = random_gguf_tensors(rng, tied)
    config, keys = CONFIG | {"tie_word_embeddings": tied}, GGUF_KEYS
    if not tied:
        config, keys = config | {"rope_theta": 5e5}, keys | {"llama.rope.freq_base": 5e5}
        scaled = config | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 8192}}
        divisors = [oracle_frequency(i, config) / oracle_frequency(i, scaled) for i in range(8)]
        config, stored["rope_freqs.weight"] = scaled, plain(np.float32(divisors))
    write_gguf(tmp_path / "llama.gguf", stored, keys)
    path = find_model(str(tmp_path))
    assert is_quantized(path)
    model = load_model(path, jnp.float32)
    assert model.layers[0].qkv.kernel.matrix.format == model.embed.embedding.matrix.format == "int4"
    assert [part.kernel.matrix.format for part in model.layers[1].qkv.parts] == ["int4", "int8"]
    expected = np.stack([oracle_logits(row, config, weights) for row in TOKENS])
    assert (
        relative_error(forward(model, TOKENS), expected) < PACKED_TOLERANCE[jax.default_backend()]
    )


def test_act_order_gptq_folder_matches_float64(tmp_path, rng):
    stored, weights, shared = dict(TENSORS), dict(TENSORS), rng.permutation(WIDTH)
    for name in (name for name in TENSORS if "_proj" in name):
        n, k = stored.pop(name).shape
        order = (
            shared if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")) else None
        )
        groups = (rng.permutation(k) if order is None else order) // 32
        parts, w = gptq_layer(rng, k, n, 4, groups, magnitude=0.015)
        stored |= prefixed(name.removesuffix(".weight"), parts)
        weights[name] = w.T
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    model = load_model(write_folder(tmp_path, stored, settings, config=CONFIG), jnp.float32)
    assert model.layers[0].qkv.kernel.matrix.transform is not None
    assert isinstance(model.layers[0].gate_up, SideBySide)  # Their orders differ.
    expected = np.stack([oracle_logits(row, CONFIG, weights) for row in TOKENS])
    assert (
        relative_error(forward(model, TOKENS), expected) < PACKED_TOLERANCE[jax.default_backend()]
    )


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({"general.architecture": "qwen2"}, {}, "general.architecture is 'qwen2'"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "'yarn'"),
        ({"llama.rope.dimension_count": 8}, {}, "size of a head"),
        ({}, {"blk.0.attn_q.bias": np.ones(4)}, "no place"),
        ({}, {"rope_freqs.weight": np.arange(1, 9)}, "not Llama 3.1's scaling"),
    ],
)
def test_gguf_of_another_model_is_refused(tmp_path, keys, extra, message):
    arrays = {"token_embd.weight": np.ones((VOCAB, WIDTH))} | extra
    tensors = {name: plain(np.float32(array)) for name, array in arrays.items()}
    with pytest.raises(ValueError, match=f"llama.gguf.*{message}"):
        load_model(write_gguf(tmp_path / "llama.gguf", tensors, GGUF_KEYS | keys), jnp.float32)


@pytest.mark.parametrize(
    ("keys", "space", "expected"),
    [
        ({"model": "gpt2", "pre": "smollm"}, "Ġ", ["Ġab", "Ġab", "1", "2"]),
        ({"model": "gpt2", "pre": "llama-bpe"}, "Ġ", ["<s>", "Ġab", "Ġab", "12"]),
        ({"model": "llama"}, "▁", ["<s>", "▁", "▁ab", "▁ab", "12"]),
    ],
    ids=["smollm", "llama3", "sentencepiece"],
)
def test_tokenizer_from_gguf_metadata(tmp_path, keys, space, expected):
    pytest.importorskip("tokenizers")
    pytest.importorskip("jinja2")
    from tokenizer import Tokenizer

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
    tokenizer = Tokenizer(path)
    assert [tokens[i] for i in tokenizer.encode(" ab ab12")] == expected
    assert tokenizer.decode(tokenizer.encode("ab é!")) == "ab é!"
    assert tokenizer.encode_chat("ab")[-1:] == list(tokenizer.stop_tokens) == [1]


def byte_tokens(known):
    """GPT-2's characters for the 256 bytes."""
    codes = [*range(33, 127), *range(161, 173), *range(174, 324)]
    return [chr(code) for code in codes if chr(code) not in known]
