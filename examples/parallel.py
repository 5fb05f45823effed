"""Tensor parallelism for the Llama example, whose code stays as it is.

Only the weights are placed. On an Auto mesh XLA works out where the activations go.
"""

import contextlib
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxq
from llama import Llama

BY_INPUTS, BY_OUTPUTS = jax.P("model", None), jax.P(None, "model")

# These read what a layer split by outputs has made, so one all-reduce serves each such pair.
_SECOND_OF_A_PAIR = {"out", "down"}


def make_mesh(devices: int) -> Mesh:
    if not 1 <= devices <= jax.device_count():
        raise ValueError(
            f"a mesh of {devices} devices cannot be made of the {jax.device_count()} that JAX "
            "sees; JAX_NUM_CPU_DEVICES simulates more on a CPU"
        )
    return jax.make_mesh((devices,), ("model",), (AxisType.Auto,))


def shard_model(model: Llama, mesh: Mesh) -> Llama:
    """Splits each matrix, float or packed, along the first axis that its size allows."""

    def place(path: tuple[Any, ...], leaf: Any) -> Any:
        names = set(jax.tree_util.keystr(path, simple=True, separator="/").split("/"))
        is_packed = isinstance(leaf, jaxq.QArray)
        put = jaxq.shard if is_packed else jax.device_put
        # A float embedding is [vocabulary, width], and a packed one its transpose.
        by_rows = names & _SECOND_OF_A_PAIR or ("embed" in names and not is_packed)
        choices = [BY_INPUTS, BY_OUTPUTS] if by_rows else [BY_OUTPUTS]
        for spec in choices if leaf.ndim == 2 else []:
            with contextlib.suppress(ValueError):
                return put(leaf, NamedSharding(mesh, spec))
        return put(leaf, NamedSharding(mesh, jax.P()))

    return jax.tree.map_with_path(place, model, is_leaf=lambda x: isinstance(x, jaxq.QArray))
