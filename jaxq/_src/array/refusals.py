"""Errors for what people try on an array and packed weights cannot do."""

import dataclasses
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

# What to write in place of an array's attributes.
_INSTEAD = {
    **dict.fromkeys(("transpose", "swapaxes"), "qw.mT swaps K and N"),
    **dict.fromkeys(("squeeze", "take"), "index it, as in qw[0] or qw[..., channels]"),
    **dict.fromkeys(("sharding", "devices"), "use jaxq.sharding.sharding_of(qw)"),
    "block_until_ready": "use jax.block_until_ready(qw)",
    "at": "change jaxq.dequantize(qw) and quantize it, or join parts with jaxq.concatenate",
    **dict.fromkeys(
        ("sum", "mean", "std", "min", "max", "flatten", "ravel", "tolist"),
        "use that of jaxq.dequantize(qw)",
    ),
}


class RefusesFloatOperations:
    """A base for packed weights, which must never turn into floats unasked."""

    # Makes NumPy hand `array @ qw` to __rmatmul__.
    __array_ufunc__ = None

    def __bool__(self) -> bool:
        return True

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(_advice(self))

    def __jax_array__(self) -> Any:
        # It must not raise: JAX calls it in `x @ qw` too, before it defers to __rmatmul__.
        return _NotAnArray(np.shape(self), _advice(self))

    if not TYPE_CHECKING:  # Or mypy would take any name.

        def __getattr__(self, name: str) -> Any:
            if name in _INSTEAD:
                raise AttributeError(f"packed weights have no .{name}; {_INSTEAD[name]}")
            return object.__getattribute__(self, name)

    def astype(self, dtype: object) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be cast. A product has the dtype of x, or matmul's out_dtype; for "
            "the float matrix, use jaxq.dequantize(qw, dtype)"
        )

    def _refuse_arithmetic(self, other: object = None) -> NoReturn:
        raise TypeError(
            f"{self!r} has no arithmetic but `@`. Apply this to the product, as in (x @ qw) * 2, "
            "or to jaxq.dequantize(qw) and quantize the result"
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __neg__ = __abs__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = _refuse_arithmetic


def _advice(qw: object) -> str:
    return (
        f"{qw!r} is packed, so NumPy and jax.numpy cannot read it. In place of einsum, dot or "
        "jnp.matmul, write x @ qw or jaxq.matmul(x, qw); to join arrays, jaxq.stack or "
        "jaxq.concatenate; and for the float matrix, jaxq.dequantize(qw)"
    )


@dataclasses.dataclass(frozen=True, repr=False)
class _NotAnArray:
    """jax.numpy's functions either try to convert this once more, or print it in their error."""

    shape: tuple[int, ...]
    advice: str

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError(self.advice)

    __jax_array__ = __array__

    def __repr__(self) -> str:
        return f"<{self.advice}>"
