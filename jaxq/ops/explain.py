"""Tells a user which kernel a matmul takes."""

import jax
from jax.typing import ArrayLike

from jaxq.array import QArray
from jaxq.ops import native
from jaxq.ops.matmul import matmul
from jaxq.ops.plan import plan_matmul


def explain(x: ArrayLike | jax.ShapeDtypeStruct, qw: QArray) -> str:
    """Says which kernel `matmul(x, qw)` takes, and why. Nothing is run.

    The answer is for the device that holds the arguments, or else for the default device.
    """
    out = jax.eval_shape(matmul, x, qw)
    tokens = out.size // (qw.channel_scales.size or 1)
    platform = _platform(x, qw.codes)
    plan = plan_matmul(platform, tokens, out.dtype, qw)
    return f"{plan.kernel} on {platform}, for M={tokens} and {qw!r}: {plan.reason}"


def _platform(*arguments: object) -> str:
    placed = [
        next(iter(argument.devices()))
        for argument in arguments
        if isinstance(argument, jax.Array)
        and not isinstance(argument, jax.core.Tracer)
        and argument.committed
    ]
    device = placed[0] if placed else jax.config.jax_default_device or jax.local_devices()[0]
    if isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return "cuda" if device in native.cuda_devices() else str(device.platform)
