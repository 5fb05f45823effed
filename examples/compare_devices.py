"""Checks that a real model in int4 gives the same logits on a GPU as on the CPU.

`pack` writes the quantized model and a text's tokens to one file. `compare` needs only that file,
so it runs on a machine with no network.
"""

import argparse
import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np

import jaxq.lm
from evaluate import DEFAULT_MODEL

TOKENS = 64
MATMULS_PER_LAYER = 4  # One after another.
# jaxq's bound on one matmul's relative error. Independent errors add in quadrature, so a chain of
# n matmuls is allowed sqrt(n) times as much.
MATMUL_TOLERANCE = {"float32": 1e-3, "bfloat16": 8e-3}


def pack(name: str, text: Path, file: Path) -> None:
    lm = jaxq.lm.load(name, "int4", "float32")
    tokens = lm.tokenizer.encode(text.read_text(encoding="utf-8-sig"))[:TOKENS]
    if len(tokens) < TOKENS:
        raise ValueError(f"{text} has {len(tokens)} tokens, but {TOKENS} are needed")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(file, "w") as archive:
        lm.save(folder)
        np.save(Path(folder, "tokens.npy"), [tokens])
        for path in Path(folder).iterdir():
            archive.write(path, path.name)
    print(f"{file}: {file.stat().st_size / 2**20:.1f} MiB")


def compare(file: Path) -> bool:
    cpu, device = jax.devices("cpu")[0], jax.devices()[0]
    print(f"Relative error of {device.device_kind} against the CPU, {TOKENS} tokens")
    passed = True
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(file) as archive:
        archive.extractall(folder)
        tokens = np.load(Path(folder, "tokens.npy"))
        for dtype, tolerance in MATMUL_TOLERANCE.items():
            logits = []
            for place in (cpu, device):
                with jax.default_device(place):
                    lm = jaxq.lm.load(folder, dtype=dtype)
                    logits.append(np.asarray(lm.logits(tokens), np.float64))
            error = np.linalg.norm(logits[1] - logits[0]) / np.linalg.norm(logits[0])
            limit = tolerance * (MATMULS_PER_LAYER * len(lm.config.layers) + 1) ** 0.5
            print(
                f"{dtype:<9}{error:.1e} (limit {limit:.1e})  {'ok' if error <= limit else 'FAILED'}"
            )
            passed &= bool(error <= limit)
    return passed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    packer = commands.add_parser("pack")
    packer.add_argument("text", type=Path, help=f"a text file; its first {TOKENS} tokens are used")
    packer.add_argument("file", type=Path, help="the file to write")
    packer.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder")
    commands.add_parser("compare").add_argument("file", type=Path, help="a file from `pack`")
    args = parser.parse_args(arguments)
    if args.command == "pack":
        pack(args.model, args.text, args.file)
        return
    if jax.default_backend() == "cpu":
        print("warning: JAX sees no GPU, so this compares the CPU with itself", file=sys.stderr)
    if not compare(args.file):
        sys.exit("the devices disagree")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"error: {error}")
