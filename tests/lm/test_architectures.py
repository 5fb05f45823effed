"""Each architecture against the logits that transformers gave it; see models/make.py."""

import jax
import numpy as np
import pytest

import jaxq.lm
from jaxq._src.lm.generation import programs
from jaxq._src.lm.generation.experts import fastest_experts
from jaxq._src.lm.model.architectures import ARCHITECTURES
from jaxq._src.lm.model.config import parse_config
from jaxq._src.lm.model.experts import mix_experts, up_roles
from language_models import (
    EXPECTED,
    IDS,
    MODELS,
    assert_logits,
    copy_model,
    float_model,
    tensors_of,
)
from oracle import F32, normal, random_weights, tolerance

NAMES = [name for name in ARCHITECTURES if name != "ministral"]


@pytest.mark.parametrize("name", NAMES)
def test_prefill_and_cached_steps(name):
    """Every window is shorter than the prefill."""
    runner, expected = float_model(name)._runner, EXPECTED[name][:1]
    caches, pieces = runner.empty_caches(1, 64), []
    for ids in np.split(IDS[:1].astype(np.int32), range(9, 20), axis=1):
        x, caches = runner._read_chunk(ids, ids.size, caches)
        pieces += np.split(np.asarray(x), ids.size, axis=1)
    logits = programs.to_logits(runner.setup, runner._outer, np.hstack(pieces))
    assert_logits(logits, expected)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma3_text"])
def test_logits_and_the_pure_function(name):
    model = float_model(name)
    assert_logits(model.logits(IDS), EXPECTED[name])
    assert_logits(jax.jit(model.apply)(model.params, IDS), EXPECTED[name])


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".gguf")])
def test_gguf_from_llama_cpp(name):
    model = float_model(name)
    assert_logits(jax.jit(model.apply)(model.params, IDS[:1]), EXPECTED[name][:1])


@pytest.mark.parametrize(("name", "tokens"), [("gpt_oss", 5), ("qwen3_moe.gguf", 1)])
def test_packed_experts_are_one_operation(rng, name, tokens):
    model = float_model(name)
    config, floats = model.config, dict(model._runner._layers[-1])
    packed = dict(floats)
    for role in (*up_roles(floats), "experts_down"):
        weights = random_weights(rng, floats[role].shape)
        floats[role], packed[role] = np.float32(weights.dense), weights.qw
    x = 5 * normal(rng, (1, tokens, config.width))  # Large enough for gpt-oss to clamp.

    with jax.default_matmul_precision("highest"):
        mix = jax.jit(lambda w: mix_experts(config, w, x, fastest_experts(config, w, None)))
        assert "jaxq_expert_mlp" in str(mix.trace(packed).jaxpr)
        actual, expected = np.asarray(mix(packed)), np.asarray(mix(floats))
    assert np.linalg.norm(actual - expected) < 3 * tolerance(F32) * np.linalg.norm(expected)


def assert_same_model(folder, name):
    model, original = jaxq.lm.load(folder, None, "float32"), float_model(name)
    assert model.config == original.config
    jax.tree.map(np.testing.assert_array_equal, model.params, original.params)


def test_gemma_3_with_its_vision_tower_and_older_settings(tmp_path):
    tensors = {f"language_model.{name}": w for name, w in tensors_of("gemma3_text").items()}
    tensors["vision_tower.patches.weight"] = np.ones((4, 4), np.float32)
    text = float_model("gemma3_text")._fields | {
        "rope_parameters": None,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
        "rope_theta": 1000,
        "rope_local_base_freq": 100,
        "layer_types": None,
        "sliding_window_pattern": 2,
    }
    copy_model(tmp_path, "gemma3_text", tensors, model_type="gemma3", text_config=text)
    assert_same_model(tmp_path, "gemma3_text")


@pytest.mark.parametrize("writer", ["transformers", "mlx"])
def test_experts_that_are_stored_as_stacks(tmp_path, writer):
    tensors, prefix = tensors_of("qwen3_moe"), "model.layers.1.mlp"
    gate, up, down = (
        np.stack([tensors.pop(f"{prefix}.experts.{i}.{part}_proj.weight") for i in range(4)])
        for part in ("gate", "up", "down")
    )
    stacks = {"experts.gate_up_proj": np.hstack([gate, up]), "experts.down_proj": down}
    if writer == "mlx":
        parts = {"gate": gate, "up": up, "down": down}
        stacks = {f"switch_mlp.{part}_proj.weight": stack for part, stack in parts.items()}
    tensors |= {f"{prefix}.{name}": stack for name, stack in stacks.items()}
    assert_same_model(copy_model(tmp_path, "qwen3_moe", tensors), "qwen3_moe")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "config.json: model_type is 'gpt2', but .* only 'llama'"),
        ({"hidden_act": "tanh"}, "hidden_act is 'tanh'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"residual_multiplier": 0.5}, "residual_multiplier is 0.5"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"type": "llama3"}}, "low_freq_factor is missing"),
        ({"rope_parameters": {"mrope_section": [1]}}, "rope_parameters.mrope_section .* not know"),
        ({"layer_types": ["linear_attention"]}, "layer_types is .'linear_attention"),
        ({"hidden_size": None}, "hidden_size is None, but it must be a positive integer"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps is '1e-5'"),
        ({"num_key_value_heads": 3}, "must divide the 4 heads"),
        ({"intermediate_size": 128}, r"gate_proj.weight' has shape \(32, 24\), but .* \(32, 128\)"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.1.self_attn.q_proj.weight"),
    ],
)
def test_an_unknown_setting_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(jaxq.io.BadFileError, match=message):
        jaxq.lm.load(copy_model(tmp_path, **changes))


def test_every_tensor_is_accounted_for(tmp_path):
    tensors = tensors_of("qwen3_moe")
    extra = {"model.layers.0.self_attn.q_proj.bias": np.ones(32, np.float32)}
    with pytest.raises(
        ValueError, match=r"q_proj\.bias', for which a qwen3_moe model has no place"
    ):
        jaxq.lm.load(copy_model(tmp_path, "qwen3_moe", tensors | extra))
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    with pytest.raises(ValueError, match="up_proj for each of 4 experts"):
        jaxq.lm.load(copy_model(tmp_path, "qwen3_moe", tensors))


def test_yarn_lengthens_the_context():
    fields = float_model("qwen3")._fields | {"max_position_embeddings": 64}
    assert parse_config(fields).context == 256


def test_a_folder_without_settings(tmp_path):
    (tmp_path / "model.safetensors").symlink_to(MODELS / "llama" / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        jaxq.lm.load(tmp_path)
