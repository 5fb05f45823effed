"""What a quantized layer holds in place of its float kernel."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.codes import dequantize, dequantize_channels
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import leaf_specs
from jaxq._src.ops.contraction import Folding
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.quantize.fake import fake_quantize
from jaxq._src.quantize.rules import Scheme

_CURE = (
    "pass what jaxq.pack made to jaxq.accelerate(fn) as an argument. After quantize_model, call "
    "the layer (`embed.attend(x)` for a tied head), or keep it in float with rules={path: None} "
    "or embeddings=None"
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
        is_rotated = qw.transform is not None and qw.transform.hadamard_block > 1
        return Scheme(qw.format, qw.group_size, qw.zeros is None, self.activations, is_rotated)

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

    def leaf_specs(self, spec: jax.P) -> Self:
        """A PartitionSpec for each leaf, from one over the float kernel's axes."""
        specs = leaf_specs(self.matrix, self.folding.fold_spec(spec, self.ndim))
        return dataclasses.replace(self, matrix=specs)

    @property
    def _is_table(self) -> bool:
        """Whether it is one matrix [N, K], as embeddings and Equinox's weights are."""
        return self.ndim == 2 and self.folding.is_table

    def __matmul__(self, x: Any) -> Any:
        if not self._is_table:
            return self.__jax_array__() @ x
        x = jnp.asarray(x)
        x = x.astype(jnp.promote_types(x.dtype, self.dtype))
        y = matmul(x if x.ndim < 2 else x.mT, self.matrix, activations=self.activations)
        return y if x.ndim < 2 else y.mT

    def __getitem__(self, index: Any) -> Any:
        is_ids = type(index) is int or jnp.issubdtype(getattr(index, "dtype", bool), jnp.integer)
        if not (self._is_table and is_ids):
            return self.__jax_array__()[index]
        ids = jnp.asarray(index, jnp.int32)
        ids = jnp.where(ids < 0, ids + self.shape[0], ids)
        return dequantize_channels(self.matrix, ids).astype(self.dtype)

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
_BINARY = ("add", "sub", "mul", "truediv", "pow")
for _name in ("neg", "abs", "rmatmul", *_BINARY, *(f"r{name}" for name in _BINARY)):
    setattr(PackedKernel, f"__{_name}__", _on_dequantized(f"__{_name}__"))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["folding", "scheme"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class TrainableKernel:
    """Float weights that their layer rounds on every call, with a straight-through gradient."""

    weights: jax.Array  # [*stack, *folding.shape]
    folding: Folding
    scheme: Scheme

    def __post_init__(self) -> None:
        if self.scheme.rotate:
            raise ValueError("trainable=True rounds weights as they are, so rotate must be False")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.shape[: -len(self.folding.shape)]

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def dequantize(self) -> jax.Array:
        """The values that the kernel will have once it is packed."""
        matrices, scheme = self.folding.fold(self.weights), self.scheme
        rounded = fake_quantize(
            matrices, scheme.format, group_size=scheme.group_size, symmetric=scheme.symmetric
        )
        return self.folding.unfold(rounded)


Kernel = PackedKernel | TrainableKernel
