"""Keeps alive the modules that release 0.1.0's pickles and programs name."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from jaxq._src.array.qarray import QArray
from jaxq._src.array.streams import Streams
from jaxq._src.formats import get_format

# Below `jaxq` then, and below `jaxq._src` now.
_MOVED = {
    "array": "array.qarray",
    "streams": "old_paths",
    "transform": "array.transform",
    "layout": "formats.layout",
    "contraction": "ops.contraction",
    "rules": "quantize.rules",
    "formats": "formats",
    **{f"formats.{name}": "old_paths" for name in ("bitfields", "fp8", "int2", "sub1", "ternary")},
    "layers": "accelerate",
    "layers.kernels": "accelerate.kernels",
    "layers.plan": "accelerate.plan",
    "nnx.experts": "flax.nnx.experts",
    "nnx.install": "flax.nnx.install",
    "nnx.layers": "flax.nnx.layers",
    "nnx.weights": "flax.nnx.weights",
    "linen.boxes": "flax.linen.boxes",
    "linen.calls": "flax.linen.calls",
    "linen.layers": "flax.linen.layers",
    "io.errors": "io.errors",
    "io.source": "io.source",
    "cli": "cli.main",
}
# Modules that held public functions, and the public module that has those. A pickle names a
# function by its module, as for a layer's `attention_fn`.
_OF_FUNCTIONS = {
    "jaxq": (
        *("codes", "fake_quantization", "quantization", "tree", "io.own.checkpoint"),
        *("ops.attention.api", "ops.explain", "ops.matmul", "ops.override", "ops.ragged.api"),
    ),
    "jaxq.io": ("io.ptq1_0", "io.qmoe", "io.reading"),
    "jaxq.linen": ("linen.convert",),
    "jaxq.nnx": ("nnx.convert", "nnx.lora"),
}
_HOMES = {old: f"jaxq._src.{new}" for old, new in _MOVED.items()} | {
    old: public for public, modules in _OF_FUNCTIONS.items() for old in modules
}


class StreamArray:
    """sub1's own class in release 0.1.0. An instance becomes a QArray as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        storage = Streams(state.pop("k"), state.pop("part_channels"))
        vars(self).update(state, storage=storage)
        object.__setattr__(self, "__class__", QArray)


class _FormatClass:
    """Release 0.1.0 had a class for each format. An instance becomes the format of its name."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        codec = get_format(state["name"])
        vars(self).update(vars(codec))
        object.__setattr__(self, "__class__", type(codec))


BitFields = E4m3 = Int2 = Sub1 = Ternary = _FormatClass


def _find(home: str, name: str) -> Any:
    # Tools that scan sys.modules ask for such names, and must not make us import Flax.
    if name.startswith("__"):
        raise AttributeError(name)
    # The release's `jaxq.array` also held `stack`.
    return getattr(importlib.import_module("jaxq" if name == "stack" else home), name)


def _old_module(name: str) -> ModuleType:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxq' has no attribute {name!r}")
    return sys.modules[f"jaxq.{name}"]


vars(sys.modules["jaxq"])["__getattr__"] = _old_module  # Unlike attributes, it stays out of dir().
for _old, _home in _HOMES.items():
    _module = sys.modules[f"jaxq.{_old}"] = ModuleType(f"jaxq.{_old}")
    vars(_module)["__getattr__"] = functools.partial(_find, _home)
