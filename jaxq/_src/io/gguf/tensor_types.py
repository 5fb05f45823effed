"""GGUF's tensor types, and the format that each becomes."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.codes import ROUNDED_BLOCK, Codes, round_to_int8
from jaxq._src.io.columns import columns
from jaxq._src.io.gguf import blocks
from jaxq._src.io.repack import Quantized, Reader
from jaxq._src.runtime.extras import install_hint


@dataclasses.dataclass(frozen=True)
class BlockType:
    name: str
    weights: int  # In a block.
    nbytes: int
    format: str
    scale_span: int  # The weights that share a scale, once decoded.
    decode: Callable[[np.ndarray], Codes]
    is_rounded: bool = False  # Whether no format holds its codes.

    def describe(
        self,
        shape: tuple[int, ...],
        data: Callable[[], np.ndarray],
        factors: Callable[[], np.ndarray] = lambda: np.ones(1),
    ) -> Quantized:
        """A tensor [..., N, K], from its bytes and a factor for all its matrices or for each."""
        *stack, n, k = shape

        def open() -> Reader:
            rows = data().reshape(math.prod(stack), n, -1)
            factor = np.broadcast_to(factors(), len(rows))

            def read(index: int, channels: slice) -> Codes:
                width = channels.stop - channels.start
                run = self.decode(columns(rows[index, channels]).reshape(-1, self.nbytes, width))
                codes, scales = (part.reshape(-1, width) for part in run[:2])
                zeros = None if run.zeros is None else run.zeros.reshape(-1, width)
                return Codes(codes[:k], scales, zeros, factor[index])

            return read

        levels = blocks.IQ4_LEVELS if self.format == "lut4" else None
        return Quantized(self.name, (*stack, k, n), self.format, self.scale_span, open, levels)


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

Q2_0_ID, PQ2_0_ID, PTQ1_0_ID = 42, 142, 143

_NATIVE = {
    2: BlockType("Q4_0", 32, 18, "int4", 32, blocks.q4_0),
    3: BlockType("Q4_1", 32, 20, "int4", 32, blocks.q4_1),
    6: BlockType("Q5_0", 32, 22, "int5", 32, blocks.q5_0),
    7: BlockType("Q5_1", 32, 24, "int5", 32, blocks.q5_1),
    8: BlockType("Q8_0", 32, 34, "int8", 32, blocks.q8_0),
    10: BlockType("Q2_K", 256, 84, "int2", 16, blocks.q2_k),
    11: BlockType("Q3_K", 256, 110, "int3", 16, blocks.q3_k),
    12: BlockType("Q4_K", 256, 144, "int4", 32, blocks.q4_k),
    13: BlockType("Q5_K", 256, 176, "int5", 32, blocks.q5_k),
    14: BlockType("Q6_K", 256, 210, "int6", 16, blocks.q6_k),
    20: BlockType("IQ4_NL", 32, 18, "lut4", 32, blocks.iq4_nl),
    23: BlockType("IQ4_XS", 256, 136, "lut4", 32, blocks.iq4_xs),
    34: BlockType("TQ1_0", 256, 54, "ternary", 256, blocks.tq1_0),
    35: BlockType("TQ2_0", 256, 66, "int2", 256, blocks.tq2_0),
    39: BlockType("MXFP4", 32, 17, "mxfp4", 32, blocks.mxfp4),
    40: BlockType("NVFP4", 64, 36, "nvfp4", 16, blocks.nvfp4),
    41: BlockType("Q1_0", 128, 18, "ternary", 128, blocks.q1_0),
    Q2_0_ID: BlockType("Q2_0", 64, 18, "int2", 64, blocks.q2_0),
    PQ2_0_ID: BlockType("PQ2_0", 128, 34, "int2", 128, blocks.q2_0),
    PTQ1_0_ID: BlockType("PTQ1_0", 128, 28, "ternary", 128, blocks.ptq1_0),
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
    try:
        gguf.dequantize(np.zeros((1, nbytes), np.uint8), kind)
    except NotImplementedError:
        raise ValueError(f"the gguf package cannot decode its type, {kind.name}") from None

    def decode(data: np.ndarray) -> Codes:
        # In 16 long rows, because the package makes a Python call for every 16.
        n = data.shape[2]
        rows = np.ascontiguousarray(data.transpose(2, 0, 1)).reshape(math.gcd(n, 16), -1)
        return round_to_int8(gguf.dequantize(rows, kind).reshape(n, -1).T)

    return BlockType(kind.name, weights, nbytes, "int8", ROUNDED_BLOCK, decode, is_rounded=True)
