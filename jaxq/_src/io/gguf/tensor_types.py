"""GGUF's tensor types, and the format that each becomes."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.gguf import blocks
from jaxq._src.io.repack import ROUNDED_BLOCK, Rows, round_to_int8
from jaxq._src.runtime.extras import install_hint


@dataclasses.dataclass(frozen=True)
class BlockType:
    name: str
    weights: int  # In a block.
    nbytes: int
    format: str
    scale_span: int  # The weights that share a scale, once decoded.
    decode: Callable[[np.ndarray], Rows]
    loss: str | None = None  # What the user should know, if no format is its equal.


PLAIN: dict[int, np.dtype] = {
    0: np.dtype("<f4"),
    1: np.dtype("<f2"),
    24: np.dtype("i1"),
    25: np.dtype("<i2"),
    26: np.dtype("<i4"),
    27: np.dtype("<i8"),
    28: np.dtype("<f8"),
    30: np.dtype(jnp.bfloat16),
}

Q2_0_ID, PQ2_0_ID = 42, 142

_NATIVE = {
    2: BlockType("Q4_0", 32, 18, "int4", 32, blocks.q4_0),
    3: BlockType("Q4_1", 32, 20, "int4", 32, blocks.q4_1),
    8: BlockType("Q8_0", 32, 34, "int8", 32, blocks.q8_0),
    12: BlockType("Q4_K", 256, 144, "int4", 32, blocks.q4_k),
    34: BlockType("TQ1_0", 256, 54, "ternary", 256, blocks.tq1_0),
    35: BlockType("TQ2_0", 256, 66, "int2", 256, blocks.tq2_0),
    41: BlockType("Q1_0", 128, 18, "ternary", 128, blocks.q1_0),
    Q2_0_ID: BlockType("Q2_0", 64, 18, "int2", 64, blocks.q2_0),
    PQ2_0_ID: BlockType("PQ2_0", 128, 34, "int2", 128, blocks.q2_0),
    143: BlockType("PTQ1_0", 128, 28, "ternary", 128, blocks.ptq1_0),
}

# Types whose codes int8 holds as they are, with a scale for 32 weights.
_WIDENED = {
    "Q5_0": blocks.q5_0,
    "Q5_1": blocks.q5_1,
    "Q5_K": blocks.q5_k,
    "IQ4_NL": blocks.iq4_nl,
    "IQ4_XS": blocks.iq4_xs,
    "MXFP4": blocks.mxfp4,
}


def block_type(type_id: int) -> BlockType:
    if type_id in _NATIVE:
        return _NATIVE[type_id]
    try:
        import gguf
    except ImportError:
        raise ValueError(
            f"its type, {type_id}, is unknown without the gguf package: {install_hint('io')}"
        ) from None
    if type_id not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"its type, {type_id}, is unknown to jaxq and to the gguf package")
    kind = gguf.GGMLQuantizationType(type_id)
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    if kind.name in _WIDENED:
        return BlockType(kind.name, weights, nbytes, "int8", 32, _WIDENED[kind.name], "codes kept")
    try:
        gguf.dequantize(np.zeros((1, nbytes), np.uint8), kind)
    except NotImplementedError:
        raise ValueError(f"the gguf package cannot decode its type, {kind.name}") from None

    def decode(data: np.ndarray) -> Rows:
        # In 16 long rows, because the package makes a Python call for every 16.
        rows = data.reshape(np.gcd(len(data), 16), -1)
        return round_to_int8(gguf.dequantize(rows, kind).reshape(len(data), -1))

    return BlockType(kind.name, weights, nbytes, "int8", ROUNDED_BLOCK, decode, "rounded")
