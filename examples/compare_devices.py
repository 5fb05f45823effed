"""Checks that a real model's int4 layers give the same hidden states on a GPU as on the CPU.

`pack` writes the quantized layers and one text's embeddings to a small file. `compare` needs only
that file, so it runs on a machine with no network.
"""

import argparse
import json
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

import jaxq.nnx
from llama import Layer, empty_cache, make_positions
from llama_config import Config, parse_config

TOKENS = 64
STEP_TOKENS = 4
MATMULS_PER_LAYER = 4
# jaxq's bound on one matmul's relative error. Independent errors add in quadrature, so a chain of
# n matmuls is allowed sqrt(n) times as much.
MATMUL_TOLERANCE = {"float32": 1e-3, "bfloat16": 8e-3}


def quantize(layer: Layer) -> Layer:
    return jaxq.nnx.quantize_model(layer, "int4", group_size=128)


def leaf_name(index: int, path: jax.tree_util.KeyPath) -> str:
    return f"{index}/{jax.tree_util.keystr(path, simple=True, separator='/')}"


def pack(name: str | None, text: Path, file: Path) -> None:
    # Imported here so that `compare` needs nothing beyond JAX, Flax and jaxq.
    from checkpoint import DEFAULT_MODEL, find_model, load_model, read_json
    from tokenizer import Tokenizer

    folder = find_model(name or DEFAULT_MODEL)
    tokens = Tokenizer(folder).encode(text.read_text(encoding="utf-8"))[:TOKENS]
    if len(tokens) < TOKENS:
        raise ValueError(f"{text} has {len(tokens)} tokens, but {TOKENS} are needed")
    model = load_model(folder, jnp.float32)
    arrays = {
        leaf_name(index, path): leaf
        for index, layer in enumerate(model.layers)
        for path, leaf in jax.tree.leaves_with_path(quantize(layer))
    }
    arrays["embeddings"] = model.embed(jnp.array([tokens]))
    arrays["config"] = json.dumps(read_json(folder / "config.json"))
    with file.open("wb") as stream:
        np.savez_compressed(stream, **arrays)
    print(f"{file}: {len(model.layers)} layers, {file.stat().st_size / 2**20:.1f} MiB")


def unpack_layers(arrays: dict[str, np.ndarray], config: Config, dtype: DTypeLike) -> list[Layer]:
    blank = jax.eval_shape(lambda: quantize(Layer(config, dtype=dtype, rngs=nnx.Rngs(0))))

    def fill(index: int) -> Layer:
        return jax.tree.map_with_path(
            lambda path, leaf: arrays[leaf_name(index, path)].astype(leaf.dtype), blank
        )

    try:
        return [fill(index) for index in range(config.layers)]
    except KeyError as name:
        raise ValueError(f"the file lacks {name}; pack it with this version of jaxq") from None


@jax.jit
def as_prefill(layer: Layer, x: Array) -> Array:
    return layer(x, make_positions(layer.config, x.shape[1]))[0]


@jax.jit
def as_cached_steps(layer: Layer, x: Array) -> Array:
    def step(cache: Array, start: Array) -> tuple[Array | None, Array]:
        piece = jax.lax.dynamic_slice_in_dim(x, start, STEP_TOKENS, axis=1)
        y, updated = layer(piece, make_positions(layer.config, STEP_TOKENS, start), cache)
        return updated, y

    cache = empty_cache(layer.config, 1, TOKENS, x.dtype)[0]
    return jax.lax.scan(step, cache, jnp.arange(0, TOKENS, STEP_TOKENS))[1].reshape(x.shape)


def relative_error(actual: Array, expected: Array) -> float:
    """The root mean square over tokens, since the first token's huge state would hide the rest."""
    a, b = (np.asarray(states).astype(np.float64) for states in (actual, expected))
    return float(np.sqrt(np.mean(np.square(a - b).sum(-1) / np.square(b).sum(-1))))


def compare_mode(
    run: jax.stages.Wrapped, layers: list[Layer], embeddings: np.ndarray
) -> tuple[float, float, Array]:
    """Returns the worst error of a layer alone, the error after all, and the CPU's last state."""
    cpu, device = jax.devices("cpu")[0], jax.devices()[0]
    on_cpu, on_device = jax.device_put(embeddings, cpu), jax.device_put(embeddings, device)
    errors = []
    for layer in layers:
        moved = jax.device_put(layer, device)
        alone = run(moved, jax.device_put(on_cpu, device))
        on_cpu, on_device = run(jax.device_put(layer, cpu), on_cpu), run(moved, on_device)
        errors.append(relative_error(alone, on_cpu))
    return float(np.max(errors)), relative_error(on_device, on_cpu), on_cpu


def compare(file: Path) -> bool:
    try:
        arrays = dict(np.load(file))
        config = parse_config(json.loads(str(arrays["config"])))
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{file} is not a whole file from `pack`") from error
    print(f"Relative error of {jax.devices()[0].device_kind} against the CPU, {TOKENS} tokens")
    print(f"{'':<18}{'worst layer (limit)':<22}{'all layers (limit)':<22}CPU against its float32")
    passed, first = True, None
    for dtype, tolerance in MATMUL_TOLERANCE.items():
        layers = unpack_layers(arrays, config, dtype)
        embeddings = arrays["embeddings"].astype(jnp.dtype(dtype))
        layer_limit = tolerance * MATMULS_PER_LAYER**0.5
        model_limit = layer_limit * config.layers**0.5
        for mode, run in (("prefill", as_prefill), ("steps", as_cached_steps)):
            layer_error, model_error, states = compare_mode(run, layers, embeddings)
            first = states if first is None else first
            within = layer_error <= layer_limit and model_error <= model_limit
            passed &= within
            print(
                f"{dtype:<9}{mode:<9}{layer_error:.1e} ({layer_limit:.1e})     "
                f"{model_error:.1e} ({model_limit:.1e})     "
                f"{relative_error(states, first):.1e}  {'ok' if within else 'FAILED'}"
            )
    return passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    packer = commands.add_parser("pack")
    packer.add_argument("text", type=Path, help=f"a text file; its first {TOKENS} tokens are used")
    packer.add_argument("file", type=Path, help="the file to write")
    packer.add_argument("--model", help="a Hugging Face name or a folder")
    commands.add_parser("compare").add_argument("file", type=Path, help="a file from `pack`")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    if args.command == "pack":
        pack(args.model, args.text, args.file)
        return
    if jax.default_backend() == "cpu":
        print("warning: JAX sees no GPU, so this compares the CPU with itself", file=sys.stderr)
    # Otherwise attention's float32 products would use TF32, and jaxq would get the blame.
    with jax.default_matmul_precision("highest"):
        if not compare(args.file):
            sys.exit("the devices disagree")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
