"""Lets a user force a kernel."""

import os
from contextlib import AbstractContextManager

import jax

AUTO = "auto"
_NAMES = (AUTO, "decode", "wgmma", "mma", "dp4a", "gather", "dequantize")
_VARIABLE = "JAXQ_KERNEL"

# Part of the key of JAX's caches, so a jitted function is traced again when it changes.
_forced = jax.make_user_context(os.environ.get(_VARIABLE) or AUTO)


def use_kernel(name: str) -> AbstractContextManager[None]:
    """A context in which `matmul`, `ragged_dot` and `expert_mlp` take the named CUDA kernel.

    "wgmma" and "mma" also force the kernel of `dot_product_attention`.

    Args:
        name: "decode", "wgmma", "mma", "dp4a", "gather" (sub1's), "dequantize", or "auto" for
            jaxq's own choice. Only "dequantize" has an effect on other platforms. Outside any such
            context the name comes from the environment variable JAXQ_KERNEL, as it was on import.
    """
    context: AbstractContextManager[None] = _forced(_checked(name, "the kernel's name"))
    return context


def forced_kernel() -> str:
    return _checked(_forced.value, f"the environment variable {_VARIABLE}")


def _checked(name: str, origin: str) -> str:
    if not isinstance(name, str) or name not in _NAMES:
        raise ValueError(f"{origin} must be one of {', '.join(map(repr, _NAMES))}; got {name!r}")
    return name
