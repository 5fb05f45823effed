"""What `jaxq quantize` does for a model that `jaxq.lm` can run."""

import contextlib
from pathlib import Path

from jaxq._src.cli.common import read_text
from jaxq._src.io.errors import BadFileError
from jaxq._src.io.source import Source
from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.loading import Recipe, choose_types, load_checkpoint
from jaxq._src.lm.sources.checkpoint import as_checkpoint
from jaxq._src.lm.sources.saving import companion_files
from jaxq._src.quantize.rules import Policy


def calibrate(source: Source, policy: Policy, text: Path) -> LanguageModel:
    scheme, table = policy.default, policy.embeddings
    recipe = Recipe(
        scheme.format,
        scheme.group_size,
        scheme.symmetric,
        rules=policy.rules,
        embeddings=None if table is None else table.format,
        calibration=read_text(text),
    )
    return load_checkpoint(as_checkpoint(source), recipe, *choose_types(None, None, None))


def files_of_gguf(source: Source) -> dict[str, bytes]:
    """The settings and tokenizer in its metadata, as the files that a model's folder needs."""
    if source.layout == "GGUF":
        with contextlib.suppress(BadFileError):  # It need not be a language model.
            checkpoint = as_checkpoint(source)
            return companion_files(checkpoint.fields, checkpoint.tokenizer, {})
    return {}
