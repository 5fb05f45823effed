"""Meshes of four devices, and the collectives in a compiled program."""

import re

import jax
import pytest
from jax.sharding import AxisType

import jaxq

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
in_both_modes = pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=["auto", "explicit"])

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def make_mesh(mode, **sizes):
    """By default, data=2 and model=2. `mode` is a type for all axes, or one for each."""
    if jax.device_count() < 4:
        pytest.skip("needs four devices; with JAX_PLATFORMS=cpu they are simulated")
    sizes = sizes or {"data": 2, "model": 2}
    types = mode if isinstance(mode, tuple) else (mode,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types)


def place(value, mesh, *spec):
    put = jaxq.shard if isinstance(value, jaxq.QArray) else jax.device_put
    return put(value, jax.NamedSharding(mesh, jax.P(*spec)))


def run(function, *arguments):
    """The result, and a sorted (collective, dtype) for each array that devices exchange."""
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    compiled = jitted.lower(*arguments).compile()
    collectives = [
        (kind, dtype)
        for types, kind in _COLLECTIVE.findall(compiled.as_text())
        for dtype in re.findall(r"(\w+)\[", types)
    ]
    return compiled(*arguments), sorted(collectives)


def assert_sharded(value, mesh, *spec):
    sharding = (
        jaxq.sharding.sharding_of(value) if isinstance(value, jaxq.QArray) else value.sharding
    )
    assert sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P(*spec)), value.ndim), sharding
