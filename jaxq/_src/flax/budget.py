"""`bits` for a model's layers, where there is no data to run it on."""

from collections.abc import Mapping

from jaxq._src.accelerate.plan import AnyLayer, Keep, Pack
from jaxq._src.calibrate.choosing import as_item
from jaxq._src.quantize.budget import choose_within, fused_by_name, print_rules
from jaxq._src.quantize.rules import Policy, Scheme


def choose_by_weights(
    bits: float, policy: Policy, plan: Mapping[AnyLayer, Pack | Keep]
) -> dict[AnyLayer, Scheme]:
    tables = {layer.tie for layer in plan if layer.is_embedding}
    steps = {
        layer: step
        for layer, step in plan.items()
        if isinstance(step, Pack) and layer.tie not in tables
    }
    # Layers that share a kernel and a plan count once.
    keys = {layer: (layer.tie, step) for layer, step in steps.items()}
    items = {keys[layer]: as_item(layer.name, layer.kernel, step) for layer, step in steps.items()}
    groups = fused_by_name({layer: layer.name for layer in steps})
    found = choose_within(bits, policy, items, [[keys[layer] for layer in g] for g in groups])
    return {layer: found[key] for layer, key in keys.items() if key in found}


def adopt(
    chosen: Mapping[AnyLayer, Scheme], policy: Policy, plan: Mapping[AnyLayer, Pack | Keep]
) -> dict[AnyLayer, Pack | Keep]:
    """The plan with the chosen schemes, which are printed."""
    print_rules(policy, {layer.paths[0]: scheme for layer, scheme in chosen.items()})
    return {
        layer: Pack(step.folding, chosen.get(layer, step.scheme))
        if isinstance(step, Pack)
        else step
        for layer, step in plan.items()
    }
