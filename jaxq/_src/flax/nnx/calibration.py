"""`calibrate_model`: packed weights for an NNX model's layers, fitted to sample inputs."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from jaxq._src.accelerate.packing import pack_kernel_quietly
from jaxq._src.accelerate.plan import Pack
from jaxq._src.array.joining import stack
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.fitting import Fitter, Matrix
from jaxq._src.calibrate.marker import replicate
from jaxq._src.calibrate.run import Pair
from jaxq._src.calibrate.tracing import MarkedModel, read_batches
from jaxq._src.flax.nnx.marking import mark_layer
from jaxq._src.flax.nnx.survey import Site, find_sites
from jaxq._src.formats import get_format
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.rounding import compare_with_ternary, round_weights
from jaxq._src.runtime.checks import is_finite_float32, require


@dataclasses.dataclass
class _Kernel:
    """A kernel, with all the layers that share it."""

    matrices: list[Matrix]
    numbers: jax.Array  # The matrices' places among all the model's, in the shape of their stack.
    paths: list[str] = dataclasses.field(default_factory=list)


def calibrate_model(
    model: Any, plans: Mapping[str, Pack], batches: Iterable[Any]
) -> dict[str, QArray]:
    """The weights of the planned layers, by path, except for those that are left to rounding."""
    inputs = read_batches(batches)
    model = nnx.clone(model, graph=True)
    _check_model(model, inputs)
    sites = {site: plans[site.paths[0]] for site in find_sites(model) if site.paths[0] in plans}
    tables = {site: plan for site, plan in sites.items() if site.kind is nnx.Embed}
    kernels = _mark_layers({site: plan for site, plan in sites.items() if site not in tables})

    # A look-up wants the nearest codes. The layers after it can make up for its error.
    exact = _leaves(model)
    results = _round_tables(tables)
    marked = MarkedModel(
        model, list(map(Pair, exact, _leaves(model))), [kernel.numbers for kernel in kernels]
    )
    matrices = [matrix for kernel in kernels for matrix in kernel.matrices]
    with _progress_bar() as bar:
        task = bar.add_task("tracing", total=len(matrices))
        runs = [marked.start(batch) for batch in inputs]
        for kernel in kernels:
            for matrix in kernel.matrices:
                matrix.is_reused = id(kernel.numbers) in marked.reused
        Fitter(matrices, lambda done: bar.update(task, advance=1, description=done.name)).fit(runs)
        bar.update(task, description="")

    _warn_of_idle(matrices)
    for kernel in kernels:
        if any(matrix.result is not None for matrix in kernel.matrices):
            results.update(dict.fromkeys(kernel.paths, _collect(kernel)))
    _warn_of_dense(results)
    return results


def _check_model(model: Any, inputs: list[tuple[Any, ...]]) -> None:
    if not callable(model):
        raise TypeError(
            f"calibration calls the model, but {type(model).__name__} has no __call__; wrap it in "
            "a module whose __call__ runs it"
        )
    abstract = jax.ShapeDtypeStruct, jax.core.Tracer
    if any(isinstance(leaf, abstract) for leaf in jax.tree.leaves((_leaves(model), inputs))):
        raise TypeError(
            "calibration needs concrete weights and batches; it cannot take an abstract model, or "
            "run under jit, vmap, grad or eval_shape"
        )


def _leaves(model: Any) -> list[Any]:
    return jax.tree.leaves(nnx.split(model, graph=True)[1])


def _mark_layers(plans: dict[Site, Pack]) -> list[_Kernel]:
    kernels: dict[tuple[Hashable, Pack], _Kernel] = {}
    count = 0
    for site, plan in plans.items():
        key = site.tie, plan
        if key not in kernels:
            weights = site.weights.get_value()
            message = f"the kernel of layer {site.name!r} holds NaN or Inf, or values too large"
            require(weights, is_finite_float32, f"{message} for float32")
            folding = plan.folding
            shape = weights.shape[: -len(folding.shape)] + folding.sizes(folding.batch)
            matrices = [
                Matrix(
                    f"{site.name}{list(index) or ''}",
                    plan.scheme,
                    functools.partial(_load_matrix, weights, folding, index),
                )
                for index in np.ndindex(shape)
            ]
            numbers = np.arange(count, count + math.prod(shape), dtype=np.int32).reshape(shape)
            kernels[key] = _Kernel(matrices, jnp.asarray(numbers))
            count += len(matrices)
        kernels[key].paths.append(site.paths[0])
        mark_layer(site.layer, site.kind, kernels[key].numbers)
    return list(kernels.values())


@functools.partial(jax.jit, static_argnames="folding")
def _load_matrix(kernel: jax.Array, folding: Folding, index: tuple[int, ...]) -> jax.Array:
    return folding.fold(replicate(kernel))[index].astype(jnp.float32)


def _round_tables(plans: dict[Site, Pack]) -> dict[str, QArray]:
    """Gives the Embed layers the values that they will have."""
    results = {}
    for site, table in [(site, site.weights.get_value()) for site in plans]:
        name = f"the embedding of layer {site.name!r}"
        plan = plans[site]
        packed = pack_kernel_quietly(table, plan.folding, plan.scheme, name)
        site.weights.set_raw_value(packed.dequantize())
        if not packed.matrix.codec.is_coarse:  # The caller warns of those when it rounds them.
            results[site.paths[0]] = packed.matrix
    return results


def _collect(kernel: _Kernel) -> QArray:
    stacked = stack([_round(m) if m.result is None else m.result for m in kernel.matrices])
    for matrix in kernel.matrices:
        matrix.result = None  # So that the packed model is never held twice.
    qw: QArray = jax.tree.map(lambda a: a.reshape(*kernel.numbers.shape, *a.shape[1:]), stacked)
    return qw


def _round(matrix: Matrix) -> QArray:
    scheme = matrix.scheme
    codec = get_format(scheme.format)
    return round_weights(matrix.load(), codec, scheme.group_size, scheme.symmetric)


def _progress_bar() -> Progress:
    return Progress(
        TextColumn("calibrating"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        speed_estimate_period=600,
        redirect_stdout=False,
    )


def _warn_of_idle(matrices: list[Matrix]) -> None:
    if idle := [matrix.name for matrix in matrices if matrix.result is None]:
        more = f" and {len(idle) - 5} more" if len(idle) > 5 else ""
        warnings.warn(
            f"calibration saw no data for these layers, which were rounded without it: "
            f"{', '.join(idle[:5])}{more}. The batches did not reach them, gave them only zeros, "
            "or reached them only inside a while_loop or shard_map.",
            stacklevel=5,
        )


def _warn_of_dense(results: dict[str, QArray]) -> None:
    if dense := [
        (path, text) for path, qw in results.items() if (text := compare_with_ternary(qw))
    ]:
        path, comparison = dense[0]
        warnings.warn(
            f"sub1 is no smaller than ternary for {len(dense)} of the layers: "
            f"{path or '(model)'} takes {comparison}.",
            stacklevel=5,
        )
