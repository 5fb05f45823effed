"""Chooses which of a function's parameters to pack, and packs them."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, Sharding
from tqdm import tqdm

from jaxq._src.accelerate.foldings import default_folding
from jaxq._src.accelerate.inputs import Gain
from jaxq._src.accelerate.kernels import Kernel, PackedKernel, TrainableKernel
from jaxq._src.accelerate.leaves import Packed, flatten
from jaxq._src.accelerate.packing import (
    Destination,
    find_sharding,
    pack_kernel_quietly,
    place,
)
from jaxq._src.accelerate.plan import Keep, Pack
from jaxq._src.accelerate.summary import warn_of_low_bits
from jaxq._src.accelerate.survey import Finding, Survey, tie_of
from jaxq._src.array.qarray import QArray
from jaxq._src.quantize.patterns import Patterns
from jaxq._src.quantize.rules import Policy, Weight
from jaxq._src.runtime.meshes import known_sharding

Tree = TypeVar("Tree")


def plan_tree(
    survey: Survey, findings: dict[int, Finding], policy: Policy
) -> dict[int, Pack | Keep]:
    """What becomes of each float leaf, by its index among those of `flatten(params)`."""
    paths, leaves = survey.paths, survey.leaves
    trained = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, TrainableKernel)}
    done = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Packed)]
    weights = {
        index: Weight([paths[index]], one.is_table, tie_of(leaves[index], index), one.float_because)
        for index, one in findings.items()
    }
    weights |= {index: Weight([paths[index]]) for index in (*trained, *done)}
    choices = policy.choose(weights, "float array of the parameters")

    # A pattern such as "layers/*" means the matrices there, and not the norms beside them.
    ranks = {i: 2 if one.folding else int(leaves[i].ndim > 1) for i, one in findings.items()}
    known, aims = [paths[index] for index in weights], {}
    for rule in policy.rules:
        alone = Patterns([rule], known, "", "")
        aims[rule] = max(ranks.get(i, 2) for i in weights if alone.first_match([paths[i]]))

    plan: dict[int, Pack | Keep] = {i: Pack(k.folding, k.scheme) for i, k in trained.items()}
    for index, finding in findings.items():
        scheme, pattern = choices[index]
        if scheme is None or (pattern is not None and ranks[index] < aims[pattern]):
            is_default = pattern is None and finding.float_because is not None
            plan[index] = Keep(finding.float_because or "skipped", unexpected=is_default)
        else:
            plan[index] = Pack(finding.folding or default_folding(leaves[index].shape), scheme)
    if not done:
        _check_coverage(survey, findings, plan)
    return plan


def _check_coverage(
    survey: Survey, findings: dict[int, Finding], plan: dict[int, Pack | Keep]
) -> None:
    packed = [index for index, step in plan.items() if isinstance(step, Pack)]
    kept = {i: step for i, step in plan.items() if isinstance(step, Keep) and step.unexpected}
    missed = [index for index in kept if findings[index].is_missed]

    def listed(indices: Sequence[int]) -> str:
        shown = ", ".join(f"{survey.names[i]} ({kept[i].reason})" for i in indices[:5])
        return shown + (f" and {len(indices) - 5} more" if len(indices) > 5 else "")

    def size(indices: Sequence[int]) -> int:
        return sum(math.prod(survey.leaves[index].shape) for index in indices)

    if not packed and not any(finding.folding for finding in findings.values()):
        matrices = [index for index in kept if survey.leaves[index].ndim > 1]
        raise ValueError(
            "fn uses no matrix of the parameters in a matmul, a ragged dot or a row look-up, so "
            "there is nothing to pack. "
            + (f"It has {listed(matrices)}" if matrices else "The parameters go first, after fn")
        )
    if not packed and len(kept) == len(plan):
        missed = [index for index in kept if findings[index].folding]
    if 10 * size(missed) > size(missed + packed):
        warnings.warn(
            f"pack left these matrices in float: {listed(missed)}. Name them in rules to pack "
            "them all the same, or with None to silence this warning.",
            stacklevel=4,
        )


def pack_leaves(
    params: Tree,
    plan: Mapping[int, Pack | Keep],
    ready: Mapping[int, QArray],
    gains: Mapping[int, Gain],
    device: Destination,
) -> Tree:
    """Rounds one leaf at a time. Those in `ready` get its matrices [*stack, *batch, K, N]."""
    paths, leaves, structure = flatten(params)
    steps = {index: step for index, step in plan.items() if isinstance(step, Pack)}
    shardings = [
        _destination(leaf.weights if isinstance(leaf, TrainableKernel) else leaf, device, spec)
        for leaf, spec in zip(leaves, _annotations(params), strict=True)
    ]
    results = list(leaves)
    copies: dict[Any, PackedKernel] = {}
    rounded = []
    total = sum(math.prod(leaves[index].shape) for index in steps)
    # It appears only once packing has taken a second.
    with tqdm(total=total, desc="packing", unit=" weights", unit_scale=True, delay=1) as progress:
        for index, step in steps.items():
            leaf, name, sharding = leaves[index], f"leaf {paths[index]!r}", shardings[index]
            # A trained leaf must be rounded as it was in training.
            gain = None if isinstance(leaf, TrainableKernel) else gains.get(index)
            leaf = leaf.weights if isinstance(leaf, TrainableKernel) else leaf
            key = tie_of(leaf, index), step
            if key not in copies and index in ready:
                dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
                kernel = PackedKernel(ready[index], step.folding, dtype, step.scheme.activations)
                copies[key] = place(kernel, sharding, name)
            elif key not in copies:
                found = gain and gain.for_matrices(leaves[gain.leaf], step.shape_of(leaf))
                copies[key] = pack_kernel_quietly(
                    leaf, step.folding, step.scheme, name, sharding, found
                )
                rounded.append((paths[index], leaf, copies[key]))
            # Without waiting, the host would send every float leaf to the device at once.
            results[index] = jax.block_until_ready(copies[key])
            progress.update(leaf.size)
    warn_of_low_bits(rounded)
    if device is not None:
        for index, leaf in enumerate(leaves):
            if index not in steps and isinstance(leaf, jax.Array | np.ndarray | Packed):
                results[index] = jax.device_put(leaf, shardings[index])
    packed: Tree = structure.unflatten(results)
    return packed


def make_trainable(params: Tree, plan: Mapping[int, Pack | Keep]) -> Tree:
    _, leaves, structure = flatten(params)
    for index, step in plan.items():
        if isinstance(step, Pack) and not isinstance(leaves[index], TrainableKernel):
            if step.scheme.activations is not None:
                raise ValueError(
                    "pack's trainable=True rounds only weights, so activations must be None; "
                    "jaxq.nnx.quantize_model can train with both"
                )
            leaves[index] = TrainableKernel(leaves[index], step.folding, step.scheme)
    trainable: Tree = structure.unflatten(leaves)
    return trainable


def _destination(leaf: Any, device: Destination, annotation: jax.P | None) -> Sharding | None:
    own = known_sharding(leaf)
    if annotation is None and own is not None and isinstance(device, Mesh):
        fits = set(jax.tree.leaves(tuple(own.spec))) <= set(device.axis_names)
        annotation = own.spec if fits else None
    return find_sharding(leaf, device, None if isinstance(leaf, Packed) else annotation)


def _annotations(params: Any) -> list[jax.P | None]:
    """For each leaf, the spec that a box of Flax's around it gives."""
    spmd = sys.modules.get("flax.nnx.spmd")  # If nobody has imported it, there are no Variables.
    variable = sys.modules["flax.nnx"].Variable if spmd else ()

    def is_box(node: Any) -> bool:
        return isinstance(node, variable) or hasattr(type(node), "get_partition_spec")

    specs = []
    for node in jax.tree.leaves(params, lambda n: is_box(n) or isinstance(n, Packed | Kernel)):
        spec = None
        if is_box(node):
            is_variable = spmd and isinstance(node, variable)
            spec = spmd.get_var_pspec(node) if spmd and is_variable else node.get_partition_spec()
        specs += [spec] * len(flatten(node)[1])
    return specs
