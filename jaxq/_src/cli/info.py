"""Show versions, devices and kernels, and what is wrong with the installation."""

import argparse
import collections
import importlib.metadata
import os
import platform
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np

from jaxq._src.array.from_codes import from_codes
from jaxq._src.cli.common import print_table
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.ops.matmul.explain import explain
from jaxq._src.runtime import extras, native

_REQUIRED = ("jaxq", "jax", "jaxlib", "numpy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    rows = [(name, installed_version(name) or "not installed as a package") for name in _REQUIRED]
    for name, extra in extras.EXTRA_OF.items():
        rows.append(
            (name, installed_version(name) or f"not installed; {extras.install_hint(extra)}")
        )
    rows += [
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("location", str(Path(__file__).parents[2])),
    ]
    problems = _flax_problems()
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it finds no platform at all.
        problems.append(
            f"JAX cannot start: {error or 'it has no such platform'}. Install the right build of "
            "jax, or set JAX_PLATFORMS=cpu."
        )
    else:
        kinds = collections.Counter(map(describe_device, devices))
        rows.append(("devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items())))
        rows += [("CPU kernels", _cpu_kernels()), ("CUDA kernels", describe_cuda_kernels())]
        problems += _kernel_problems(devices[0].platform)
        try:
            rows.append(("test matmul", _test_matmul()))
        except RuntimeError as error:
            problems.append(f"A small matmul fails: {error}. Reinstall jaxq on this machine.")
    print_table(rows, "<<")
    print("\n" + ("\n".join(f"Problem: {text}" for text in problems) or "No problems found."))


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_device(device: jax.Device) -> str:
    if device in native.cuda_devices():
        return f"{device.device_kind} (compute capability {device.compute_capability})"
    return str(device.device_kind)


def _cpu_kernels() -> str:
    return "unusable" if native.obstacle("cpu") else "built"


def describe_cuda_kernels() -> str:
    try:
        cuda = native.module("cuda")
    except ModuleNotFoundError:
        return "not built"
    except ImportError:
        return "built, but they do not load"
    return f"built for {cuda.ARCHITECTURES} with CUDA {cuda.CUDA_VERSION}"


def _kernel_problems(default_platform: str) -> list[str]:
    has_cuda = bool(native.cuda_devices())
    has_driver = shutil.which("nvidia-smi") is not None
    problems = [
        f"jaxq cannot use its {name} kernels: {reason}."
        for name in (["cpu", "cuda"] if has_cuda or has_driver else ["cpu"])
        if (reason := native.obstacle(name))
    ]
    if has_driver and not has_cuda:
        settings = [
            name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in os.environ
        ]
        cure = "".join(f"Check {name}={os.environ[name]!r}. " for name in settings)
        problems.append(
            f"This machine has an NVIDIA driver, but JAX sees no GPU. {cure}"
            f'Install JAX\'s CUDA build with `pip install "jax[cuda13]=={jax.__version__}"`.'
        )
    if default_platform != "cpu" and not has_cuda:
        problems.append(f"jaxq has no kernels for {default_platform}, and uses plain JAX there.")
    return problems


def _flax_problems() -> list[str]:
    if installed_version("flax") is None:
        return []
    try:
        extras.require("flax.nnx", "jaxq.nnx")
    except ImportError as error:
        return [f"{error}."]
    return []


def _test_matmul() -> str:
    k, n = 128, 16
    x, scales = np.ones((1, k), np.float32), np.ones(n, np.float32)
    qw = from_codes(np.ones((k, n), np.int8), scales, "int4")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A fall-back is among the problems.
        if (np.asarray(matmul(x, qw)) != k).any():
            raise RuntimeError("its result is wrong")
        return f"correct; {explain(x, qw).partition(', for M=')[0]}"
