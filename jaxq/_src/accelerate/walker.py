"""The walk, with all its rules and passes."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import Var

from jaxq._src.accelerate.fusion.fuse import fuse
from jaxq._src.accelerate.fusion.inlining import inline_small_calls
from jaxq._src.accelerate.program import Step
from jaxq._src.accelerate.steps import arranging, control, derivatives, look_ups, manual, products
from jaxq._src.accelerate.walk import Walker

_MODULES = (arranging, control, derivatives, look_ups, manual, products)


def _improve(steps: list[Step], outputs: Sequence[Any], constants: Mapping[Var, Any]) -> list[Step]:
    steps = fuse(steps, outputs, constants)
    products.share_products(steps)
    return steps


WALKER = Walker(
    rules={name: rule for module in _MODULES for name, rule in module.RULES.items()},
    transparent={*control.RULES, "shard_map"},
    prepare=inline_small_calls,
    improve=_improve,
)
