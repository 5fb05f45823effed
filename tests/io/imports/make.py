"""Has llama.cpp and llmcompressor write checkpoints, and records what their own decoders give.

It needs llama.cpp's programs on the PATH, and `pip install gguf llmcompressor`, but not jaxq.

    python tests/imports/make.py                  # the small files beside this script
    python tests/imports/make.py --smollm2 DIR    # for tests/test_read_smollm2.py; 3 GB
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
GGUF_TYPES = (
    "q8_0 q4_0 q4_1 q4_k tq1_0 tq2_0 q1_0 q5_0 q5_1 q5_k iq4_nl iq4_xs mxfp4 q2_k q3_k q6_k iq3_s"
)
GROUPS = {"strategy": "group", "group_size": 32}
SCHEMES = {
    "int4": ("pack-quantized", {"num_bits": 4, **GROUPS}),
    "int4-zeros": ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}),
    "int3": ("pack-quantized", {"num_bits": 3, **GROUPS}),
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8-blocks": (
        "float-quantized",
        {"type": "float", "strategy": "block", "block_structure": [16, 32]},
    ),
}


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout


def llama_writer(path, config):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    return writer


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source, path, kind, *options):
    """Writes `path`, and beside it the float32 tensors that llama.cpp decodes from it."""
    run("llama-quantize", *options, source, path, kind)
    with tempfile.TemporaryDirectory() as scratch:
        decoded = Path(scratch, "decoded.gguf")
        run("llama-quantize", "--allow-requantize", path, decoded, "F32")
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(decoded).tensors}
        save = np.savez_compressed if decoded.stat().st_size < 2**20 else np.savez
        save(path.with_suffix(".npz"), **tensors)


def compress(source, folder, scheme, keep=""):
    """Writes `folder`, with the matrices that compressed-tensors decodes from it."""
    layout, arguments = SCHEMES[scheme]
    group = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    recipe = QuantizationModifier(config_groups={"all": group}, ignore=["lm_head"])
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True, quantization_format=layout)
    (folder / "recipe.yaml").unlink(missing_ok=True)
    matrices = {
        name: weight.clone()
        for name, weight in decompress(folder).state_dict().items()
        if name.endswith("_proj.weight") and keep in name
    }
    save_file(matrices, folder.with_suffix(".safetensors"))


def decompress(folder):
    plain = transformers.CompressedTensorsConfig(run_compressed=False)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=plain)


def record_greedy_text(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = decompress(folder).float().generate(**prompt, max_new_tokens=8, do_sample=False)
    folder.with_suffix(".txt").write_text(tokenizer.decode(tokens[0]))


def make_small(out):
    kinds = GGUF_TYPES.split()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "float.gguf")
        writer = llama_writer(source, transformers.LlamaConfig(num_hidden_layers=len(kinds)))
        options = []
        for index, kind in enumerate(kinds):
            writer.add_tensor(f"blk.{index}.ffn_up.weight", rng.standard_normal((3, 512), "f4"))
            options += ["--tensor-type", rf"blk\.{index}\.ffn_up={kind}"]
        finish(writer)
        quantize_gguf(source, out / "types.gguf", "Q8_0", *options)

    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        for scheme in SCHEMES:
            compress(scratch, out / scheme, scheme, keep="self_attn.q")
            (out / scheme / "generation_config.json").unlink()


def convert_smollm2(folder, path):
    """As llama.cpp's convert_hf_to_gguf.py does, which its packages do not ship."""
    config = transformers.AutoConfig.from_pretrained(folder)
    writer = llama_writer(path, config)
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        w = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            w = w.reshape(-1, 2, config.head_dim // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), w)
    finish(writer)


def make_smollm2(out):
    patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=patterns))
    out.mkdir(parents=True, exist_ok=True)
    source = out / "float.tmp"
    convert_smollm2(folder, source)
    for kind in ("Q4_K_M", "Q4_0", "Q8_0"):
        path = out / f"{kind}.gguf"
        quantize_gguf(source, path, kind)
        text = run("llama-completion", "-m", path, "-p", PROMPT, "-n", 8, "--temp", 0, "-no-cnv")
        path.with_suffix(".txt").write_bytes(text)
    source.unlink()
    for scheme in ("int4-zeros", "int8", "fp8"):
        compress(folder, out / scheme, scheme)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(out / scheme)
    record_greedy_text(out / "int4-zeros")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smollm2", type=Path, metavar="DIR")
    if folder := parser.parse_args().smollm2:
        make_smollm2(folder)
    else:
        make_small(Path(__file__).parent)
