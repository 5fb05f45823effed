"""GPTQ: streams of codes down the columns of `qweight`, and of zeros along the rows of `qzeros`."""

import functools
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL, ceil_div, count_groups
from jaxq._src.io.codes import Codes
from jaxq._src.io.columns import bytes_of, centre, stream
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.gptqmodel import KEYS, PARTS, with_options
from jaxq._src.io.hugging_face.layer import Layer, Layers, in_order_of, part_of, scale_columns
from jaxq._src.io.hugging_face.settings import (
    Settings,
    block_size,
    choice,
    refuse_unknown,
    section,
)
from jaxq._src.io.repack import Quantized, Reader, integer_format, notice

_WORDS = np.int32, np.int16, np.int8, np.int64
_GPTQMODEL = re.compile(r"gptqmodel:(\d{1,9})(?:\.(\d{1,9}))?")
# Up to its version 6.0, GPTQModel took these from the three words of 3-bit zeros.
_OLD_3_BIT_OFFSETS = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)


class Scheme(NamedTuple):
    bits: int
    block: int
    symmetric: bool


def gptq_layers(shards: Shards, settings: Settings) -> Layers:
    refuse_unknown(settings, (*KEYS, "is_marlin_format"))
    choice(settings, "is_marlin_format", (False,), False)
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version_1 = choice(settings, key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    writer = _GPTQMODEL.search(str(section(settings, "meta").get("quantizer")))
    layout = Gptq(shards, version_1, tuple(map(int, writer.groups("0"))) if writer else ())
    return with_options(shards, settings, read_scheme, layout.describe)


def read_scheme(settings: Settings, widths: tuple[int, ...] = (2, 3, 4, 8)) -> Scheme:
    block = block_size(settings.get("group_size", PER_CHANNEL))
    bits = choice(settings, "bits", widths)
    return Scheme(bits, block, choice(settings, "sym", (False, True), True))


class Gptq:
    """Version 1 stores each zero less one, and its writers differ about a zero of 0."""

    def __init__(self, shards: Shards, version_1: bool, gptqmodel: tuple[int, ...] = ()) -> None:
        """`gptqmodel` is that program's major and minor version, if it was the writer."""
        self._shards, self._version_1, self._gptqmodel = shards, version_1, gptqmodel
        self._warn_of_version = notice(
            shards.path,
            "its symmetric zero points are all off by one, so it is probably not GPTQ version "
            f"{1 if version_1 else 2}; check checkpoint_format in its settings",
        )
        self._warn_of_wrap = notice(
            shards.path,
            "some zero points are ambiguous in GPTQ's version 1 layout, and are read as 0; if the "
            "model behaves badly, export it as gptq_v2",
        )

    def describe(self, name: str, scheme: Scheme) -> Layer:
        shards, (bits, block, _) = self._shards, scheme
        qweight, qzeros, scales = parts = tuple(part_of(name, part) for part in PARTS)
        info = shards.expect(qweight, np.int32 if 8 % bits else _WORDS, (None, None))
        (words, n), word_bits = info.shape, 8 * info.dtype.itemsize
        k = words * word_bits // bits
        if (g_idx := part_of(name, "g_idx")) in shards.tensors:
            (k,) = shards.expect(g_idx, np.integer, (None,)).shape
        count = count_groups(k, block)
        shards.expect(qweight, info.dtype.type, (ceil_div(k * bits, word_bits), n))
        shards.expect(scales, jnp.floating, (count, n))
        shards.expect(qzeros, info.dtype.type, (count, ceil_div(n * bits, word_bits)))

        def open() -> Reader:
            codes, sizes = shards.read(qweight), shards.read(scales)
            zeros = self._zeros(shards.read(qzeros), scheme, n)

            def read(_: int, channels: slice) -> Codes:
                return Codes(
                    centre(stream(bytes_of(codes[:, channels]), bits, k), bits),
                    scale_columns(sizes[:, channels].T, scales),
                    None if zeros is None else zeros[:, channels],
                )

            return read

        weights = Quantized(f"GPTQ {bits}-bit", (k, n), integer_format(bits), block, open)
        return in_order_of(Layer(weights, parts), shards, g_idx)

    def _zeros(self, words: np.ndarray, scheme: Scheme, n: int) -> np.ndarray | None:
        """int8 [groups, N], or None if the layer is symmetric."""
        bits, words = scheme.bits, words.view(f"u{words.itemsize}")
        unpack = functools.partial(_unpack_rows, bits=bits, n=n)
        if not self._version_1:
            points = unpack(words)
        elif self._gptqmodel and bits != 3:
            # It took 1 from every field of a whole word, so a field may have borrowed.
            ones = np.iinfo(words.dtype).max // (2**bits - 1)
            points = unpack(words + words.dtype.type(ones))
        elif self._has_old_offsets(words, scheme, n):
            points = unpack(_with_old_offsets(words))
        else:
            points = (unpack(words) + 1) & (2**bits - 1)
            if not self._gptqmodel and not points.all():
                self._warn_of_wrap()
        zeros = centre(points, bits)
        if scheme.symmetric and (zeros == (1 if self._version_1 else -1)).all():
            self._warn_of_version()
        return zeros if not scheme.symmetric or zeros.any() else None

    def _has_old_offsets(self, words: np.ndarray, scheme: Scheme, n: int) -> bool:
        if not (version := self._gptqmodel):
            return False
        if scheme.symmetric:
            return bool((_unpack_rows(_with_old_offsets(words), 3, n) == 4).all())
        if (6, 0) < version < (7, 0):
            raise ValueError(
                "GPTQModel changed its 3-bit zeros between its releases 6.0 and 7.0, and "
                "meta.quantizer names a version between them; export the model as gptq_v2"
            )
        return version < (7, 0)


def _with_old_offsets(words: np.ndarray) -> np.ndarray:
    restored: np.ndarray = words + np.resize(_OLD_3_BIT_OFFSETS, words.shape[1])
    return restored


def _unpack_rows(words: np.ndarray, bits: int, n: int) -> np.ndarray:
    return stream(bytes_of(words.T), bits, n).T
