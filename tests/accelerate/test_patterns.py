"""What model code does to its weights. A warning fails a test, so all of these stay packed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxq
from accelerated import assert_close, check, is_packed, packed_and_float
from oracle import BF16, F32, assert_product, float64, normal, random_weights

D, F = 64, 96
IDS = np.array([[3, 95, 0], [7, 7, 40]])
SIZES = np.array([1, 0, 2], np.int32)


def concatenated(w, x):
    return x @ jnp.concatenate([w["a"], w["b"]], 1)


def chosen_experts(w, x):
    return jnp.einsum("td,tedf->tef", x, w[jnp.array([[0, 2], [1, 1], [2, 0]])])


PRODUCTS = {
    "on the left": ((F, D), lambda w, x: w @ x.T),
    "a vector": ((F, D), lambda w, x: w @ x[0]),
    "transposed": ((F, D), lambda w, x: x @ w.T),
    "K in the middle": ((3, D, 32), lambda w, x: jnp.einsum("td,ndh->tnh", x, w)),
    "K of two axes": ((4, 16, F), lambda w, x: jnp.einsum("thn,nhf->tf", x.reshape(3, 16, 4), w)),
    "reshaped": ((D * 3, 32), lambda w, x: x @ w.reshape(D, F)),
    "scaled": ((D, F), lambda w, x: x @ (-w * x.max() / 3)),
    "split": ((D, F), lambda w, x: [x @ part for part in jnp.split(w, [20, 64], 1)]),
    "a few channels": ((D, 4 * F), lambda w, x: x @ w[:, 20:70]),
    "some inputs": ((F, F), lambda w, x: x @ w[10:74]),
    "reversed": ((D, F), lambda w, x: x @ w[::-1, ::-1]),
    "concatenated": ({"a": (D, F), "b": (D, 32)}, concatenated),
    "stacked": ([(D, F)] * 2, lambda w, x: x @ jnp.stack(w)),
    "either": ([(D, F)] * 2, lambda w, x: x @ lax.cond(x[0, 0] > 9, lambda: w[0], lambda: w[1])),
    "each expert": ((3, D, F), lambda w, x: sum(x @ w[e] for e in range(3))),
    "a traced expert": ((3, D, F), lambda w, x: x @ w[x[:, 0].argmax()]),
    "chosen experts": ((3, D, F), chosen_experts),
    "batched": ((3, D, F), lambda w, x: jnp.einsum("ed,edf->ef", x, w)),
    "ragged": ((3, D, F), lambda w, x: lax.ragged_dot(x, w, SIZES)),
    "ragged, transposed": (
        (3, 2, 48, D),
        lambda w, x: lax.ragged_dot(x, w.transpose(0, 3, 1, 2).reshape(3, D, F), SIZES),
    ),
    "rows": ((F, D), lambda w, _: w[IDS]),
    "take": ((F, D), lambda w, _: jnp.take(w, IDS - 50, axis=0) * 8),
    "filled": ((F, D), lambda w, _: w.at[IDS + 10].get(mode="fill", fill_value=2)),
    "columns": ((D, F), lambda w, _: w[:, IDS]),
    "one-hot": ((F, D), lambda w, _: jax.nn.one_hot(IDS + 1, F) @ w),
    "tied": ((F, D), lambda w, x: (w[IDS] + x[None]) @ w.T),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_pattern(rng, name):
    shapes, fn = PRODUCTS[name]
    packed = check(rng, fn, shapes, normal(rng, (3, D)))
    assert all(map(is_packed, jax.tree.leaves(packed, is_packed)))


def test_casts_and_the_type_of_the_result(rng):
    def fn(w, x):
        return jnp.dot(x, w.astype(x.dtype), precision="highest", preferred_element_type=F32)

    x = normal(rng, (3, D), BF16)
    packed, floats = packed_and_float(rng, fn, (D, F), x)
    y = jaxq.accelerate(fn)(packed, x)
    assert y.dtype == F32
    assert_product(y, x, floats)


def test_plain_qarrays(rng):
    table, stack = random_weights(rng, (D, F)), random_weights(rng, (2, D, F))

    def fn(params):
        return jnp.einsum("btd,edf->btef", params["table"].T[IDS], params["stack"])

    y = jax.jit(jaxq.accelerate(fn))({"table": table.qw, "stack": stack.qw})
    assert_close(y, np.einsum("btd,edf->btef", table.dense.T[IDS], stack.dense))


def test_a_function_that_calls_jaxq_itself(rng):
    def fn(params, x):
        return jaxq.matmul(jnp.einsum("td,fd->tf", x, params["up"]), params["down"])

    x, down = normal(rng, (3, D)), random_weights(rng, (F, D))
    up, floats = packed_and_float(rng, lambda w, x: x @ w.T, (F, D), x)
    y = jaxq.accelerate(fn)({"up": up, "down": down.qw}, x)
    assert_close(y, float64(x) @ floats.T @ down.dense)


def random_rearrangement(rng, shape):
    """A function for NumPy and JAX alike that gives an array of `shape`, and its input's shape."""
    steps = []
    for kind in rng.choice(["transpose", "merge", "slice", "index"], rng.integers(4)):
        axis = int(rng.integers(len(shape)))
        if kind == "transpose":
            order = rng.permutation(len(shape)).tolist()
            steps.append(lambda w, order=order: w.transpose(order))
            shape = [shape[order.index(place)] for place in range(len(shape))]
        elif kind == "merge":
            steps.append(lambda w, target=tuple(shape): w.reshape(target))
            shape = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
            break  # A slice before it could cut across the merged axes.
        elif kind == "slice":
            start, spare = map(int, rng.integers(4, size=2))
            cut = (slice(None),) * axis + (slice(start, start + shape[axis]),)
            steps.append(lambda w, cut=cut: w[cut])
            shape = [*shape[:axis], start + shape[axis] + spare, *shape[axis + 1 :]]
        else:
            cut = (slice(None),) * axis + (int(rng.integers(2)),)
            steps.append(lambda w, cut=cut: w[cut])
            shape = [*shape[:axis], 2, *shape[axis:]]

    def rearranged(w):
        for step in reversed(steps):
            w = step(w)
        return w

    return rearranged, tuple(shape)


@pytest.mark.parametrize("seed", range(16))
def test_random_einsums_of_rearranged_weights(seed):
    rng = np.random.default_rng(seed)
    inputs, outputs = (rng.choice(one) for one in (["k", "ij"], ["n", "pq"]))
    batch, tokens = rng.choice(["", "e"]), rng.choice(["", "t", "st"])
    sizes = {"k": 72, "i": 4, "j": 16, "n": 40, "p": 2, "q": 24, "e": 2, "s": 1, "t": 3}
    of_x, of_w, of_y = (
        "".join(rng.permutation(list(batch + a + b)))
        for a, b in ((tokens, inputs), (inputs, outputs), (tokens, outputs))
    )
    rearranged, shape = random_rearrangement(rng, [sizes[label] for label in of_w])
    x, is_left = normal(rng, [sizes[label] for label in of_x]), rng.integers(2)

    def fn(w, x, einsum=jnp.einsum):
        if is_left:
            return einsum(f"{of_w},{of_x}->{of_y}", rearranged(w), x)
        return einsum(f"{of_x},{of_w}->{of_y}", x, rearranged(w))

    packed, floats = packed_and_float(rng, fn, shape, x)
    assert is_packed(packed)
    y = jax.jit(jaxq.accelerate(fn))(packed, x)
    assert_close(y, fn(float64(floats), float64(x), np.einsum), depth=1)
