"""A top-k mixture of experts with packed weights, beside the same block in float.

python examples/moe.py --format int4
"""

import argparse

import jax
import jax.numpy as jnp
from flax import nnx

import jaxq.nnx


class FloatExperts(nnx.Module):
    def __init__(self, experts: int, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(rngs.normal((experts, inputs, outputs)) * inputs**-0.5)

    def __call__(self, rows: jax.Array, group_sizes: jax.Array) -> jax.Array:
        return jax.lax.ragged_dot(rows, self.kernel[...], group_sizes)


class MixtureOfExperts(nnx.Module):
    """Each token goes through the `top_k` SwiGLU networks that the router scores highest."""

    def __init__(self, width: int, hidden: int, experts: int, top_k: int, rngs: nnx.Rngs) -> None:
        self.top_k = top_k
        self.router = nnx.Linear(width, experts, use_bias=False, rngs=rngs)
        self.gate_and_up: FloatExperts | jaxq.nnx.Experts = FloatExperts(
            experts, width, 2 * hidden, rngs
        )
        self.down: FloatExperts | jaxq.nnx.Experts = FloatExperts(experts, hidden, width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = x.reshape(-1, x.shape[-1])
        scores, chosen = jax.lax.top_k(self.router(tokens), self.top_k)
        weights = jax.nn.softmax(scores)
        if isinstance(self.gate_and_up, jaxq.nnx.Experts) and isinstance(
            self.down, jaxq.nnx.Experts
        ):
            y = jaxq.nnx.expert_mlp(tokens, chosen, weights, self.gate_and_up, self.down)
            return y.reshape(x.shape)

        # The same in plain JAX. There is a row for each token and chosen expert, sorted by expert.
        order = jnp.argsort(chosen.ravel())
        group_sizes = jnp.bincount(chosen.ravel(), length=self.router.out_features)
        rows = tokens[order // self.top_k]

        gate, up = jnp.split(self.gate_and_up(rows, group_sizes), 2, axis=-1)
        rows = self.down(jax.nn.silu(gate) * up, group_sizes)

        by_token = rows[jnp.argsort(order)].reshape(*chosen.shape, x.shape[-1])
        return (weights[..., None] * by_token).sum(axis=1).reshape(x.shape)


def quantize_experts(block: MixtureOfExperts, format: str) -> MixtureOfExperts:
    """The router is tiny, and a small error in it changes the choice, so it stays in float."""
    small = nnx.clone(block)
    small.gate_and_up = jaxq.nnx.Experts.from_weights(block.gate_and_up.kernel[...], format)
    small.down = jaxq.nnx.Experts.from_weights(block.down.kernel[...], format)
    return small


def megabytes(block: MixtureOfExperts) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(block))) / 1e6


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args(arguments)

    rngs = nnx.Rngs(0)
    block = MixtureOfExperts(args.width, args.hidden, args.experts, args.top_k, rngs)
    small = quantize_experts(block, args.format)
    x = rngs.normal((args.tokens, args.width))
    expected, actual = nnx.jit(lambda block, small, x: (block(x), small(x)))(block, small, x)
    error = jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected)
    print(f"float32: {megabytes(block):.2f} MB")
    print(f"{args.format}: {megabytes(small):.2f} MB, relative error {error:.3f}")


if __name__ == "__main__":
    main()
