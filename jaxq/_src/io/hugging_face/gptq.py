"""GPTQ and AWQ, which pack `qweight`, `qzeros` and `scales` in different orders."""

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import GROUP_SIZES, PER_CHANNEL, ceil_div, count_groups
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import (
    Describe,
    Layer,
    Settings,
    block_size,
    centre,
    choice,
    read_groups,
    unpack_bits,
)
from jaxq._src.io.repack import Rows, integer_format, notice

_PARTS = ("qweight", "qzeros", "scales")
_GPTQ_BITS = (2, 3, 4, 8)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word keeps each of its eight channels.


def gptq_layers(shards: Shards, settings: Settings) -> tuple[list[str], Describe]:
    usual_bits = choice(settings, "bits", _GPTQ_BITS)
    usual_block = block_size(settings.get("group_size", PER_CHANNEL))
    symmetric = choice(settings, "sym", (False, True), True)
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version_1 = choice(settings, key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    choice(settings, "is_marlin_format", (False,), False)
    warn_of_version = notice(
        shards.path,
        "its symmetric zero points are all off by one, so it is probably not GPTQ version "
        f"{1 if version_1 else 2}; check checkpoint_format in its settings",
    )
    warn_of_wrap = notice(
        shards.path,
        "some zero points are ambiguous in GPTQ's version 1 layout, and are read as 0; if the "
        "model behaves badly, export it as gptq_v2",
    )

    def describe(prefix: str) -> Layer:
        qweight, qzeros, scales = (prefix + part for part in _PARTS)
        count, n = shards.expect(scales, jnp.floating, (None, None)).shape
        words, _ = shards.expect(qweight, np.int32, (None, n)).shape
        bits, block = usual_bits, usual_block
        if settings.get("dynamic"):  # GPTQModel's settings for single layers. Shapes tell them.
            width = shards.expect(qzeros, np.int32, (count, None)).shape[1]
            bits = next((b for b in (bits, *_GPTQ_BITS) if ceil_div(n * b, 32) == width), bits)
        k = words * 32 // bits
        if prefix + "g_idx" in shards.tensors:
            (k,) = shards.expect(prefix + "g_idx", np.integer, (None,)).shape
        if settings.get("dynamic"):
            blocks = (block, *GROUP_SIZES, ceil_div(k, count))
            block = next((size for size in blocks if count_groups(k, size) == count), block)
        shards.expect(qweight, np.int32, (ceil_div(k * bits, 32), n))
        shards.expect(scales, jnp.floating, (count_groups(k, block), n))
        shards.expect(qzeros, np.int32, (count, ceil_div(n * bits, 32)))

        def unpack() -> Rows:
            points = unpack_bits(shards.read(qzeros), bits, n).T
            if version_1:  # It stores one less.
                points = (points + 1) & (2**bits - 1)
                if not points.all():
                    warn_of_wrap()
            zeros = centre(points, bits)
            if symmetric and (zeros == (1 if version_1 else -1)).all():
                warn_of_version()
            codes = centre(unpack_bits(shards.read(qweight).T, bits, k), bits)
            needs_zeros = not symmetric or zeros.any()
            return Rows(codes, shards.read(scales).T, zeros if needs_zeros else None)

        groups = read_groups(shards, prefix + "g_idx", k, count)
        stored, parts = f"GPTQ {bits}-bit", (*_PARTS, "g_idx")
        return Layer(stored, parts, k, n, integer_format(bits), block, unpack, groups)

    return shards.layers_with("qweight"), describe


def awq_layers(shards: Shards, settings: Settings) -> tuple[list[str], Describe]:
    choice(settings, "bits", (4,), settings.get("w_bit", 4))
    choice(settings, "version", ("gemm",), settings.get("format") or "gemm")
    if str(settings.get("backend")).lower() == "llm-awq":
        raise ValueError("AWQ's llm-awq back end has another layout, which is unsupported")
    block = block_size(settings.get("group_size", settings.get("q_group_size", 128)))

    def channels(name: str) -> np.ndarray:
        words = shards.read(name)
        nibbles = unpack_bits(words, 4, 8 * words.shape[1]).reshape(*words.shape, 8)
        return centre(nibbles[..., _AWQ_NIBBLES].reshape(len(words), -1), 4).T

    def describe(prefix: str) -> Layer:
        qweight, qzeros, scales = (prefix + part for part in _PARTS)
        k, words = shards.expect(qweight, np.int32, (None, None)).shape
        shards.expect(scales, jnp.floating, (count_groups(k, block), 8 * words))
        shards.expect(qzeros, np.int32, (count_groups(k, block), words))

        def unpack() -> Rows:
            return Rows(channels(qweight), shards.read(scales).T, channels(qzeros))

        return Layer("AWQ 4-bit", _PARTS, k, 8 * words, "int4", block, unpack)

    return shards.layers_with("qweight"), describe
