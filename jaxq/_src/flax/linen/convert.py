"""`quantize_model`: a Linen model and its variables, with packed kernels."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import linen as nn

from jaxq._src.accelerate.kernels import PackedKernel, TrainableKernel
from jaxq._src.accelerate.packing import Destination, check_destination, place
from jaxq._src.accelerate.plan import Pack, plan_layers
from jaxq._src.accelerate.summary import print_report, warn_of_low_bits, warn_of_surprises
from jaxq._src.flax.budget import adopt, choose_by_weights
from jaxq._src.flax.linen.boxes import (
    convert_parameter,
    find_parameter_sharding,
    is_parameter,
    unbox,
)
from jaxq._src.flax.linen.calls import with_quantized_layers
from jaxq._src.flax.linen.serialization import register_kernels
from jaxq._src.flax.linen.survey import find_sites
from jaxq._src.quantize.budget import check_bits
from jaxq._src.quantize.rules import Policy, Rule, Scheme

Model = TypeVar("Model", bound=nn.Module)

_KIND_NAMES = "Dense, DenseGeneral, Einsum or Embed layer"


def quantize_model(
    model: Model,
    variables: Mapping[str, Any],
    format: str,
    *inputs: Any,
    apply_kwargs: Mapping[str, Any] | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    rotate: bool = False,
    rules: Mapping[str, Rule] | None = None,
    embeddings: Rule = "int8",
    bits: float | None = None,
    trainable: bool = False,
    device: Destination = None,
    verbose: bool = False,
) -> tuple[Model, Any]:
    """A model and variables whose Dense, DenseGeneral, Einsum and Embed layers are quantized.

    Call the result as the original: `small.apply(small_variables, ...)`. The arguments that are
    not listed are those of `jaxq.nnx.quantize_model`; a layer's path is its keys in the params.

    Args:
        model: an unbound Linen module.
        variables: what `model.apply` takes, with a "params" collection. They may be abstract.
        inputs: sample arguments of the model. It is traced on their shapes to find its layers, and
            those that this call does not reach stay in float.
        apply_kwargs: the other arguments of that `model.apply`, such as `method` or `train`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Linen module, got {type(model).__name__}")
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise TypeError(
            "variables must be what model.init gives; for bare params, pass {'params': params}"
        )
    default = Scheme.create(format, group_size, symmetric, activations, rotate)
    policy = Policy(default, rules, embeddings)
    check_destination(device)
    check_bits(bits, default)
    result = with_quantized_layers(model)
    try:
        sites, bare = find_sites(result, variables, inputs, apply_kwargs or {})
    except TypeError as error:
        error.add_note("quantize_model traces the model on the sample inputs that follow `format`")
        raise
    plan = plan_layers(sites, policy, _KIND_NAMES)
    warn_of_surprises(plan, _KIND_NAMES, bare)
    if bits is not None:
        plan = adopt(choose_by_weights(bits, policy, plan), policy, plan)
    converted = {
        site: convert_parameter(site.parameter, step, trainable, site.description, device)
        for site, step in plan.items()
        if isinstance(step, Pack)
    }
    packed = {} if trainable else {site: unbox(new) for site, new in converted.items()}
    warn_of_low_bits((site.name, site.kernel, kernel) for site, kernel in packed.items())
    if verbose:
        others = _replace(variables, {site.keys: None for site in sites})["params"]
        print_report(plan, packed, others)
    variables = _replace(variables, {site.keys: new for site, new in converted.items()})
    if device is not None:
        placed = {id(converted[site]) for site in packed}
        variables = jax.tree.map(
            lambda p: p if id(p) in placed else _move(p, device), variables, is_leaf=is_parameter
        )
    return result, variables


def pack_variables(variables: Any) -> Any:
    """A copy whose trainable kernels are packed, each in the format that it trained in.

    The model that trained gives the same outputs with them, from the kernels of `jaxq.matmul`.
    """

    def pack(keys: Any, parameter: Any) -> Any:
        if not isinstance(kernel := unbox(parameter), TrainableKernel):
            return parameter
        name = repr(jax.tree_util.keystr(keys, simple=True, separator="/"))
        return convert_parameter(parameter, Pack(kernel.folding, kernel.scheme), False, name)

    parameters = jax.tree.leaves(variables, is_parameter)
    if not any(isinstance(unbox(parameter), TrainableKernel) for parameter in parameters):
        raise ValueError(
            "the variables have no trainable quantized kernel; make some with quantize_model's or "
            "a layer's trainable=True"
        )
    return jax.tree.map_with_path(pack, variables, is_leaf=is_parameter)


def _replace(variables: Any, parameters: dict[tuple[str, ...], Any]) -> Any:
    def choose(path: Any, old: Any) -> Any:
        collection, *keys = (getattr(key, "key", "") for key in path)
        return parameters.get(tuple(keys), old) if collection == "params" else old

    return jax.tree.map_with_path(choose, variables, is_leaf=is_parameter)


def _move(parameter: Any, device: Destination) -> Any:
    kernel, sharding = unbox(parameter), find_parameter_sharding(parameter, device)
    if isinstance(kernel, PackedKernel):
        moved = place(kernel, sharding, "a packed kernel")
        return moved if parameter is kernel else parameter.replace_boxed(moved)
    return jax.tree.map(
        lambda a: jax.device_put(a, sharding) if isinstance(a, jax.Array | np.ndarray) else a,
        parameter,
    )


register_kernels()
