"""Low-rank adapters on frozen, packed layers."""

import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

from jaxq._src.accelerate.adapters import Adapter
from jaxq._src.accelerate.merging import merge_into
from jaxq._src.flax.nnx.adapters import Adaptable, attach_adapter, find_adapter, remove_adapter
from jaxq._src.flax.nnx.survey import Site, clone_with_sites
from jaxq._src.flax.nnx.weights import in_place_of
from jaxq._src.quantize.patterns import Patterns
from jaxq._src.quantize.rules import Rule

Model = TypeVar("Model")


def add_lora(
    model: Model,
    rank: int = 8,
    *,
    alpha: float | None = None,
    rslora: bool = False,
    layers: str | Sequence[str] | None = None,
    param_dtype: Dtype = jnp.float32,
    rngs: nnx.Rngs,
) -> Model:
    """A copy of `model` whose packed layers add `alpha / rank * x @ lora_a @ lora_b`.

    The adapters are `nnx.LoRAParam`s. `lora_b` starts at zero, so the outputs do not change yet.

    Args:
        model: an NNX module with quantized layers. The copy shares their packed arrays.
        rank: the inner size of each update.
        alpha: by default that which makes the factor one.
        rslora: divide alpha by the square root of `rank`, and not by `rank`.
        layers: glob patterns over paths, as in `quantize_model`'s rules. By default every packed
            layer but the embeddings.
        param_dtype: that of the adapters. They are multiplied in the input's dtype.
        rngs: draws `lora_a`.
    """
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a positive integer, got {rank!r}")
    if alpha is not None and not math.isfinite(alpha):
        raise ValueError(f"alpha must be a finite number, got {alpha!r}")
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, got {type(rngs).__name__}")
    result, sites = clone_with_sites(model)
    sites = [site for site in sites if site.is_packed and isinstance(site.layer, Adaptable)]
    if not sites:
        raise ValueError(
            "the model has no packed layer to adapt; call quantize_model first, or pack_model if "
            "its layers are trainable"
        )
    if layers is None:
        sites = [site for site in sites if not site.is_embedding]
    else:
        paths = [path for site in sites for path in site.paths]
        named = [layers] if isinstance(layers, str) else layers
        patterns = Patterns(named, paths, "packed layer", "layers[{!r}]")
        sites = [site for site in sites if patterns.first_match(site.paths) is not None]
    if not sites:
        raise ValueError(f"layers={layers!r} selects no layer; embeddings must be named in it")
    scale = 1.0 if alpha is None else alpha / (rank**0.5 if rslora else rank)
    for site in sites:
        if find_adapter(site.layer) is not None:
            raise ValueError(
                f"layer {site.name!r} has an adapter already; call merge_lora first, or leave it "
                "out with layers="
            )
        *stack, k, n = site.kernel.matrix.shape
        bound = k**-0.5
        a = jax.random.uniform(rngs.params(), (*stack, k, rank), param_dtype, -bound, bound)
        b = jnp.zeros((*stack, rank, n), param_dtype)
        attach_adapter(site.layer, Adapter(a, b, scale))
    return result


def merge_lora(model: Model, format: Rule = None) -> Model:
    """A copy of `model` without adapters, whose updates are rounded into the packed weights.

    An update that is much smaller than the format's step is kept on average, by rounding at random
    from a fixed seed. That adds noise, of which a finer format has less.

    Args:
        model: what `add_lora` gave, after training.
        format: the format of the merged layers, or a dict as in `quantize_model`'s rules. By
            default each keeps its own.
    """
    result, sites = clone_with_sites(model)
    sites = [site for site in sites if find_adapter(site.layer) is not None]
    if not sites:
        raise ValueError("the model has no adapter to merge; add_lora makes them")
    for index, site in enumerate(sites):
        _merge(site, format, jax.random.key(index))
        remove_adapter(site.layer)
    return result


def _merge(site: Site, format: Rule, key: jax.Array) -> None:
    kernel, adapter = site.kernel, find_adapter(site.layer)
    assert adapter is not None
    merged = merge_into(kernel, adapter, format, key, f"layer {site.name!r}")
    setattr(site.layer, site.attribute, in_place_of(site.weights, merged))
