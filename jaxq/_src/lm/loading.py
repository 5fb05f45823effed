"""`load`: from a model's name to its weights on the devices."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxq._src.accelerate.reporting import report
from jaxq._src.calibrate.journal import Folder
from jaxq._src.calibrate.tracing import read_batches
from jaxq._src.io.errors import PathLike
from jaxq._src.lm.fitting import FloatModel
from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.model.layout import Slot
from jaxq._src.lm.model.memory import first_device, needing_memory
from jaxq._src.lm.model.placement import (
    check_mesh,
    outside_the_callers_mesh,
    place_weight,
    weight_shards,
)
from jaxq._src.lm.recipe import PACKING_OPTIONS, Recipe
from jaxq._src.lm.samples import sample_chunks
from jaxq._src.lm.scoring import calibration_batches
from jaxq._src.lm.sources.checkpoint import Checkpoint, open_checkpoint
from jaxq._src.lm.sources.weights import (
    choose_schemes,
    estimate_bytes,
    join_experts,
    read_weights,
    stored_activations,
    with_int8_head,
)
from jaxq._src.ops.cached.cache import format_name
from jaxq._src.quantize.budget import print_rules
from jaxq._src.quantize.rules import Policy, Rule, Scheme

_DTYPES = [np.dtype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float32)]
_SAMPLE_IDS = jax.ShapeDtypeStruct((1, 1), jnp.int32)


@outside_the_callers_mesh()
def load(
    name: PathLike,
    format: str | None = "int4",
    dtype: DTypeLike | None = None,
    cache: DTypeLike | None = None,
    mesh: Mesh | int | None = None,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    rotate: bool = False,
    rules: Mapping[str, Rule] | None = None,
    embeddings: Rule = "int8",
    calibration: Any = None,
    sample: int = 0,
    bits: float | None = None,
    tune: bool | int = False,
    resume: Folder | None = None,
    verbose: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
) -> LanguageModel:
    """Opens a language model. A float one is quantized tensor by tensor, so it need not fit.

    Args:
        name: a name on the Hugging Face Hub, a folder or a GGUF file, as `jaxq.io.read` takes it.
        format: for a float checkpoint, which None leaves float. A quantized one runs as stored.
        dtype: of the activations and float weights; by default bfloat16, or float32 on a CPU.
        cache: the format of the `KVCache`; by default `dtype`.
        mesh: a mesh, or a number of devices. Its axes split the matrices, the experts and the
            caches' heads, except that one named "data" splits the rows of a batch.
        group_size: as in `jaxq.pack`, and so are `symmetric`, `rotate`, `embeddings` and `verbose`.
        activations: as in `jaxq.matmul`. They also apply to a quantized checkpoint's layers.
            "int8" includes a head that has groups, and gives int8 embeddings groups of 32.
        rules: as in `jaxq.pack`, over names such as "model.layers.0.mlp.down_proj.weight".
        calibration: sample text, a list of texts, or batches of token ids [batch, tokens]. With
            this, the float model must fit in the host's memory.
        sample: calibrate on this many chunks of 512 tokens that the model writes itself, besides
            any `calibration`.
        bits: as in `jaxq.pack`, and so are `tune` and `resume`. With `bits` or `tune`, the float
            model must fit on the device. Without samples, `bits` probes it with random tokens.
        revision: the branch, tag or commit of a name on the Hub.
        token: for a gated or private model on the Hub.
    """
    recipe = Recipe(
        format, group_size, symmetric, activations, rules, embeddings, calibration, bool(rotate)
    )
    recipe = dataclasses.replace(recipe, sample=sample, bits=bits, tune=tune, resume=resume)
    # Checked before a download that may take long.
    dataclasses.replace(recipe, activations=None).policy()
    mesh = check_mesh(mesh)
    dtype, cache = choose_types(dtype, cache, mesh)
    model = load_checkpoint(open_checkpoint(name, revision, token), recipe, dtype, cache, mesh)
    if verbose:
        print(report(model.apply, model.params, _SAMPLE_IDS))
    return model


def choose_types(
    dtype: DTypeLike | None, cache: DTypeLike | None, mesh: Mesh | None
) -> tuple[np.dtype, str]:
    if dtype is None:
        dtype = jnp.float32 if first_device(mesh).platform == "cpu" else jnp.bfloat16
    names = [known.name for known in _DTYPES]
    if dtype not in names if isinstance(dtype, str) else jnp.dtype(dtype) not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(names)}; got {dtype!r}")
    return jnp.dtype(dtype), format_name(jnp.dtype(dtype) if cache is None else cache)


def load_checkpoint(
    checkpoint: Checkpoint,
    recipe: Recipe,
    dtype: np.dtype,
    cache: str,
    mesh: Mesh | None = None,
    announce: Callable[[Policy, Mapping[str, Scheme]], None] = print_rules,
) -> LanguageModel:
    """`announce` gets the schemes that `bits` has chosen."""
    schemes: Mapping[str, Scheme] = {}
    activations: Mapping[str, str] = {}
    fitted = None
    if checkpoint.is_quantized:
        recipe.refuse(PACKING_OPTIONS, "the checkpoint is quantized already")
        activations = stored_activations(checkpoint, recipe.activations)
    elif (policy := recipe.policy()) is not None:
        schemes = choose_schemes(checkpoint, policy)
        if recipe.is_calibrated or recipe.bits is not None:
            batches = _batches(checkpoint, recipe, dtype, cache)
            floats = FloatModel(checkpoint, dtype, batches, recipe.effort)
            if recipe.bits is not None:
                announce(policy, chosen := floats.choose(policy, schemes))
                schemes = {**schemes, **chosen}
            fitted = floats.calibrated(schemes) if batches else None
            del floats

    device, nbytes = first_device(mesh), estimate_bytes(checkpoint, schemes, dtype)
    weights: Iterable[tuple[Slot, Any]] = fitted or read_weights(
        checkpoint, schemes, activations, dtype
    )
    if recipe.activations == "int8" and checkpoint.is_quantized:
        weights = with_int8_head(checkpoint.config, weights)
    cure = "choose a smaller model or format, or a mesh of more devices"
    with needing_memory(nbytes / weight_shards(mesh), device, "the weights", cure):
        joined = join_experts(checkpoint.config, weights)
        params = {slot.name: place_weight(slot, weight, mesh) for slot, weight in joined}
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    return LanguageModel(config, checkpoint.fields, params, tokenizer, cache, mesh)


def _batches(
    checkpoint: Checkpoint, recipe: Recipe, dtype: np.dtype, cache: str
) -> list[np.ndarray]:
    batches = []
    if recipe.calibration is not None:
        batches = calibration_batches(recipe.calibration, checkpoint.config, checkpoint.tokenizer)
        read_batches(batches)  # Refuses an empty list.
    if recipe.sample:
        # In int8 it writes as the float model does, in less time and memory.
        batches += sample_chunks(
            load_checkpoint(checkpoint, Recipe("int8"), dtype, cache), recipe.sample
        )
    return batches
