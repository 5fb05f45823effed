"""NNX models under `accelerate`: with jaxq's layers, with other matrices, and with state."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxq
from accelerated import assert_close, fusions
from jaxq.nnx import quantize_model
from oracle import normal

D = 64


class Block(nnx.Module):
    def __init__(self, rng):
        def linear():
            return nnx.Linear(D, D, use_bias=False, kernel_init=draw, rngs=nnx.Rngs(0))

        def draw(key, shape, dtype):
            return jnp.asarray(normal(rng, shape)) / D**0.5

        self.norm = nnx.RMSNorm(D, use_scale=False, rngs=nnx.Rngs(0))
        self.gate, self.up, self.down = linear(), linear(), linear()

    def __call__(self, x):
        h = self.norm(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


class WithOwnMatrix(nnx.Module):
    def __init__(self, rng):
        self.block = quantize_model(Block(rng), "int8")
        self.head = nnx.Param(jnp.asarray(normal(rng, (D, D))))
        self.calls = nnx.Variable(jnp.zeros((), jnp.int32))

    def __call__(self, x):
        self.calls[...] += 1
        return jnp.einsum("td,vd->tv", self.block(x), self.head[...])


def call(model, x):
    return model(x)


@pytest.mark.parametrize("is_split", [False, True])
def test_jaxqs_layers_are_fused(rng, is_split):
    model, x = quantize_model(Block(rng), "int8"), normal(rng, (3, D))
    graph, state = nnx.split(model)
    fn, params = (lambda s, x: nnx.merge(graph, s)(x), state) if is_split else (call, model)
    assert fusions(fn, params, x) == ["RMS norm + 2 matmuls + silu gate", "matmul + residual"]
    assert_close(jax.jit(jaxq.accelerate(fn))(params, x), jax.jit(call)(model, x))


def test_a_matrix_beside_jaxqs_layers_stays_packed_and_state_is_returned(rng):
    x = normal(rng, (3, D))
    small = jaxq.pack(call, WithOwnMatrix(rng), x, format="int8")
    assert "matmul of 3 x 64 x 64" in jaxq.report(call, small, x)
    y, after = jax.jit(jaxq.accelerate(lambda model, x: (model(x), model)))(small, x)
    assert_close(y, jax.jit(call)(small.block, x) @ small.head.get_value().dequantize().T)
    assert after.calls[...] == 1
    assert after.head.get_value().matrix.format == after.block.up.kernel.matrix.format == "int8"


def test_forgetting_accelerate_gets_the_cure(rng):
    x = normal(rng, (3, D))
    small = jaxq.pack(call, WithOwnMatrix(rng), x, format="int8")
    with pytest.warns(UserWarning, match=r"used as an array.*jaxq\.accelerate"):
        jax.eval_shape(lambda x, w: x @ w, x, small.head.get_value())
