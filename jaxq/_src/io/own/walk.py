"""One level of any tree that can be saved, with Flax's Variables and models seen through."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.array.qarray import QArray
from jaxq._src.io.own.nest import Key

Children = dict[Key, Any]

# The one piece of a Variable's metadata that changes results. It is saved beside the Variable.
LORA_SCALE = "lora_scale"
IS_EMBEDDING = "lora_is_embedding"  # With it, the static fields of a leaf that has an adapter.


def is_nnx(node: Any, kind: str) -> bool:
    """Without importing Flax: if nobody has, none of its objects exist."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, getattr(nnx, kind))


def unwrap(node: Any) -> Any:
    return node.get_raw_value() if is_nnx(node, "Variable") else node


def lora_scale_of(node: Any) -> float | None:
    return node.get_metadata().get(LORA_SCALE) if is_nnx(node, "Variable") else None


def branch(node: Any) -> tuple[Children, Callable[[Children], Any]] | None:
    """The children of `node` and a function that builds its like from new ones, unless a leaf."""
    if node is None or isinstance(node, QArray | PackedKernel):
        return None
    if type(node) is dict:  # JAX would sort the keys.
        return node, dict
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if not jax.tree_util.all_leaves([node]):
        children = {_key(key): child for (key,), child in pairs}
        return children, lambda new: jax.tree.unflatten(structure, new.values())
    return (dict(node), dict) if isinstance(node, Mapping) else None


def _key(key: Any) -> Any:
    return next((getattr(key, a) for a in ("key", "idx", "name") if hasattr(key, a)), str(key))
