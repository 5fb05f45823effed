"""Conversion to and from PTQ1_0's blocks and QMoE's tensors."""

import dataclasses
import hashlib

import jax
import numpy as np
import pytest

import jaxq
import jaxq.io
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats import dictionary, sub1
from oracle import (
    BF16,
    F16,
    F32,
    INT8,
    Scheme,
    assert_product,
    assert_same_bits,
    encode_rows,
    normal,
    random_weights,
    sparse_weights,
)

QMOE_TABLE_SHA256 = "c09862c453fe122634070a475357ff81a679aff65829d84a56f806c02a54ed45"
BLOCK = bytes.fromhex("3e90996bc3cde8969961c3b0e741a061aebb134d90e8b0b83088003c")


def decode_block(block):
    """PTQ1_0's definition, byte by byte."""
    weights, scale = np.empty(128), float(block[26:].view(F16)[0])
    for offset, first, count, digits in [(0, 0, 16, 5), (16, 80, 8, 5), (24, 120, 2, 4)]:
        for m, n in np.ndindex(count, digits):
            digit = 3 * (int(block[offset + m]) * 3**n % 256) // 256
            weights[first + count * n + m] = (digit - 1) * scale
    return weights


def test_ptq1_0_vectors():
    e = np.arange(128)
    w = np.stack([0 * e, 0 * e + 1, 0 * e - 1, (e**2 + e // 3 + e // 7) % 3 - 1], 1).astype(F32)
    blocks = jaxq.io.to_ptq1_0(jaxq.quantize(w, "ternary"))
    assert [row.tobytes() for row in blocks] == [
        b"\x80" * 24 + b"\x7f\x7f\x00\x00",
        b"\xff" * 24 + b"\xfd\xfd\x00\x3c",
        b"\x00" * 26 + b"\x00\x3c",
        BLOCK,
    ]
    qw = jaxq.io.from_ptq1_0(blocks)
    assert (qw.format, qw.group_size) == ("ternary", 128)
    np.testing.assert_array_equal(jaxq.dequantize(qw), w)


def test_ptq1_0_with_every_byte_value_in_every_place(rng):
    blocks = np.stack([rng.permutation(256) for _ in range(28)], axis=1).astype(np.uint8)
    blocks[:, 26:] = normal(rng, (256, 1), F16).view(np.uint8)
    dense = np.array([decode_block(block) for block in blocks]).reshape(128, 256).T
    qw = jaxq.io.from_ptq1_0(blocks.reshape(128, 56))
    np.testing.assert_array_equal(jaxq.dequantize(qw), dense)
    x = normal(rng, (2, 256))
    assert_product(x @ qw, x, dense)
    written = jaxq.io.to_ptq1_0(qw).reshape(256, 28)
    np.testing.assert_array_equal([decode_block(b) for b in written], dense.T.reshape(256, 128))
    never = [1, 20, 40, 60, 79, 99, 119, 138, 158, 178, 197, 217, 237]
    assert set(written[:, :26].ravel().tolist()) == set(range(256)) - set(never)


def test_ptq1_0_keeps_every_finite_scale(rng):
    halves = np.arange(2**16).astype(np.uint16)
    halves = rng.permutation(halves[np.isfinite(halves.view(F16))])
    blocks = np.tile(np.frombuffer(BLOCK, np.uint8), (len(halves), 1))
    blocks[:, 26:] = halves[:, None].view(np.uint8)
    data = blocks.reshape(-1, 16 * 28)
    assert_same_bits(jaxq.io.to_ptq1_0(jaxq.io.from_ptq1_0(data)), data)


@pytest.mark.parametrize("group_size", [128, -1])
def test_ptq1_0_pads_the_last_block_with_zeros(rng, group_size):
    weights = random_weights(rng, (2, 201, 5), Scheme("ternary", group_size))
    data = jaxq.io.to_ptq1_0(weights.qw)
    assert data.shape == (2, 5, 56)
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.io.from_ptq1_0(data, 201)), weights.dense)
    padded = np.pad(weights.dense, [(0, 0), (0, 55), (0, 0)])
    np.testing.assert_array_equal(jaxq.dequantize(jaxq.io.from_ptq1_0(data)), padded)


@pytest.mark.parametrize(
    ("data", "k", "error", "message"),
    [
        (np.zeros((2, 28), INT8), None, TypeError, "uint8, got int8"),
        (np.zeros(28, np.uint8), None, ValueError, "data must have shape"),
        (np.zeros((2, 27), np.uint8), None, ValueError, "data must have shape"),
        (np.zeros((0, 28), np.uint8), None, ValueError, "not be empty"),
        (np.zeros((2, 28), np.uint8), 129, ValueError, "k=129 needs 2 blocks"),
        (np.zeros((2, 56), np.uint8), 128, ValueError, "k=128 needs 1 blocks"),
        (np.zeros((2, 28), np.uint8), 100.0, TypeError, "k must be an integer"),
        (np.full((2, 28), 255, np.uint8), None, ValueError, "scale is NaN or Inf"),
    ],
)
def test_from_ptq1_0_refuses(data, k, error, message):
    with pytest.raises(error, match=message):
        jaxq.io.from_ptq1_0(data, k)


@pytest.mark.parametrize(
    ("format", "write", "read", "dtype"),
    [
        ("ternary", jaxq.io.to_ptq1_0, jaxq.io.from_ptq1_0, F16),
        ("sub1", jaxq.io.to_qmoe, lambda tensors: jaxq.io.from_qmoe(*tensors, 128), BF16),
    ],
)
def test_writers_lose_nothing_unless_asked(rng, format, write, read, dtype):
    codes = np.ones((128, 4), INT8)
    qw = jaxq.from_codes(codes, np.full(4, 0.1, F32), format)
    with pytest.raises(ValueError, match=r"such as -?0\.1, .* round_scales=True"):
        write(qw)
    assert (jaxq.dequantize(read(write(qw, round_scales=True))) == float(dtype.type(0.1))).all()
    with pytest.raises(ValueError, match="too large"):
        write(jaxq.from_codes(codes, np.full(4, 3.4e38, F32), format), round_scales=True)
    with pytest.raises(ValueError, match="input transform"):
        write(dataclasses.replace(qw, transform=InputTransform(hadamard_block=4)))
    with pytest.raises(ValueError, match=f"holds {format} weights, but qw is .*int4"):
        write(random_weights(rng, (128, 4)).qw)


def test_writers_refuse_other_shapes(rng):
    with pytest.raises(ValueError, match="one scale for 128 weights"):
        jaxq.io.to_ptq1_0(random_weights(rng, (128, 4), Scheme("ternary", 64)).qw)
    with pytest.raises(ValueError, match="QMoE holds one matrix"):
        jaxq.io.to_qmoe(sparse_weights(rng, (2, 128, 4)).qw)


def test_the_dictionary_is_qmoes():
    table = np.zeros((2**16, 2), "<u4")
    for index, symbols in enumerate(dictionary.entries()):
        table[index] = [
            len(symbols) // 2 | sum(symbol << 4 + 2 * j for j, symbol in enumerate(half))
            for half in (symbols[:14], symbols[14:])
        ]
    assert hashlib.sha256(table.tobytes()).hexdigest() == QMOE_TABLE_SHA256
    assert sub1.entries().tolist() == dictionary.sparse_entries()


def test_qmoe_example_row():
    w = np.zeros((40, 1), F32)
    w[3], w[[10, 37]] = -0.5, 2
    w_comp, row_off, ter_minmax = jaxq.io.to_qmoe(jaxq.quantize(w, "sub1"))
    assert_same_bits(w_comp, np.int16([7427, 85]))
    assert_same_bits(row_off, np.int32([0, 2]))
    assert_same_bits(ter_minmax, np.array([-0.5, 2], BF16))
    qw = jaxq.io.from_qmoe(w_comp, row_off, ter_minmax, 40)
    np.testing.assert_array_equal(jaxq.dequantize(qw), w)


def pack_as_qmoe(rows):
    """Its quirk: in a row without both signs, zero is an extreme and gets that one's symbol."""
    low, high = rows.min(axis=1, keepdims=True), rows.max(axis=1, keepdims=True)
    codes, offsets = encode_rows(np.select([rows == high, rows == low], [2, 1]))
    return codes.view(np.int16), offsets, np.hstack([low, high]).astype(BF16).ravel()


@pytest.mark.parametrize("k", [200, 201])
def test_qmoe_round_trip_with_quirky_rows(rng, k):
    rows = sparse_weights(rng, (k, 20)).dense.T.astype(BF16).astype(F32)
    rows[0], rows[1], rows[2], rows[3] = 0, rows[1].clip(min=0), rows[2].clip(max=0), 0.5
    rows[4] = rng.choice([1, 3], k)
    tensors = pack_as_qmoe(rows)
    assert (tensors[0] < 0).any()
    qw = jaxq.io.from_qmoe(*tensors, k)
    np.testing.assert_array_equal(jaxq.dequantize(qw), rows.T)
    x = normal(rng, (3, k))
    assert_product(x @ qw, x, rows.T)
    jax.tree.map(assert_same_bits, jaxq.io.to_qmoe(qw), tensors)
    codes, scales, _ = jaxq.to_codes(qw)
    jax.tree.map(assert_same_bits, jaxq.from_codes(codes, scales, "sub1"), qw)


def test_to_qmoe_drops_padding_and_refuses_a_corrupt_stream(rng):
    qw = jax.device_get(sparse_weights(rng, (201, 20)).qw)
    channels = [
        np.append(codes, np.uint16([9, 999])) for codes in np.split(qw.codes, qw.starts[1:])
    ]
    starts = qw.starts + np.arange(50, 90, 2, np.int32)
    padded = dataclasses.replace(qw, codes=np.concatenate(channels), starts=starts)
    w_comp, row_off, _ = jaxq.io.to_qmoe(padded, round_scales=True)
    assert_same_bits(w_comp.view(np.uint16), qw.codes)
    assert row_off.tolist() == [*qw.starts, len(qw.codes)]
    with pytest.raises(ValueError, match=r"qw\.codes is corrupt"):
        jaxq.io.to_qmoe(dataclasses.replace(qw, codes=qw.codes[:-1]), round_scales=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w_comp": np.int16([7427, 85, 7427, 0])}, ValueError, "corrupt.* row 1 cover"),
        ({"w_comp": np.int16([7427, 85, 7427])}, ValueError, "from 0 to the 3 codes"),
        ({"w_comp": np.int16([[7427, 85]] * 2)}, ValueError, "w_comp must be a vector"),
        ({"w_comp": np.int16([])}, ValueError, "w_comp must be a vector"),
        ({"w_comp": np.int32([7427, 85] * 2)}, TypeError, "w_comp must be int16"),
        ({"row_off": [1, 2, 4]}, ValueError, "row_off must run from 0"),
        ({"row_off": [0, 1, 4]}, ValueError, "corrupt.* row 0 cover"),
        ({"row_off": [0, -2, 4]}, ValueError, "row_off must increase, but row 0"),
        ({"row_off": [0, 2**32 + 2, 4]}, ValueError, "row_off must increase, but row 1"),
        ({"row_off": np.uint32([0, 5, 4])}, ValueError, "row_off must increase"),
        ({"row_off": [0]}, ValueError, r"row_off must have shape \[N \+ 1\]"),
        ({"row_off": [0.0, 2.0, 4.0]}, TypeError, "row_off must have an integer dtype"),
        ({"ter_minmax": np.ones(2, F32)}, ValueError, r"2 rows need \(4,\)"),
        ({"ter_minmax": np.full(4, np.nan, BF16)}, ValueError, "ter_minmax holds NaN"),
        ({"ter_minmax": np.ones(4, np.int16)}, TypeError, "ter_minmax must have a floating"),
        ({"k": 42}, ValueError, "K is not 42: the codes of row 0 cover 40 inputs"),
        ({"k": 0}, ValueError, "k must be positive"),
        ({"w_comp": np.int16([0, 14]), "row_off": [0, 1, 2], "k": 1}, ValueError, "row 1 has a"),
    ],
)
def test_from_qmoe_refuses(change, error, message):
    good = {"w_comp": np.int16([7427, 85] * 2), "row_off": [0, 2, 4], "k": 40}
    with pytest.raises(error, match=message):
        jaxq.io.from_qmoe(**good | {"ter_minmax": np.ones(4, BF16)} | change)
