"""Writes the tiny random models in this folder, with the logits that transformers gives them.

Run it where torch and transformers are installed; the tests need neither. With the path of
llama.cpp's convert_hf_to_gguf.py as an argument, it also converts the models to GGUF.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
IDS = np.random.default_rng(0).integers(3, 48, (2, 20))
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ONE_LAYER = {"num_hidden_layers": 1}
GRANITE = ONE_LAYER | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.25,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
# Each scaling has frequencies that it keeps, blends and stretches.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": {
        "head_dim": 12,
        "rope_parameters": LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 48},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": ONE_LAYER | {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": ONE_LAYER | {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": 300.0}},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [0],
    },
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 12,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        },
    },
    "gpt_oss": {
        "head_dim": 8,
        "intermediate_size": 16,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "sliding_window": 5,
        "rope_parameters": YARN | {"rope_theta": 300.0, "truncate": False},
    },
    "granite": GRANITE,
    "granitemoe": GRANITE | {"intermediate_size": 16, "num_local_experts": 4},
    "bitnet": ONE_LAYER,
}
# GGUF has no place for some settings, so these models differ from those above.
FOR_GGUF = {
    "llama": ONE_LAYER,
    "qwen2": ONE_LAYER | {"use_sliding_window": False},
    "qwen3": {},
    "qwen3_moe": ONE_LAYER | {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma3_text": {"layer_types": None, "query_pre_attn_scalar": 8, **ONE_LAYER},
    "gpt_oss": {},
    "granite": {},
    "granitemoe": {},
}


def write_model(model_type, settings, folder):
    """Returns its float32 logits. The weights are bfloat16, to halve the files."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        is_gain = "norm" in name and model_type != "gemma3_text"
        # The larger gates and ups reach gpt-oss's clamps.
        spread = 0.8 if model_type == "gpt_oss" and "gate_up" in name else 0.25
        weight.data.normal_(float(is_gain), spread)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    saved = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return saved(torch.tensor(IDS)).logits.numpy()


def convert(converter, folder, file):
    """The models have no tokenizer, so that step is left out."""
    vocabulary = {"model": {"vocab": list(range(SIZES["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # For Gemma it counts these.
    script = runpy.run_path(converter)
    hparams = script["ModelBase"].load_hparams(folder, False)
    name = hparams["architectures"][0]
    kind = script["get_model_class"](name)
    with (
        mock.patch.object(kind, "set_vocab", return_value=None),
        mock.patch.object(sys, "argv", ["", str(folder), f"--outfile={file}", "--outtype=bf16"]),
    ):
        script["main"]()


def main(converter=None):
    expected = dict(np.load(HERE / "logits.npz")) if (HERE / "logits.npz").exists() else {}
    for model_type, settings in MODELS.items():
        shutil.rmtree(HERE / model_type, ignore_errors=True)
        expected[model_type] = write_model(model_type, settings, HERE / model_type)
    for model_type, changes in FOR_GGUF.items() if converter else ():
        with tempfile.TemporaryDirectory() as folder:
            name = f"{model_type}.gguf"
            expected[name] = write_model(model_type, MODELS[model_type] | changes, Path(folder))
            convert(converter, Path(folder), HERE / name)
    np.savez(HERE / "logits.npz", **expected | {"ids": IDS})


if __name__ == "__main__":
    main(*sys.argv[1:])
