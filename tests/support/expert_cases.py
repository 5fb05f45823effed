"""What `expert_mlp` means in float64, and ways to route tokens."""

import math
from typing import NamedTuple

import jax
import numpy as np

import jaxq
from oracle import (
    Scheme,
    Weights,
    float64,
    normal,
    quantize_activations,
    random_weights,
    tolerance,
)

INT4 = Scheme()
INT32 = np.iinfo(np.int32)
_GATES = {
    "silu": lambda a: a / (1 + np.exp(-a)),
    "gelu": lambda a: a / 2 * np.vectorize(math.erfc, otypes=[float])(-a / math.sqrt(2)),
    "gelu_tanh": lambda a: a / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))),
}


class Layer(NamedTuple):
    matrices: list[Weights]  # gate_up and down, or gate, up and down.
    biases: list[np.ndarray | None]
    options: dict  # Of expert_mlp.

    @property
    def arrays(self):
        """What `run` takes after the routing."""
        return [weights.qw for weights in self.matrices], self.biases

    def run(self, x, choices, weights, matrices, biases):
        gate_up, gate_up_bias = (
            each[0] if len(each) == 2 else each[:2] for each in (matrices, biases)
        )
        biased = {"gate_up_bias": gate_up_bias, "down_bias": biases[-1]}
        return jaxq.expert_mlp(x, choices, weights, gate_up, matrices[-1], **biased, **self.options)

    def expected(self, x, choices, weights, nudge=0):
        """`nudge` is added to the hidden values, in units of each row's largest."""
        y = np.zeros((*x.shape[:-1], self.matrices[-1].dense.shape[-1]))
        for expert in range(len(self.matrices[0].dense)):
            is_chosen = choices == expert
            if (tokens := is_chosen.any(axis=-1)).any():
                shares = np.where(is_chosen, float64(weights), 0).sum(axis=-1, keepdims=True)
                y[tokens] += shares[tokens] * self._network(expert, float64(x[tokens]), nudge)
        return y

    def _network(self, expert, x, nudge):
        def project(rows, index):
            weights, bias = self.matrices[index], self.biases[index]
            if activations := self.options.get("activations"):
                rows = quantize_activations(rows, activations, weights.scheme.group_size)
            return rows @ weights.dense[expert] + (0 if bias is None else float64(bias[expert]))

        a = project(x, 0)
        if len(self.matrices) == 3:
            b = project(x, 1)
        else:
            a, b = (a[:, ::2], a[:, 1::2]) if self.options.get("interleaved") else np.hsplit(a, 2)
        if clamp := self.options.get("clamp"):
            a, b = np.minimum(a, clamp[1]), np.clip(b, -clamp[1], clamp[1])
            hidden = a / (1 + np.exp(-clamp[0] * a)) * (b + 1)
        else:
            hidden = _GATES[self.options.get("gate", "silu")](a) * b
        return project(hidden + nudge * np.abs(hidden).max(axis=-1, keepdims=True), -1)

    def check(self, y, x, choices, weights):
        """Each of the three products may add the error that `matmul` promises."""
        assert y.dtype == self.options.get("out_dtype", x.dtype)
        y, expected = float64(y), self.expected(x, choices, weights)
        assert y.shape == expected.shape
        sound = np.isfinite(expected).all(axis=-1)
        assert not np.isfinite(y[~sound]).any()
        allowed = 3 * tolerance(x.dtype) * np.linalg.norm(expected, axis=-1)
        # A hidden value that lies on a tie, within float32's error, may get either code.
        for nudge in (1e-5, -1e-5) if self.options.get("activations") else ():
            allowed += np.linalg.norm(self.expected(x, choices, weights, nudge) - expected, axis=-1)
        is_wrong = sound & ~(np.linalg.norm(y - expected, axis=-1) <= allowed)
        label = f"{self.matrices[0].scheme} {self.options}, {x.dtype} {choices.shape}"
        assert not is_wrong.any(), f"{label}: tokens {np.flatnonzero(is_wrong)[:20]} are wrong"


def random_layer(rng, sizes, schemes=(INT4,), apart=False, bias=None, **options):
    """`sizes` are E, K, H and N. The matrices take the schemes in turn. `bias` is a dtype."""
    experts, k, inner, n = sizes
    shapes = [*([(k, inner)] * 2 if apart else [(k, 2 * inner)]), (inner, n)]
    matrices = [
        random_weights(rng, (experts, *shape), schemes[index % len(schemes)])
        for index, shape in enumerate(shapes)
    ]
    biases = [None if bias is None else normal(rng, (experts, n), bias) for _, n in shapes]
    return Layer(matrices, biases, options)


def random_call(rng, layer, tokens, top, dtype):
    """x, choices and weights. `tokens` is a shape."""
    experts, k, _ = layer.matrices[0].codes.shape
    choices = rng.integers(experts, size=(*tokens, top), dtype=np.int32)
    return (
        normal(rng, (*tokens, k), dtype),
        choices,
        rng.uniform(0.1, 1, choices.shape).astype(dtype),
    )


def routings(rng, choices, experts):
    """Even; half of the rows for one expert and none for most; all for one; and some for none."""
    heads = rng.random(choices.shape) < 0.5
    nowhere = rng.choice(np.int32([-1, experts, INT32.min, INT32.max]), choices.shape)
    uneven = np.where(heads, experts // 2, choices % 2)
    last = np.full_like(choices, experts - 1)
    return [choices, uneven, last, np.where(heads, nowhere, choices), nowhere]


def check_layer(rng, layer, tokens, top, dtype):
    """With one program for all the routings. NaN must stay in its token, and in its choice."""
    x, even, weights = random_call(rng, layer, (tokens,), top, dtype)
    if tokens > 2 and not layer.options.get("activations"):
        x[1, 3] = np.nan
    experts, run = len(layer.matrices[0].dense), jax.jit(layer.run)
    for choices in routings(rng, even, experts):
        shares = np.where((choices >= 0) & (choices < experts), weights, np.nan).astype(dtype)
        y = run(x, choices, shares, *layer.arrays)
        layer.check(y, x, choices, shares)
        np.testing.assert_array_equal(float64(run(x, choices, shares, *layer.arrays)), float64(y))
