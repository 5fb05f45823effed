"""The table that `quantize_model` prints."""

import math
from typing import Any

import jax
from flax import nnx
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from jaxq.nnx.plan import Keep, Pack
from jaxq.nnx.survey import Site
from jaxq.nnx.weights import Packed, rounding_error


def print_report(model: Any, plan: dict[Site, Pack | Keep], originals: dict[Site, Any]) -> None:
    """`model` is the converted model, and `originals` holds the weights that its layers had."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("layer", "shape", "format"):
        table.add_column(heading, overflow="fold")
    for heading in ("before", "after", "error"):
        table.add_column(heading, justify="right", no_wrap=True)

    first_user: dict[int, Site] = {}
    for site, step in plan.items():
        shape = "x".join(map(str, getattr(site.weights, "shape", ())))
        owner = first_user.setdefault(id(site.weights), site)
        if owner is not site:
            cells = [f"shared with {owner.name}"]
        else:
            sizes = [decimal(_count_bytes(w)) for w in (originals[site], site.weights)]
            if isinstance(step, Pack):
                cells = [str(step.scheme), *sizes, _describe_error(originals[site], site.weights)]
            else:
                cells = [step.reason if site.is_packed else f"float: {step.reason}", *sizes]
        table.add_row(*map(Text, (site.name, shape, *cells)))  # Text, since names are not markup.

    others = [
        node
        for _, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, nnx.Param | Packed) and id(node) not in first_user
    ]
    table.add_row("other parameters", "", "", *[decimal(_count_bytes(*others))] * 2)
    table.add_section()
    before = _count_bytes(*originals.values(), *others)
    after = _count_bytes(*(site.weights for site in plan), *others)
    table.add_row("total", "", "", decimal(before), decimal(after))
    Console().print(table)


def _count_bytes(*variables: Any) -> int:
    distinct = {id(variable): variable for variable in variables}
    leaves = jax.tree.leaves(list(distinct.values()))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def _describe_error(original: nnx.Variable[Any], packed: Packed) -> str:
    error = rounding_error(original, packed)
    return "" if error is None else f"{error:.2%}"
