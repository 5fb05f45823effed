"""The experts of a mixture, as one layer."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jax.typing import ArrayLike

from jaxq.array import QArray, check_qarray
from jaxq.checks import as_float_array
from jaxq.contraction import Folding
from jaxq.layers.kernels import PackedKernel
from jaxq.layers.packing import pack_kernel
from jaxq.layers.plan import Pack
from jaxq.nnx.layers import find_adapter, single_kernel
from jaxq.nnx.weights import Packed
from jaxq.ops.ragged.api import ragged_dot
from jaxq.ops.ragged.groups import as_group_sizes, experts_of_rows
from jaxq.rules import Scheme

# The experts are not part of the fan-in.
_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal(batch_axis=0)


class Experts(nnx.Module):
    """A `Linear` for each expert: a frozen, packed kernel [E, in, out] and an optional bias.

    The arguments are those of `Linear`, but there is no bias unless `use_bias` is set. To wrap
    weights that exist already, use `from_weights`.
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        format: str = "int4",
        *,
        group_size: int | None = None,
        symmetric: bool = True,
        trainable: bool = False,
        use_bias: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _DEFAULT_KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        scheme = Scheme.create(format, group_size, symmetric)
        shape = num_experts, in_features, out_features
        if min(shape) < 1:
            raise ValueError(
                f"num_experts, in_features and out_features must be positive, got {shape}"
            )
        self.num_experts, self.in_features, self.out_features = shape
        self.dtype, self.param_dtype = dtype, param_dtype

        kernel: Any = kernel_init(rngs.params(), shape, param_dtype)
        if kernel.shape != shape:
            raise ValueError(f"kernel_init's result has shape {kernel.shape}, not {shape}")
        folding = Folding(shape, inputs=(1,), batch=(0,))
        self.kernel: nnx.Variable[Any]
        if trainable:
            self.kernel = nnx.Param(as_float_array(kernel, "kernel_init's result"))
            self.rounding = Pack(folding, scheme)
        elif isinstance(kernel, QArray):
            self.kernel = Packed(PackedKernel(kernel, folding, jnp.dtype(param_dtype), None))
        else:
            self.kernel = Packed(pack_kernel(kernel, folding, scheme, "the experts' kernel"))
        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), shape[::2], param_dtype))

    @classmethod
    def from_weights(
        cls,
        kernel: ArrayLike | QArray,
        format: str | None = None,
        *,
        bias: ArrayLike | None = None,
        group_size: int | None = None,
        symmetric: bool = True,
        dtype: Dtype | None = None,
    ) -> Self:
        """A layer around a stack [E, in, out] and, if given, a bias [E, out].

        Floats are quantized to `format`, by default int4. A QArray is used as it is, and stands for
        a kernel of type `dtype`, or else float32.
        """
        if isinstance(kernel, QArray):
            check_qarray(kernel, "kernel")
            if (
                format not in (None, kernel.format)
                or group_size not in (None, kernel.group_size)
                or (not symmetric and kernel.zeros is None)
            ):
                raise ValueError(
                    f"kernel is already {kernel!r}; leave out format, group_size and symmetric"
                )
            format, param_dtype = kernel.format, dtype or jnp.float32
        else:
            kernel = as_float_array(kernel, "kernel")
            param_dtype = kernel.dtype
        if kernel.ndim != 3:
            raise ValueError(f"kernel must have shape [E, in, out], got {kernel.shape}")
        experts, inputs, outputs = kernel.shape
        weights: Any = kernel
        layer = cls(
            experts,
            inputs,
            outputs,
            "int4" if format is None else format,
            group_size=group_size,
            symmetric=symmetric,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=lambda *_, **__: weights,
            rngs=nnx.Rngs(0),
        )
        if bias is not None:
            bias = as_float_array(bias, "bias")
            if bias.shape != (experts, outputs):
                raise ValueError(
                    f"bias has shape {bias.shape}, but a kernel of shape {kernel.shape} needs "
                    f"{(experts, outputs)}"
                )
            layer.bias = nnx.Param(bias)
        return layer

    def __call__(self, inputs: jax.Array, group_sizes: ArrayLike) -> jax.Array:
        """[M, in] -> [M, out], for rows sorted by expert, as in `jaxq.ragged_dot`."""
        kernel, adapter = single_kernel(self, self.kernel), find_adapter(self)
        bias = None if self.bias is None else self.bias[...]
        x, _, bias = promote_dtype((inputs, jnp.zeros((), kernel.dtype), bias), dtype=self.dtype)
        if isinstance(kernel, PackedKernel) and bias is None and adapter is None:
            return ragged_dot(x, kernel.matrix, group_sizes)
        sizes = as_group_sizes(group_sizes, self.num_experts)

        def float_dot(rows: jax.Array, weights: jax.Array) -> jax.Array:
            operands = rows.astype(x.dtype), weights.astype(x.dtype), sizes
            return jax.lax.ragged_dot(*operands, preferred_element_type=jnp.float32)

        # In float32, so that the result is rounded once and the bias's gradient is summed well.
        if isinstance(kernel, PackedKernel):
            y = ragged_dot(x, kernel.matrix, group_sizes, preferred_element_type=jnp.float32)
        else:
            y = float_dot(x, kernel.dequantize())
        if adapter is not None:
            y += adapter.scale * float_dot(float_dot(x, adapter.a), adapter.b)
        if bias is not None:
            experts = experts_of_rows(sizes, x.shape[0])
            y += jnp.take(bias.astype(jnp.float32), experts, axis=0, mode="fill", fill_value=0)
        return y.astype(x.dtype)
