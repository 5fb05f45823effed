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
from flax import nnx
from jax import Array

import jaxq
from checkpoint import DEFAULT_MODEL, find_model, load_model
from evaluate import CHUNK_TOKENS, SCORED, loss_and_kl, read_chunks
from llama import Layer, Llama, make_positions
from tokenizer import Tokenizer

QUANTIZED = ["fp8", "f16"]  # The values of pv.
CUT = 320  # Tokens from here on are replaced. It lies inside a tile of keys.
Inputs = tuple[Array, Array, Array]


@functools.partial(jax.jit, static_argnums=0)
def attend(method: str, q: Array, k: Array, v: Array) -> Array:
    """`method` is "float32", "bfloat16", or one of QUANTIZED."""
    if method in QUANTIZED:
        return jaxq.dot_product_attention(q, k, v, is_causal=True, pv=method, dtype=jnp.bfloat16)
    return jax.nn.dot_product_attention(*(x.astype(method) for x in (q, k, v)), is_causal=True)


@functools.partial(jax.jit, static_argnums=0)
def run_layer(method: str, layer: Layer, x: Array) -> tuple[Array, Inputs]:
    """The layer's output, and what its attention was given."""
    seen = []

    def attention_fn(q: Array, k: Array, v: Array, is_causal: bool) -> Array:
        seen.append(tuple(array.astype(jnp.bfloat16) for array in (q, k, v)))
        return attend(method, q, k, v).astype(q.dtype)

    layer = nnx.clone(layer)
    layer.attention_fn = attention_fn
    return layer(x, make_positions(layer.config, x.shape[1]))[0], seen[0]


def run_model(method: str, model: Llama, chunk: np.ndarray) -> tuple[Array, list[Inputs]]:
    x, inputs = model.embed(chunk[None]), []
    for layer in model.layers:
        x, seen = run_layer(method, layer, x)
        inputs.append(seen)
    return x[0], inputs


def attend_in_float64(inputs: Inputs) -> np.ndarray:
    q, k, v = (np.asarray(x, np.float64)[0].swapaxes(0, 1) for x in inputs)
    k, v = (np.repeat(x, len(q) // len(x), axis=0) for x in (k, v))
    logits = np.where(np.tri(q.shape[1], dtype=bool), q @ k.mT / np.sqrt(q.shape[2]), -np.inf)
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


def show_kl(model: Llama, chunks: np.ndarray, states: dict[str, list[Array]]) -> None:
    print(f"\n{'':<10}{'perplexity':>13}  mean KL from float32")
    for method, own in states.items():
        runs = zip(chunks, own, states["float32"], strict=True)
        loss, kl = np.transpose([loss_and_kl(model, c, x[SCORED], y[SCORED]) for c, x, y in runs])
        print(f"{method:<10}{np.exp(loss.mean()):>13.3f}  {mean_and_error(kl)}", flush=True)


@jax.jit
def before_cut(model: Llama, chunk: Array, states: Array, other_states: Array) -> Array:
    """For each position, the KL between two runs, and the loss that the second one adds."""
    log_p, log_q = (jax.nn.log_softmax(model.logits(x[:CUT])) for x in (states, other_states))
    added = jnp.take_along_axis(log_p - log_q, chunk[1 : CUT + 1, None], axis=1)[:, 0]
    return jnp.stack([(jnp.exp(log_p) * (log_p - log_q)).sum(-1), added])


def show_dependence(
    model: Llama, chunks: np.ndarray, states: dict[str, list[Array]], layers: list[Inputs]
) -> None:
    altered = np.hstack([chunks[:, :CUT], np.roll(chunks, 1, axis=0)[:, CUT:]])
    altered_layers = run_model("float32", model, altered[0])[1]
    print(f"\nWhat changes before token {CUT} when another text follows it")
    print(f"{'':<10}{'mean rel. L1':>13}{'most':>10}  {'mean KL':<20}added loss")
    for method in QUANTIZED:
        l1 = [
            cosine_and_l1(*(attend(method, *inputs)[:, :CUT] for inputs in pair))[1]
            for pair in zip(altered_layers, layers, strict=True)
        ]
        changes = [
            before_cut(model, chunk, own, run_model(method, model, other)[0])
            for chunk, own, other in zip(chunks, states[method], altered, strict=True)
        ]
        kl, loss = np.hstack(changes)
        print(
            f"{method:<10}{np.mean(l1):>13.4f}{max(l1):>10.4f}  "
            f"{mean_and_error(kl):<20}{mean_and_error(loss)}",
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

    path = find_model(args.model)
    chunks = read_chunks(args.text, Tokenizer(path), args.chunks)
    model = load_model(path, jnp.float32)
    layers = run_model("float32", model, chunks[0])[1]
    show_layers(layers)
    states = {
        method: [run_model(method, model, chunk)[0] for chunk in chunks]
        for method in ["float32", "bfloat16", *QUANTIZED]
    }
    show_kl(model, chunks, states)
    show_dependence(model, chunks, states, layers)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
