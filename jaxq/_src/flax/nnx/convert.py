"""`quantize_model`: a copy of a model whose layers hold packed weights."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.packing import Destination, check_destination, pack_kernel_quietly, place
from jaxq._src.accelerate.plan import Pack, plan_layers
from jaxq._src.accelerate.summary import print_report, warn_of_low_bits, warn_of_surprises
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.effort import Effort
from jaxq._src.calibrate.journal import Folder
from jaxq._src.flax.budget import adopt, choose_by_weights
from jaxq._src.flax.nnx.calibration import ModelFunction
from jaxq._src.flax.nnx.install import install, make_trainable
from jaxq._src.flax.nnx.layers import find_rounding
from jaxq._src.flax.nnx.survey import KINDS, Site, clone_with_sites, find_bare_parameters
from jaxq._src.flax.nnx.weights import Packed, find_variable_sharding, in_place_of
from jaxq._src.quantize.rules import Policy, Rule, Scheme

Model = TypeVar("Model")

_KIND_NAMES = "Linear, LinearGeneral, Einsum or Embed layer"


def quantize_model(
    model: Model,
    format: str = "int4",
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    rotate: bool = False,
    rules: Mapping[str, Rule] | None = None,
    embeddings: Rule = "int8",
    calibration: Iterable[Any] | None = None,
    bits: float | None = None,
    tune: bool | int = False,
    loss: str = "kl",
    resume: Folder | None = None,
    trainable: bool = False,
    device: Destination = None,
    verbose: bool = False,
) -> Model:
    """A copy of `model` whose Linear, LinearGeneral, Einsum and Embed layers are quantized.

    That includes the projections of `nnx.MultiHeadAttention`. The original is untouched.

    Args:
        model: an NNX module, which may be abstract.
        format: as in `jaxq.quantize`. "int2", "ternary" and "sub1" ruin an ordinary model, and
            warn unless its weights are on their grid already. "sub1" needs concrete weights.
        group_size: as in `jaxq.quantize`, for the layers that end up in `format`. Layers in
            another format take that format's default, unless their rule says otherwise.
        symmetric: likewise.
        activations: as in `jaxq.matmul`, for the layers of every format, unless their rule says
            otherwise. An embedding's tied head takes them only from its own rule.
        rotate: as in `jaxq.pack`.
        rules: maps glob patterns over paths, such as "layers/0/down", to a format, to None for
            float, or to a dict with any of the five options above as its keys.
            The first match wins. A pattern that matches no layer is an error.
        embeddings: the rule for the Embed layers that `rules` does not match.
        calibration: batches of sample data, each the model's input or a tuple of its inputs.
            The weights are then chosen to keep the layers' outputs on them.
        bits: as in `jaxq.pack`, and so are `tune`, `loss` and `resume`. Without `calibration`,
            only the weights tell what each layer needs.
        trainable: keep the float weights as Params, and round them on every call, with a
            straight-through gradient. `pack_model` packs them after training.
        device: a device for the whole result, or a mesh to shard it over by Flax's annotations.
            By default each kernel's result is where the kernel is, and NumPy's goes to the
            default device.
        verbose: print a table of the layers, with their formats, sizes and errors.
    """
    default = Scheme.create(format, group_size, symmetric, activations, rotate)
    policy = Policy(default, rules, embeddings)
    check_destination(device)
    effort = Effort(bits, tune, loss, resume)
    batches = effort.check(default, calibration, trainable)
    result, sites = clone_with_sites(model, KINDS)
    plan = plan_layers(sites, policy, _KIND_NAMES)
    warn_of_surprises(plan, _KIND_NAMES, find_bare_parameters(result))
    if bits is not None and batches:
        plan = adopt(ModelFunction(model, plan, batches, effort).choose(policy), policy, plan)
    elif bits is not None:
        plan = adopt(choose_by_weights(bits, policy, plan), policy, plan)
    steps = {site: step for site, step in plan.items() if isinstance(step, Pack)}
    ready, gains = ModelFunction(model, plan, batches, effort).calibrate() if batches else ({}, {})
    for variable in _variables(result) if gains else ():
        if id(value := variable.get_raw_value()) in gains:
            variable.set_raw_value(gains[id(value)])
    packed = {} if trainable else _pack(steps, ready, device)
    kernels = {site: variable.get_value() for site, variable in packed.items()}
    warn_of_low_bits(
        (site.name, site.kernel, kernel)
        for site, kernel in kernels.items()
        if (site.tie, steps[site]) not in ready
    )
    if verbose:
        ties = {site.tie for site in sites}
        others = [v for v in _variables(result) if isinstance(v, nnx.Param | Packed)]
        print_report(plan, kernels, [variable for variable in others if id(variable) not in ties])
    for site, step in steps.items():
        if trainable:
            make_trainable(site, step)
        else:
            install(site, packed[site])
    if device is not None:
        placed = set(map(id, packed.values()))
        for variable in _variables(result):
            if id(variable) not in placed:
                _move(variable, device)
    return result


def pack_model(model: Model) -> Model:
    """A copy of `model` whose trainable layers are packed, each in the format that it trained in.

    It gives the same outputs, from the kernels of `jaxq.matmul`.
    """
    result, sites = clone_with_sites(model)
    steps = {site: step for site in sites if (step := find_rounding(site.layer)) is not None}
    if not steps:
        raise ValueError(
            "the model has no trainable quantized layer; make some with quantize_model's or a "
            "layer's trainable=True"
        )
    for site, variable in _pack(steps, {}, None).items():
        install(site, variable)
    return result


def _pack(
    steps: dict[Site, Pack], ready: dict[Hashable, QArray], device: Destination
) -> dict[Site, Packed]:
    """Layers that share a kernel and a plan get one Variable."""
    variables: dict[tuple[Hashable, Pack], Packed] = {}
    for site, step in steps.items():
        if (key := (site.tie, step)) in variables:
            continue
        folding, scheme, name = step.folding, step.scheme, site.description
        sharding = find_variable_sharding(site.weights, device)
        if key in ready:
            kernel = PackedKernel(ready[key], folding, site.kernel.dtype, scheme.activations)
            kernel = place(kernel, sharding, name)
        else:
            kernel = pack_kernel_quietly(site.kernel, folding, scheme, name, sharding)
        variables[key] = in_place_of(site.weights, kernel)
    return {site: variables[site.tie, step] for site, step in steps.items()}


def _move(variable: nnx.Variable[Any], device: Destination) -> None:
    value, sharding = variable.get_value(), find_variable_sharding(variable, device)
    if isinstance(value, PackedKernel):
        variable.set_value(place(value, sharding, "a packed kernel"))
    elif isinstance(value, jax.Array | np.ndarray):
        variable.set_value(jax.device_put(value, sharding))


def _variables(model: Any) -> list[nnx.Variable[Any]]:
    nodes = (node for _, node in nnx.iter_graph(model, graph=True))
    return list({id(node): node for node in nodes if isinstance(node, nnx.Variable)}.values())
