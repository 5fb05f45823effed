"""Flax's layers with packed weights. Each keeps its base class's attributes and signatures."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike

from jaxq._src.accelerate.kernels import Kernel, PackedKernel, TrainableKernel
from jaxq._src.accelerate.plan import Pack
from jaxq._src.flax import apply
from jaxq._src.flax.nnx.adapters import Adaptable, find_adapter
from jaxq._src.flax.nnx.weights import pack_variable
from jaxq._src.ops.contraction import Folding, einsum_folding
from jaxq._src.quantize.rules import Scheme

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


class Linear(nnx.Linear, Adaptable):
    """`nnx.Linear` with a frozen, packed kernel. The bias is an ordinary `nnx.Param`.

    `format`, `group_size` and `symmetric` are those of `jaxq.quantize`. `activations` is that of
    `jaxq.matmul`. The other arguments are those of `nnx.Linear`: the kernel is drawn in
    `param_dtype`, and then quantized. A `trainable` layer keeps it as a float Param instead, which
    it rounds on every call, until `pack_model`. `precision` applies to that, and to an adapter.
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
        trainable: bool = False,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        preferred_element_type: Dtype | None = None,
        kernel_init: Initializer = _DEFAULT_KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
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
            precision=precision,
            preferred_element_type=preferred_element_type,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
            kernel_metadata=kernel_metadata or {},
            bias_metadata=bias_metadata or {},
        )
        step = Pack(Folding((in_features, out_features), inputs=(0,)), scheme)
        if trainable:
            self.rounding = step
        else:
            self.kernel = pack_variable(self.kernel, step, "kernel_init's result")

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _place(apply.dense(_operands(self, inputs, out_sharding)), out_sharding)


class LinearGeneral(nnx.LinearGeneral, Adaptable):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return _place(apply.dense(_operands(self, inputs, out_sharding), self.axis), out_sharding)


class Einsum(nnx.Einsum, Adaptable):
    def __call__(
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        operands = _operands(self, inputs, out_sharding)
        equation = self.einsum_str if einsum_str is None else einsum_str
        folding = operands.kernel.folding
        if einsum_folding(equation, folding.shape) == folding:
            return _place(apply.einsum(operands, equation), out_sharding)
        if operands.adapter is not None or isinstance(operands.kernel, TrainableKernel):
            raise ValueError(
                f"{equation!r} contracts other axes than the layer's own {self.einsum_str!r}, "
                "which a layer cannot do while it is trainable or has an adapter"
            )
        # The kernel was packed for other axes. Flax reads it as an array, which warns.
        return super().__call__(inputs, equation, out_sharding)


class Embed(nnx.Embed, Adaptable):
    """The table is one matrix [features, num_embeddings], which serves both methods."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = single_kernel(self, self.embedding)
        return _place(apply.look_up(table, inputs, self.dtype, find_adapter(self)), out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        table, adapter = single_kernel(self, self.embedding), find_adapter(self)
        operands = apply.gather_operands(self, promote_dtype, query, table, None, adapter)
        return _place(apply.dense(operands._replace(out_sharding=out_sharding)), out_sharding)


QUANTIZED: dict[type, type] = {
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.Einsum: Einsum,
    nnx.Embed: Embed,
}


def find_rounding(layer: nnx.Module) -> Pack | None:
    """How a trainable layer rounds its float kernel."""
    rounding = vars(layer).get("rounding")
    return rounding if isinstance(rounding, Pack) else None


def single_kernel(layer: nnx.Module, variable: nnx.Variable[Any]) -> Kernel:
    """The kernel that a call multiplies by. A stack of layers has no such thing."""
    kernel = variable.get_value()
    if (rounding := find_rounding(layer)) is not None:
        kernel = TrainableKernel(variable[...], rounding.folding, rounding.scheme)
    if not isinstance(kernel, PackedKernel | TrainableKernel):
        raise TypeError(
            f"a quantized layer's kernel was replaced by a {type(kernel).__name__}; load float "
            "weights into the float model, and then call quantize_model"
        )
    if kernel.stack_shape:
        raise ValueError(
            f"this layer is a stack of shape {kernel.stack_shape}; call it in nnx.scan or nnx.vmap"
        )
    return kernel


def _operands(
    layer: nnx.Linear | nnx.LinearGeneral | nnx.Einsum, x: jax.Array, out_sharding: Any
) -> apply.Operands:
    kernel = single_kernel(layer, layer.kernel)
    bias = None if layer.bias is None else layer.bias[...]
    operands = apply.gather_operands(layer, promote_dtype, x, kernel, bias, find_adapter(layer))
    return operands._replace(out_sharding=out_sharding)


def _place(y: jax.Array, out_sharding: Any) -> jax.Array:
    if out_sharding is not None:
        y = jax.sharding.reshard(y, out_sharding)
    return y
