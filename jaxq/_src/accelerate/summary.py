"""What `quantize_model` tells the user: warnings, and the table."""

import math
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxq._src.accelerate.foldings import is_tiny
from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.leaves import is_float_array
from jaxq._src.accelerate.packing import rounding_error
from jaxq._src.accelerate.plan import AnyLayer, Keep, Pack
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.rounding import compare_with_ternary

# Rounding ordinary weights to 2 bits costs 30% or more. 16-bit floats cost well under 1%.
_ON_THE_GRID = 0.02


def warn_of_surprises(
    plan: Mapping[AnyLayer, Pack | Keep], kinds: str, others: Mapping[str, Any]
) -> None:
    """One warning. `others` are the parameters outside the layers, less convolutions."""
    parts = [] if plan else [f"the model has no {kinds} to quantize."]
    kept = {
        layer: step.reason
        for layer, step in plan.items()
        if isinstance(step, Keep) and step.unexpected
    }
    if kept:
        listed = list_some([f"{layer.name} ({reason})" for layer, reason in kept.items()])
        parts.append(
            f"quantize_model left these layers as they were: {listed}. "
            "Skip them with rules={path: None} to silence this warning."
        )
    left = {**others, **{layer.name: layer.kernel for layer in kept}}
    sizes = {name: leaf.size for name, leaf in left.items() if _is_float_matrix(leaf)}
    kernels = {layer.tie: layer.kernel for layer in plan}
    total = sum(math.prod(getattr(kernel, "shape", ())) for kernel in kernels.values())
    total += sum(size for name, size in sizes.items() if name in others)
    if 10 * sum(sizes.values()) > total:
        parts.append(
            f"{min(sum(sizes.values()) / total, 1):.0%} of the weights in the model's matrices "
            "stay in float, outside the layers that quantize_model knows: "
            f"{list_some(sorted(sizes, key=lambda name: -sizes[name]))}. jaxq.pack and "
            "jaxq.accelerate take the float model with any layers."
        )
    if parts:
        warnings.warn(" ".join(parts), stacklevel=3)


def list_some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _is_float_matrix(leaf: Any) -> bool:
    """Whether its first axes and its last could be the sides of one that is worth packing."""
    cuts = range(1, leaf.ndim) if is_float_array(leaf) else ()
    return any(not is_tiny(Folding(leaf.shape, tuple(range(cut)))) for cut in cuts)


def warn_of_low_bits(rounded: Iterable[tuple[str, Any, PackedKernel]]) -> None:
    """One warning for the whole model, from each layer's name, float kernel and packed kernel."""
    errors, sizes = {}, {}
    for name, original, packed in rounded:
        if packed.matrix.codec.is_coarse:
            if (error := rounding_error(original, packed) or 0) > _ON_THE_GRID:
                errors[name] = error
            if comparison := compare_with_ternary(packed.matrix):
                sizes[name] = comparison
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


def print_report(
    plan: Mapping[AnyLayer, Pack | Keep], packed: Mapping[AnyLayer, PackedKernel], others: Any
) -> None:
    """For layers that still hold their old kernels. `others` is a tree of the other parameters."""
    from rich import box  # rich comes with the flax extra, which quantize_tree does not need.
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("layer", "shape", "format"):
        table.add_column(heading, overflow="fold")
    for heading in ("before", "after", "error"):
        table.add_column(heading, justify="right", no_wrap=True)

    first_user: dict[Hashable, AnyLayer] = {}
    for layer, step in plan.items():
        shape = "x".join(map(str, getattr(layer.kernel, "shape", ())))
        owner = first_user.setdefault((layer.tie, step if layer in packed else None), layer)
        if owner is not layer:
            cells = [f"shared with {owner.name}"]
        else:
            kernels = layer.kernel, packed.get(layer, layer.kernel)
            sizes = [decimal(_count_bytes(kernel)) for kernel in kernels]
            if isinstance(step, Keep):
                cells = [step.reason if layer.is_packed else f"float: {step.reason}", *sizes]
            elif layer not in packed:
                cells = [f"trains as {step.scheme}", *sizes]
            else:
                error = rounding_error(layer.kernel, packed[layer])
                cells = [str(step.scheme), *sizes, "" if error is None else f"{error:.2%}"]
        table.add_row(*map(Text, (layer.name, shape, *cells)))  # Text, since names are not markup.

    table.add_row("other parameters", "", "", *[decimal(_count_bytes(others))] * 2)
    table.add_section()
    before = list({layer.tie: layer.kernel for layer in plan}.values())
    after = [packed.get(layer, layer.kernel) for layer in first_user.values()]
    table.add_row("total", "", "", *(decimal(_count_bytes((k, others))) for k in (before, after)))
    Console().print(table)


def _count_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
