"""The peak memory of `jaxq quantize` on a synthetic bfloat16 Llama. Linux only.

python benchmarks/cli_memory.py --layers 19    # 1.4 billion weights; needs 6 GB of disk
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.safetensors_writer import write_safetensors

WIDTH, HIDDEN, VOCABULARY = 2048, 8192, 49152
LAYER = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def write_checkpoint(path: Path, layers: int) -> None:
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH)}
    shapes |= {f"model.layers.{i}.{n}": shape for i in range(layers) for n, shape in LAYER.items()}
    values = np.random.default_rng(0).standard_normal(1_000_003).astype(jnp.bfloat16)
    with write_safetensors(path) as writer:
        for name, shape in shapes.items():
            writer.add(f"{name}.weight", np.resize(values, shape))


def measure(*arguments: object) -> str:
    """Runs jaxq. The peak is sampled, as a child's ru_maxrss starts from that of its parent."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "jaxq", *map(str, arguments)]) as child:
        while child.poll() is None:
            for line in Path(f"/proc/{child.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM"):
                    peak = 1024 * int(line.split()[1])
            time.sleep(0.05)
    if child.returncode:
        sys.exit(child.returncode)
    return f"peak resident memory {peak / 1e6:.0f} MB, {time.perf_counter() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=19)
    parser.add_argument("--format", default="int4")
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"  # So that all of the memory is the host's.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "float.safetensors")
        write_checkpoint(source, arguments.layers)
        print("jaxq inspect:", measure("inspect", source, "--summary"), flush=True)
        result = measure("quantize", source, Path(folder, "out"), "--format", arguments.format)
        print("jaxq quantize:", result)


if __name__ == "__main__":
    main()
