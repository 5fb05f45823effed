"""Quantize a float checkpoint, one tensor at a time."""

import argparse
import collections
import dataclasses
import functools
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxq._src.accelerate.packing import round_on_host
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.effort import Effort
from jaxq._src.cli.common import (
    add_format_arguments,
    add_source_arguments,
    find_source,
    format_bytes,
    print_table,
)
from jaxq._src.cli.quantize.calibrated import files_of_gguf, fit_model, gains_in, is_language_model
from jaxq._src.cli.quantize.companions import Companions
from jaxq._src.cli.quantize.destination import Destination
from jaxq._src.cli.quantize.plan import Plan, make_plan
from jaxq._src.cli.quantize.rules import FLOAT, choose_by_weights, split_rule
from jaxq._src.cli.quantize.stacks import AXIS_ORDERS
from jaxq._src.formats import FORMATS, get_format
from jaxq._src.io.errors import printable
from jaxq._src.io.names import is_one_of_several
from jaxq._src.io.own.file import write_own_file
from jaxq._src.io.own.nest import Stored
from jaxq._src.io.reading import open_source
from jaxq._src.io.repack import decoding
from jaxq._src.io.source import Source, copy_from_file
from jaxq._src.lm.sources.saving import write_weights
from jaxq._src.quantize.rotation import check_rotatable
from jaxq._src.quantize.rules import Policy, Rule, Scheme
from jaxq._src.runtime.checks import is_finite_float32, require

_MOST_ALIKE = 4  # More tensors than this, which differ only in their numbers, are listed as one.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, "SRC")
    parser.add_argument(
        "destination",
        metavar="DST",
        type=Path,
        help="a .safetensors file, or a folder, which also gets all of SRC that is not weights",
    )
    add_format_arguments(parser)
    parser.add_argument("--rotate", action="store_true", help="spread the outliers of each input")
    parser.add_argument(
        "--embeddings", choices=[*FORMATS, FLOAT], default="int8", help="default: int8"
    )
    parser.add_argument(
        "--rule",
        metavar="PATTERN=FORMAT",
        type=split_rule,
        action="append",
        default=[],
        help="a format, as int4 or int4/32, or float, for a glob's tensors; the first match wins",
    )
    parser.add_argument(
        "--calibrate",
        metavar="TEXT",
        type=Path,
        help="a UTF-8 text file to fit the rounding to; for a model that `jaxq generate` runs",
    )
    parser.add_argument(
        "--sample",
        metavar="CHUNKS",
        type=int,
        default=0,
        help="calibrate on so many chunks of 512 tokens that the model writes itself",
    )
    parser.add_argument(
        "--tune", action="store_true", help="after calibrating, train the scales on the whole model"
    )
    parser.add_argument(
        "--bits", type=float, help="choose each layer's format and group size, for this mean size"
    )
    parser.add_argument(
        "--stack-axes",
        choices=AXIS_ORDERS,
        help="the last two axes of stacked experts, for when their shapes do not tell",
    )


def run(arguments: argparse.Namespace) -> None:
    policy = _policy(arguments)
    is_calibrated = arguments.calibrate is not None or arguments.sample != 0
    Effort(arguments.bits, arguments.tune).check_options(policy.default, is_calibrated)
    destination = Destination(arguments.destination)
    location = find_source(arguments)
    if is_one_of_several(location):
        raise ValueError(
            f"{location} is one shard, which holds only part of a model; name its folder or index"
        )
    source = open_source(location)
    plan = make_plan(source, policy, arguments.stack_axes)
    companions = Companions(location, source, destination)
    destination.refuse_to_harm(source, location, companions.files)
    if any(get_format(scheme.format).is_coarse for scheme in plan.schemes.values()):
        warnings.warn(
            "rounding to 2 bits or fewer ruins a model that was not trained for it", stacklevel=1
        )

    write = functools.partial(_write_weights, source=source, plan=plan)
    if is_calibrated or (arguments.bits is not None and is_language_model(source)):
        model = fit_model(source, policy, plan, arguments, destination.progress)
        write = functools.partial(write_weights, config=model.config, params=model.params)
    elif arguments.bits is not None:
        choose_by_weights(arguments.bits, source, policy, plan)

    with destination.all_or_nothing():
        companions.copy()
        for name, contents in (files_of_gguf(source) if destination.is_folder else {}).items():
            with destination.writing(name) as path:
                path.write_bytes(contents)
        with destination.writing(destination.weights.name) as path:
            write(path)
    if is_calibrated:
        shutil.rmtree(destination.progress, ignore_errors=True)

    _list_floats(source, plan)
    if companions.other_weights:
        names = printable(", ".join(companions.other_weights), 1000)
        print(f"Other files of weights were not copied: {names}")
    before = format_bytes(sum(entry.nbytes for entry in source.entries.values()))
    after = format_bytes(destination.weights.stat().st_size)
    print(
        f"Quantized {len(plan.schemes)} of {len(source)} tensors, from {before} to {after}: "
        f"{printable(destination.weights, 1000)}"
    )


