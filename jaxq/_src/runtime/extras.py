"""Imports the packages that only some of jaxq's features need."""

import importlib
from types import ModuleType

_EXTRAS = {"flax": "flax", "gguf": "io", "huggingface_hub": "io"}


def require(package: str, feature: str) -> ModuleType:
    """Imports `package`, or says how to get it for `feature`."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"{feature} needs the package {package}: install jaxq with its `{_EXTRAS[package]}` "
            f"extra, as in `pip install '.[{_EXTRAS[package]}]'` in a clone",
            name=package,
        ) from error
