"""`quantize_tree`: quantizes the matrices of any pytree."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.accelerate.kernels import Kernel
from jaxq._src.accelerate.packing import (
    Destination,
    check_destination,
    find_sharding,
    pack_kernel_quietly,
)
from jaxq._src.accelerate.plan import Pack
from jaxq._src.accelerate.summary import warn_of_low_bits
from jaxq._src.array.qarray import QArray
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.patterns import Patterns, path_of
from jaxq._src.quantize.rules import Policy, Rule, Scheme, Weight

Tree = TypeVar("Tree")

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_CANDIDATE = "float array of two or more axes"


def quantize_tree(
    tree: Tree,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    rules: Mapping[str, Rule] | None = None,
    layouts: Mapping[str, str] | None = None,
    device: Destination = None,
) -> Tree:
    """A copy of `tree` with its float matrices packed. Other leaves stay as they are.

    Args:
        tree: any pytree, such as a dict of parameters or an Equinox module.
        format: as in `quantize`, and so are `group_size` and `symmetric`.
        rules: maps glob patterns over paths, such as "layers/0/down", to a format, to None for
            float, or to a dict with any of "format", "group_size" and "symmetric". The first
            match wins.
        layouts: maps such patterns to a letter for each axis: K for inputs, N for outputs, and a
            leading S for each axis of a stack. A matrix is "KN" by default, and a leaf of more
            axes must have a layout. The leaf becomes a QArray [*S, K, N], for `x @ w`. An "NK"
            matrix instead keeps its shape, for `w @ x` and `w[ids]`.
        device: a device or a mesh for the packed leaves. By default each stays where it is.
    """
    policy = Policy(Scheme.create(format, group_size, symmetric), rules, embeddings=None)
    layouts = {} if layouts is None else layouts
    _check_layouts(layouts)
    check_destination(device)
    flat, structure = jax.tree.flatten_with_path(tree, lambda n: isinstance(n, QArray | Kernel))
    leaves = [leaf for _, leaf in flat]
    paths = {
        index: path_of(keys)
        for index, (keys, leaf) in enumerate(flat)
        if isinstance(leaf, _ARRAYS) and leaf.ndim >= 2 and jnp.issubdtype(leaf.dtype, jnp.floating)
    }
    choices = policy.choose({index: Weight([path]) for index, path in paths.items()}, _CANDIDATE)
    layout_patterns = Patterns(layouts, paths.values(), _CANDIDATE, "layouts[{!r}]")

    plan = {}
    for index, (scheme, pattern) in choices.items():
        if scheme is not None and scheme.activations is not None:
            raise ValueError(f"rules[{pattern!r}] names activations; pass them to jaxq.matmul")
        if scheme is not None and leaves[index].size:
            match = layout_patterns.first_match([paths[index]])
            layout = None if match is None else layouts[match]
            plan[index] = Pack(_find_folding(paths[index], leaves[index].shape, layout), scheme)

    rounded = []
    for index, step in plan.items():
        leaf, name = leaves[index], f"leaf {paths[index]!r}"
        sharding = find_sharding(leaf, device)
        packed = pack_kernel_quietly(leaf, step.folding, step.scheme, name, sharding)
        rounded.append((paths[index], leaf, packed))
        is_transposed = (step.folding.outputs, step.folding.inputs) == ((0,), (1,))
        leaves[index] = packed if is_transposed else packed.matrix
    warn_of_low_bits(rounded)
    result: Tree = jax.tree.unflatten(structure, leaves)
    return result


def _check_layouts(layouts: Any) -> None:
    if not isinstance(layouts, Mapping) or not all(isinstance(key, str) for key in layouts):
        raise TypeError(
            f"layouts must map path patterns to layouts, as in {{'*': 'NK'}}; got {layouts!r}"
        )
    for pattern, layout in layouts.items():
        if not isinstance(layout, str) or not re.fullmatch("S*(K+N|N+K)[KN]*", layout):
            raise ValueError(
                f"layouts[{pattern!r}] must be a letter for each axis: any S first, and then at "
                f"least one K and one N, as in 'SKN'; got {layout!r}"
            )


def _find_folding(path: str, shape: tuple[int, ...], given: str | None) -> Folding:
    layout = given or "KN"
    if len(layout) != len(shape):
        problem = "is ambiguous" if given is None else f"does not fit the layout {layout!r}"
        extra = len(shape) - 2
        raise ValueError(
            f"leaf {path!r} has shape {shape}, which {problem}. Say what its axes are, as in "
            f"layouts={{{path!r}: '{'S' * extra}KN'}} for a stack of matrices or "
            f"'KN{'N' * extra}' for several output axes, or skip it with rules={{{path!r}: None}}"
        )
    own = layout.lstrip("S")
    inputs = tuple(axis for axis, letter in enumerate(own) if letter == "K")
    return Folding(shape[-len(own) :], inputs)
