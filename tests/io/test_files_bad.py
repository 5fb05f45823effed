"""Damaged safetensors files, and damaged files of jaxq's own."""

import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jaxq
from jaxq._src.io.errors import BadFileError
from jaxq._src.io.own.file import OwnFile
from jaxq._src.io.safetensors_file import SafetensorsFile

GOOD = (Path(__file__).parent / "data" / "version1.safetensors").read_bytes()
HEADER_END = 8 + int.from_bytes(GOOD[:8], "little")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**31,
    2**70,
    1.5,
    32.0,
    "",
    "x",
    "\x1b[2J",
    [],
    [2**40] * 3,
    {},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.safetensors"


def header():
    return json.loads(GOOD[8:HEADER_END])


def with_header(new, data=GOOD[HEADER_END:]):
    text = json.dumps(new).encode()
    return len(text).to_bytes(8, "little") + text + data


def with_metadata(key, value):
    new = header()
    new["__metadata__"][key] = value
    return with_header(new)


def with_record(name, **fields):
    table = json.loads(header()["__metadata__"]["jaxq.quantized"])
    table[f"weights/{name}"].update(fields)
    return with_metadata("jaxq.quantized", json.dumps(table))


def with_value(name, index, value):
    start = HEADER_END + header()[f"weights/{name}"]["data_offsets"][0] + index * value.nbytes
    return GOOD[:start] + value.tobytes() + GOOD[start + value.nbytes :]


def one_tensor(dtype, shape, end, name="w"):
    return with_header({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}}, b"")


BAD_FILES = {
    "the file is empty": b"",
    "only 5 bytes": GOOD[:5],
    "truncated or corrupt: its header claims": GOOD[:100],
    f"truncated or corrupt: its header describes {len(GOOD)} bytes": GOOD[:-1],
    "is corrupt: its header describes": GOOD + b"\0",
    "Git LFS pointer": LFS_POINTER,
    "web page": b"\n<!DOCTYPE html><html></html>",
    "zip archive": b"PK\x03\x04" + bytes(60),
    "it is a GGUF file": b"GGUF" + bytes(60),
    "not a safetensors file": b"some notes about a model",
    f"claims {2**63} bytes": (2**63).to_bytes(8, "little") + GOOD[8:],
    "describes 4398046511": one_tensor("F32", [2**40], 2**42),
    "safetensors header is corrupt": one_tensor("F32", [2**40], 0),
    "impossible shape": one_tensor("F32", [0, 2**62], 0),
    r"tensor '\\x1b\[2J\\n' has the unsupported dtype F4": one_tensor("F4", [0], 0, "\x1b[2J\n"),
    "jaxq did not write it": one_tensor("F32", [0], 0),
    "newer format version 3.*upgrade jaxq": with_metadata("jaxq.version", "3"),
    "version, 'one', is invalid": with_metadata("jaxq.version", "one"),
    "jaxq.tree is corrupt": with_metadata("jaxq.tree", "[" * 100_000),
    "'absent' is corrupt: its data is missing": with_metadata("jaxq.tree", '"absent"'),
    "jaxq.quantized is corrupt": with_metadata("jaxq.quantized", "[]"),
    "format must be one of": with_record("int4", format="int7"),
    "unexpected keyword argument 'offset'": with_record("int4", offset=1),
    r"'channel_scales' is float32\[2, 3\], but should be": with_record("int4", shape=[9, 2**30]),
    "part 'signs' is missing": with_record("int4", signs=True, hadamard_block=1),
    "hadamard_block must be a power of two": with_record("rotated", hadamard_block=3),
    "five ternary digits": with_value("ternary:codes", 3, np.uint8(243)),
    "codes are out of range: they hold NaN": with_value("fp8:codes", 3, np.uint8(255)),
    "group_scales hold NaN or Inf": with_value("int4:group_scales", 1, np.float16("inf")),
    "too large for its zeros": with_value("int4:zeros", 0, np.float16(60000)),
    "does not hold each input once": with_value("rotated:permutation", 1, np.int32(64)),
    "signs are not all": with_value("rotated:signs", 1, np.int8(-128)),
    "its stream is corrupt": with_value("sub1:codes", 0, np.uint16(12)),
    "offset table must increase": with_value("sub1:offsets", 1, np.int32(-1)),
    "offset table does not span": with_value("sub1:offsets", 3, np.int32(2**31 - 1)),
}


@pytest.mark.parametrize("cause", BAD_FILES, ids=lambda cause: "".join(filter(str.isalnum, cause)))
def test_the_error_names_the_file_and_the_cause(cause, path):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(BadFileError, match=f"bad.safetensors: .*{cause}") as caught:
        jaxq.load(path)
    assert str(caught.value).isprintable()


def test_a_folder_and_a_missing_file(path):
    with pytest.raises(BadFileError, match="it is a folder"):
        jaxq.load(path.parent)
    with pytest.raises(FileNotFoundError, match=r"bad\.safetensors"):
        jaxq.load(path)


def test_the_error_is_a_value_error_that_can_cross_processes():
    error = pickle.loads(pickle.dumps(BadFileError("a", "b")))
    assert isinstance(error, ValueError)
    assert str(error) == "a: b"


def test_a_file_that_shrinks_while_it_is_open(path):
    safetensors.numpy.save_file({"w": np.ones(10_000)}, path)
    file = SafetensorsFile(path)
    path.write_bytes(b"short")
    with pytest.raises(BadFileError, match="truncated after it was opened"):
        file.read("w")


def mutate(node, rng):
    """Drops or replaces one part of some JSON, which may be inside a string."""
    if isinstance(node, str) and node.startswith("{") and rng.random() < 0.95:
        return json.dumps(mutate(json.loads(node), rng))
    if not isinstance(node, dict | list) or not node or rng.random() < 0.05:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    keys = list(node) if isinstance(node, dict) else range(len(node))
    key = "__metadata__" if "__metadata__" in keys and rng.random() < 0.8 else None
    key = key or keys[rng.integers(len(keys))]
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = mutate(node[key], rng)
    return node


def test_mutated_headers_open_or_are_refused_in_little_memory(rng, path):
    def flipped():
        data = bytearray(GOOD)
        data[rng.integers(HEADER_END)] ^= 1 << rng.integers(8)
        return data

    files = [with_header(mutate(header(), rng)) for _ in range(600)]
    files += [flipped() for _ in range(200)] + [GOOD[:n] for n in rng.integers(0, len(GOOD), 50)]
    opened, messages = [], []
    tracemalloc.start()
    try:
        for data in files:
            path.unlink(missing_ok=True)
            path.write_bytes(data)
            try:
                OwnFile(SafetensorsFile(path))
                opened.append(data)
            except BadFileError as error:
                messages.append(str(error))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**24
    assert len(messages) > 600
    for data in opened:
        path.unlink()
        path.write_bytes(data)
        try:
            jaxq.load(path)
        except BadFileError as error:
            messages.append(str(error))
    assert all(text.startswith(f"{path}: ") and text.isprintable() for text in messages)
