"""Opens a GGUF file, or all the parts of a split one."""

import math

import numpy as np

from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.gguf.file import GgufFile, Record
from jaxq._src.io.gguf.hadamard import find_rotations
from jaxq._src.io.gguf.tensor import Tensor, attach_scales
from jaxq._src.io.gguf.tensor_types import PLAIN, PQ2_0_ID, Q2_0_ID, BlockType, block_type
from jaxq._src.io.mapped_file import MappedFile
from jaxq._src.io.names import gguf_parts
from jaxq._src.io.repack import decoding, notice
from jaxq._src.io.source import Source


def open_gguf(file: MappedFile) -> Source:
    path, files = file.path, _open_parts(GgufFile(file))
    tensors: dict[str, Tensor] = {}
    for part in files:
        for tensor in _locate_tensors(part):
            if tensors.setdefault(tensor.record.name, tensor) is not tensor:
                part.fail(f"tensor '{printable(tensor.record.name)}' occurs twice")
    metadata = files[0].metadata
    try:
        rotations = find_rotations(metadata, {name: t.record.shape for name, t in tensors.items()})
    except ValueError as error:
        raise BadFileError(files[0].path, str(error)) from None

    kinds = [tensor.kind for tensor in tensors.values() if isinstance(tensor.kind, BlockType)]
    others = ", ".join(sorted({kind.name for kind in kinds if kind.is_rounded}))
    warn = notice(path, f"jaxq has no format for {others}, so those tensors are rounded to int8")
    entries = {}
    for name, tensor in attach_scales(tensors).items():
        with decoding(tensor.file.path, name):
            entries[name] = tensor.entry(metadata, rotations.get(name), warn)
    return Source(path, "GGUF", metadata, entries, tuple(part.path for part in files))


def _open_parts(file: GgufFile) -> list[GgufFile]:
    count, names = file.metadata.get("split.count", 1), gguf_parts(file.path.name)
    if type(count) is int and count in (0, 1):
        return [file]
    if type(count) is not int or len(names) != count:
        file.fail(
            f"it is one of {printable(count)} shards, but its name does not end like "
            "'-00001-of-00003.gguf' with that count, so the others cannot be found"
        )
    parts = []
    for index, path in enumerate(map(file.path.with_name, names)):
        if not path.exists():
            raise BadFileError(path, f"shard {index + 1} of {count} is missing")
        part = file if path == file.path else GgufFile(MappedFile(path))
        for key, value in {"split.no": index, "split.count": count}.items():
            if not np.array_equal(found := part.metadata.get(key, value), value):
                part.fail(f"its {key} is {printable(found)}, but its name implies {value}")
        parts.append(part)
    total = sum(len(part.records) for part in parts)
    for part in parts:
        if not np.array_equal(found := part.metadata.get("split.tensors.count", total), total):
            part.fail(
                f"its split.tensors.count is {printable(found)}, but the shards hold {total}, so "
                "they are not all from one model"
            )
    return parts


def _locate_tensors(file: GgufFile) -> list[Tensor]:
    """Checks that the tensors lie apart and within the file, which bounds every allocation."""
    records = sorted(file.records, key=lambda record: (record.offset, math.prod(record.shape)))
    id_42 = _meaning_of_42(file, records)
    tensors, end = [], 0
    for record in records:
        with decoding(file.path, record.name):
            type_id = id_42 if record.type_id == Q2_0_ID else record.type_id
            kind = PLAIN[type_id] if type_id in PLAIN else block_type(type_id)
            nbytes = _size(record.shape, kind)
            if record.offset + nbytes > file.data_bytes:
                raise ValueError(
                    f"the file is truncated or corrupt: the tensor ends at byte "
                    f"{record.offset + nbytes} of the data, which has only {file.data_bytes}"
                )
            if record.offset < end or record.offset % file.alignment:
                raise ValueError(f"its offset, {record.offset}, is unaligned or overlaps another")
        end = record.offset + nbytes
        tensors.append(Tensor(file, record, kind, nbytes))
    return tensors


def _size(shape: tuple[int, ...], kind: BlockType | np.dtype) -> int:
    count = math.prod(shape)
    if count == 0 and (isinstance(kind, BlockType) or math.prod(filter(None, shape)) >= 2**31):
        raise ValueError(f"its shape, {shape}, is empty")
    if not isinstance(kind, BlockType):
        return count * kind.itemsize
    if not shape or shape[-1] % kind.weights:
        raise ValueError(f"its shape, {shape}, has no rows of whole {kind.name} blocks")
    return count // kind.weights * kind.nbytes


def _meaning_of_42(file: GgufFile, records: list[Record]) -> int:
    """Three types have had this id. The room that its tensors take tells them apart."""
    ends = [*(record.offset for record in records), file.data_bytes][1:]
    rooms = [
        (math.prod(record.shape), end - record.offset)
        for record, end in zip(records, ends, strict=True)
        if record.type_id == Q2_0_ID
    ]

    def fits(weights: int, nbytes: int) -> bool:
        return all(0 <= room - n // weights * nbytes < file.alignment for n, room in rooms)

    for type_id in (Q2_0_ID, PQ2_0_ID):
        if fits(block_type(type_id).weights, block_type(type_id).nbytes):
            return type_id
    if fits(32, 6):
        file.fail("its type 42 is Prism's early 1-bit type with blocks of 32, which is unsupported")
    return Q2_0_ID
