"""Flax's layers with packed weights. Each keeps its base class's attributes and signatures."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Dtype, Initializer

from jaxq.codes import dequantize_channels
from jaxq.contraction import Folding, contract, contract_einsum, einsum_folding
from jaxq.nnx.weights import PackedKernel, pack_kernel
from jaxq.rules import Scheme

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


class Linear(nnx.Linear):
    """`nnx.Linear` with a frozen, packed kernel. The bias is an ordinary `nnx.Param`.

    `format`, `group_size` and `symmetric` are those of `jaxq.quantize`. `activations` is that of
    `jaxq.matmul`. The other arguments are those of `nnx.Linear`: the kernel is drawn in
    `param_dtype`, and then quantized.
    """

    kernel: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        format: str = "int4",
        *,
        group_size: int | None = None,
        symmetric: bool = True,
        activations: str | None = None,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        preferred_element_type: Dtype | None = None,
        kernel_init: Initializer = _DEFAULT_KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        scheme = Scheme.create(format, group_size, symmetric, activations)
        if min(in_features, out_features) < 1:
            raise ValueError(
                f"in_features and out_features must be positive, got {in_features}, {out_features}"
            )
        super().__init__(
            in_features,
            out_features,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            preferred_element_type=preferred_element_type,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        folding = Folding((in_features, out_features), inputs=(0,))
        self.kernel = pack_kernel(self.kernel[...], folding, scheme, "kernel_init's result")

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x, kernel, bias, dtype = _operands(self, inputs)
        y = contract(x, kernel.matrix, bias, kernel.folding, (-1,), (), dtype, kernel.activations)
        return _place(y, out_sharding)


class LinearGeneral(nnx.LinearGeneral):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        x, kernel, bias, dtype = _operands(self, inputs)
        # Flax pairs the kernel's axes with the input's in ascending order, however they are listed.
        axes = tuple(sorted(self.axis, key=lambda axis: axis + x.ndim if axis < 0 else axis))
        batch = kernel.folding.batch
        y = contract(x, kernel.matrix, bias, kernel.folding, axes, batch, dtype, kernel.activations)
        return _place(y, out_sharding)


class Einsum(nnx.Einsum):
    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        x, kernel, bias, dtype = _operands(self, inputs)
        equation = self.einsum_str if einsum_str is None else einsum_str
        if einsum_folding(equation, kernel.folding.shape) != kernel.folding:
            # The kernel was packed for other axes. Flax reads it as an array, which warns.
            return super().__call__(inputs, equation, out_sharding)
        y = contract_einsum(
            x, kernel.matrix, bias, kernel.folding, equation, dtype, kernel.activations
        )
        return _place(y, out_sharding)


class Embed(nnx.Embed):
    """The table is one matrix [features, num_embeddings], which serves both methods."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError(f"Input type must be an integer or unsigned integer: {inputs.dtype}")
        table = single_kernel(self.embedding)
        return _place(_look_up(table, inputs).astype(self.dtype or table.dtype), out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = single_kernel(self.embedding)
        x, _ = promote_dtype((query, jnp.zeros((), table.dtype)), dtype=self.dtype)
        y = contract(x, table.matrix, None, table.folding, (-1,), (), x.dtype, table.activations)
        return _place(y, out_sharding)


@jax.jit
def _look_up(table: PackedKernel, ids: jax.Array) -> jax.Array:
    """As in `nnx.Embed`: negative ids count from the end, and ids out of range give NaN."""
    count = table.shape[0]
    if count == 1:  # Flax ignores the ids.
        ids = jnp.zeros_like(ids)
    if ids.dtype.itemsize < 4:
        ids = ids.astype(jnp.int32)
    ids = jnp.where(ids < 0, ids + count, ids)
    in_range = (ids >= 0) & (ids < count)
    return jnp.where(in_range[..., None], dequantize_channels(table.matrix, ids), jnp.nan)


def _operands(
    layer: nnx.Linear | nnx.LinearGeneral | nnx.Einsum, inputs: jax.Array
) -> tuple[jax.Array, PackedKernel, jax.Array | None, Dtype]:
    """The input, kernel, bias and result dtype, promoted as the float layer would."""
    kernel = single_kernel(layer.kernel)
    bias = None if layer.bias is None else layer.bias[...]
    x, _, bias = promote_dtype((inputs, jnp.zeros((), kernel.dtype), bias), dtype=layer.dtype)
    dtype = x.dtype if layer.preferred_element_type is None else layer.preferred_element_type
    return x, kernel, bias, dtype if bias is None else jnp.promote_types(dtype, bias.dtype)


def single_kernel(variable: nnx.Variable[Any]) -> PackedKernel:
    kernel = variable.get_value()
    if not isinstance(kernel, PackedKernel):
        raise TypeError(
            f"a quantized layer's kernel was replaced by a {type(kernel).__name__}; load float "
            "weights into the float model, and then call quantize_model"
        )
    if kernel.stack_shape:
        raise ValueError(
            f"this layer is a stack of shape {kernel.stack_shape}; call it in nnx.scan or nnx.vmap"
        )
    return kernel


def _place(y: jax.Array, out_sharding: Any) -> jax.Array:
    if out_sharding is not None:
        y = jax.sharding.reshard(y, out_sharding)
    return y
