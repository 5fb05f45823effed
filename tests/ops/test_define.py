"""`define_op`, on an operation with several results, one of which is a buffer that it updates."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxq
from jaxq._src.ops.define import define_op
from jaxq._src.ops.handlers import call, call_with_weights
from jaxq._src.ops.signature import Result, Signature
from meshes import AUTO, EXPLICIT, assert_sharded, in_both_modes, make_mesh, place, run
from oracle import F32, assert_same_bits, float64, normal, random_weights


class Append(NamedTuple):
    row: jax.Array  # [*batch, width]
    log: jax.Array  # [*batch, capacity, width]


def describe(operands, _):
    batch = [f"batch{axis}" for axis in range(operands.row.ndim - 1)]
    names = Append(jax.P(*batch, "width"), jax.P(*batch, None, "width"))
    above = Result(jax.P(*batch, "width"), operands.row.shape, jnp.int32)
    return Signature(operands, names, (above, "log"), moving="row", resident="log")


def lower(operands, position, _):
    """Writes the row into the log, and says where it is above the log's first."""
    log = operands.log.at[..., position, :].set(operands.row)
    return (operands.row > log[..., 0, :]).astype(jnp.int32), log


append = functools.partial(define_op("append", describe, lower), options=2)


def check(results, row, log):
    expected = log.copy()
    expected[..., 2, :] = row
    assert_same_bits(results[0], (row > log[..., 0, :]).astype(np.int32))
    assert_same_bits(results[1], expected)


def test_several_results_eagerly_and_under_vmap(rng):
    rows, log = normal(rng, (4, 3)), normal(rng, (5, 4))
    check(append(Append(rows[:, 0], log)), rows[:, 0], log)
    results = jax.vmap(append, (Append(1, None),))(Append(rows, log))
    check(results, rows.T, np.stack([log] * 3))


@in_both_modes
def test_each_device_updates_its_own_part_of_the_buffer(rng, mode):
    mesh, row, log = make_mesh(mode), normal(rng, (2, 4)), normal(rng, (2, 5, 4))
    operands = Append(place(row, mesh, "data"), place(log, mesh, "data", None, "model"))
    results, collectives = run(append, operands)
    assert collectives == []
    check(results, row, log)
    assert_sharded(results[0], mesh, "data", "model")
    assert_sharded(results[1], mesh, "data", None, "model")


def test_a_loop_does_not_copy_a_donated_buffer():
    def fill(log, rows):
        return jax.lax.scan(lambda log, row: append(Append(row, log))[::-1], log, rows)

    log, rows = jax.ShapeDtypeStruct((4096, 64), F32), jax.ShapeDtypeStruct((3, 64), F32)
    memory = jax.jit(fill, donate_argnums=0).lower(log, rows).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4 * log.size
    assert memory.temp_size_in_bytes < log.size


def test_a_handler_updates_the_operands_that_are_among_its_results():
    def update(x, buffer):
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype), buffer, buffer]
        return call("append", results, x, buffer, buffer, workspace_bytes=16)

    traced = jax.jit(update).trace(np.ones(2, F32), np.ones(3, F32))
    (equation,) = traced.jaxpr.eqns
    assert equation.params["input_output_aliases"] == ((1, 1), (2, 2))
    assert [var.aval.shape for var in equation.outvars] == [(2,), (3,), (3,), (16,)]
    assert len(traced.out_info) == 3


class Refill(NamedTuple):
    buffer: jax.Array  # [N, K]
    qw: jaxq.QArray


def describe_refill(operands, _):
    names = Refill(jax.P("n", None), operands.qw._leaf_specs(None, "n"))
    row = Result(jax.P("n"), operands.buffer.shape[:1], F32)
    return Signature(operands, names, (row, "buffer"), moving="buffer", resident="qw.codes")


def lower_refill(operands, *_):
    """A real handler overwrites the buffer with the weights, whose first row is a result too."""
    buffer = call_with_weights("dequantize", operands.buffer, operands.qw, operands.buffer)
    return buffer[:, 0], buffer


refill = functools.partial(define_op("refill", describe_refill, lower_refill), options=None)


@pytest.mark.parametrize("mode", [None, AUTO, EXPLICIT], ids=["one device", "auto", "explicit"])
def test_a_handler_writes_into_a_donated_buffer_and_into_no_other(rng, mode):
    weights = random_weights(rng, (512, 64))
    buffer, qw = jnp.zeros((64, 512), F32), weights.qw
    if mode is not None:
        mesh = make_mesh(mode)
        buffer, qw = place(buffer, mesh, "model"), place(qw, mesh, None, "model")

    def places(array):
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    refill(Refill(buffer, qw))[1].block_until_ready()
    assert not buffer.any()
    donating = jax.jit(lambda *operands: refill(Refill(*operands)), donate_argnums=0)
    assert " copy(" not in donating.lower(buffer, qw).compile().as_text()
    before = places(buffer)
    row, buffer = donating(buffer, qw)
    assert places(buffer) == before
    np.testing.assert_allclose(buffer, weights.dense.T, rtol=1e-6)
    np.testing.assert_allclose(row, weights.dense[0], rtol=1e-6)


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("policy", "recomputed"),
    [
        (None, ["single", "stack", "experts"]),
        (POLICIES.save_only_these_names("other"), ["single", "stack", "experts"]),
        (POLICIES.dots_with_no_batch_dims_saveable, ["stack"]),
        (POLICIES.dots_saveable, []),
        (POLICIES.everything_saveable, []),
    ],
)
@pytest.mark.parametrize("kind", ["single", "stack", "experts"])
def test_checkpoint_policies_take_a_product_for_a_dot(rng, kind, policy, recomputed):
    weights = random_weights(rng, (40, 8) if kind == "single" else (1 + (kind == "stack"), 40, 8))
    x = normal(rng, (3, 40))

    @functools.partial(jax.checkpoint, policy=policy)
    def loss(x, qw):
        y = jaxq.ragged_dot(2 * x, qw, np.int32([3])) if kind == "experts" else 2 * x @ qw
        return jnp.sin(y).sum()

    gradient = jax.jit(jax.value_and_grad(loss))
    products = str(gradient.trace(x, weights.qw).jaxpr).count("transposed=False")
    assert products == 1 + (kind in recomputed)
    expected = 2 * np.cos(2 * float64(x) @ weights.dense) @ weights.dense.mT
    expected = expected.reshape(-1, *x.shape).sum(axis=0)
    np.testing.assert_allclose(gradient(x, weights.qw)[1], expected, atol=5e-3)
