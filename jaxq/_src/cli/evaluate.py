"""Measure a language model's perplexity on a text, and its KL divergence from the float model."""

import argparse
from pathlib import Path

import numpy as np

from jaxq._src.cli import models
from jaxq._src.cli.common import print_table, read_text
from jaxq._src.lm.loading import choose_types, load_checkpoint
from jaxq._src.lm.model.placement import check_mesh
from jaxq._src.lm.recipe import Recipe
from jaxq._src.lm.scoring import CHUNK_TOKENS, Scores, cut_into_chunks, score
from jaxq._src.lm.sources.checkpoint import open_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_arguments(parser)
    parser.add_argument("text", metavar="TEXT", type=Path, help="a UTF-8 text file")
    parser.add_argument("--chunks", type=int, default=16, help="the most to score; default: 16")
    parser.add_argument(
        "--chunk-tokens", type=int, default=CHUNK_TOKENS, help=f"default: {CHUNK_TOKENS}"
    )
    parser.add_argument(
        "--reference",
        metavar="MODEL",
        help="the model to compare with, or none; by default MODEL in float, if it is stored so",
    )


@models.stopping_at_once()
def run(arguments: argparse.Namespace) -> None:
    if arguments.chunks < 1 or arguments.chunk_tokens < 4:
        raise ValueError("--chunks must be at least 1, and --chunk-tokens at least 4")
    text, checkpoint = read_text(arguments.text), models.open_model(arguments)
    size, config = arguments.chunk_tokens, checkpoint.config
    chunks = cut_into_chunks(text, config, checkpoint.tokenizer, size)[: arguments.chunks]
    original = None if checkpoint.is_quantized or arguments.reference == "none" else checkpoint
    if arguments.reference not in (None, "none"):
        original = open_checkpoint(arguments.reference)
        own = cut_into_chunks(text, original.config, original.tokenizer, size)[: len(chunks)]
        if original.config.vocabulary != config.vocabulary or not np.array_equal(own, chunks):
            raise ValueError(f"{arguments.reference} has other tokens than {arguments.source}")
    model, reference = models.load_model(checkpoint, arguments), None
    if original is not None:
        mesh = check_mesh(arguments.mesh)
        types = choose_types(arguments.dtype, None, mesh)
        reference = load_checkpoint(original, Recipe(None), *types, mesh)
    _print_scores(score(model, reference, chunks), chunks)


def _print_scores(scores: Scores, chunks: np.ndarray) -> None:
    rows = [("perplexity", f"{np.exp(scores.losses.mean()):.3f}")]
    if (kl := scores.divergences) is not None and scores.reference_losses is not None:
        rows += [("mean KL", f"{kl.mean():.5f}")]
        if len(kl) > 1:
            rows += [("its standard error", f"{kl.std(ddof=1) / np.sqrt(len(kl)):.5f}")]
        rows += [("reference's perplexity", f"{np.exp(scores.reference_losses.mean()):.3f}")]
    print_table([*rows, ("chunks x tokens", "{} x {}".format(*chunks.shape))], "<>")
