"""`calibrate_leaves`: packed weights for a function's parameters, fitted to sample inputs."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxq._src.accelerate.leaves import flatten
from jaxq._src.accelerate.packing import pack_kernel_quietly
from jaxq._src.accelerate.plan import Keep, Pack
from jaxq._src.accelerate.summary import list_some
from jaxq._src.accelerate.survey import Finding, Survey, tie_of
from jaxq._src.array.joining import stack
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.deferred import Pair
from jaxq._src.calibrate.fitting import Fitter, Matrix
from jaxq._src.calibrate.journal import Folder, Journal
from jaxq._src.calibrate.marker import replicate
from jaxq._src.calibrate.tracing import Batch, Marked, MarkedFunction
from jaxq._src.formats import get_format
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.rotation import check_rotatable, rotate_weights, with_rotation
from jaxq._src.quantize.rounding import compare_with_ternary, round_weights
from jaxq._src.runtime.checks import is_finite_float32, require


class Target(NamedTuple):
    """A float array that is to be packed."""

    name: str
    description: str  # For errors.
    step: Pack
    is_table: bool
    indices: list[int]  # Its places among the leaves of `flatten(params)`: several if tied.


def targets_of(
    survey: Survey, findings: Mapping[int, Finding], plan: Mapping[int, Pack | Keep]
) -> dict[Hashable, Target]:
    """Leaves that are one array, with one plan, are one target."""
    targets: dict[Hashable, Target] = {}
    for index, step in plan.items():
        if isinstance(step, Pack):
            name, key = survey.names[index], (tie_of(survey.leaves[index], index), step)
            first = Target(name, f"leaf {name!r}", step, findings[index].is_table, [])
            targets.setdefault(key, first).indices.append(index)
    return targets


def calibrate_leaves(
    fn: Callable[..., Any],
    params: Any,
    targets: Mapping[Hashable, Target],
    batches: list[Batch],
    resume: Folder | None,
) -> dict[Hashable, QArray]:
    """The matrices of the targets, except for those that are left to rounding."""
    abstract = jax.ShapeDtypeStruct, jax.core.Tracer
    if any(isinstance(leaf, abstract) for leaf in jax.tree.leaves((params, batches))):
        raise TypeError(
            "calibration needs concrete weights and batches; it cannot take an abstract model, or "
            "run under jit, vmap, grad or eval_shape"
        )
    if not targets:
        return {}
    _, leaves, structure = flatten(params)
    exact = list(map(fetchable, leaves))
    rounded = list(exact)
    steps = (f"{target.name} {target.step}" for target in targets.values())
    journal = (
        None if resume is None else Journal(resume, [*steps, *jax.tree.leaves((exact, batches))])
    )
    results: dict[Hashable, QArray] = {}
    matrices: list[Matrix] = []
    stacks: dict[Hashable, tuple[jax.Array, list[Matrix]]] = {}
    for key, target in targets.items():
        weights, folding = exact[target.indices[0]], target.step.folding
        if target.is_table:
            # A look-up wants the nearest codes. The layers after it can make up for its error.
            packed = pack_kernel_quietly(weights, folding, target.step.scheme, target.description)
            pair = Pair(jnp.asarray(weights), packed.dequantize())
            if not packed.matrix.codec.is_coarse:  # The caller warns of those when it rounds them.
                results[key] = packed.matrix
        else:
            numbers, own = stacks[key] = _list_matrices(weights, target, first=len(matrices))
            matrices += own
            pair = Pair(*[Marked(weights, numbers, folding)] * 2)
        for index in target.indices:
            exact[index], rounded[index] = pair

    marked = MarkedFunction(fn, Pair(structure.unflatten(exact), structure.unflatten(rounded)))
    with tqdm(total=len(matrices), desc="calibrating", unit=" matrices") as progress:
        runs = [marked.start(batch) for batch in batches]
        for numbers, own in stacks.values():
            for matrix in own:
                matrix.is_reused = id(numbers) in marked.reused
        del marked, exact, rounded, pair  # The runs let go of the tables once they are read.
        Fitter(matrices, progress.update, journal).fit(runs)

    _warn_of_idle(matrices)
    for key, (numbers, own) in stacks.items():
        if any(matrix.result is not None for matrix in own):
            results[key] = _collect(own, numbers.shape)
    _warn_of_dense({targets[key].name: qw for key, qw in results.items()})
    return results


def fetchable(leaf: Any) -> Any:
    """JAX computes on NumPy's arrays, but not on its own in host memory."""
    is_offloaded = isinstance(leaf, jax.Array) and "host" in (leaf.sharding.memory_kind or "")
    return np.asarray(leaf) if is_offloaded else leaf


def _list_matrices(weights: Any, target: Target, first: int) -> tuple[jax.Array, list[Matrix]]:
    """Their numbers, from `first` on and in the shape of their stack, and the matrices."""
    message = f"{target.description} holds NaN or Inf, or values too large for float32"
    require(weights, is_finite_float32, message)
    folding = target.step.folding
    shape = weights.shape[: -len(folding.shape)] + folding.sizes(folding.batch)
    if target.step.scheme.rotate:
        check_rotatable(folding.folded_shape[-2], target.description)
    load = functools.partial(_load_matrix, weights, target.step)
    matrices = [
        Matrix(f"{target.name}{list(i) or ''}", target.step.scheme, functools.partial(load, i))
        for i in np.ndindex(shape)
    ]
    numbers = first + np.arange(math.prod(shape), dtype=np.int32)
    return jnp.asarray(numbers.reshape(shape)), matrices


def _load_matrix(weights: Any, step: Pack, index: tuple[int, ...]) -> jax.Array:
    folding = step.folding
    if isinstance(weights, np.ndarray):  # The rest of a stack stays on the host.
        depth = weights.ndim - len(folding.shape)
        weights, index = weights[index[:depth]], index[depth:]
    matrix: jax.Array = _take_matrix(weights, folding, index)
    return rotate_weights(matrix) if step.scheme.rotate else matrix


@functools.partial(jax.jit, static_argnames="folding")
def _take_matrix(weights: jax.Array, folding: Folding, index: tuple[int, ...]) -> jax.Array:
    return folding.fold(replicate(weights))[index].astype(jnp.float32)


def _collect(matrices: list[Matrix], shape: tuple[int, ...]) -> QArray:
    stacked = stack([_round(m) if m.result is None else m.result for m in matrices])
    for matrix in matrices:
        matrix.result = None  # So that the packed model is never held twice.
    qw: QArray = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), stacked)
    return with_rotation(qw) if matrices[0].scheme.rotate else qw


def _round(matrix: Matrix) -> QArray:
    scheme = matrix.scheme
    codec = get_format(scheme.format)
    return round_weights(matrix.load(), codec, scheme.group_size, scheme.symmetric)


def _warn_of_idle(matrices: list[Matrix]) -> None:
    if idle := [matrix.name for matrix in matrices if matrix.result is None]:
        warnings.warn(
            f"calibration saw no data for these layers, which were rounded without it: "
            f"{list_some(idle)}. The batches reached no matmul with them, gave them "
            "only zeros, or reached them only inside a while_loop or shard_map.",
            stacklevel=5,
        )


def _warn_of_dense(results: dict[str, QArray]) -> None:
    if dense := [
        (name, text) for name, qw in results.items() if (text := compare_with_ternary(qw))
    ]:
        name, comparison = dense[0]
        warnings.warn(
            f"sub1 is no smaller than ternary for {len(dense)} of the layers: {name} takes "
            f"{comparison}.",
            stacklevel=5,
        )
