"""Trains a small language model with ternary weights, packs it, and runs the ternary kernel.

It predicts the next character of Python's built-in help, or of --text.

python examples/train_ternary.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxq.nnx

CONTEXT = 16  # The characters that a prediction sees.
VOCABULARY = 128  # ASCII


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, width, rngs=rngs)
        self.down = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(nnx.gelu(self.up(self.norm(x))))


class Model(nnx.Module):
    """Characters [batch, CONTEXT] -> logits of the next one."""

    def __init__(self, width: int, depth: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, width // CONTEXT, rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(depth))
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, VOCABULARY, rngs=rngs)

    def __call__(self, characters: jax.Array) -> jax.Array:
        x = self.embed(characters).reshape(len(characters), -1)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Losses(NamedTuple):
    """On held-out text, in nats a character."""

    letter_counts: float  # Of a model that knows only how common each character is.
    trained: float
    packed: float


def cross_entropy(model: Model, windows: jax.Array) -> jax.Array:
    logits = model(windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, windows: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(cross_entropy)(model, windows)
    optimizer.update(model, grads)
    return loss


def split_text(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Windows [count, CONTEXT + 1] to train on, and those of every tenth passage to test on."""
    codes = np.frombuffer(" ".join(text.split()).encode("ascii", "ignore"), np.uint8)
    if len(codes) < 10_000:
        raise SystemExit(f"the text has {len(codes)} ASCII characters; it needs 10000 or more")
    passages = codes[: len(codes) // 500 * 500].reshape(-1, 500).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(passages, CONTEXT + 1, axis=1)
    held_out = np.arange(len(passages)) % 10 == 9
    return windows[~held_out].reshape(-1, CONTEXT + 1), windows[held_out].reshape(-1, CONTEXT + 1)


def write(model: Model, prompt: str, length: int) -> str:
    predict, rng = nnx.jit(Model.__call__), np.random.default_rng(0)
    codes = list(prompt.rjust(CONTEXT).encode())
    for _ in range(length):
        logits = np.asarray(predict(model, np.int32([codes[-CONTEXT:]])))[0]
        codes.append(int(np.argmax(logits + 0.6 * rng.gumbel(size=VOCABULARY))))
    return bytes(codes).decode().strip()


def main(argv: list[str] | None = None) -> Losses:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to learn")
    parser.add_argument("--width", type=int, default=256, help=f"a multiple of {CONTEXT}")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch", type=int, default=256)
    args = parser.parse_args(argv)
    if min(args.width, args.depth, args.steps, args.batch) < 1 or args.width % CONTEXT:
        parser.error(f"sizes must be positive, and --width a multiple of {CONTEXT}")

    text = args.text.read_text(errors="ignore") if args.text else " ".join(topics.values())
    train, test = split_text(text)
    rng = np.random.default_rng(0)
    test = rng.choice(test, 4096)

    model = Model(args.width, args.depth, nnx.Rngs(0))
    model = jaxq.nnx.quantize_model(model, "ternary", embeddings=None, trainable=True)
    schedule = optax.cosine_decay_schedule(8e-3, args.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for step in range(args.steps):
        loss = train_step(model, optimizer, rng.choice(train, args.batch))
        if step % 100 == 0:
            print(f"step {step:5}  loss {loss:.3f}", flush=True)

    packed = jaxq.nnx.pack_model(model)
    counts = 1 + np.bincount(train[:, -1], minlength=VOCABULARY)
    losses = Losses(
        float(-np.log(counts / counts.sum())[test[:, -1]].mean()),
        *(float(nnx.jit(cross_entropy)(version, test)) for version in (model, packed)),
    )
    print(
        f"held-out loss: {losses.letter_counts:.4f} from letter counts, {losses.trained:.4f} as "
        f"trained, {losses.packed:.4f} packed"
    )
    head = packed.head.kernel.matrix
    print(f"the head is {head!r}, of {head.bits_per_weight:.2f} bits a weight")
    print(jaxq.explain(jnp.zeros((1, args.width)), head))
    print(write(packed, "The value of the ", 200))
    return losses


if __name__ == "__main__":
    main()
