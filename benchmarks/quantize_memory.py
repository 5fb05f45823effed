"""The device's peak memory while `quantize_model` converts a bf16 model from host memory.

The model has Llama-3-8B's embedding and blocks. Nothing else has touched the device by then, so
the allocator's peak is that of the conversion.
"""

import argparse
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from block_spec import BLOCK
from flax import nnx

import jaxq.nnx

VOCABULARY = 128256


def abstract_model(blocks: int, shrink: int, stacked: bool) -> nnx.Module:
    options: dict[str, Any] = {"param_dtype": jnp.bfloat16}

    def block(_: Any) -> nnx.Module:
        return nnx.List(
            nnx.Linear(k // shrink, n // shrink, use_bias=False, rngs=nnx.Rngs(0), **options)
            for k, n in BLOCK
        )

    def build() -> nnx.Module:
        embed = nnx.Embed(VOCABULARY // shrink, BLOCK[0][0] // shrink, rngs=nnx.Rngs(0), **options)
        if stacked:
            return nnx.Dict(embed=embed, layers=nnx.vmap(block)(jnp.arange(blocks)))
        return nnx.Dict(embed=embed, layers=nnx.List(map(block, range(blocks))))

    return nnx.eval_shape(build)


def count_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--stacked", action="store_true", help="stack the blocks, as for a scan")
    parser.add_argument(
        "--host", choices=["numpy", "cpu"], default="numpy", help="the arrays' kind"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divides every size")
    args = parser.parse_args()

    model = abstract_model(args.blocks, args.shrink, args.stacked)
    # Memory does not depend on the values, so all the kernels are views of one buffer.
    draws = np.random.default_rng(0).standard_normal(1_000_003).astype(jnp.bfloat16)
    buffer = np.resize(draws, max(leaf.size for leaf in jax.tree.leaves(model)))
    model = jax.tree.map(lambda leaf: buffer[: leaf.size].reshape(leaf.shape), model)
    if args.host == "cpu":
        model = jax.device_put(model, jax.devices("cpu")[0])

    device, start = jax.devices()[0], time.perf_counter()
    small = jax.block_until_ready(jaxq.nnx.quantize_model(model, args.format, device=device))
    seconds = time.perf_counter() - start
    if any(leaf.devices() != {device} for leaf in jax.tree.leaves(small)):
        raise RuntimeError(f"part of the result is not on {device}")

    block = count_bytes(model.layers) // args.blocks
    sizes = {
        "the model in bf16": count_bytes(model),
        "one block in bf16": block,
        "a block's largest layer in bf16": 2 * max(map(math.prod, BLOCK)) // args.shrink**2,
        "the result": count_bytes(small),
    }
    if stats := device.memory_stats():
        sizes["the device's peak"] = stats["peak_bytes_in_use"]
        sizes["the peak less the result"] = stats["peak_bytes_in_use"] - sizes["the result"]
    print(f"{args.blocks} blocks to {args.format} on {device.device_kind}, in {seconds:.1f} s")
    for title, size in sizes.items():
        print(f"{title:32}{size / 1e6:10.1f} MB {size / block:8.2f} blocks")
    if not stats:
        print("this device does not report its peak")


if __name__ == "__main__":
    main()
