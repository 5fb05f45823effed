"""Reads a checkpoint's weights one at a time, and packs those that are float."""

import collections
import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.packing import pack_kernel_quietly
from jaxq._src.array.codes import dequantize
from jaxq._src.array.joining import concatenate, stack
from jaxq._src.array.qarray import QArray
from jaxq._src.formats import get_format
from jaxq._src.formats.activations import check_activations
from jaxq._src.formats.layout import PER_CHANNEL, TILE_N, TileFormat
from jaxq._src.io.errors import printable
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.model.layout import Kind, Slot
from jaxq._src.lm.sources.checkpoint import Checkpoint
from jaxq._src.lm.sources.gains import find_gains
from jaxq._src.lm.sources.tensors import Stored, read
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.rules import Policy, Scheme, Weight

_PACKABLE = Kind.TABLE, Kind.ROUTER, Kind.MATRIX, Kind.EXPERTS
_THREADS, _BYTES_AHEAD = 3, 2**27


def choose_schemes(checkpoint: Checkpoint, policy: Policy) -> dict[str, Scheme]:
    """For the weights of a float checkpoint. A rule may use their names or those in the file."""
    weights = {}
    for slot, parts in checkpoint.tensors:
        if slot.kind in _PACKABLE:
            stays_float = slot.kind == Kind.ROUTER or min(slot.shape[-2:]) < TILE_N
            weights[slot.name] = Weight(
                [slot.name, *(part.name for part in parts)],
                is_embedding=slot.kind == Kind.TABLE,
                float_because="it is a router, or narrow" if stays_float else None,
            )
    choices = policy.choose(weights, "matrix of the model")
    return {name: scheme for name, (scheme, _) in choices.items() if scheme is not None}


def stored_activations(checkpoint: Checkpoint, asked: str | None) -> Mapping[str, str]:
    """For a quantized checkpoint. What is asked applies to the packed matrices of its layers."""
    if asked is None:
        return checkpoint.activations
    return {
        slot.name: asked
        for slot, parts in checkpoint.tensors
        if slot.kind == Kind.MATRIX and slot.role != "head" and parts[0].entry.format
    }


def with_int8_head(
    config: Config, weights: Iterable[tuple[Slot, Any]]
) -> Iterator[tuple[Slot, Any]]:
    """Only a head with groups takes int8 inputs: one scale would not do for a token's outliers."""
    role = "embedding" if config.has_tied_head else "head"
    for slot, weight in weights:
        qw = weight.matrix if slot.role == role and isinstance(weight, PackedKernel) else None
        suits = qw is not None and qw.group_size != PER_CHANNEL and "int8" in qw.codec.activations
        yield slot, dataclasses.replace(weight, activations="int8") if suits else weight


def estimate_bytes(checkpoint: Checkpoint, schemes: Mapping[str, Scheme], dtype: np.dtype) -> float:
    """In memory, and if anything too few."""
    total = 0.0
    for slot, parts in checkpoint.tensors:
        if parts[0].entry.format is not None:
            total += sum(part.entry.nbytes for part in parts)
        elif slot.name in schemes:
            codec = get_format(schemes[slot.name].format)
            bits = (
                codec.packing.bits if isinstance(codec, TileFormat) and not codec.is_coarse else 1
            )
            total += math.prod(slot.shape) * bits / 8
        else:
            total += math.prod(slot.shape) * dtype.itemsize
    return total


def read_weights(
    checkpoint: Checkpoint,
    schemes: Mapping[str, Scheme],
    activations: Mapping[str, str],
    dtype: np.dtype,
) -> Iterator[tuple[Slot, Any]]:
    """Each weight as a NumPy array or a PackedKernel. `activations` are for those stored so."""
    if any(get_format(scheme.format).is_coarse for scheme in schemes.values()):
        warnings.warn(
            "rounding to 2 bits or fewer ruins a model that was not trained for it", stacklevel=1
        )
    total = sum(part.entry.nbytes for _, parts in checkpoint.tensors for part in parts)
    verb = "quantizing" if schemes else "loading"
    # It appears only once loading has taken a second.
    progress = tqdm(total=total, desc=verb, unit="B", unit_scale=True, delay=1, leave=False)
    with progress, contextlib.closing(_read_ahead(checkpoint, schemes, dtype)) as results:
        for slot, parts in checkpoint.tensors:
            scheme, tensors = schemes.get(slot.name), []
            for part in parts:
                tensors.append(next(results))
                progress.update(part.entry.nbytes)
            is_whole = len(parts) == 1 and len(parts[0].entry.shape) == len(slot.shape)
            tensor = tensors[0] if is_whole else _stacked(tensors, slot)
            asked = activations.get(slot.name) if scheme is None else scheme.activations
            yield slot, _as_weight(tensor, slot, dtype, asked)


