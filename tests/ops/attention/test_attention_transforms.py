"""`dot_product_attention` under grad, vmap, export and meshes."""

import functools
import re

import jax
import numpy as np
import pytest

import attention_cases as cases
import jaxq
import jaxq.export
import meshes
from attention_cases import check, gaussian, quantizing
from jaxq._src.ops.attention.lowering import MIN_KERNEL_QUERIES, warn_of_exact_attention
from jaxq._src.runtime import native
from meshes import EXPLICIT, assert_sharded, in_both_modes, make_mesh, place
from oracle import BF16, F16, F32

needs_native = pytest.mark.skipif(bool(native.obstacle("cuda")), reason="built without CUDA")
LENGTHS = {"q_lengths": [20, 9], "kv_lengths": [13, 24]}


def with_gradients(call, cotangent, q, k, v, *lengths):
    result, pull_back = jax.vjp(lambda *arrays: call.attend(*arrays, *lengths), q, k, v)
    return result, pull_back(cotangent)


def check_gradients(call, cotangent, gradients):
    tolerance = 0.01 if call.q.dtype == BF16 else 0.002
    for actual, expected in zip(gradients, cases.exact_gradients(call, cotangent), strict=True):
        assert actual.dtype == call.q.dtype
        assert cases.relative_l1(actual, expected) < tolerance


@pytest.mark.parametrize(("queries", "dtype", "causal"), [(40, F16, False), (300, BF16, True)])
def test_the_gradient_is_that_of_exact_attention(rng, queries, dtype, causal):
    lengths = {"q_lengths": [queries, 30, 20], "kv_lengths": [280, 17, 0]}
    call = gaussian(rng, queries, 310, batch=3, dim=16, dtype=dtype, causal=causal, **lengths)
    call = call.padded_with(np.nan)
    noise = rng.standard_normal(call.q.shape).astype(dtype)
    cotangent = np.where(np.isnan(call.q), call.q, noise)
    differentiate = jax.jit(lambda *arrays: with_gradients(call, *arrays)[1])
    gradients = differentiate(cotangent, *call.arrays())
    check_gradients(call, cotangent, gradients)
    for gradient, array in zip(gradients, (call.q, call.k, call.v), strict=True):
        assert not np.asarray(gradient)[np.isnan(array)].any()


def test_forward_mode_and_a_traced_scale(rng):
    call = gaussian(rng, 20, 24, batch=2, dtype=F32, **LENGTHS).padded_with(np.nan)

    def attend(scale):
        return call.but(scale=scale).attend(*call.arrays())

    with quantizing():
        result, tangent = jax.jit(lambda scale: jax.jvp(attend, (scale,), (1.0,)))(0.1)
    check(call.but(scale=0.1), np.asarray(result), with_model=False)
    above, below = (cases.exact(call.but(scale=0.1 + step)) for step in (1e-6, -1e-6))
    assert cases.relative_l1(tangent, (above - below) / 2e-6) < 0.002


def test_memory_is_linear_in_the_tokens():
    """No array in the program, gradient included, is near tokens by tokens."""
    tokens = 2**17
    x = jax.ShapeDtypeStruct((1, tokens, 1, 64), BF16)

    def loss(q, k, v):
        return jaxq.dot_product_attention(q, k, v, is_causal=True).sum()

    program = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(x, x, x).as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)", program)
    assert max(np.prod([int(n) for n in s.split("x")[:-1]]) for s in shapes) <= 512 * tokens


def test_vmap_of_unbatched_inputs_that_share_their_keys(rng):
    call = gaussian(rng, 20, 24, batch=2, **LENGTHS)
    call = call.but(k=call.k[[0, 0]], v=call.v[[0, 0]])
    q, k, v, *lengths = call.arrays()
    mapped = jax.vmap(call.attend, in_axes=(1, None, None, 0, 0))
    with quantizing():
        check(call, np.asarray(jax.jit(mapped)(q.swapaxes(0, 1), k[0], v[0], *lengths)))


def export_for_cuda(queries, dim=64, dtype=BF16):
    x = jax.ShapeDtypeStruct((2, queries, 4, dim), dtype)
    attend = jax.jit(functools.partial(jaxq.dot_product_attention))  # A new one is lowered anew.
    checks = jaxq.export.disabled_checks()
    return jax.export.export(attend, platforms=["cuda"], disabled_checks=checks)(x, x, x)


