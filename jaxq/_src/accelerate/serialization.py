"""Lets a function that `jax.export` serializes take what `pack` gives."""

import dataclasses
import json
from typing import Any

import jax.numpy as jnp

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.ops.contraction import Folding
from jaxq._src.ops.export import register


def _to_json(static: tuple[Any, ...]) -> bytes:
    folding, dtype, activations = static
    return json.dumps([dataclasses.astuple(folding), jnp.dtype(dtype).name, activations]).encode()


def _from_json(text: bytes) -> tuple[Any, ...]:
    fields, dtype, activations = json.loads(text)
    axes: list[Any] = [tuple(field) if isinstance(field, list) else field for field in fields]
    return Folding(*axes), jnp.dtype(dtype), activations


register(PackedKernel, _to_json, _from_json)
