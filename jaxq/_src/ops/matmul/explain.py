"""Tells a user which kernel a matmul takes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import FLOAT
from jaxq._src.ops.matmul.api import matmul, resolve_activations
from jaxq._src.ops.matmul.plan import plan_matmul, rounds_in_jax
from jaxq._src.ops.override import forced_kernel
from jaxq._src.runtime import native


def explain(x: ArrayLike | jax.ShapeDtypeStruct, qw: QArray, activations: str | None = None) -> str:
    """Says which kernel `matmul` takes for these arguments, and why. Nothing is run.

    The answer is for the device that holds the arguments, or else for the default device.
    """
    out = jax.eval_shape(lambda x, qw: matmul(x, qw, activations=activations), x, qw)
    x_dtype, activations = resolve_activations(
        jax.eval_shape(jnp.asarray, x).dtype, qw, activations
    )
    tokens = out.size // (qw.channel_scales.size or 1)
    platform = platform_of(x, qw.codes)
    call = f"M={tokens}{'' if activations == FLOAT else f' in {activations}'} and {qw!r}"
    detour = ""
    if rounds_in_jax(platform, qw, activations, forced_kernel()):
        detour = (
            f"; no kernel multiplies these weights by {activations}, so plain JAX turns x into "
            "the float32 values of its codes, which is slower than float activations"
        )
        x_dtype, activations = np.dtype(np.float32), FLOAT
    card = _card_of(x, qw.codes) if platform == "cuda" else None
    plan = plan_matmul(platform, tokens, x_dtype, qw, activations, forced_kernel(), card=card)
    return f"{plan.kernel} on {platform}, for {call}: {plan.reason}{detour}"


def platform_of(*arguments: object) -> str:
    device = _device_of(*arguments)
    return "cuda" if device in native.cuda_devices() else str(device.platform)


def _card_of(*arguments: object) -> native.Card | None:
    """None stands for the first GPU's."""
    if native.obstacle("cuda") or len(native.cuda_cards()) == 1:
        return None
    return native.cuda_card(_device_of(*arguments))


def _device_of(*arguments: object) -> jax.Device:
    placed = [
        next(iter(argument.devices()))
        for argument in arguments
        if isinstance(argument, jax.Array)
        and not isinstance(argument, jax.core.Tracer)
        and argument.committed
    ]
    device = placed[0] if placed else jax.config.jax_default_device or jax.local_devices()[0]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device
