"""Presents an NNX model to calibration as a function of its arrays."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
from flax import nnx

from jaxq._src.accelerate.inputs import Inputs
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.packing import pack_kernel_quietly
from jaxq._src.accelerate.plan import Keep, Pack
from jaxq._src.accelerate.survey import Survey
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.effort import Effort
from jaxq._src.calibrate.leaves import Target, calibrate_leaves
from jaxq._src.calibrate.tracing import Batch
from jaxq._src.flax.nnx.survey import Site, find_sites
from jaxq._src.quantize.rules import Policy, Scheme


class ModelFunction:
    """The float model, for the layers that a plan packs. Its keys are `(site.tie, step)`."""

    def __init__(
        self, model: Any, plan: Mapping[Site, Pack | Keep], batches: list[Batch], effort: Effort
    ) -> None:
        if not callable(model):
            raise TypeError(
                f"calibration calls the model, but {type(model).__name__} has no __call__; wrap it "
                "in a module whose __call__ runs it"
            )
        self._steps = {site: step for site, step in plan.items() if isinstance(step, Pack)}
        self._batches, self._effort = batches, effort
        self._graph, state = nnx.split(_with_places(model, self._steps), graph=True)
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(state)
        self._targets: dict[Hashable, Target] = {}
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, _Place):
                site, step = leaf.site, self._steps[leaf.site]
                self._leaves[index] = site.kernel
                self._targets[site.tie, step] = Target(
                    site.name, site.description, step, site.is_embedding, [index]
                )

    def choose(self, policy: Policy) -> dict[Site, Scheme]:
        budget, shared = self._effort.budget(policy, is_calibrated=True), self._inputs().shared
        found = budget.choose(self._function, self._leaves, self._targets, shared, self._batches)
        return {
            site: found[key]
            for site, step in self._steps.items()
            if (key := (site.tie, step)) in found
        }

    def calibrate(self) -> tuple[dict[Hashable, QArray], dict[int, jax.Array]]:
        """The layers' weights, but for those left to rounding; and tuned gains, by the old's id."""
        effort, batches, targets = self._effort, self._batches, self._targets
        ready = calibrate_leaves(
            self._function, self._leaves, targets, effort.to_fit(batches), effort.resume
        )
        if not effort.tune:
            return ready, {}
        packed = list(self._leaves)
        for key, (_, name, step, _, (index,)) in targets.items():
            if key in ready:
                packed[index] = PackedKernel(
                    ready[key], step.folding, packed[index].dtype, step.scheme.activations
                )
            else:
                packed[index] = pack_kernel_quietly(packed[index], step.folding, step.scheme, name)
        places = {key: targets[key].indices[0] for key in ready if not targets[key].is_table}
        inputs = self._inputs()
        tuned = effort.tune_leaves(
            self._function, self._leaves, packed, [*places.values()], inputs, batches
        )
        gains = {id(self._leaves[gain.leaf]): tuned[gain.leaf] for gain in inputs.gains.values()}
        return ready | {key: tuned[index].matrix for key, index in places.items()}, gains

    def _inputs(self) -> Inputs:
        return Survey(self._function, self._leaves, self._batches[0]).find_inputs()

    def _function(self, leaves: list[Any], *batch: Any) -> Any:
        return nnx.merge(self._graph, self._structure.unflatten(leaves))(*batch)


class _Place:
    def __init__(self, site: Site) -> None:
        self.site = site


def _with_places(model: Any, steps: Mapping[Site, Pack]) -> Any:
    """A copy with float layers, whose kernels' values say which they are."""
    model = nnx.clone(model, graph=True)
    layers = {site.paths[0]: site.layer for site in find_sites(model)}
    # Layers that share a kernel but not a plan get a Variable each.
    variables: dict[Hashable, nnx.Variable[Any]] = {}
    for site, step in steps.items():
        key, layer = (site.tie, step), layers[site.paths[0]]
        if key not in variables:
            variables[key] = nnx.clone(site.weights, graph=True)
            variables[key].set_raw_value(_Place(site))
        setattr(layer, site.attribute, variables[key])
        object.__setattr__(layer, "__class__", _float_class(layer.__class__, site.kind))
    return model


@functools.cache
def _float_class(cls: type, kind: type) -> type:
    """With Flax's own methods, since those of a trainable layer would round its kernel."""
    names = [name for name in ("__call__", "attend") if hasattr(kind, name)]
    if all(getattr(cls, name) is getattr(kind, name) for name in names):
        return cls
    metaclass: Any = type(cls)
    plain: type = metaclass(cls.__name__, (cls,), {name: getattr(kind, name) for name in names})
    return plain
