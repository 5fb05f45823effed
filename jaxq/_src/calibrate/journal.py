"""Keeps each matrix in a folder as it is fitted, so that an interrupted calibration can resume."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.packing import from_streams
from jaxq._src.array.qarray import QArray
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import TILE_N, TileFormat
from jaxq._src.quantize.rules import Scheme
from jaxq._src.runtime.native import LAYOUT_VERSION

Folder = str | os.PathLike[str]

_FIELDS = "codes", "channel_scales", "group_scales", "zeros", "levels", "lows", "starts"


def check_folder(resume: Folder | None, is_calibrated: bool) -> None:
    if resume is None:
        return
    if not isinstance(resume, str | os.PathLike):
        raise TypeError(f"resume must be the path of a folder, got {resume!r}")
    if not is_calibrated:
        raise ValueError("resume keeps the progress of calibration, so it needs calibration")
    if Path(resume).expanduser().is_file():
        raise ValueError(f"resume must be a folder, but {resume} is a file")


class Journal:
    """Its files are named for all that decides the result, so another run's are never taken."""

    def __init__(self, folder: Folder, deciding: Iterable[Any]) -> None:
        digest = hashlib.sha256(f"{LAYOUT_VERSION}".encode())
        for value in deciding:
            digest.update(_describe(value).encode())
        self._folder, self._name = Path(folder).expanduser(), digest.hexdigest()[:16]

    def read(self, number: int, scheme: Scheme, shape: tuple[int, ...]) -> QArray | None:
        try:
            with self._path(number).open("rb") as file, np.load(file) as stored:
                fields: dict[str, Any] = dict(stored)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None  # A power cut may leave a damaged one, which is fitted again.
        (k, n), codec = shape, get_format(scheme.format)
        if not isinstance(codec, TileFormat):
            return from_streams(**fields, k=k)
        fields = dict.fromkeys(("group_scales", "zeros", "transform")) | fields
        fields |= {"k_padding": -k % codec.tile_k, "n_padding": -n % TILE_N}
        return QArray(codec=codec, group_size=scheme.group_size, **fields)

    def write(self, number: int, qw: QArray) -> None:
        fields = {name: leaf for name in _FIELDS if (leaf := getattr(qw, name)) is not None}
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._path(number).with_suffix(".partial")
        with partial.open("wb") as file:
            np.savez(file, **fields)
        partial.replace(self._path(number))

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}-{number}.npz"


def _describe(value: Any) -> str:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if not isinstance(value, jax.Array | np.ndarray):
        # Other objects' texts may hold an address, which differs in the next run.
        return repr(value) if isinstance(value, str | int | float) else type(value).__name__
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{zlib.crc32(array.ravel(order='K').view(np.uint8).data)}"
