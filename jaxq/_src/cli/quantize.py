"""Quantize a float checkpoint, one tensor at a time."""

import argparse
import json
import re
import shutil
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.cli.common import add_format_arguments, format_bytes
from jaxq._src.formats import FORMATS, get_format
from jaxq._src.io.errors import printable
from jaxq._src.io.hub import download
from jaxq._src.io.names import INDEX_SUFFIX
from jaxq._src.io.own.file import NAME_IN_FOLDER, write_own_file
from jaxq._src.io.own.nest import Stored
from jaxq._src.io.reading import open_source
from jaxq._src.io.repack import decoding
from jaxq._src.io.source import Entry, Source, copy_from_file
from jaxq._src.quantize.rounding import round_from_host
from jaxq._src.quantize.rules import Policy, Scheme, Weight
from jaxq._src.runtime.checks import is_finite_float32, require

_FLOAT = "float"
_FLOAT_TYPES = {"f64", "f32", "f16", "bf16", "float64", "float32", "float16", "bfloat16"}
_EMBEDDING = re.compile(r"embed|embd|\bw[tp]e\b")
_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="anything that jaxq.io.read opens")
    parser.add_argument(
        "destination",
        metavar="DST",
        type=Path,
        help="a .safetensors file, or a folder, which also gets the config and the tokenizer",
    )
    add_format_arguments(parser)
    parser.add_argument(
        "--embeddings", choices=[*FORMATS, _FLOAT], default="int8", help="default: int8"
    )
    parser.add_argument(
        "--rule",
        metavar="PATTERN=FORMAT",
        type=_split_rule,
        action="append",
        default=[],
        help="a format, or float, for the tensors that match a glob; the first match wins",
    )


def run(arguments: argparse.Namespace) -> None:
    default = Scheme.create(arguments.format, arguments.group_size, not arguments.asymmetric)
    source = open_source(download(arguments.source))
    plan = _plan(source, default, arguments.embeddings, arguments.rule)
    is_folder = _is_folder(arguments.destination)
    path = arguments.destination / NAME_IN_FOLDER if is_folder else arguments.destination
    _refuse_to_overwrite(source, path)
    if any(get_format(scheme.format).is_coarse for scheme in plan.values()):
        warnings.warn(
            "rounding to 2 bits or fewer ruins a model that was not trained for it", stacklevel=1
        )

    path.parent.mkdir(parents=True, exist_ok=True)
    with write_own_file(path) as writer:
        for index, name in enumerate(source.entries, 1):
            _show_progress(f"{index}/{len(source)} {printable(name, 60)}")
            writer.tree[name] = Stored(writer.add(name, _convert(source, name, plan.get(name))))
    _show_progress("")
    if is_folder:
        _copy_companions(source, path.parent)
    before = format_bytes(sum(entry.nbytes for entry in source.entries.values()))
    print(
        f"Quantized {len(plan)} of {len(source)} tensors, from {before} to "
        f"{format_bytes(path.stat().st_size)}: {printable(path, 1000)}"
    )


def _split_rule(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern or format not in (*FORMATS, _FLOAT):
        formats = ", ".join([*FORMATS, _FLOAT])
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT, with one of {formats}")
    return pattern, format


def _plan(
    source: Source, default: Scheme, embeddings: str, rules: list[tuple[str, str]]
) -> dict[str, Scheme]:
    """The scheme of each tensor that is to be quantized."""
    formats: dict[str, str | None] = {}
    for pattern, format in rules:
        formats.setdefault(pattern, None if format == _FLOAT else format)
    policy = Policy(default, formats, None if embeddings == _FLOAT else embeddings, "--rule {!r}")
    weights = {}
    for name, entry in source.entries.items():
        # Outside GGUF, more axes mean a convolution as often as a stack.
        is_layer = name.endswith(("weight", "kernel")) and (
            len(entry.shape) == 2 or (source.layout == "GGUF" and "_exps." in name)
        )
        if _is_float_matrix(entry):
            reason = None if is_layer else "not a layer"
            weights[name] = Weight([name], bool(_EMBEDDING.search(name)), float_because=reason)
    choices = policy.choose(weights, "float matrix")
    plan = {name: scheme for name, (scheme, _) in choices.items() if scheme is not None}
    if not plan and not any(entry.format for entry in source.entries.values()):
        raise ValueError(
            f"{source.path} has nothing to quantize: no float matrix whose name ends in 'weight' "
            "or 'kernel'. Name others with --rule"
        )
    if packed := sum(entry.format is not None for entry in source.entries.values()):
        warnings.warn(f"{packed} tensors are quantized already, and stay so", stacklevel=1)
    return plan


def _is_float_matrix(entry: Entry) -> bool:
    return entry.stored.lower() in _FLOAT_TYPES and len(entry.shape) >= 2 and 0 not in entry.shape


def _is_folder(destination: Path) -> bool:
    suffix = destination.suffix.lower()
    if suffix == ".gguf":
        raise ValueError(f"{destination}: jaxq does not write GGUF; name a .safetensors file")
    if (index := destination / (NAME_IN_FOLDER + INDEX_SUFFIX)).exists():
        raise ValueError(f"{index} would hide the result; choose another DST")
    return suffix != ".safetensors"


def _refuse_to_overwrite(source: Source, path: Path) -> None:
    weights = source.path.parent if source.path.name.endswith(INDEX_SUFFIX) else source.path
    target = path.parent if weights.is_dir() else path
    if target.exists() and target.samefile(weights):
        raise ValueError(f"{path} would replace or join the source's weights; choose another DST")


def _convert(source: Source, name: str, scheme: Scheme | None) -> QArray | np.ndarray:
    tensor = source.entries[name].load()
    if scheme is None or isinstance(tensor, QArray):
        return tensor
    with decoding(source.path, name):
        codec = get_format(scheme.format)
        return round_from_host(tensor, codec, scheme.group_size, scheme.symmetric, _fetch)


def _fetch(part: np.ndarray) -> jax.Array:
    piece: jax.Array = jax.device_put(copy_from_file(part))
    require(piece, is_finite_float32, "it holds NaN or Inf, or values too large for float32")
    return piece


def _copy_companions(source: Source, folder: Path) -> None:
    if not source.path.is_dir():
        return
    if config := {key: v for key, v in source.metadata.items() if key != "quantization_config"}:
        (folder / "config.json").unlink(missing_ok=True)  # It may be a link into a cache.
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    for name in _TOKENIZER_FILES:
        if (source.path / name).is_file():
            (folder / name).unlink(missing_ok=True)
            shutil.copyfile(source.path / name, folder / name)


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
