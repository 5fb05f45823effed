"""jaxq's own files: safetensors, with a version, a tree and a table of QArrays in the metadata."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.formats import get_format
from jaxq._src.formats.activations import check_activations
from jaxq._src.io.errors import BadFileError, PathLike, printable
from jaxq._src.io.own import nest
from jaxq._src.io.own.plain_layout import Record, from_parts, to_parts
from jaxq._src.io.safetensors_file import SafetensorsFile
from jaxq._src.io.safetensors_writer import SafetensorsWriter, write_safetensors
from jaxq._src.io.source import Entry

# Raise it when an older release would misread a file. Every earlier version must still open.
# A file gets the lowest version that can hold it.
FILE_VERSION = 2
NAME_IN_FOLDER = "model.safetensors"

_VERSION, _TREE, _QUANTIZED = "jaxq.version", "jaxq.tree", "jaxq.quantized"


def is_own_file(file: SafetensorsFile) -> bool:
    return any(key in file.metadata for key in (_VERSION, _TREE, _QUANTIZED))


class OwnFile:
    """Opening it checks all that the header says. A tensor's values are checked as it is read."""

    def __init__(self, file: SafetensorsFile) -> None:
        self.path, self._file = file.path, file
        self._check_version()
        with self.blaming(f"{_TREE} is corrupt"):
            self.tree = nest.from_json(json.loads(file.metadata.get(_TREE, "")))
            leaves = [leaf for _, leaf in nest.leaves(self.tree) if isinstance(leaf, nest.Stored)]
        with self.blaming(f"{_QUANTIZED} is corrupt"):
            table = json.loads(file.metadata.get(_QUANTIZED, ""))
            if not isinstance(table, dict):
                raise ValueError("it is not a JSON object")
        self.entries: dict[str, Entry] = {}
        for leaf in leaves:
            with self.blaming_tensor(leaf.name):
                if leaf.name in table:
                    self.entries[leaf.name] = self._quantized_entry(leaf.name, table[leaf.name])
                else:
                    self.entries[leaf.name] = self._plain_entry(leaf.name)
                if isinstance(leaf, nest.StoredKernel):
                    _check_kernel(leaf, self.entries[leaf.name])

    @contextlib.contextmanager
    def blaming(self, what: str) -> Iterator[None]:
        """Turns a complaint about the file's contents into an error that names the file."""
        try:
            yield
        except BadFileError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise BadFileError(self.path, f"{what}: {error}") from None

    def blaming_tensor(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self.blaming(f"tensor '{printable(name)}' is corrupt")

    def _check_version(self) -> None:
        if not is_own_file(self._file):
            raise BadFileError(self.path, "jaxq did not write it; open it with jaxq.io.read")
        version = self._file.metadata.get(_VERSION, "")
        if not (version.isdecimal() and len(version) < 10 and int(version) > 0):
            raise BadFileError(self.path, f"its format version, '{printable(version)}', is invalid")
        if int(version) > FILE_VERSION:
            raise BadFileError(
                self.path,
                f"it has the newer format version {version}, and this jaxq reads up to version "
                f"{FILE_VERSION}; upgrade jaxq",
            )

    def _plain_entry(self, name: str) -> Entry:
        if (info := self._file.tensors.get(name)) is None:
            raise ValueError("its data is missing")
        load = functools.partial(self._file.read, name)
        return Entry(info.dtype.name, info.shape, info.nbytes, None, load)

    def _quantized_entry(self, name: str, fields: Any) -> Entry:
        record = Record(**fields)
        record = dataclasses.replace(record, shape=tuple(record.shape))
        record.check()
        nbytes = 0
        for part, (dtype, shape) in record.parts().items():
            if (info := self._file.tensors.get(f"{name}:{part}")) is None:
                raise ValueError(f"its part '{part}' is missing")
            fits = len(info.shape) == 1 if shape == (-1,) else info.shape == shape
            if info.dtype != dtype or not fits:
                raise ValueError(
                    f"its part '{part}' is {info.dtype}{list(info.shape)}, but should be "
                    f"{np.dtype(dtype)}{list(shape)}"
                )
            nbytes += info.nbytes
        load = functools.partial(self._read_qarray, name, record)
        return Entry(record.format, record.shape, nbytes, record.format, load)

    def _read_qarray(self, name: str, record: Record) -> QArray:
        parts = {part: self._file.read(f"{name}:{part}") for part in record.parts()}
        with self.blaming_tensor(name):
            return from_parts(record, parts)


class OwnFileWriter:
    """Writes each tensor as it is added. Set `tree` to a nest of the `Stored` leaves."""

    def __init__(self, writer: SafetensorsWriter) -> None:
        self.tree: Any = {}
        self._writer = writer
        self._records: dict[str, dict[str, Any]] = {}
        self._names = {"", "__metadata__"}
        self._version = 1

    def add(self, name: str, tensor: QArray | jax.Array | np.ndarray) -> str:
        """Returns the tensor's name in the file, which differs if `name` is taken."""
        if not isinstance(tensor, QArray):
            name = self._claim(name, [])
            self._writer.add(name, _to_host(tensor))
            return name
        check_qarray(tensor, repr(name))
        try:
            parts = to_parts(jax.tree.map(_to_host, tensor))
        except ValueError as error:
            raise ValueError(f"cannot save {name!r}: {error}") from None
        name = self._claim(name, list(parts))
        fields = dataclasses.asdict(record := Record.of(tensor))
        self._version = max(self._version, record.version)
        self._records[name] = {key: value for key, value in fields.items() if value}
        for part, array in parts.items():
            self._writer.add(f"{name}:{part}", array)
        return name

    def metadata(self) -> dict[str, str]:
        dump = functools.partial(json.dumps, separators=(",", ":"))
        tree, records = dump(nest.to_json(self.tree)), dump(self._records)
        return {_VERSION: str(self._version), _TREE: tree, _QUANTIZED: records}

    def _claim(self, name: str, parts: list[str]) -> str:
        name = name.encode(errors="replace").decode()
        while (needed := {name, *(f"{name}:{part}" for part in parts)}) & self._names:
            name += "~"
        self._names |= needed
        return name


@contextlib.contextmanager
def write_own_file(path: PathLike) -> Iterator[OwnFileWriter]:
    with write_safetensors(path) as writer:
        own = OwnFileWriter(writer)
        yield own
        writer.metadata = own.metadata()


def _to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(array, jax.Array):
        # JAX keeps the host copy of an array for as long as the array lives, so give it a new one.
        array = jax.device_put(array, may_alias=False)
    return np.asarray(array)


def _check_kernel(kernel: nest.StoredKernel, entry: Entry) -> None:
    if entry.format is None or not jnp.issubdtype(kernel.dtype, jnp.floating):
        raise ValueError("a packed kernel must be quantized, and stand for floats")
    check_activations(kernel.activations, get_format(entry.format))
    folding = kernel.folding
    axes = sorted(folding.batch + folding.inputs + folding.outputs)
    split, sizes = folding.split_shape, folding.shape + folding.split_shape
    is_split = math.prod(split) == math.prod(folding.shape) and min(sizes, default=1) > 0
    if axes != list(range(len(split))) or not is_split:
        raise ValueError(f"its kernel's axes are invalid: {folding}")
    k, n = (math.prod(folding.sizes(axes)) for axes in (folding.inputs, folding.outputs))
    folded = (*folding.sizes(folding.batch), k, n)
    if entry.shape[-len(folded) :] != folded:
        raise ValueError(f"its shape, {entry.shape}, does not fit a kernel of {folding.shape}")