def _policy(arguments: argparse.Namespace) -> Policy:
    default = Scheme.create(
        arguments.format, arguments.group_size, not arguments.asymmetric, rotate=arguments.rotate
    )
    rules: dict[str, Rule] = {}
    for pattern, rule in arguments.rule:
        rules.setdefault(pattern, rule)
    embeddings = None if arguments.embeddings == FLOAT else arguments.embeddings
    return Policy(default, rules, embeddings, "--rule {!r}")


def _write_weights(path: Path, source: Source, plan: Plan) -> None:
    total = sum(entry.nbytes for entry in source.entries.values())
    progress = tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None)
    with progress, write_own_file(path) as writer:
        names, gains = {}, gains_in(source)
        for name, entry in source.entries.items():
            progress.set_description(printable(name, 40))
            names[name] = writer.add(name, _convert(source, name, plan, gains.get(name)))
            progress.update(entry.nbytes)
        flat = {name: Stored(name) for name in names}
        writer.tree = _renamed(flat if source.tree is None else source.tree, names)


def _renamed(tree: Any, names: dict[str, str]) -> Any:
    """A tensor's name in the file changes if one of a packed tensor's parts has taken it."""
    if isinstance(tree, dict):
        return {key: _renamed(child, names) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_renamed(child, names) for child in tree)
    return dataclasses.replace(tree, name=names[tree.name]) if isinstance(tree, Stored) else tree


def _convert(
    source: Source, name: str, plan: Plan, read_gains: Callable[[], Any] | None
) -> QArray | np.ndarray:
    tensor = source.entries[name].load()
    if (scheme := plan.schemes.get(name)) is None or isinstance(tensor, QArray):
        return tensor
    if name in plan.transposed:
        tensor = tensor.mT
    if scheme.rotate:
        check_rotatable(tensor.shape[-2], f"'{printable(name)}'")
    gains = read_gains and read_gains()
    fits = gains is not None and gains.shape == tensor.shape[:-1]  # Unless --stack-axes disagrees.
    with decoding(source.path, name):
        return round_on_host(tensor, scheme, _fetch, gains if fits else None)


def _fetch(part: np.ndarray) -> jax.Array:
    piece: jax.Array = jax.device_put(copy_from_file(part))
    require(piece, is_finite_float32, "it holds NaN or Inf, or values too large for float32")
    return piece


def _list_floats(source: Source, plan: Plan) -> None:
    alike = collections.defaultdict(list)
    for name, reason in plan.floats.items():
        alike[re.sub(r"\b\d+\b", "*", name), reason].append(name)
    rows = [("left in float", "size", "because")]
    for (pattern, reason), names in alike.items():
        sizes = {name: source.entries[name].nbytes for name in names}
        if len(names) > _MOST_ALIKE:
            sizes = {f"{pattern} ({len(names)} tensors)": sum(sizes.values())}
        rows += [(printable(name), format_bytes(size), reason) for name, size in sizes.items()]
    if alike:
        print_table(rows, "<><")
        print()