def join_experts(config: Config, weights: Iterable[tuple[Slot, Any]]) -> Iterator[tuple[Slot, Any]]:
    """Makes one stack of the experts' gate and up, where one can hold both. It saves a launch."""
    rest = iter(weights)
    for slot, weight in rest:
        if slot.role != "experts_gate" or config.architecture.has_gpt_oss_experts:
            yield slot, weight
            continue
        up_slot, up = next(rest)
        name, shape = slot.name.replace("gate_", "gate_up_"), (*slot.shape[:-1], 2 * slot.shape[-1])
        if (joined := _side_by_side(weight, up)) is None:
            yield from [(slot, weight), (up_slot, up)]
        else:
            yield Slot(name, "experts_gate_up", Kind.EXPERTS, shape), joined


def _read_ahead(
    checkpoint: Checkpoint, schemes: Mapping[str, Scheme], dtype: np.dtype
) -> Generator[Any, None, None]:
    """Each tensor in turn. Small ones overlap, since one alone does not keep the cores busy."""
    default_device = jax.config.jax_default_device  # A thread does not inherit it.
    gains = find_gains(checkpoint)

    def work(part: Stored, slot: Slot) -> Any:
        with jax.default_device(default_device):
            return _read_part(part, slot, schemes.get(slot.name), dtype, gains.get(part.name))

    pool, pending = ThreadPoolExecutor(_THREADS), collections.deque[tuple[Future[Any], int]]()
    try:
        for slot, parts in checkpoint.tensors:
            for part in parts:
                size = part.entry.nbytes
                while pending and size + sum(other for _, other in pending) > _BYTES_AHEAD:
                    yield pending.popleft()[0].result()
                pending.append((pool.submit(work, part, slot), size))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _read_part(
    part: Stored,
    slot: Slot,
    scheme: Scheme | None,
    dtype: np.dtype,
    read_gains: Callable[[], Any] | None,
) -> Any:
    tensor = read(part)
    if isinstance(tensor, QArray) and slot.kind not in _PACKABLE:
        tensor = np.asarray(dequantize(tensor))  # Experts' biases, which a rule had packed.
    if isinstance(tensor, QArray):
        return tensor
    if scheme is None:
        return tensor.astype(np.float32 if slot.kind == Kind.VECTOR else dtype, copy=False)
    folding, name = Folding(tensor.shape[-2:], (0,)), f"'{printable(part.name)}'"
    packed = pack_kernel_quietly(tensor, folding, scheme, name, gains=read_gains and read_gains())
    # Without waiting, the host would send every float tensor to the device at once.
    return jax.block_until_ready(packed.matrix)


def _stacked(experts: list[Any], slot: Slot) -> Any:
    if not any(isinstance(expert, QArray) for expert in experts):
        return np.stack(experts)
    try:
        return stack(experts)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the experts of {slot.name} are not all in one format: {error}") from None


def _side_by_side(gate: Any, up: Any) -> Any:
    if not isinstance(gate, PackedKernel) and not isinstance(up, PackedKernel):
        return np.concatenate([gate, up], axis=-1)
    if isinstance(gate, PackedKernel) and isinstance(up, PackedKernel):
        with contextlib.suppress(ValueError):  # Their formats or tables may differ.
            qw = concatenate([gate.matrix, up.matrix])
            return dataclasses.replace(gate, matrix=qw, folding=Folding(qw.shape[-2:], (0,)))
    return None


def _as_weight(tensor: Any, slot: Slot, dtype: np.dtype, activations: str | None) -> Any:
    transposed = slot.kind.has_inputs_last
    if not isinstance(tensor, QArray):
        return tensor.T if transposed else tensor
    check_activations(activations, tensor.codec)
    folding = Folding(slot.shape[-2:], (1,) if transposed else (0,))
    return PackedKernel(tensor, folding, dtype, activations)
