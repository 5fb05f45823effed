"""Glob patterns over the paths of a model's weights."""

import difflib
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax

# What libraries call a layer's matrix, and the box that NNX and Linen may put around it.
_ATTRIBUTE = re.compile(r"(/(kernel|weight|w|embeddings?))?(/value)?$")


def path_of(keys: jax.tree_util.KeyPath[Any]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def layer_of(path: str) -> str:
    """`up/0`, for each of `up/0`, `up/0/kernel/value` and `up.0.weight`."""
    return _ATTRIBUTE.sub("", path.replace(".", "/"), count=1)


class Patterns:
    """Patterns in order of priority, each of which must match one of a model's paths.

    A pattern that matches no path as it is spelled is tried on the paths' layers, with `.` and `/`
    alike. So the same rules serve a model, a tree of its parameters and a checkpoint.
    """

    def __init__(
        self, patterns: Iterable[str], paths: Collection[str], kind: str, label: str
    ) -> None:
        """For errors, `kind` is what the paths lead to, and `label.format` names a pattern."""
        self._matches = {pattern: _select(pattern, paths) for pattern in patterns}
        for pattern, matched in self._matches.items():
            if not matched:
                hint = _suggest(pattern, paths)
                raise ValueError(f"{label.format(pattern)} matches no {kind}; {hint}")

    def first_match(self, paths: Collection[str]) -> str | None:
        matches = self._matches.items()
        return next((pattern for pattern, found in matches if not found.isdisjoint(paths)), None)


def _select(pattern: str, paths: Collection[str]) -> set[str]:
    if as_spelled := {path for path in paths if _fits(path, pattern)}:
        return as_spelled
    pattern = pattern.replace(".", "/")
    return {path for path in paths if any(_fits(other, pattern) for other in _spellings(path))}


def _spellings(path: str) -> tuple[str, str]:
    return path.replace(".", "/").removesuffix("/value"), layer_of(path)


def _fits(path: str, pattern: str) -> bool:
    # With the leading slash, "*/down" also finds a `down` at the top of the model.
    return fnmatchcase(path, pattern) or fnmatchcase(f"/{path}", pattern)


def _suggest(pattern: str, paths: Collection[str]) -> str:
    for wider in (f"{pattern}/*", f"*/{pattern}", f"*/{pattern}/*"):
        if _select(wider, paths):
            return f"did you mean {wider!r}?"
    return f"the nearest paths are {difflib.get_close_matches(pattern, paths, n=5, cutoff=0)}"
