"""Cuts a text into chunks, to calibrate a model on them or to score it, as llama.cpp does."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxq._src.lm.generation.replies import check_ids
from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.text.tokenizer import Tokenizer

CHUNK_TOKENS = 512
CALIBRATION_CHUNKS = 64  # The most that are taken from a text.
_LEAST_TOKENS = 4


class Scores(NamedTuple):
    """The mean of each chunk."""

    losses: np.ndarray
    reference_losses: np.ndarray | None
    divergences: np.ndarray | None  # KL, from the reference to the model.


def cut_into_chunks(
    text: str, config: Config, tokenizer: Tokenizer, size: int = CHUNK_TOKENS
) -> np.ndarray:
    """[chunks, tokens]. The rest of the text is dropped, unless it is all shorter than a chunk."""
    tokens = check_ids(tokenizer.encode(text, add_special_tokens=False), config, "the text", 1)
    if len(tokens) < _LEAST_TOKENS:
        raise ValueError(f"the text has {len(tokens)} tokens, but needs at least {_LEAST_TOKENS}")
    size = min(size, config.context, len(tokens))
    chunks = tokens[: len(tokens) // size * size].reshape(-1, size)
    if opening := tokenizer.encode(""):  # A model that was trained with a BOS token needs it.
        chunks[:, 0] = opening[0]
    return chunks


def calibration_batches(samples: Any, config: Config, tokenizer: Tokenizer) -> list[np.ndarray]:
    """From a text, several, or batches of ids. A long text gives chunks from all along it."""
    if isinstance(samples, bytes) or not isinstance(samples, Iterable):
        raise TypeError(
            "calibration must be a text, a list of texts, or batches of token ids; got "
            f"{type(samples).__name__}"
        )
    samples = [samples] if isinstance(samples, str) else list(samples)
    if not all(isinstance(sample, str) for sample in samples):
        batches = (np.atleast_2d(sample) for sample in samples)
        return [check_ids(batch, config, "each batch of calibration", 2) for batch in batches]
    chunks = cut_into_chunks("\n\n".join(samples), config, tokenizer)
    taken = np.linspace(0, len(chunks) - 1, min(len(chunks), CALIBRATION_CHUNKS)).round()
    return list(chunks[taken.astype(int), None])


def score(model: LanguageModel, reference: LanguageModel | None, chunks: np.ndarray) -> Scores:
    """Only the second half of a chunk counts, so that each token has some context."""
    rows = []
    for chunk in tqdm(chunks, desc="scoring", unit=" chunks", delay=1, leave=False):
        logits = model.logits(chunk[None])
        other = logits if reference is None else reference.logits(chunk[None])
        rows.append(np.asarray(_score_chunk(chunk, logits, other), np.float64))
    losses, *compared = np.transpose(rows)
    return Scores(losses, None, None) if reference is None else Scores(losses, *compared)


@jax.jit
def _score_chunk(chunk: jax.Array, logits: jax.Array, reference: jax.Array) -> jax.Array:
    half = len(chunk) // 2
    log_q, log_p = (jax.nn.log_softmax(each[0, half:-1]) for each in (logits, reference))
    losses = (-jnp.take_along_axis(x, chunk[half + 1 :, None], 1).mean() for x in (log_q, log_p))
    return jnp.stack([*losses, (jnp.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()])