@needs_native
def test_which_calls_take_a_cuda_kernel(monkeypatch):
    def takes_kernel(*arguments):
        return f"@{native.target('attention')}" in export_for_cuda(*arguments).mlir_module()

    monkeypatch.setattr(native, "cuda_device", lambda: (90, 132, 227 * 1024, True))
    enough = MIN_KERNEL_QUERIES
    assert takes_kernel(enough)
    assert takes_kernel(enough + 1, 80, F32)
    assert takes_kernel(*jax.export.symbolic_shape("tokens"))
    assert not takes_kernel(enough - 1, 64, F16)
    for kernel in ("wgmma", "mma", "decode"):
        with jaxq.use_kernel(kernel):
            assert takes_kernel(1) == (kernel != "decode")


@needs_native
def test_an_old_card_takes_exact_attention_and_warns_once(monkeypatch):
    monkeypatch.setattr(native, "cuda_device", lambda: (75, 40, 64 * 1024, False))
    warn_of_exact_attention.cache_clear()
    with pytest.warns(RuntimeWarning, match="compute capability 8.0"):
        assert native.target("attention") not in export_for_cuda(5000).mlir_module()
    export_for_cuda(6000)
    with jaxq.use_kernel("mma"), pytest.raises(ValueError, match="sm_80"):
        export_for_cuda(7000)


def place_all(call, mesh, kv_heads="model"):
    q, k, v, *lengths = call.arrays()
    k, v = (place(x, mesh, "data", None, kv_heads) for x in (k, v))
    return place(q, mesh, "data", None, "model"), k, v, *(place(x, mesh, "data") for x in lengths)


@in_both_modes
def test_batch_and_heads_are_split_without_communication(rng, mode):
    mesh = make_mesh(mode)
    call = gaussian(rng, 20, 24, batch=2, heads=(4, 2), dim=16, causal=True, **LENGTHS)
    cotangent = rng.standard_normal(call.q.shape).astype(BF16)
    arrays = place(cotangent, mesh, "data", None, "model"), *place_all(call, mesh)
    with quantizing(), jax.set_mesh(mesh):
        (result, gradients), collectives = meshes.run(
            functools.partial(with_gradients, call), *arrays
        )
    assert collectives == []
    assert_sharded(result, mesh, "data", None, "model")
    check(call, np.asarray(result))
    check_gradients(call, cotangent, gradients)


@in_both_modes
def test_query_heads_are_split_around_a_lone_head_of_keys(rng, mode):
    mesh = make_mesh(mode)
    call = gaussian(rng, 20, 24, batch=2, heads=(4, 1), dim=16, **LENGTHS)
    with quantizing():
        result, collectives = meshes.run(call.attend, *place_all(call, mesh, kv_heads=None))
    assert collectives == []
    check(call, np.asarray(result))


@in_both_modes
def test_other_splits_are_gathered(rng, mode):
    """Tokens, and query heads in a way that would part them from their keys."""
    mesh = make_mesh(mode)
    call = gaussian(rng, 20, 24, heads=(6, 3), dim=16, causal=True)
    q = place(call.q, mesh, None, "data", "model")
    k, v = (place(x, mesh, None, "data") for x in (call.k, call.v))
    with quantizing():
        check(call, np.asarray(jax.jit(call.attend)(q, k, v, None, None)))


def test_shard_map_sums_the_gradients_of_shared_keys(rng):
    mesh = make_mesh(EXPLICIT)
    call = gaussian(rng, 260, 24, batch=2, heads=(2, 1), dim=16, **LENGTHS)
    cotangent = rng.standard_normal(call.q.shape).astype(BF16)
    heads, shared = jax.P("data", None, "model"), jax.P("data")
    mapped = jax.shard_map(
        functools.partial(with_gradients, call),
        mesh=mesh,
        out_specs=(heads, (heads, shared, shared)),
        in_specs=(heads, heads, *[shared] * 4),
    )
    with quantizing():
        result, gradients = jax.jit(mapped)(
            place(cotangent, mesh, *heads), *place_all(call, mesh, None)
        )
    check(call, np.asarray(result))
    check_gradients(call, cotangent, gradients)
