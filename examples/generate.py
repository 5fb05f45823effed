"""Generates text with a pretrained Llama, quantized in one line."""

import argparse
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxq.nnx
from checkpoint import DEFAULT_MODEL, find_model, is_quantized, load_model
from decoding import Sampling, decode, prefill
from parallel import make_mesh, shard_model
from tokenizer import Tokenizer

# A small model needs small groups. These formats keep their own: nvfp4's are smaller still, and
# the others are only for models that were trained for them.
GROUP_SIZE, KEEP_THEIR_GROUPS = 32, ("nvfp4", "int2", "ternary", "sub1")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hugging Face name, a folder or a GGUF file"
    )
    parser.add_argument(
        "--format",
        help="any of jaxq's formats, or none to run the model as it is stored; by default int4, "
        "or none for a model that is already quantized",
    )
    parser.add_argument(
        "--group-size",
        type=int,
        help=f"by default {GROUP_SIZE}, or the format's own for {', '.join(KEEP_THEIR_GROUPS)}",
    )
    parser.add_argument("--activations", choices=["int8", "int16", "int4", "fp8"])
    parser.add_argument("--mesh", type=int, metavar="DEVICES", help="run tensor-parallel")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--raw", action="store_true", help="skip the chat template")
    return parser.parse_args()


def choose_format(args: argparse.Namespace, checkpoint: Path) -> str:
    if is_quantized(checkpoint):
        if args.activations or args.format not in (None, "none"):
            raise ValueError(f"{args.model} is already quantized; omit --format and --activations")
        return "none"
    if args.activations and args.format == "none":
        raise ValueError("--activations needs quantized weights, but --format is none")
    return args.format or "int4"


def main(args: argparse.Namespace) -> None:
    mesh = None if args.mesh is None else make_mesh(args.mesh)
    checkpoint = find_model(args.model)
    format = choose_format(args, checkpoint)
    tokenizer = Tokenizer(checkpoint)
    sampling = Sampling(args.max_new_tokens, args.temperature, tokenizer.stop_tokens)
    encode = tokenizer.encode if args.raw else tokenizer.encode_chat
    prompt = jnp.array([encode(args.prompt)], jnp.int32)

    model = load_model(checkpoint, jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    if format != "none":
        group_size = args.group_size or (None if format in KEEP_THEIR_GROUPS else GROUP_SIZE)
        model = jaxq.nnx.quantize_model(
            model, format, group_size=group_size, activations=args.activations
        )
    if mesh is not None:
        model = shard_model(model, mesh)

    key = jax.random.key(args.seed)
    generation = jax.block_until_ready(prefill(model, prompt, sampling, key))
    compiled_decode = decode.lower(model, generation, sampling, key).compile()
    began = time.perf_counter()
    generation = jax.block_until_ready(compiled_decode(model, generation, key))
    seconds = time.perf_counter() - began

    length = int(generation.length)
    print(tokenizer.decode(generation.tokens[0, :length].tolist()))
    speed = (length - 1) / seconds  # the first token came from the prefill
    device = ("" if mesh is None else f"{mesh.size} x ") + jax.devices()[0].device_kind
    print(f"\n{length} tokens, {speed:.1f} tokens/s on {device}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except ValueError as error:
        sys.exit(f"error: {error}")
