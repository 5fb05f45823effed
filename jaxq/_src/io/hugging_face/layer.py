"""What Hugging Face's quantized layouts share: a layer is several tensors of bit streams."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.repack import ROUNDED_BLOCK, Rows, group_size_for, repack, round_to_int8

Settings = dict[str, Any]  # config.json's quantization_config, or a part of it.


@dataclasses.dataclass(frozen=True)
class Layer:
    """A quantized matrix whose tensors' shapes have been checked."""

    stored: str
    parts: tuple[str, ...]  # The last names of the tensors that it may be made of.
    k: int
    n: int
    format: str
    block: int  # The inputs that share a scale, or PER_CHANNEL.
    unpack: Callable[[], Rows]
    groups: np.ndarray | None = None  # Each input's block, unless they are in order.

    @property
    def is_repackable(self) -> bool:
        if group_size_for(self.block, self.k) is None:
            return False
        return self.groups is None or np.array_equal(np.sort(self.groups), self._ordered_groups)

    def load(self) -> QArray:
        rows = self.unpack()
        groups = self._ordered_groups if self.groups is None else self.groups
        if not self.is_repackable:
            weights = rows.codes.astype(np.float32)
            if rows.zeros is not None:
                weights -= rows.zeros[:, groups]
            weights *= rows.scales.astype(np.float32)[:, groups]
            return repack(round_to_int8(weights), "int8", ROUNDED_BLOCK)
        if np.array_equal(groups, self._ordered_groups):
            return repack(rows, self.format, self.block)
        order = np.argsort(groups, kind="stable").astype(np.int32)
        qw = repack(rows._replace(codes=rows.codes[:, order]), self.format, self.block)
        return dataclasses.replace(qw, transform=InputTransform(jnp.array(order)))

    @property
    def _ordered_groups(self) -> np.ndarray:
        return np.arange(self.k) // (self.k if self.block == PER_CHANNEL else self.block)


# Given a layer's prefix, such as "mlp.up.", describes it.
Describe = Callable[[str], Layer]


def choice(settings: Settings, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    """A setting that must be one of `allowed`. Letter case does not matter."""
    value = default if settings.get(key) is None else settings[key]
    folded = value.strip().lower() if isinstance(value, str) else value
    if folded not in allowed:
        options = ", ".join(map(str, allowed))
        state = "is missing" if value is None else f"'{printable(value)}' is unknown or unsupported"
        raise ValueError(f"{key} {state}; jaxq reads {options}")
    return allowed[allowed.index(folded)]


def block_size(value: Any, name: str = "group_size") -> int:
    if type(value) is not int or not (value == PER_CHANNEL or 0 < value < 2**31):
        raise ValueError(f"{name} must be a positive integer or -1, got {printable(value)}")
    return value


def read_groups(shards: Shards, name: str, k: int, count: int) -> np.ndarray | None:
    """An optional g_idx tensor."""
    if name not in shards.tensors:
        return None
    shards.expect(name, np.integer, (k,))
    groups = np.array(shards.read(name))
    if groups.min() < 0 or groups.max() >= count:
        raise ValueError(f"'{printable(name)}' must hold groups from 0 to {count - 1}")
    return groups


def unpack_bits(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """int32 [rows, words] -> uint8 [rows, count]. Each row is a stream, lowest bit first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([data >> shift for shift in range(0, 8, bits)], axis=-1)
        return fields.reshape(len(words), -1)[:, :count] & np.uint8(2**bits - 1)
    byte, shift = np.divmod(np.arange(count) * bits, 8)
    following = np.minimum(byte + 1, data.shape[1] - 1)
    pairs = data[:, byte] | data[:, following].astype(np.uint16) << 8
    values: np.ndarray = (pairs >> shift.astype(np.uint16)).astype(np.uint8) & (2**bits - 1)
    return values


def centre(values: np.ndarray, bits: int) -> np.ndarray:
    """Offset binary in uint8 -> int8."""
    signed: np.ndarray = (values - np.uint8(2 ** (bits - 1))).view(np.int8)
    return signed
