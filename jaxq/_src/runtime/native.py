"""Loads the compiled kernels, registers them with XLA, and says when they cannot be used."""

import functools
import importlib
import pathlib
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax

# Part of the pytree's leaf keys and of the FFI target names. Raise it when the layout changes.
LAYOUT_VERSION = 1

T = TypeVar("T")
# The architecture, the multiprocessors, a block's most shared bytes, and whether it has wgmma.
Card = tuple[int, int, int, bool]

_MODULES = {"cpu": "jaxq._cpu", "cuda": "jaxq._cuda"}
_NOT_BUILT = {
    "cpu": "its compiled module is missing. Install jaxq with pip, and start Python outside the "
    "source folder (or install with `pip install -e .`)",
    "cuda": "it was built without CUDA. Reinstall it on Linux, without JAXQ_CUDA=OFF",
}


def target(operation: str) -> str:
    """The name of an FFI target."""
    return f"jaxq_{operation}_v{LAYOUT_VERSION}"


def module(platform: str) -> ModuleType:
    return importlib.import_module(_MODULES[platform])


def cuda_devices() -> list[jax.Device]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:  # A program can be exported for CUDA from a machine without it.
        return []


@functools.cache
def cuda_card(device: jax.Device) -> Card:
    return tuple(module("cuda").describe_device(device.local_hardware_id))


@functools.cache
def cuda_device() -> Card:
    """The first GPU's description. With no GPU, an H100's."""
    if devices := cuda_devices():
        return cuda_card(devices[0])
    return 90, 132, 227 * 1024, True


def cuda_cards() -> list[Card]:
    """Each kind of GPU here. JAX may run a lowered program on any of them, so it must suit all."""
    kinds = list(dict.fromkeys(map(cuda_card, cuda_devices())))
    return [cuda_device(), *kinds[1:]]


def for_cuda_cards(plan: Callable[[Card], T]) -> dict[Card, T]:
    """The plans of those cards that do not refuse with a ValueError. If all do, so does this.

    A forced kernel may suit only some. On the others, the handler refuses it.
    """
    plans, refusals = {}, []
    for card in cuda_cards():
        try:
            plans[card] = plan(card)
        except ValueError as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[0]
    return plans


def oldest_cuda_architecture() -> int:
    return min(architecture for architecture, *_ in cuda_cards())


@functools.cache
def obstacle(platform: str) -> str | None:
    """Why the kernels cannot run on `platform` and what to do about it, or None if they can."""
    if platform not in _MODULES:
        return "it has none for this platform"
    if _LOAD_ERRORS[platform] or platform == "cpu":
        return _LOAD_ERRORS[platform]
    cuda = module("cuda")
    for device in cuda_devices():
        try:
            cuda.describe_device(device.local_hardware_id)
        except RuntimeError as error:
            return (
                f"they do not load on {device.device_kind} (compute capability "
                f"{device.compute_capability}): {error}. They were built for "
                f"{cuda.ARCHITECTURES} with CUDA {cuda.CUDA_VERSION}. Update the driver, or "
                "reinstall jaxq with JAXQ_CUDA_ARCHITECTURES and JAXQ_NVCC set to suit it"
            )
    return None


@functools.cache
def usable(platform: str) -> bool:
    """Whether the kernels run on `platform`, "cpu" or "cuda". Warns once if not."""
    if reason := obstacle(platform):
        warnings.warn(
            f"jaxq falls back to plain JAX, which is much slower, because it cannot use its "
            f"{platform} kernels: {reason}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return reason is None


def _running_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _register(platform: str) -> str | None:
    """Registers a platform's handlers, or returns the reason why not."""
    try:
        compiled = module(platform)
    except ModuleNotFoundError:
        return _NOT_BUILT[platform]
    except ImportError as error:
        return f"its compiled module does not load ({error}). Reinstall jaxq on this machine"
    # Handlers that are newer than jaxlib would stop its whole back end from starting.
    if (running := _running_ffi_version()) < compiled.FFI_VERSION:
        return (
            f"it was built for XLA's FFI {compiled.FFI_VERSION}, and this jaxlib has {running}. "
            "Upgrade jax, or reinstall jaxq without --no-build-isolation"
        )
    xla_platform = "CUDA" if platform == "cuda" else platform
    for operation, handler in compiled.handlers().items():
        jax.ffi.register_ffi_target(target(operation), handler, platform=xla_platform)
    return None


_LOAD_ERRORS = {platform: _register(platform) for platform in _MODULES}
