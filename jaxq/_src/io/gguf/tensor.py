"""A tensor of a GGUF file, and what it is read as."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.array.transform import InputTransform
from jaxq._src.io.errors import printable
from jaxq._src.io.gguf.file import GgufFile, Record
from jaxq._src.io.gguf.tensor_types import BlockType
from jaxq._src.io.repack import decoding
from jaxq._src.io.source import Entry

# ComfyUI's converter cuts some tensors into rows of whole blocks, and keeps their shapes here.
_TRUE_SHAPE = "comfy.gguf.orig_shape."

_undo = jax.jit(InputTransform.undo)


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: GgufFile
    record: Record
    kind: BlockType | np.dtype
    nbytes: int
    scale: "Tensor | None" = None  # A factor for the whole tensor, or for each of its matrices.

    def entry(
        self, metadata: dict[str, Any], rotation: InputTransform | None, warn: Callable[[], None]
    ) -> Entry:
        kind, name, shape = self.kind, self.record.name, self._true_shape(metadata)
        packed = None
        if isinstance(kind, BlockType) and len(shape) > 1 and shape == self.record.shape:
            packed = kind.describe(shape, self._data, self._factors)
            packed = dataclasses.replace(packed, transform=rotation)
        # A convolution's last axes are its window, and experts' biases are vectors.
        is_matrix = len(shape) == 2 or (len(shape) == 3 and "conv" not in name)
        is_matrix = is_matrix and not name.endswith("bias")

        def load() -> QArray | np.ndarray:
            if isinstance(kind, BlockType) and kind.is_rounded:
                warn()
            with decoding(self.file.path, name):
                if packed is not None:
                    return packed.load()
                values = self._values(rotation).reshape(shape)
                return values.mT if is_matrix else values

        nbytes = self.nbytes + (self.scale.nbytes if self.scale else 0)
        if packed is not None:
            return Entry(kind.name, packed.shape, nbytes, packed.format, load)
        swapped = (*shape[:-2], *shape[-2:][::-1])
        return Entry(kind.name, swapped if is_matrix else shape, nbytes, None, load)

    def _data(self) -> np.ndarray:
        return self.file.read(self.record.offset, self.nbytes)

    def _factors(self) -> np.ndarray:
        if self.scale is None:
            return np.ones(1, np.float32)
        factors = self.scale._values(None).astype(np.float32).ravel()
        if not np.isfinite(factors).all():
            raise ValueError(f"'{printable(self.scale.record.name)}' holds NaN or Inf")
        return factors

    def _values(self, rotation: InputTransform | None) -> np.ndarray:
        """In the file's order of axes."""
        shape = self.record.shape
        if isinstance(self.kind, BlockType):
            rows = shape if len(shape) > 1 else (1, *shape)
            values = self.kind.describe(rows, self._data).floats().mT.reshape(shape)
        else:
            values = self._data().view(self.kind).reshape(shape)
        if self.scale is not None:
            matrices = values.astype(np.float32).reshape(math.prod(shape[:-2]), *shape[-2:])
            values = (matrices * self._factors()[:, None, None]).reshape(shape)
        if rotation is not None:
            flat = values.astype(np.float32).reshape(-1, shape[-1])
            values = np.asarray(_undo(rotation, flat)).reshape(shape)
        return values

    def _true_shape(self, metadata: dict[str, Any]) -> tuple[int, ...]:
        if (key := _TRUE_SHAPE + self.record.name) not in metadata:
            return self.record.shape
        sizes = metadata[key]
        if isinstance(sizes, np.ndarray) and sizes.dtype.kind in "iu" and 0 < len(sizes) <= 8:
            shape = tuple(sizes.tolist())
            if min(shape) > 0 and math.prod(shape) == math.prod(self.record.shape):
                return shape
        raise ValueError(f"{printable(key)} does not fit its shape, {self.record.shape}")


def attach_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes each `X.scale` a part of `X.weight`, whose products llama.cpp multiplies by it."""
    result = dict(tensors)
    for name, weight in tensors.items():
        shape, scale_name = weight.record.shape, name.removesuffix("weight") + "scale"
        if not name.endswith(".weight") or len(shape) < 2 or scale_name not in tensors:
            continue
        scale, count = tensors[scale_name], math.prod(shape[:-2])
        if math.prod(scale.record.shape) in (1, count):
            result[name] = dataclasses.replace(weight, scale=result.pop(scale_name))
        # Gemma's routers have a vector of this name, which scales their inputs.
        elif isinstance(weight.kind, BlockType) or scale.record.shape != shape[-1:]:
            scale.file.fail(
                f"'{printable(scale_name)}' has shape {list(scale.record.shape)}, but must hold "
                f"one scale for '{printable(name)}', or one for each of its matrices"
            )
    return result
