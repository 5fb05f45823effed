"""What `jaxq quantize` does for a model that `jaxq.lm` can run."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxq._src.cli.common import read_text
from jaxq._src.cli.quantize.plan import Plan
from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.source import Source
from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.loading import Recipe, choose_types, load_checkpoint
from jaxq._src.lm.sources.checkpoint import as_checkpoint
from jaxq._src.lm.sources.gains import find_gains
from jaxq._src.lm.sources.saving import companion_files
from jaxq._src.lm.sources.weights import choose_schemes
from jaxq._src.quantize.rules import Policy


def calibrate(source: Source, policy: Policy, plan: Plan, text: Path) -> LanguageModel:
    """Also brings `plan` into line with what the model's own names and shapes have decided."""
    scheme, table = policy.default, policy.embeddings
    recipe = Recipe(
        scheme.format,
        scheme.group_size,
        scheme.symmetric,
        rules=policy.rules,
        embeddings=None if table is None else table.format,
        calibration=read_text(text),
        rotate=scheme.rotate,
    )
    checkpoint = as_checkpoint(source)
    model = load_checkpoint(checkpoint, recipe, *choose_types(None, None, None))
    schemes = choose_schemes(checkpoint, policy)
    used = {
        part.name: schemes.get(slot.name) for slot, parts in checkpoint.tensors for part in parts
    }
    plan.schemes = {name: chosen for name, chosen in used.items() if chosen is not None}
    plan.floats = {name: why for name, why in plan.floats.items() if used.get(name, 0) is None}
    if unused := [name for name in source if name not in used]:
        warnings.warn(
            f"--calibrate keeps only the text model's weights, and leaves out {len(unused)} "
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
