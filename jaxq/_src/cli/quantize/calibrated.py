"""What `jaxq quantize` does for a model that `jaxq.lm` can run."""

import argparse
import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxq._src.cli.common import read_text
from jaxq._src.cli.quantize.plan import Plan
from jaxq._src.cli.quantize.rules import print_rule_options
from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.source import Source
from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.loading import choose_types, load_checkpoint
from jaxq._src.lm.recipe import Recipe
from jaxq._src.lm.sources.checkpoint import as_checkpoint
from jaxq._src.lm.sources.gains import find_gains
from jaxq._src.lm.sources.saving import companion_files
from jaxq._src.lm.sources.weights import choose_schemes
from jaxq._src.quantize.rules import Policy, Scheme


def is_language_model(source: Source) -> bool:
    try:
        return not as_checkpoint(source).is_quantized
    except (BadFileError, FileNotFoundError):
        return False


def fit_model(
    source: Source, policy: Policy, plan: Plan, arguments: argparse.Namespace, progress: Path
) -> LanguageModel:
    """Also brings `plan` into line with what the model's own names and shapes have decided.

    Calibration keeps its matrices in the folder `progress`.
    """
    scheme, table = policy.default, policy.embeddings
    recipe = Recipe(
        scheme.format,
        scheme.group_size,
        scheme.symmetric,
        rules=policy.rules,
        embeddings=None if table is None else table.format,
        calibration=arguments.calibrate and read_text(arguments.calibrate),
        rotate=scheme.rotate,
        sample=arguments.sample,
        bits=arguments.bits,
        tune=arguments.tune,
    )
    recipe = dataclasses.replace(recipe, resume=progress if recipe.is_calibrated else None)
    checkpoint = as_checkpoint(source)
    names = {slot.name: [part.name for part in parts] for slot, parts in checkpoint.tensors}

    def announce(_: Policy, chosen: Mapping[str, Scheme]) -> None:
        print_rule_options(
            policy, {name: one for key, one in chosen.items() for name in names[key]}
        )

    model = load_checkpoint(checkpoint, recipe, *choose_types(None, None, None), announce=announce)
    schemes = choose_schemes(checkpoint, policy)
    used = {
        part.name: schemes.get(slot.name) for slot, parts in checkpoint.tensors for part in parts
    }
    plan.schemes = {name: chosen for name, chosen in used.items() if chosen is not None}
    plan.floats = {name: why for name, why in plan.floats.items() if used.get(name, 0) is None}
    if unused := [name for name in source if name not in used]:
        warnings.warn(
            f"only the text model's weights are fitted and kept, and not {len(unused)} "
            f"tensors, such as '{printable(unused[0])}'",
            stacklevel=1,
        )
    return model


def gains_in(source: Source) -> Mapping[str, Callable[[], Any]]:
    """As `lm.load` finds them. Only in a model that it knows do names tell where the norms are."""
    with contextlib.suppress(BadFileError, FileNotFoundError):
        return find_gains(as_checkpoint(source))
    return {}


def files_of_gguf(source: Source) -> dict[str, bytes]:
    """The settings and tokenizer in its metadata, as the files that a model's folder needs."""
    if source.layout == "GGUF":
        with contextlib.suppress(BadFileError):  # It need not be a language model.
            checkpoint = as_checkpoint(source)
            return companion_files(checkpoint.fields, checkpoint.tokenizer, {})
    return {}
