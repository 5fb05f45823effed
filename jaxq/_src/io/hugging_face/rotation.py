"""GPTQModel's rotation of K inputs: a small Hadamard matrix, Kronecker times Sylvester's.

Files do not hold the small matrix. An order has many, so these are built with GPTQModel's signs.
"""

from typing import Any

import numpy as np

from jaxq._src.array.transform import ExtendedTransform, InputTransform

_ORDERS = 172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12  # The first that divides K is taken.
# Williamson's matrices are made of four symmetric circulant ones. These are half their first rows.
_WILLIAMSON = {
    52: "+-+--++ +---+++ ++-+--+ +----+-",
    156: "+++--+-+-----+--++-- ++++---+--++----+-+- +++--++-+---+-+--+-- +---++-+-+-----+++-+",
    172: (
        "+---++--++++-+-+++-++- ++-++++++----+-+--++-+ "
        "+++-+-++--+-+-++++-+-- ++---++++-+--+--++----"
    ),
}


def rotation_of(k: int) -> InputTransform:
    order = next((order for order in _ORDERS if k % order == 0), 1)
    if (block := k // order).bit_count() != 1:
        raise ValueError(f"rotation is set, but GPTQModel has no Hadamard matrix for {k} inputs")
    if order == 1:
        return InputTransform(hadamard_block=block)
    mixing: Any = _hadamard(order).astype(np.int8)
    return ExtendedTransform(hadamard_block=block, mixing=mixing)


def _hadamard(order: int) -> np.ndarray:
    if order in _WILLIAMSON:
        halves = ([1 if sign == "+" else -1 for sign in row] for row in _WILLIAMSON[order].split())
        a, b, c, d = (_circulant(half + half[:0:-1]) for half in halves)
        return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])
    if order == 40:
        return np.kron([[1, 1], [1, -1]], _hadamard(20))
    if order in (28, 36):  # Paley's second construction.
        core, identity = _conference(order // 2 - 1), np.eye(order // 2, dtype=int)
        return np.block([[core + identity, core - identity], [core - identity, -core - identity]])
    paleys_first: np.ndarray = np.eye(order, dtype=int) - _conference(order - 1)
    return paleys_first


def _conference(prime: int) -> np.ndarray:
    """Whether the difference of two indices is a square modulo `prime`, within a border."""
    squares = {number * number % prime for number in range(prime)}
    row = [0, *(1 if number in squares else -1 for number in range(1, prime))]
    matrix = np.pad(_circulant(row), (1, 0))
    matrix[0, 1:], matrix[1:, 0] = 1, row[-1]
    return matrix


def _circulant(row: list[int]) -> np.ndarray:
    return np.stack([np.roll(row, shift) for shift in range(len(row))])
