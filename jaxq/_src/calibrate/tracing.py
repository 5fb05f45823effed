"""Starts a run for each batch, tracing the function once for each shape of batch."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.running import accelerate
from jaxq._src.calibrate.compiled import describe_leaf, is_array
from jaxq._src.calibrate.deferred import Pair
from jaxq._src.calibrate.inline import Inliner
from jaxq._src.calibrate.marker import MarkedMatrices, replicate
from jaxq._src.calibrate.program import Step, count_uses, cut_into_steps
from jaxq._src.calibrate.run import Run
from jaxq._src.calibrate.segments import Compiler
from jaxq._src.ops.contraction import Folding
from jaxq._src.runtime.jaxprs import open_jaxpr

Batch = tuple[Any, ...]  # The function's arguments after the parameters.


def read_batches(batches: Iterable[Any]) -> list[Batch]:
    if isinstance(batches, str | bytes | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            "calibration must be an iterable of batches, each the model's input or a tuple of its "
            f"inputs; got {type(batches).__name__}"
        )

    def own(leaf: Any) -> Any:
        # A copy, since a data loader may fill the same buffer again.
        return (
            jnp.asarray(leaf.copy()) if isinstance(leaf, np.ndarray | np.number | np.bool) else leaf
        )

    inputs = [jax.tree.map(own, batch if type(batch) is tuple else (batch,)) for batch in batches]
    if not inputs:
        raise ValueError("calibration holds no batches; an iterator can be read only once")
    return inputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Marked:
    """Stands among the parameters for a leaf whose products calibration pauses at."""

    weights: Any
    numbers: jax.Array  # Its matrices' places among all the model's, in the shape of their stack.
    folding: Folding = dataclasses.field(metadata={"static": True})

    def as_kernel(self) -> PackedKernel:
        matrices: Any = MarkedMatrices(self.folding.fold(replicate(self.weights)), self.numbers)
        return PackedKernel(matrices, self.folding, self.weights.dtype, None)


class MarkedFunction:
    """`fn(params, *batch)`, for the float model's parameters and for the quantized one's."""

    def __init__(self, fn: Callable[..., Any], params: Pair) -> None:
        self._fn, self._params = fn, params.exact
        self._leaves = list(map(Pair, *map(_arrays, params)))
        self._compiler = Compiler()
        self._programs: dict[Hashable, tuple[Any, list[Step]]] = {}
        self.reused: set[int] = set()  # The ids of the `numbers` that a batch reads repeatedly.

    def start(self, batch: Batch) -> Run:
        leaves, structure = jax.tree.flatten(batch)
        key = structure, tuple(map(describe_leaf, leaves))
        if key not in self._programs:
            self._programs[key] = self._trace(batch)
        flat, steps = self._programs[key]
        jaxpr, consts = open_jaxpr(flat)
        pairs = [*map(Pair, consts, consts), *self._leaves, *(Pair(a, a) for a in _arrays(batch))]
        return Run(steps, dict(zip([*jaxpr.constvars, *jaxpr.invars], pairs, strict=True)))

    def _trace(self, batch: Batch) -> tuple[Any, list[Step]]:
        arguments = self._params, *batch

        def forward(*traced: jax.Array) -> list[Any]:
            rest = iter(traced)
            given = jax.tree.map(lambda leaf: next(rest) if is_array(leaf) else leaf, arguments)
            given = jax.tree.map(
                lambda leaf: leaf.as_kernel() if _is_marked(leaf) else leaf,
                given,
                is_leaf=_is_marked,
            )
            return _arrays(accelerate(self._fn)(*given))

        arrays = _arrays(arguments)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the packed leaf")  # These are floats as yet.
                nested = jax.make_jaxpr(forward)(*arrays)
        except Exception as error:
            shapes = ", ".join(str(jax.typeof(array)) for array in _arrays(batch)) or "no arrays"
            error.add_note(f"Calibration was tracing the model, for a batch of {shapes}.")
            raise
        flat = jax.make_jaxpr(lambda *args: Inliner().run(nested, args))(*arrays)
        jaxpr, _ = open_jaxpr(flat)
        marks = filter(_is_marked, jax.tree.leaves(self._params, _is_marked))
        sizes = {id(mark.numbers): mark.numbers.size for mark in marks}
        inputs = zip(jaxpr.invars, map(id, arrays), strict=True)
        uses = count_uses(jaxpr, {var: key for var, key in inputs if key in sizes})
        self.reused |= {key for key, count in uses.items() if count > sizes[key]}
        return flat, cut_into_steps(jaxpr, self._compiler)


def _is_marked(node: Any) -> bool:
    return isinstance(node, Marked)


def _arrays(tree: Any) -> list[Any]:
    return list(filter(is_array, jax.tree.leaves(tree)))
