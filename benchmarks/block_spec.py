"""What a block is, for every benchmark that times one."""

import argparse
from typing import NamedTuple

# (K, N) of Llama-3-8B's fused qkv, output, fused gate and up, and down projections.
BLOCK = ((4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096))
PASSES = 8
# At its power limit, a card takes this long to leave the last case's clock for the next one's.
SETTLING_SECONDS = 0.15
CONTENDERS = ("jax", "jaxq", "qwix", "humming", "floor")


def count_blocks(m: int) -> int:
    """How many blocks of distinct weights are chained: always far more than the L2 holds."""
    return 32 if m <= 128 else 4


class Case(NamedTuple):
    contender: str
    weights: str
    activations: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Case":
        parts = text.split(":")
        if len(parts) not in (2, 3) or parts[0] not in CONTENDERS:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not contender:weights[:activations] with one of {CONTENDERS}"
            )
        return cls(*parts)

    @property
    def group_size(self) -> int | None:
        """8-bit weights are scaled per channel, and narrower ones in groups of 128."""
        return None if self.weights in ("int8", "fp8") else 128

    def __str__(self) -> str:
        return ":".join(filter(None, self))
