"""Rotary position embeddings, with the scalings that stretch them to longer contexts."""

import math
from typing import NamedTuple

import numpy as np

from jaxq._src.lm.model.settings import Settings

_ORIGINAL = "original_max_position_embeddings"
_KEYS = {
    "default": (),
    "dynamic": ("factor",),  # It differs from the default only past the model's context.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "beta_fast", "beta_slow", "truncate", "finetuned"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
    "divisors": ("divisors",),  # jaxq's own: GGUF keeps only the result of Llama 3's scaling.
}
_COMMON_KEYS = "rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # Radians a position, for each pair of a head's dimensions.
    gain: float  # Of the rotated queries and keys.
    context: int  # The positions that it was made for.

    def tables(self, positions: int) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and sines [positions, head_dim / 2]."""
        # In float32, as when the models were trained.
        angles = np.outer(
            np.arange(positions, dtype=np.float32), np.array(self.frequencies, np.float32)
        )
        return np.cos(angles) * np.float32(self.gain), np.sin(angles) * np.float32(self.gain)


def parse_rope(rope: Settings, theta: float, head_dim: int, context: int) -> Rope:
    """`theta` is the base, unless `rope` has its own."""
    kind = rope.choice("type" if rope.get("rope_type") is None else "rope_type", _KEYS, "default")
    rope.refuse_others(_COMMON_KEYS + _KEYS[kind])
    rope.choice("partial_rotary_factor", [1], 1)
    theta, gain = rope.number("rope_theta", theta), 1.0
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    original = rope.size(_ORIGINAL, context)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        turns = frequencies * original / (2 * np.pi)
        band = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
        frequencies *= np.interp(turns, band, [1 / rope.number("factor"), 1])
    elif kind == "yarn":
        factor = rope.number("factor", context / original)
        frequencies *= np.interp(
            np.arange(head_dim // 2), _yarn_band(rope, theta, head_dim, original), [1, 1 / factor]
        )
        gain = _yarn_gain(rope, factor)
        if rope.get(_ORIGINAL) is not None:
            context = max(context, int(factor * original))
    elif kind == "divisors":
        divisors = np.asarray(rope.get("divisors"), np.float64)
        if divisors.shape != frequencies.shape or not (divisors > 0).all():
            raise rope.error("divisors", f"it must be {len(frequencies)} positive numbers")
        frequencies /= divisors
    return Rope(tuple(frequencies.tolist()), gain, context)


def _yarn_band(rope: Settings, theta: float, head_dim: int, original: int) -> list[float]:
    """The pairs between which the frequencies go from kept to stretched."""
    if theta == 1:
        raise rope.error("rope_theta", "yarn needs another base")
    low, high = (
        head_dim / 2 * math.log(original / (2 * math.pi * turns), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return [low, max(high, low + 1e-3)]


def _yarn_gain(rope: Settings, factor: float) -> float:
    def gain(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    if rope.get("mscale") and rope.get("mscale_all_dim"):
        ratio = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
        return rope.number("attention_factor", ratio)
    return rope.number("attention_factor", gain(1))
