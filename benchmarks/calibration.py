"""Time and device memory of calibrating a model of Llama-3-8B's sizes, with random weights.

It calibrates a few blocks, and then the embedding and the head, and scales that to the model.
"""

import argparse
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from jaxq._src.lm.model.config import Config, parse_config
from jaxq._src.lm.model.decoder import forward
from jaxq._src.lm.model.layout import Kind, slots

BLOCKS, VOCABULARY = 32, 128256
FEW_WORDS = 16384  # For the blocks' run, whose table is not what is timed.


def llama(blocks: int, vocabulary: int, shrink: int) -> Config:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": vocabulary}
    fields = {name: size // shrink for name, size in sizes.items()}
    fields |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": blocks}
    return parse_config({"model_type": "llama", "tie_word_embeddings": True, **fields})


def on_host(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """bfloat16 weights, of which about a thousand rows are drawn and the rest repeat those."""
    rows = np.random.default_rng(seed).standard_normal((min(shape[0], 1021), shape[1]), np.float32)
    return np.resize((rows * 0.02).astype(jnp.bfloat16), shape)


def timed(title: str, run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(run())
    seconds = time.perf_counter() - began
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    memory = "" if peak is None else f"; at most {peak / 1e9:.1f} GB in use so far"
    print(f"{title}: {seconds:.1f} s{memory}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--batches", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=2048, help="in each batch")
    parser.add_argument("--format", default="int4")
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths, for a trial")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}", flush=True)

    config, words = llama(args.blocks, FEW_WORDS, args.shrink), VOCABULARY // args.shrink
    pack = functools.partial(jaxq.pack, format=args.format)
    rng = np.random.default_rng(0)

    def batches(vocabulary: int) -> list[np.ndarray]:
        return list(rng.integers(vocabulary, size=(args.batches, 1, args.tokens), dtype=np.int32))

    def make(seed: int, slot: Any) -> np.ndarray:
        is_gain = slot.kind == Kind.VECTOR
        return np.ones(slot.shape, np.float32) if is_gain else on_host(slot.shape, seed)

    with ThreadPoolExecutor() as pool:
        layout = list(slots(config))
        made = pool.map(make, range(len(layout)), layout)
        params = {slot.name: w for slot, w in zip(layout, made, strict=True)}
        shapes = {s.shape: params[s.name] for s in layout if s.kind == Kind.MATRIX}

        def warm_up(w: np.ndarray) -> None:
            x = on_host((args.tokens, len(w)), 0)[None]
            pack(lambda w, x: x @ w, w, rules={"*": args.format}, calibration=[x, x])

        compiling = timed("compiling the solvers", lambda: list(pool.map(warm_up, shapes.values())))

    model, ids = functools.partial(forward, config), batches(config.vocabulary)
    title = f"{args.blocks} blocks on {args.batches} x {args.tokens} tokens"
    blocks = timed(title, lambda: pack(model, params, calibration=ids)) / args.blocks * BLOCKS
    print(f"so {BLOCKS} blocks: {blocks / 60:.1f} minutes", flush=True)

    outer = {"table": on_host((words, config.width), 0), "head": on_host((config.width, words), 1)}
    ends = timed(
        "the embedding and the head",
        lambda: pack(lambda p, ids: p["table"][ids] @ p["head"], outer, calibration=batches(words)),
    )
    print(f"the whole model: {(compiling + blocks + ends) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
