"""Imports the packages that only some of jaxq's features need, and says how to get them."""

import importlib
import importlib.util
from types import ModuleType

import jax

EXTRA_OF = {
    "flax": "flax",
    "gguf": "io",
    "huggingface_hub": "io",
    "jinja2": "lm",
    "tokenizers": "lm",
}
# As in pyproject.toml. The cure names these, since installing jaxq again would compile it again.
_REQUIREMENTS = {
    "flax": ("flax>=0.12.8,<=0.12.12", "jax<=0.12.1", "rich"),
    "io": ("gguf", "huggingface_hub"),
    "lm": ("gguf", "huggingface_hub", "jinja2", "tokenizers>=0.22.2"),
}


def require(module: str, feature: str) -> ModuleType:
    """Imports `module`, or says how to get it for `feature`."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except (ImportError, AttributeError, TypeError) as error:  # As when jax's internals change.
        cure = install_hint(EXTRA_OF[package])
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            message = f"{feature} needs the package {package}: {cure}"
            raise ModuleNotFoundError(message, name=package) from error
        raise ImportError(
            f"{feature} needs {package}, which does not import beside jax {jax.__version__} "
            f"({error}): {cure}",
            name=package,
        ) from error


def install_hint(extra: str) -> str:
    """The end of a message: how to get working versions of the packages of one of jaxq's extras."""
    requirements = " ".join(f'"{_with_cuda_plugin(text)}"' for text in _REQUIREMENTS[extra])
    return f"get jaxq's `{extra}` extra with `pip install -U {requirements}`"


def _with_cuda_plugin(requirement: str) -> str:
    """JAX's CUDA plugin, if it is installed, must change its version along with jax."""
    for plugin in ("cuda13", "cuda12"):
        if importlib.util.find_spec(f"jax_{plugin}_plugin") is not None:
            return requirement.replace("jax<", f"jax[{plugin}]<")
    return requirement
