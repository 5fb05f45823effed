"""QMoE's fixed dictionary. The build runs this file too, so it needs only the standard library.

A symbol is 0 for a zero, 1 for a channel's low level and 2 for its high one. An entry is a run of
1 to 14 pairs of symbols, and a code is an entry's index.
"""

import functools
import heapq

ENTRIES = 2**16
MAX_SYMBOLS = 28
MAX_NONZEROS = 3  # No entry has more.

_SHARE_OF_ZEROS = 0.885


@functools.cache
def entries() -> tuple[tuple[int, ...], ...]:
    """The symbols of each entry: the likeliest runs, likeliest first."""
    # The rounding of exactly these products decides the order.
    chance = (_SHARE_OF_ZEROS, (1 - _SHARE_OF_ZEROS) / 2, (1 - _SHARE_OF_ZEROS) / 2)
    pair_chance = [chance[pair // 3] * chance[pair % 3] for pair in range(9)]
    pool = sorted((-score, bytes([pair])) for pair, score in enumerate(pair_chance))
    found = []
    for _ in range(ENTRIES):
        score, pairs = heapq.heappop(pool)
        found.append(tuple(symbol for pair in pairs for symbol in (pair % 3, pair // 3)))
        if 2 * len(pairs) < MAX_SYMBOLS:
            for pair, factor in enumerate(pair_chance):
                heapq.heappush(pool, (score * factor, pairs + bytes([pair])))
    return tuple(found)


def sparse_entries() -> list[int]:
    """Each entry as the word that cc/formats/sub1.h describes."""

    def pack(symbols: tuple[int, ...]) -> int:
        fields = bytes(symbol << 5 | place for place, symbol in enumerate(symbols) if symbol)
        return len(symbols) << 24 | int.from_bytes(fields, "little")

    return [pack(symbols) for symbols in entries()]
