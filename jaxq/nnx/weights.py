"""What a quantized layer holds in place of its float kernel."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxq.array import QArray
from jaxq.checks import as_float_array, is_finite_float32, require
from jaxq.codes import dequantize
from jaxq.contraction import Folding
from jaxq.formats import get_format
from jaxq.layout import TileFormat
from jaxq.quantization import round_weights, warn_if_too_dense
from jaxq.rules import Scheme

_CURE = (
    "call the layer (`embed.attend(x)` for a tied head), or keep it in float with "
    "quantize_model's rules={path: None} or embeddings=None"
)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["matrix"],
    meta_fields=["folding", "dtype", "activations"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class PackedKernel:
    """A QArray with the shape and dtype of the kernel that it stands for.

    Code that reads it as an array gets the dequantized kernel, and a warning.
    """

    matrix: QArray  # [*stack, *batch, K, N]
    folding: Folding
    dtype: np.dtype
    activations: str | None  # What its layer's input is quantized to.

    @property
    def scheme(self) -> Scheme:
        qw = self.matrix
        return Scheme(qw.format, qw.group_size, qw.zeros is None, self.activations)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.matrix.shape[: -2 - len(self.folding.batch)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack_shape + self.folding.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dequantize(self) -> jax.Array:
        """The float kernel, in its original shape and dtype."""
        return self.folding.unfold(dequantize(self.matrix, self.dtype))

    def __jax_array__(self) -> jax.Array:
        warnings.warn(
            f"a quantized kernel of shape {self.shape} is used as an array, which rebuilds it in "
            f"float on every call and is slow; {_CURE}",
            stacklevel=2,
        )
        return self.dequantize()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(
            "a quantized kernel cannot be written to; set the weights before quantize_model, or "
            "keep the layer in float with rules={path: None}"
        )

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAY_ATTRIBUTES:
            return getattr(self.__jax_array__(), name)
        raise AttributeError(f"a quantized kernel has no attribute {name!r}; {_CURE}")


def _on_dequantized(operator: str) -> Callable[..., Any]:
    return lambda self, *operands: getattr(self.__jax_array__(), operator)(*operands)


# Listed, because Flax and JAX probe values for other attributes, such as `sharding`.
_ARRAY_ATTRIBUTES = ("T", "mT", "astype", "reshape", "swapaxes", "take", "transpose")
_BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul")
for _name in ("getitem", "neg", "abs", *_BINARY, *(f"r{name}" for name in _BINARY)):
    setattr(PackedKernel, f"__{_name}__", _on_dequantized(f"__{_name}__"))


class Packed(nnx.Variable[PackedKernel]):
    """The Variable of packed weights. It is not an `nnx.Param`, so training leaves it alone.

    `layer.kernel.matrix` is the QArray, and `layer.kernel.dequantize()` the float kernel.
    """

    def __jax_array__(self) -> jax.Array:
        return self.get_value().__jax_array__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.get_value().__array__(dtype)


def pack_kernel(kernel: Any, folding: Folding, scheme: Scheme, name: str) -> Packed:
    """Quantizes an array, or gives the abstract result for a ShapeDtypeStruct."""
    packed = pack_kernel_quietly(kernel, folding, scheme, name)
    warn_if_too_dense(packed.get_value().matrix)
    return packed


def pack_kernel_quietly(kernel: Any, folding: Folding, scheme: Scheme, name: str) -> Packed:
    # Only tiles have a size that is known without the values.
    pack = _traced_pack if isinstance(get_format(scheme.format), TileFormat) else _pack
    if isinstance(kernel, jax.ShapeDtypeStruct):
        return Packed(jax.eval_shape(lambda array: pack(array, folding, scheme), kernel))
    require(kernel, is_finite_float32, f"{name} holds NaN or Inf, or values too large for float32")
    return Packed(pack(kernel, folding, scheme))


def rounding_error(original: nnx.Variable[Any], packed: Packed) -> float | None:
    """The relative L2 error of the packed weights, or None if they are abstract."""
    if any(isinstance(a, jax.core.Tracer | jax.ShapeDtypeStruct) for a in jax.tree.leaves(packed)):
        return None
    with jax.ensure_compile_time_eval():
        return float(_relative_error(original.get_value(), packed.get_value()))


def _pack(kernel: jax.Array, folding: Folding, scheme: Scheme) -> PackedKernel:
    matrices = as_float_array(folding.fold(kernel), "the kernel")
    matrix = round_weights(matrices, get_format(scheme.format), scheme.group_size, scheme.symmetric)
    return PackedKernel(matrix, folding, kernel.dtype, scheme.activations)


_traced_pack = jax.jit(_pack, static_argnums=(1, 2))


@jax.jit
def _relative_error(kernel: jax.Array, packed: PackedKernel) -> jax.Array:
    exact = packed.folding.fold(kernel).astype(jnp.float32)
    peak = jnp.abs(exact).max()  # Dividing by it keeps the squares in range.
    error = jnp.linalg.norm((dequantize(packed.matrix) - exact) / peak)
    return jnp.where(peak == 0, 0, error / jnp.linalg.norm(exact / peak))
