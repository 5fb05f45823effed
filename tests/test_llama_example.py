"""The Llama example on a tiny random checkpoint, against a float64 NumPy forward pass."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxq.nnx

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from checkpoint import load_model
from decoding import Sampling, decode, prefill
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


def oracle_logits(tokens, config):
    """One sequence, a head at a time, with rotary embeddings as complex products."""
    weights = {name.removesuffix(".weight"): w.astype(np.float64) for name, w in TENSORS.items()}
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
        ({"intermediate_size": 128}, "down_proj.weight has shape"),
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
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        load_model(tmp_path, jnp.float32)


def test_shard_index_stays_in_its_folder(tmp_path):
    index = write_checkpoint(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}}))
    with pytest.raises(ValueError, match="outside its folder"):
        load_model(tmp_path, jnp.float32)
