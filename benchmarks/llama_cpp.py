"""Tokens a second on a CPU, of `jaxq.lm` and of llama.cpp's `llama-bench`, from one GGUF file.

They take turns, on all the cores that this process may use. Each figure is the median of the
rounds, and llama.cpp's is that of the better of its two kinds of attention.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxq.lm
from jaxq._src.runtime import native

THREADS = len(os.sched_getaffinity(0))  # XLA's pool has as many.

Speeds = dict[str, float]  # For "prompt" and "decoding".


def seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def read_bandwidth() -> float:
    """Bytes a second. BLAS reads several rows at once on each thread, which is the fastest way."""
    matrix, vector = np.ones((2**13, 2**16), np.float32), np.ones(2**16, np.float32)
    return matrix.nbytes / min(seconds(lambda: matrix @ vector) for _ in range(5))


def time_jaxq(lm: jaxq.lm.LanguageModel, args: argparse.Namespace) -> Speeds:
    """Unlike llama-bench's, these times include choosing each token."""
    ids = np.random.default_rng(0).integers(lm.config.vocabulary, size=args.prompt).tolist()
    prompt = seconds(lambda: lm.generate(ids, 1, ignore_eos=True))
    reply = lm.stream(ids[:1], 1 + args.tokens, ignore_eos=True)
    next(reply)
    return {"prompt": args.prompt / prompt, "decoding": args.tokens / seconds(lambda: list(reply))}


def time_llama_cpp(flash_attention: int, args: argparse.Namespace) -> Speeds:
    options = {"m": args.model.resolve(), "t": THREADS, "p": args.prompt, "n": args.tokens}
    options |= {"fa": flash_attention, "r": 1, "ngl": 0, "o": "json"}
    flags = (str(word) for name, value in options.items() for word in (f"-{name}", value))
    printed = subprocess.run([args.llama_bench, *flags], stdout=subprocess.PIPE, check=True).stdout
    return {
        "prompt" if run["n_prompt"] else "decoding": run["avg_ts"] for run in json.loads(printed)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a quantized GGUF file")
    parser.add_argument("--llama-bench", default="llama-bench", help="built for this processor")
    parser.add_argument("--flash-attention", type=int, nargs="+", choices=[0, 1], default=[0, 1])
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["float32:int8", "float32", "bfloat16"],
        help="jaxq's, each as dtype[:activations]",
    )
    parser.add_argument("--cache", default="float16", help="jaxq's; llama.cpp's is float16")
    parser.add_argument("--prompt", type=int, default=512, help="its tokens")
    parser.add_argument("--tokens", type=int, default=128, help="to decode, from an empty cache")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    models = {}
    for setting in args.settings:
        dtype, _, activations = setting.partition(":")
        options = {"dtype": dtype, "cache": args.cache, "activations": activations or None}
        models[setting] = jaxq.lm.load(args.model, **options)
        time_jaxq(models[setting], args)  # Compiles it.
    rounds: dict[int | str, list[Speeds]] = collections.defaultdict(list)
    for _ in range(args.rounds):
        for flash_attention in args.flash_attention:
            rounds[flash_attention].append(time_llama_cpp(flash_attention, args))
        for setting, lm in models.items():
            rounds[setting].append(time_jaxq(lm, args))

    def median(name: int | str, test: str) -> float:
        return statistics.median(speeds[test] for speeds in rounds[name])

    print(f"| tokens a second | llama.cpp | {' | '.join(models)} |")
    print("|---" * (2 + len(models)) + "|")
    for test in ("prompt", "decoding"):
        peer = max(median(flash_attention, test) for flash_attention in args.flash_attention)
        cells = (f"{median(name, test):.1f} ({median(name, test) / peer:.2f}x)" for name in models)
        print(f"| {test} | {peer:.1f} | {' | '.join(cells)} |")
    fastest = max(models, key=lambda name: median(name, "decoding"))
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(models[fastest].params))
    print(
        f"\n{THREADS} threads read memory at {read_bandwidth() / 1e9:.1f} GB/s. Decoding in "
        f"{fastest} goes through the weights at {nbytes * median(fastest, 'decoding') / 1e9:.1f} "
        f"GB/s.\njax {jax.__version__}; prompts in int8 take the "
        f"{native.module('cpu').plan_cpu(args.prompt, 'int8')[0]}."
    )


if __name__ == "__main__":
    main()
