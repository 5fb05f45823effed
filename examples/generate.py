"""Generates text with a pretrained model: `jaxq generate`, with a default model and prompt."""

import argparse
import os
import sys

import jaxq.io

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A small model needs small groups. These formats keep their own: nvfp4's are smaller still, and
# the others are only for models that were trained for them.
GROUP_SIZE, KEEP_THEIR_GROUPS = 32, ("nvfp4", "int2", "ternary", "sub1")


def command(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hub name, a folder or a GGUF file"
    )
    parser.add_argument("--format", help="by default int4; none runs the model as it is stored")
    parser.add_argument("--group-size", help=f"by default {GROUP_SIZE}")
    parser.add_argument("--activations", choices=["int8", "int16", "int4", "fp8"])
    parser.add_argument("--mesh", metavar="DEVICES", help="run tensor-parallel")
    parser.add_argument("--max-new-tokens", default=128)
    parser.add_argument("--temperature", default=0.0, help="0 is greedy")
    parser.add_argument("--seed", default=0)
    parser.add_argument("--raw", action="store_true", help="skip the chat template")
    options = vars(parser.parse_args(arguments))
    model, prompt, is_raw = (options.pop(name) for name in ("model", "prompt", "raw"))

    if any(entry.format for entry in jaxq.io.open_source(model).entries.values()):
        options["group_size"] = None
    elif options["group_size"] is None and options["format"] not in KEEP_THEIR_GROUPS:
        options["group_size"] = GROUP_SIZE
    flags = [f"--{name.replace('_', '-')}={v}" for name, v in options.items() if v is not None]
    return ["generate", *flags, *["--raw"] * is_raw, "--", model, prompt]


if __name__ == "__main__":
    try:
        os.execv(sys.executable, [sys.executable, "-P", "-m", "jaxq", *command(sys.argv[1:])])
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
