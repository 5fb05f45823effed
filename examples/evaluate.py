"""Measures perplexity, and KL divergence from the float model, with linear layers quantized."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jaxq.nnx
from checkpoint import DEFAULT_MODEL, find_model, load_model
from llama import Llama
from tokenizer import Tokenizer

CHUNK_TOKENS = 512
SCORED = slice(256, 511)  # as llama.cpp: every scored position has half a chunk of context


class Scheme(NamedTuple):
    name: str
    format: str
    group_size: int | None
    symmetric: bool
    activations: str | None


def parse_scheme(name: str) -> Scheme:
    if not (match := re.fullmatch(r"(\w+)(?:-g(\d+))?(-zeros)?(?::(\w+))?", name)):
        raise argparse.ArgumentTypeError(f"{name!r} is not FORMAT[-gSIZE][-zeros][:ACTIVATIONS]")
    return Scheme(name, match[1], int(match[2]) if match[2] else None, not match[3], match[4])


def read_chunks(path: Path, tokenizer: Tokenizer, count: int, last: int = 0) -> np.ndarray:
    """Returns the text's first `count` chunks and then its `last`, as rows of CHUNK_TOKENS."""
    tokens = tokenizer.encode(path.read_text(encoding="utf-8"), add_special_tokens=False)
    available = len(tokens) // CHUNK_TOKENS
    if count + last > available:
        raise ValueError(f"{count + last} chunks are needed, but {path} holds {available}")
    chunks = np.array(tokens[: available * CHUNK_TOKENS], np.int32).reshape(-1, CHUNK_TOKENS)
    chunks = np.concatenate([chunks[:count], chunks[available - last :]])
    if opening := tokenizer.encode(""):  # models trained with a BOS token need it in each chunk
        chunks[:, 0] = opening[0]
    return chunks


def quantize_layers(model: Llama, scheme: Scheme, samples: np.ndarray | None = None) -> Llama:
    """Calibrates on `samples`, [chunks, tokens], if there are any."""
    return jaxq.nnx.quantize_model(
        model,
        scheme.format,
        group_size=scheme.group_size,
        symmetric=scheme.symmetric,
        activations=scheme.activations,
        rules=None if model.config.tied_head else {"lm_head": None},
        embeddings=None,
        calibration=None if samples is None else samples[:, None],
    )


def round_layers_to_q4_0(model: Llama) -> Llama:
    """A float model whose linear layers hold the values of llama.cpp's Q4_0."""
    import gguf

    q4_0 = gguf.GGMLQuantizationType.Q4_0
    rounded = nnx.clone(model)
    for _, node in nnx.iter_graph(rounded.layers):
        if isinstance(node, nnx.Linear):
            blocks = gguf.quantize(np.asarray(node.kernel[...]).T, q4_0)
            node.kernel = nnx.Param(jnp.asarray(gguf.dequantize(blocks, q4_0).T))
    return rounded


@jax.jit
def scored_states(model: Llama, chunk: Array) -> Array:
    return model.hidden_states(chunk[None])[0][0, SCORED]


@jax.jit
def loss_and_kl(model: Llama, chunk: Array, states: Array, float_states: Array) -> Array:
    """Chunk means. The head is never quantized, so the float `model` decodes both states."""
    log_q, log_p = (jax.nn.log_softmax(model.logits(x)) for x in (states, float_states))
    loss = -jnp.take_along_axis(log_q, chunk[1:][SCORED, None], axis=1).mean()
    return jnp.stack([loss, (jnp.exp(log_p) * (log_p - log_q)).sum(-1).mean()])


def candidates(
    model: Llama, samples: np.ndarray, args: argparse.Namespace
) -> Iterator[tuple[str, Llama]]:
    yield "float32", model
    for scheme in args.schemes:
        yield scheme.name, quantize_layers(model, scheme)
        if len(samples):
            start, cpu_start = time.perf_counter(), time.process_time()
            calibrated = quantize_layers(model, scheme, samples)
            wall, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            print(f"calibration took {wall:.0f} s, and {cpu:.0f} s of CPU time", file=sys.stderr)
            yield "  calibrated", calibrated
    if args.q4_0:
        yield "llama.cpp Q4_0", round_layers_to_q4_0(model)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument(
        "--schemes",
        type=parse_scheme,
        nargs="*",
        default=[parse_scheme("int4-g32")],
        help="such as int4-g32 (the default), int4-g128-zeros, or int4:fp8 for fp8 activations",
    )
    parser.add_argument("--chunks", type=int, default=16, help=f"of {CHUNK_TOKENS} tokens each")
    parser.add_argument(
        "--calibrate",
        type=int,
        default=0,
        metavar="CHUNKS",
        help="also score each scheme calibrated on this many chunks, the last of the text",
    )
    parser.add_argument("--q4-0", action="store_true", help="also score Q4_0 (needs gguf)")
    args = parser.parse_args()
    if args.chunks < 1 or args.calibrate < 0:
        parser.error("--chunks must be positive, and --calibrate must not be negative")
    return args


def main(args: argparse.Namespace) -> None:
    folder = find_model(args.model)
    chunks = read_chunks(args.text, Tokenizer(folder), args.chunks, args.calibrate)
    chunks, samples = np.split(chunks, [args.chunks])
    model = load_model(folder, jnp.float32)
    float_states = [scored_states(model, chunk) for chunk in chunks]

    print(f"{'scheme':<22}{'perplexity':>11}{'mean KL':>10}{'std. error':>12}")
    for name, candidate in candidates(model, samples, args):
        scores = []
        for chunk, reference in zip(chunks, float_states, strict=True):
            states = reference if candidate is model else scored_states(candidate, chunk)
            scores.append(loss_and_kl(model, chunk, states, reference))
        loss, kl = np.transpose(scores)
        error = kl.std(ddof=1) / np.sqrt(len(kl)) if len(kl) > 1 else np.nan
        print(f"{name:<22}{np.exp(loss.mean()):>11.3f}{kl.mean():>10.4f}{error:>12.4f}", flush=True)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
