"""What a quantized layer holds in place of its float kernel."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from flax import nnx

from jaxq.array import QArray
from jaxq.checks import is_finite_float32, require
from jaxq.codes import dequantize
from jaxq.contraction import Folding
from jaxq.nnx.rules import Scheme
from jaxq.quantization import quantize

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
    if isinstance(kernel, jax.ShapeDtypeStruct):
        return Packed(jax.eval_shape(lambda array: _pack(array, folding, scheme), kernel))
    require(kernel, is_finite_float32, f"{name} holds NaN or Inf, or values too large for float32")
    return Packed(_pack(kernel, folding, scheme))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack(kernel: jax.Array, folding: Folding, scheme: Scheme) -> PackedKernel:
    matrix = quantize(
        folding.fold(kernel),
        scheme.format,
        group_size=scheme.group_size,
        symmetric=scheme.symmetric,
    )
    return PackedKernel(matrix, folding, kernel.dtype, scheme.activations)
