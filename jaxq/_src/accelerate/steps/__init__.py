"""A rule for each primitive that can take a packed weight. Any other gets the float array."""

from jaxq._src.accelerate.steps import (
    arranging,
    control,
    derivatives,
    look_ups,
    manual,
    products,
)
from jaxq._src.accelerate.walk import Walker

_MODULES = (arranging, control, derivatives, look_ups, manual, products)

WALKER = Walker(
    rules={name: rule for module in _MODULES for name, rule in module.RULES.items()},
    passes=[products.share_products],
)
