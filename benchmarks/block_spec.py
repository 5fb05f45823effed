"""What a block is, for every benchmark that times one."""

import argparse
import re
import time
from collections.abc import Callable
from typing import NamedTuple

# (K, N) of Llama-3-8B's fused qkv, output, fused gate and up, and down projections.
BLOCK = ((4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096))
PASSES = 8
# At its power limit, a card takes this long to leave the last case's clock for the next one's.
SETTLING_SECONDS = 0.15
CONTENDERS = ("jax", "jaxq", "qwix", "humming", "floor")

# Of the formats whose groups are not of 128. None stands for a scale per channel.
GROUP_SIZES = {"int8": None, "fp8": None, "nf4": 64, "lut4": 32, "mxfp4": 32, "nvfp4": 16}
WEIGHTS = re.compile(r"\w+(/\d+z?)?")


def count_blocks(m: int) -> int:
    """How many blocks of distinct weights are chained: always far more than the L2 holds."""
    return 32 if m <= 128 else 4


def settled(timer: Callable[[], float]) -> float:
    """Its result, once it has run for SETTLING_SECONDS."""
    start = time.perf_counter()
    while time.perf_counter() - start < SETTLING_SECONDS:
        timer()
    return timer()


class Case(NamedTuple):
    contender: str
    weights: str  # A format, or one like "int4/32z": in groups of 32, with zeros.
    activations: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Case":
        parts = text.split(":")
        if (
            len(parts) not in (2, 3)
            or parts[0] not in CONTENDERS
            or not WEIGHTS.fullmatch(parts[1])
        ):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not contender:weights[:activations] with one of {CONTENDERS}"
            )
        return cls(*parts)

    @property
    def format(self) -> str:
        return self.weights.partition("/")[0]

    @property
    def group_size(self) -> int | None:
        given = self.weights.partition("/")[2].removesuffix("z")
        return int(given) if given else GROUP_SIZES.get(self.format, 128)

    @property
    def has_zeros(self) -> bool:
        return self.weights.endswith("z")

    def __str__(self) -> str:
        return ":".join(filter(None, self))
