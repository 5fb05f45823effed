"""How fast `jaxq.io` turns other programs' files into QArrays, and in how much memory.

    python benchmarks/repack.py [--size 4096 14336] [LAYOUT ...]

Each layout's file holds one matrix of random codes, and is in the page cache. "MB/s" is megabytes
of file in a second. "Per core" divides by the CPU time of all threads instead, so other programs
disturb it less. "Peak" is what NumPy allocates during a read, over the QArray's size; the file's
own pages come on top.
"""

import argparse
import json
import struct
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jaxq.io

RNG = np.random.default_rng(0)
E4M3, BF16 = jnp.float8_e4m3fn, jnp.bfloat16
REPEATS = 3
# The id, the weights and bytes in a block, and where its float16 scales lie.
GGUF_TYPES = {
    "Q2_K": (10, 256, 84, (80, 82)),
    "Q3_K": (11, 256, 110, (108,)),
    "Q4_0": (2, 32, 18, (0,)),
    "Q4_K": (12, 256, 144, (0, 2)),
    "Q5_0": (6, 32, 22, (0,)),
    "Q5_1": (7, 32, 24, (0, 2)),
    "Q5_K": (13, 256, 176, (0, 2)),
    "Q6_K": (14, 256, 210, (208,)),
    "Q8_0": (8, 32, 34, (0,)),
    "IQ4_NL": (20, 32, 18, (0,)),
    "IQ4_XS": (23, 256, 136, (0,)),
    "MXFP4": (39, 32, 17, ()),
    "NVFP4": (40, 64, 36, ()),
    "TQ1_0": (34, 256, 54, (52,)),
    "TQ2_0": (35, 256, 66, (64,)),
}

Parts = dict[str, np.ndarray]
Folder = tuple[Parts, dict[str, Any]]


def codes(rows: int, nbytes: int, dtype: Any = np.uint8) -> np.ndarray:
    """Random bytes that are no NaN in any 8-bit type."""
    return RNG.integers(127, size=(rows, nbytes), dtype=np.uint8).view(dtype)


