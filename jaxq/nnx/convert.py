"""`quantize_model`: a copy of a model whose layers hold packed weights."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from flax import nnx

from jaxq.nnx.install import install
from jaxq.nnx.plan import Keep, Pack, plan_layers
from jaxq.nnx.report import print_report
from jaxq.nnx.survey import Site, find_sites
from jaxq.nnx.weights import Packed, PackedKernel, pack_kernel_quietly, rounding_error
from jaxq.quantization import compare_with_ternary
from jaxq.rules import Rule, Scheme, check_rules, parse_rule

Model = TypeVar("Model")

# Rounding ordinary weights to 2 bits costs 30% or more. 16-bit floats cost well under 1%.
_ON_THE_GRID = 0.02


def quantize_model(
    model: Model,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    rules: Mapping[str, Rule] | None = None,
    embeddings: Rule = "int8",
    calibration: Iterable[Any] | None = None,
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
        rules: maps glob patterns over paths, such as "layers/0/down", to a format, to None for
            float, or to a dict with any of "format", "group_size", "symmetric" and "activations".
            The first match wins. A pattern that matches no layer is an error.
        embeddings: the rule for the Embed layers that `rules` does not match.
        verbose: print a table of the layers, with their formats, sizes and errors.
    """
    default = Scheme.create(format, group_size, symmetric, activations)
    rules = {} if rules is None else rules
    check_rules(rules, default)
    embedding_scheme = parse_rule(embeddings, default.weights_only, "embeddings")
    original, (model, sites) = model, _clone(model)
    plan = plan_layers(sites, rules, default, embedding_scheme)
    _warn_of_surprises(plan)
    originals = {site: site.weights for site in plan}
    packed: dict[tuple[int, Pack], Packed] = {}
    if calibration is not None:
        from jaxq.calibrate.model import calibrate_model

        steps = {site: step for site, step in plan.items() if isinstance(step, Pack)}
        ready = calibrate_model(original, {s.paths[0]: p for s, p in steps.items()}, calibration)
        for site, todo in steps.items():
            if (qw := ready.get(site.paths[0])) is not None:
                value = PackedKernel(qw, todo.folding, site.weights.dtype, todo.scheme.activations)
                packed.setdefault((id(site.weights), todo), Packed(value))
    for site, step in plan.items():
        if isinstance(step, Pack):
            key = id(originals[site]), step
            if key not in packed:
                name = f"the {site.attribute} of layer {site.name!r}"
                kernel = site.weights.get_value()
                packed[key] = pack_kernel_quietly(kernel, step.folding, step.scheme, name)
            install(site, packed[key])
    _warn_of_low_bits({site: originals[site] for site in plan if isinstance(plan[site], Pack)})
    if verbose:
        print_report(model, plan, originals)
    return model


def _clone(model: Model) -> tuple[Model, list[Site]]:
    """New modules and Variables around the same arrays, and the layers among them."""
    originals = {id(site.layer) for site in find_sites(model)}
    if not originals and not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, got {type(model).__name__}; for arrays use jaxq.quantize"
        )
    model = nnx.clone(model, graph=True)
    sites = find_sites(model)
    for site in sites:
        if id(site.layer) in originals:
            raise ValueError(
                f"layer {site.name!r} is in a static attribute, which Flax does not copy; "
                "hold it in an nnx.List or nnx.Dict, or wrap the attribute in nnx.data"
            )
    return model, sites


def _warn_of_surprises(plan: dict[Site, Pack | Keep]) -> None:
    if not plan:
        message = "the model has no Linear, LinearGeneral, Einsum or Embed layer to quantize"
        warnings.warn(message, stacklevel=3)
    kept = [
        f"{site.name} ({step.reason})"
        for site, step in plan.items()
        if isinstance(step, Keep) and step.unexpected
    ]
    if kept:
        more = f" and {len(kept) - 5} more" if len(kept) > 5 else ""
        warnings.warn(
            f"quantize_model left these layers as they were: {', '.join(kept[:5])}{more}. "
            "Skip them with rules={path: None} to silence this warning.",
            stacklevel=3,
        )


def _warn_of_low_bits(originals: dict[Site, Any]) -> None:
    """One warning for the whole model. `originals` holds the weights that packed layers had."""
    errors, sizes = {}, {}
    for site, original in originals.items():
        qw = site.weights.get_value().matrix
        if qw.codec.is_coarse:
            if (error := rounding_error(original, site.weights) or 0) > _ON_THE_GRID:
                errors[site.name] = error
            if comparison := compare_with_ternary(qw):
                sizes[site.name] = comparison
    parts = []
    if errors:
        worst = max(errors, key=errors.__getitem__)
        parts.append(
            "Rounding an ordinary model to 2 bits or fewer ruins it: these formats are for models "
            f"trained or calibrated for them. The weights of {len(errors)} of the layers were not "
            f"on the format's grid, and those of {worst} changed by {errors[worst]:.0%}."
        )
    if sizes:
        name, comparison = next(iter(sizes.items()))
        parts.append(
            f"sub1 is no smaller than ternary for {len(sizes)} of the layers: {name} takes "
            f"{comparison}."
        )
    if parts:
        warnings.warn(" ".join(parts), stacklevel=3)
