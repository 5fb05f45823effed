"""Compares ways to quantize a model's layers, by perplexity and by KL from the float model."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq.lm

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS = 512


def parse_scheme(name: str) -> tuple[str, dict[str, Any]]:
    if not (match := re.fullmatch(r"(\w+)(?:-g(\d+))?(-zeros)?(-rotated)?(?::(\w+))?", name)):
        raise argparse.ArgumentTypeError(
            f"{name!r} is not FORMAT[-gSIZE][-zeros][-rotated][:ACTIVATIONS]"
        )
    groups = {"group_size": int(match[2]) if match[2] else None, "symmetric": not match[3]}
    return name, {"format": match[1], "rotate": bool(match[4]), "activations": match[5], **groups}


def read_chunks(path: Path, lm: jaxq.lm.LanguageModel, count: int, last: int = 0) -> np.ndarray:
    """The text's first `count` chunks and then its `last`, as rows of tokens."""
    tokens = lm.tokenizer.encode(path.read_text(encoding="utf-8-sig"), add_special_tokens=False)
    size = min(CHUNK_TOKENS, lm.config.context)
    if count + last > (available := len(tokens) // size):
        raise ValueError(f"{count + last} chunks are needed, but {path} holds {available}")
    chunks = np.array(tokens[: available * size], np.int32).reshape(-1, size)
    chunks = np.concatenate([chunks[:count], chunks[available - last :]])
    if opening := lm.tokenizer.encode(""):  # A model that was trained with a BOS token needs it.
        chunks[:, 0] = opening[0]
    return chunks


@jax.jit
def log_probabilities(logits: jax.Array) -> jax.Array:
    """Of a chunk's second half, as in llama.cpp, so that every token has some context."""
    return jax.nn.log_softmax(logits[0, logits.shape[1] // 2 : -1])


@jax.jit
def loss_and_kl(chunk: jax.Array, log_q: jax.Array, log_p: jax.Array) -> jax.Array:
    loss = -jnp.take_along_axis(log_q, chunk[-len(log_q) :, None], axis=1).mean()
    return jnp.stack([loss, (jnp.exp(log_p) * (log_p - log_q)).sum(-1).mean()])


def round_to_q4_0(w: jax.Array) -> np.ndarray:
    import gguf

    q4_0 = gguf.GGMLQuantizationType.Q4_0
    return gguf.dequantize(gguf.quantize(np.asarray(w).mT, q4_0), q4_0).mT


def candidates(
    lm: jaxq.lm.LanguageModel, samples: np.ndarray, args: argparse.Namespace
) -> Iterator[tuple[str, jaxq.lm.LanguageModel]]:
    """The embeddings and the head stay float."""
    rules = {"lm_head.weight": None} if "lm_head.weight" in lm.params else None
    for name, options in args.schemes:
        layers = {"dtype": "float32", "rules": rules, "embeddings": None, **options}
        yield name, jaxq.lm.load(args.model, **layers)
        if len(samples):
            yield "  calibrated", jaxq.lm.load(args.model, calibration=samples[:, None], **layers)
    if args.q4_0:
        matrices = [name for name in lm.params if re.search(r"_proj(\.weight)?$", name)]
        rounded = {name: round_to_q4_0(lm.params[name]) for name in matrices}
        yield "llama.cpp Q4_0", lm.with_params(lm.params | rounded)


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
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
    args = parser.parse_args(arguments)
    if args.chunks < 1 or args.calibrate < 0:
        parser.error("--chunks must be positive, and --calibrate must not be negative")
    return args


def main(arguments: list[str] | None = None) -> None:
    args = parse_arguments(arguments)
    lm = jaxq.lm.load(args.model, None, "float32")
    chunks, samples = np.split(
        read_chunks(args.text, lm, args.chunks, args.calibrate), [args.chunks]
    )
    exact = [log_probabilities(lm.logits(chunk[None])) for chunk in chunks]

    def show(name: str, found: Any) -> None:
        loss, kl = np.transpose(list(map(loss_and_kl, chunks, found, exact)))
        error = kl.std(ddof=1) / np.sqrt(len(kl)) if len(kl) > 1 else np.nan
        print(f"{name:<22}{np.exp(loss.mean()):>11.3f}{kl.mean():>10.4f}{error:>12.4f}", flush=True)

    print(f"{'scheme':<22}{'perplexity':>11}{'mean KL':>10}{'std. error':>12}")
    show("float32", exact)
    for name, candidate in candidates(lm, samples, args):
        show(name, (log_probabilities(candidate.logits(chunk[None])) for chunk in chunks))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