def scales(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.array(RNG.uniform(0.5, 2, shape), dtype)


def write_gguf(name: str, folder: Path, k: int, n: int) -> None:
    type_id, weights, nbytes, halves = GGUF_TYPES[name]
    blocks = codes(k * n // weights, nbytes)
    for at in halves:
        blocks[:, at : at + 2] = scales((len(blocks), 1), np.float16).view(np.uint8)
    header = b"GGUF" + struct.pack("<IQQQcIQQIQ", 3, 1, 0, 1, b"w", 2, k, n, type_id, 0)
    (folder / "model.gguf").write_bytes(header + bytes(-len(header) % 32) + blocks.tobytes())


def write_folder(layout: Callable[[int, int], Folder], folder: Path, k: int, n: int) -> None:
    parts, settings = layout(k, n)
    save_file({f"up.{name}": array for name, array in parts.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))


def fp8_blocks(k: int, n: int) -> Folder:
    parts = {"weight": codes(n, k, E4M3), "weight_scale_inv": scales((n // 128, k // 128), "f4")}
    return parts, {"quant_method": "fp8", "weight_block_size": [128, 128]}


def modelopt(algorithm: str, k: int, n: int) -> Folder:
    parts = {"weight": codes(n, k, E4M3), "weight_scale": codes(n, k // 32) % 8 + 120}
    if algorithm == "NVFP4":
        parts = {"weight": codes(n, k // 2), "weight_scale": codes(n, k // 16, E4M3)}
        parts["weight_scale_2"] = scales((), "f4")
    return parts, {"quant_method": "modelopt", "quant_algo": algorithm}


def gpt_oss(k: int, n: int) -> Folder:
    blocks, powers = codes(n, k // 2).reshape(4, n // 4, -1, 16), codes(n, k // 32)
    parts = {"proj_blocks": blocks, "proj_scales": powers.reshape(blocks.shape[:-1])}
    return parts, {"quant_method": "mxfp4"}


def bitsandbytes(k: int, n: int) -> Folder:
    state = {"quant_type": "fp4", "blocksize": 64, "shape": [n, k]}
    state |= {"nested_blocksize": 256, "nested_offset": 0.1}
    return {
        "weight": codes(k * n // 2, 1),
        "weight.absmax": codes(1, k * n // 64)[0],
        "weight.quant_map": np.linspace(-1, 1, 16, dtype="f4"),
        "weight.nested_absmax": scales((k * n // 64 // 256,), "f4"),
        "weight.nested_quant_map": scales((256,), "f4"),
        "weight.quant_state.bitsandbytes__fp4": np.frombuffer(json.dumps(state).encode(), "u1"),
    }, {"quant_method": "bitsandbytes"}


def mlx(bits: int, k: int, n: int) -> Folder:
    parts = {name: scales((n, k // 64), BF16) for name in ("scales", "biases")}
    parts["weight"] = codes(n, k * bits // 8, np.uint32)
    return parts, {"bits": bits, "group_size": 64, "mode": "affine"}


def gptq_or_awq(method: str, bits: int, k: int, n: int) -> Folder:
    shape = (k, n // 2) if method == "awq" else (k * bits // 32, 4 * n)
    parts = {"qweight": codes(*shape, np.int32), "scales": scales((k // 128, n), "f2")}
    parts["qzeros"] = codes(k // 128, n * bits // 8, np.int32)
    format = "gemm" if method == "awq" else "gptq_v2"
    return parts, {"quant_method": method, "format": format, "bits": bits, "group_size": 128}


def compressed(k: int, n: int) -> Folder:
    parts = {"weight_packed": codes(n, k // 2, np.int32), "weight_shape": np.array([n, k])}
    parts["weight_scale"] = scales((n, k // 128), BF16)
    groups = {"all": {"weights": {"num_bits": 4, "group_size": 128}}}
    return parts, {"quant_method": "compressed-tensors", "config_groups": groups}


FOLDERS = {
    "fp8-blocks": fp8_blocks,
    "modelopt-mxfp8": partial(modelopt, "MXFP8"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4"),
    "gpt-oss": gpt_oss,
    "bitsandbytes": bitsandbytes,
    **{f"mlx-{bits}": partial(mlx, bits) for bits in (2, 3, 4, 6)},
    **{f"gptq-{bits}": partial(gptq_or_awq, "gptq", bits) for bits in (3, 4)},
    "awq": partial(gptq_or_awq, "awq", 4),
    "compressed-int4": compressed,
}
WRITERS = {name: partial(write_gguf, name) for name in GGUF_TYPES} | {
    name: partial(write_folder, layout) for name, layout in FOLDERS.items()
}


def measure(folder: Path) -> str:
    (entry,) = jaxq.io.open_source(folder).entries.values()
    wall, cpu = [], []
    for _ in range(REPEATS):
        start = time.perf_counter(), time.process_time()
        jax.block_until_ready(jaxq.io.read(folder, progress=False))
        wall.append(time.perf_counter() - start[0])
        cpu.append(time.process_time() - start[1])
    tracemalloc.start()
    (qw,) = jaxq.io.read(folder, progress=False).values()
    peak = tracemalloc.get_traced_memory()[1] / qw.nbytes
    tracemalloc.stop()
    rates = (entry.nbytes / 1e6 / np.median(seconds) for seconds in (wall, cpu))
    bits = (8 * nbytes / qw.size for nbytes in (entry.nbytes, qw.nbytes))
    return "{:>8}{:8.0f}{:10.0f}{:11.2f}{:11.2f}{:7.2f}".format(entry.format, *rates, *bits, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(WRITERS))
    parser.add_argument("--size", type=int, nargs=2, default=(4096, 14336), metavar=("K", "N"))
    arguments = parser.parse_args()
    if unknown := set(arguments.layouts) - WRITERS.keys():
        parser.error(f"unknown layout: {', '.join(sorted(unknown))}")
    print("layout            format    MB/s  per core  file bits  jaxq bits   peak")
    for name in arguments.layouts or WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            WRITERS[name](Path(folder), *arguments.size)
            print(f"{name:16}{measure(Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
