"""Tells the user where a packed weight is rebuilt in float."""

import collections
import warnings
from collections.abc import Iterable

from jax.extend import source_info_util

from jaxq._src.accelerate.program import Kind, Use


def describe_float_use(use: Use) -> str:
    return f"{use.operation}, because {use.obstacle}" if use.obstacle else use.operation


def warn_of_floats(uses: Iterable[Use]) -> None:
    """One warning for each leaf."""
    places: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for use in uses:
        if use.kind is Kind.FLOAT:
            line = use.source and source_info_util.summarize(use.source)
            for name in use.view.names:
                places[name].setdefault(describe_float_use(use), f", at {line}" if line else "")
    for name, operations in places.items():
        listed = "; and for ".join(operation + line for operation, line in operations.items())
        warnings.warn(
            f"the packed leaf {name!r} is dequantized on every call, which is slow, for {listed}. "
            f"To keep it in float, give pack rules={{{name!r}: None}}",
            stacklevel=3,
        )
