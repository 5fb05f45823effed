"""The experts of a mixture, as one layer."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Dtype, Initializer, PrecisionLike
from jax.typing import ArrayLike

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.plan import Pack
from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.flax.nnx.adapters import Adaptable, find_adapter
from jaxq._src.flax.nnx.layers import single_kernel
from jaxq._src.flax.nnx.weights import Packed, pack_variable
from jaxq._src.ops.contraction import Folding
from jaxq._src.ops.ragged.api import ragged_dot
from jaxq._src.ops.ragged.groups import as_group_sizes, experts_of_rows
from jaxq._src.quantize.fake import fake_quantize_activations
from jaxq._src.quantize.rules import Scheme
from jaxq._src.runtime.checks import as_float_array
from jaxq._src.runtime.meshes import in_auto_mesh, mesh_axes, with_auto_axes

# The experts are not part of the fan-in.
_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal(batch_axis=0)


class Experts(Adaptable):
    """A `Linear` for each expert: a frozen, packed kernel [E, in, out] and an optional bias.

    The arguments are those of `Linear`, but there is no bias unless `use_bias` is set. To wrap
    weights that exist already, use `from_weights`.
    """

    precision: PrecisionLike = None  # Release 0.1.0's pickles have none of their own.

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        format: str = "int4",
        *,
        group_size: int | None = None,
        symmetric: bool = True,
        activations: str | None = None,
        trainable: bool = False,
        use_bias: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer = _DEFAULT_KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        scheme = Scheme.create(format, group_size, symmetric, activations)
        shape = num_experts, in_features, out_features
        if min(shape) < 1:
            raise ValueError(
                f"num_experts, in_features and out_features must be positive, got {shape}"
            )
        self.num_experts, self.in_features, self.out_features = shape
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision

        drawn: nnx.Param[Any] = nnx.Param(
            kernel_init(rngs.params(), shape, param_dtype), **kernel_metadata or {}
        )
        if drawn.shape != shape:
            raise ValueError(f"kernel_init's result has shape {drawn.shape}, not {shape}")
        step = Pack(Folding(shape, inputs=(1,), batch=(0,)), scheme)
        self.kernel: nnx.Variable[Any]
        if trainable:
            drawn.set_value(as_float_array(drawn.get_value(), "kernel_init's result"))
            self.kernel, self.rounding = drawn, step
        elif isinstance(qw := drawn.get_value(), QArray):
            self.kernel = Packed(
                PackedKernel(qw, step.folding, jnp.dtype(param_dtype), activations)
            )
        else:
            self.kernel = pack_variable(drawn, step, "the experts' kernel")
        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        if use_bias:
            bias = bias_init(rngs.params(), shape[::2], param_dtype)
            self.bias = nnx.Param(bias, **bias_metadata or {})

    @classmethod
    def from_weights(
        cls,
        kernel: ArrayLike | QArray,
        format: str | None = None,
        *,
        bias: ArrayLike | None = None,
        group_size: int | None = None,
        symmetric: bool = True,
        activations: str | None = None,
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
            activations=activations,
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
        x, bias = self._promoted(inputs)
        activations = kernel.scheme.activations
        if isinstance(kernel, PackedKernel) and adapter is None:
            return ragged_dot(x, kernel.matrix, group_sizes, bias=bias, activations=activations)
        sizes = as_group_sizes(group_sizes, self.num_experts)

        def float_dot(rows: jax.Array, weights: jax.Array) -> jax.Array:
            rows, weights = rows.astype(x.dtype), weights.astype(x.dtype)
            return _float_ragged_dot(rows, weights, sizes, self.precision)

        # In float32, so that the result is rounded once and the bias's gradient is summed well.
        if isinstance(kernel, PackedKernel):
            y = ragged_dot(x, kernel.matrix, sizes, None, jnp.float32, activations=activations)
        elif activations is None:
            y = float_dot(x, kernel.dequantize())
        else:
            rounded = fake_quantize_activations(x, activations, kernel.scheme.group_size)
            y = float_dot(rounded, kernel.dequantize())
        if adapter is not None:
            y += adapter.scale * float_dot(float_dot(x, adapter.a), adapter.b)
        if bias is not None:
            experts = experts_of_rows(sizes, x.shape[0])
            y += with_auto_axes(_bias_of_rows, jax.typeof(y).sharding.spec, bias, experts)
        return y.astype(x.dtype)

    def _promoted(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The input and the bias, in the type that the layer computes in."""
        like_kernel = jnp.zeros((), single_kernel(self, self.kernel).dtype)
        bias = None if self.bias is None else self.bias[...]
        x, _, bias = promote_dtype((inputs, like_kernel, bias), dtype=self.dtype)
        return x, bias


def _float_ragged_dot(
    x: jax.Array, weights: jax.Array, sizes: jax.Array, precision: PrecisionLike
) -> jax.Array:
    """JAX has no rule for it in an Explicit mesh, even where nothing is split."""
    of_x, of_weights = jax.typeof(x).sharding, jax.typeof(weights).sharding
    meshes = of_x.mesh, of_weights.mesh
    mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
    spec = jax.P(None, mesh_axes(of_weights.spec, weights.ndim)[-1])
    dot = functools.partial(
        jax.lax.ragged_dot, precision=precision, preferred_element_type=jnp.float32
    )
    return in_auto_mesh(mesh, dot, spec, x, weights, sizes)


def _bias_of_rows(bias: jax.Array, experts: jax.Array) -> jax.Array:
    return jnp.take(bias.astype(jnp.float32), experts, axis=0, mode="fill", fill_value=0)
