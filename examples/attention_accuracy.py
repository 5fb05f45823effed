"""Measures what quantized attention costs a model whose weights stay in float32.

Attention takes bfloat16 inputs throughout, so exact attention on those is shown for comparison.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxq.lm
from evaluate import CHUNK_TOKENS, DEFAULT_MODEL, log_probabilities, loss_and_kl, read_chunks

QUANTIZED = ["fp8", "f16"]  # The values of pv.
CUT = 5 / 8  # From this share of a chunk on, tokens are replaced. It lies inside a tile of keys.
Inputs = tuple[Array, Array, Array, float]  # q, k, v and the scale.


@functools.partial(jax.jit, static_argnums=(0, 4))
def attend(method: str, q: Array, k: Array, v: Array, scale: float) -> Array:
    """`method` is "float32", "bfloat16", or one of QUANTIZED."""
    options = {"scale": scale, "is_causal": True}
    if method in QUANTIZED:
        return jaxq.dot_product_attention(q, k, v, pv=method, dtype=jnp.bfloat16, **options)
    return jax.nn.dot_product_attention(*(x.astype(method) for x in (q, k, v)), **options)


def run(method: str, lm: jaxq.lm.LanguageModel, chunk: np.ndarray) -> tuple[Array, list[Inputs]]:
    """The logits, and what each layer's attention was given."""
    seen = []

    def attention(q: Array, k: Array, v: Array, scale: float, **others: object) -> Array:
        if others:
            raise ValueError(f"the model's attention has {' and '.join(others)}; choose another")
        seen.append((*(x.astype(jnp.bfloat16) for x in (q, k, v)), scale))
        return attend(method, q, k, v, scale).astype(q.dtype)

    return lm.apply(lm.params, chunk[None], attention), seen


def attend_in_float64(inputs: Inputs) -> np.ndarray:
    q, k, v = (np.asarray(x, np.float64)[0].swapaxes(0, 1) for x in inputs[:3])
    k, v = (np.repeat(x, len(q) // len(x), axis=0) for x in (k, v))
    logits = np.where(np.tri(q.shape[1], dtype=bool), q @ k.mT * inputs[3], -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1)[None]


def cosine_and_l1(actual: Array, expected: Array | np.ndarray) -> tuple[float, float]:
    a, b = (np.asarray(x, np.float64).ravel() for x in (actual, expected))
    return a @ b / np.sqrt((a @ a) * (b @ b)), np.abs(a - b).sum() / np.abs(b).sum()


def mean_and_error(values: np.ndarray) -> str:
    return f"{values.mean():.5f} +- {values.std(ddof=1) / np.sqrt(len(values)):.5f}"


def show_layers(layers: list[Inputs]) -> None:
    print("Each layer's attention on the first chunk, against float64")
    print(f"{'':<10}{'mean cosine':>13}{'least':>10}{'mean rel. L1':>14}{'most':>10}")
    expected = [attend_in_float64(inputs) for inputs in layers]
    for method in ["bfloat16", *QUANTIZED]:
        results = (attend(method, *inputs) for inputs in layers)
        cosine, l1 = np.transpose(list(map(cosine_and_l1, results, expected)))
        print(
            f"{method:<10}{cosine.mean():>13.5f}{cosine.min():>10.5f}"
            f"{l1.mean():>14.4f}{l1.max():>10.4f}",
            flush=True,
        )


def show_kl(lm: jaxq.lm.LanguageModel, chunks: np.ndarray) -> None:
    print(f"\n{'':<10}{'perplexity':>13}  mean KL from float32")
    exact = None
    for method in ["float32", "bfloat16", *QUANTIZED]:
        found = [log_probabilities(run(method, lm, chunk)[0]) for chunk in chunks]
        exact = exact or found
        loss, kl = np.transpose(list(map(loss_and_kl, chunks, found, exact)))
        print(f"{method:<10}{np.exp(loss.mean()):>13.3f}  {mean_and_error(kl)}", flush=True)


def show_dependence(lm: jaxq.lm.LanguageModel, chunks: np.ndarray, layers: list[Inputs]) -> None:
    cut = int(CUT * chunks.shape[1])
    altered = np.hstack([chunks[:, :cut], np.roll(chunks, 1, axis=0)[:, cut:]])
    altered_layers = run("float32", lm, altered[0])[1]
    print(f"\nWhat changes before token {cut} when another text follows it")
    print(f"{'':<10}{'mean rel. L1':>13}{'most':>10}  {'mean KL':<20}added loss")
    for method in QUANTIZED:
        l1 = [
            cosine_and_l1(*(attend(method, *inputs)[:, :cut] for inputs in pair))[1]
            for pair in zip(altered_layers, layers, strict=True)
        ]
        kl, loss = [], []
        for pair in zip(chunks, altered, strict=True):
            log_p, log_q = (jax.nn.log_softmax(run(method, lm, ids)[0][0, :cut]) for ids in pair)
            kl.append((jnp.exp(log_p) * (log_p - log_q)).sum(-1))
            loss.append((log_p - log_q)[np.arange(cut), pair[0][1 : cut + 1]])
        print(
            f"{method:<10}{np.mean(l1):>13.4f}{max(l1):>10.4f}  "
            f"{mean_and_error(np.hstack(kl)):<20}{mean_and_error(np.hstack(loss))}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CHUNK_TOKENS} tokens each")
    args = parser.parse_args()
    if args.chunks < 2:
        parser.error("--chunks must be at least 2")

    lm = jaxq.lm.load(args.model, None, "float32")
    chunks = read_chunks(args.text, lm, args.chunks)
    layers = run("float32", lm, chunks[0])[1]
    show_layers(layers)
    show_kl(lm, chunks)
    show_dependence(lm, chunks, layers)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
