"""Lets `flax.serialization` store and restore packed and trainable kernels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import serialization

from jaxq._src.accelerate.kernels import PackedKernel, TrainableKernel
from jaxq._src.array.qarray import QArray

_current_path: Callable[[], str] = serialization.current_path  # Of what is being restored.


def register_kernels() -> None:
    register: Any = serialization.register_serialization_state
    register(QArray, _qarray_state, _restore_qarray, override=True)
    for holder, field in ((PackedKernel, "matrix"), (TrainableKernel, "weights")):
        register(holder, *_as_its_field(field), override=True)


def _qarray_state(qw: QArray) -> dict[str, Any]:
    """Under its description, because formats may have leaves of the same shapes."""
    leaves = jax.tree.leaves_with_path(qw)
    names = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves)
    return {repr(qw): dict(zip(names, jax.tree.leaves(qw), strict=True))}


def _restore_qarray(target: QArray, state: Any) -> QArray:
    expected = _qarray_state(target)
    if jax.tree.structure(state) != jax.tree.structure(expected):  # type: ignore[operator]
        found, needed = (jax.tree.map(lambda _: ..., tree) for tree in (state, expected))
        raise ValueError(f"{_current_path()} holds {found}, but needs {needed}")
    leaves = [state[repr(target)][name] for name in expected[repr(target)]]
    qw: QArray = jax.tree.unflatten(jax.tree.structure(target), leaves)
    # The stored stream need not be laid out for the target's shards.
    return qw.storage.unsharded(qw)


def _as_its_field(field: str) -> tuple[Any, Any]:
    def state(kernel: Any) -> Any:
        return {field: serialization.to_state_dict(getattr(kernel, field))}

    def restore(kernel: Any, stored: Any) -> Any:
        if not isinstance(stored, dict) or list(stored) != [field]:
            raise ValueError(
                f"{_current_path()} was not saved from a {type(kernel).__name__}; "
                "restore float weights into the float variables, and then call quantize_model"
            )
        value = serialization.from_state_dict(getattr(kernel, field), stored[field], field)
        return dataclasses.replace(kernel, **{field: value})

    return state, restore
