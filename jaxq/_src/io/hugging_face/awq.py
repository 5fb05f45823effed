"""AWQ's `gemm` layout: 4-bit codes, eight channels to a word."""

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import count_groups
from jaxq._src.io.codes import Codes
from jaxq._src.io.columns import centre
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.gptqmodel import KEYS, PARTS, with_options
from jaxq._src.io.hugging_face.layer import Layer, Layers, part_of, scale_columns
from jaxq._src.io.hugging_face.settings import Settings, block_size, choice, refuse_unknown
from jaxq._src.io.repack import Quantized, Reader

_CHANNELS = 8


def awq_layers(shards: Shards, settings: Settings) -> Layers:
    refuse_unknown(settings, (*KEYS, "w_bit", "q_group_size", "zero_point"))
    for key in ("version", "format", "checkpoint_format"):
        choice(settings, key, ("gemm",), "gemm")
    if str(settings.get("backend")).lower() == "llm-awq":
        raise ValueError("AWQ's llm-awq back end has another layout, which is unsupported")
    usual = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", 128)}

    def scheme(fields: Settings) -> int:
        choice(fields, "bits", (4,))
        return block_size(fields["group_size"])

    return with_options(
        shards, usual | settings, scheme, lambda name, b: awq_layer(shards, name, b)
    )


def awq_layer(shards: Shards, name: str, block: int) -> Layer:
    qweight, qzeros, scales = parts = tuple(part_of(name, part) for part in PARTS)
    k, words = shards.expect(qweight, np.int32, (None, None)).shape
    shards.expect(scales, jnp.floating, (count_groups(k, block), _CHANNELS * words))
    shards.expect(qzeros, np.int32, (count_groups(k, block), words))

    def open() -> Reader:
        codes, zeros, sizes = map(shards.read, parts)

        def read(_: int, channels: slice) -> Codes:
            own = scale_columns(sizes[:, channels].T, scales)
            return Codes(_unpack(codes, channels), own, _unpack(zeros, channels))

        return read

    return Layer(Quantized("AWQ 4-bit", (k, _CHANNELS * words), "int4", block, open), parts)


def _unpack(words: np.ndarray, channels: slice) -> np.ndarray:
    """Channel j of a word is its nibble j / 2 + 4 (j mod 2)."""
    run = np.array(words[:, channels.start // _CHANNELS : channels.stop // _CHANNELS]).view("<u4")
    # With the middle bytes swapped, the low nibbles are channels 0, 1, 4 and 5.
    run = run & 0xFF0000FF | run >> 8 & 0xFF00 | (run & 0xFF00) * np.uint32(256)
    pairs = np.empty((len(run), 2 * run.shape[1], 2), "<u2")
    for index in range(2):
        pairs[..., index] = (run >> 4 * index & 0x0F0F0F0F).view("<u2")
    return centre(pairs.view(np.uint8).reshape(len(words), -1), 4)
