"""The command's rules: reads them, chooses them for `--bits`, and prints them."""

import argparse
import functools
import glob
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxq._src.cli.quantize.plan import Plan
from jaxq._src.formats import FORMATS
from jaxq._src.io.errors import printable
from jaxq._src.io.source import Source
from jaxq._src.quantize.budget import Item, choose_within, fused_by_name
from jaxq._src.quantize.rotation import check_rotatable
from jaxq._src.quantize.rules import Policy, Rule, Scheme

FLOAT = "float"


def split_rule(text: str) -> tuple[str, Rule]:
    match = re.fullmatch(r"(.+)=(\w+)(?:/(-?\d+))?", text, re.DOTALL)
    if not match or match[2] not in (FORMATS if match[3] else (*FORMATS, FLOAT)):
        formats = ", ".join([*FORMATS, FLOAT])
        raise argparse.ArgumentTypeError(
            f"{text!r} is not PATTERN=FORMAT, with one of {formats}, and perhaps /GROUP_SIZE"
        )
    pattern, format, group_size = match.groups()
    if group_size is not None:
        return pattern, {"format": format, "group_size": int(group_size)}
    return pattern, None if format == FLOAT else format


def print_rule_options(policy: Policy, chosen: Mapping[str, Scheme]) -> None:
    """For a shell, after the user's own rules."""

    def spelled(rule: Rule) -> str:
        return (
            "{format}/{group_size}".format(**rule) if isinstance(rule, Mapping) else rule or FLOAT
        )

    rules = [f"{pattern}={spelled(rule)}" for pattern, rule in policy.rules.items()]
    rules += [f"{glob.escape(name)}={one.format}/{one.group_size}" for name, one in chosen.items()]
    print(
        " \\\n".join(f"--rule {shlex.quote(printable(rule, 1000))}" for rule in rules), end="\n\n"
    )


def choose_by_weights(bits: float, source: Source, policy: Policy, plan: Plan) -> None:
    """Puts the schemes that meet the budget into `plan`, for a checkpoint that cannot be run."""
    items = {}
    for name, scheme in plan.schemes.items():
        *stack, k, n = source.entries[name].shape
        shape = (*stack, n, k) if name in plan.transposed else (*stack, k, n)
        if scheme.rotate:
            check_rotatable(shape[-2], f"'{printable(name)}'")
        if name not in plan.tables:
            items[name] = Item(
                name, shape, scheme, functools.partial(_matrices, source, plan, name)
            )
    chosen = choose_within(bits, policy, items, fused_by_name({name: name for name in items}))
    print_rule_options(policy, chosen)
    plan.schemes |= chosen


def _matrices(source: Source, plan: Plan, name: str) -> Iterator[Any]:
    tensor = np.asarray(source.entries[name].load())
    tensor = tensor.mT if name in plan.transposed else tensor
    return (tensor[index] for index in np.ndindex(tensor.shape[:-2]))
