"""Which of a checkpoint's tensors to quantize. With no model to run, names and shapes must tell."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Mapping

from jaxq._src.cli.quantize.stacks import OUT_IN, Shape, axis_order, is_projection
from jaxq._src.formats.layout import TILE_N
from jaxq._src.io.errors import printable
from jaxq._src.io.own import nest
from jaxq._src.io.source import Source
from jaxq._src.quantize.patterns import layer_of
from jaxq._src.quantize.rules import Policy, Scheme, Weight, is_router

_FLOAT_TYPES = {"f64", "f32", "f16", "bf16", "float64", "float32", "float16", "bfloat16"}
_LARGE_VECTOR_BYTES = 2**20
# Each is searched in a layer's path, such as "decoder/block/0/norm".
_EMBEDDING = re.compile(r"emb(ed|d|s?\b)|\b(w[tp]e|token_types)\b|\bshared$", re.IGNORECASE)
_EXPERTS = re.compile(r"expert|moe|switch_mlp|_exps\b", re.IGNORECASE)
_NOT_MULTIPLIED = {
    "it is a bias": re.compile(r"(bias[^/]*|_rel_b)$", re.IGNORECASE),
    "it is a norm": re.compile(r"(norm[\d_]*|\bln[^/]*)$", re.IGNORECASE),
}
_UNKNOWN_AXES = "its shape does not tell inputs from outputs; give --stack-axes"


@dataclasses.dataclass
class Plan:
    schemes: dict[str, Scheme] = dataclasses.field(default_factory=dict)
    transposed: set[str] = dataclasses.field(default_factory=set)  # Stored as [..., N, K].
    tables: set[str] = dataclasses.field(default_factory=set)
    floats: dict[str, str] = dataclasses.field(default_factory=dict)  # Why each stays so.


def make_plan(source: Source, policy: Policy, stack_axes: str | None) -> Plan:
    """`stack_axes` is the user's word on stacks, and overrules their shapes."""
    entries = {n: e for n, e in source.entries.items() if e.stored.lower() in _FLOAT_TYPES}
    matrices = {n: e for n, e in entries.items() if len(e.shape) >= 2 and 0 not in e.shape}
    survey = _Survey(source, stack_axes)
    weights = {name: survey.describe(name) for name in matrices}

    plan, guessed = Plan(tables={name for name in weights if weights[name].is_embedding}), []
    for name, (scheme, pattern) in policy.choose(weights, "float matrix").items():
        if scheme is None:
            by_option = "--embeddings says so" if pattern is None else "a --rule says so"
            plan.floats[name] = (pattern is None and weights[name].float_because) or by_option
            continue
        plan.schemes[name] = scheme
        if len(matrices[name].shape) == 2:
            continue
        if (order := survey.axis_order(name)) == OUT_IN:
            plan.transposed.add(name)
        elif order is None and source.tree is None and is_projection(name):
            raise ValueError(f"--rule {pattern!r} matches '{printable(name)}', but {_UNKNOWN_AXES}")
        elif order is None:
            guessed.append(name)
    for name, entry in entries.items():
        if name not in matrices and entry.nbytes >= _LARGE_VECTOR_BYTES:
            plan.floats[name] = "it is not a matrix"

    packed = sum(entry.format is not None for entry in source.entries.values())
    if not plan.schemes and not packed:
        reasons = "".join(f"; '{printable(n)}': {why}" for n, why in [*plan.floats.items()][:3])
        raise ValueError(f"{source.path} has nothing to quantize{reasons}. See --rule")
    if packed:
        warnings.warn(f"{packed} tensors are quantized already, and stay so", stacklevel=1)
    if guessed:
        warnings.warn(
            f"the last two axes of {printable(', '.join(guessed))} are taken for inputs and "
            "outputs, in that order; --stack-axes says otherwise",
            stacklevel=1,
        )
    return plan


class _Survey:
    """Looks at a tensor among the others of its module."""

    def __init__(self, source: Source, stack_axes: str | None) -> None:
        self._source, self._stack_axes = source, stack_axes
        self._paths = _paths_of(source)
        self._modules: dict[str, dict[str, Shape]] = collections.defaultdict(dict)
        for name, entry in source.entries.items():
            self._modules[_module_of(name)][name] = entry.shape
        # Whatever its name, the only matrix as wide as the vocabulary is the embedding.
        vocabulary = (source.metadata.get("vocab_size"),)
        tables = [name for name, entry in source.entries.items() if entry.shape[1:] == vocabulary]
        self._only_table = tables[0] if len(tables) == 1 else None

    def describe(self, name: str) -> Weight:
        paths = self._paths[name]
        is_embedding = name == self._only_table or any(map(_EMBEDDING.search, map(layer_of, paths)))
        reasons = [self._why_float(name, path) for path in paths]
        # A tied matrix is quantized if any of its names is a layer's.
        return Weight(paths, is_embedding, float_because=reasons[0] if all(reasons) else None)

    def axis_order(self, name: str) -> str | None:
        return axis_order(name, self._modules[_module_of(name)], self._source, self._stack_axes)

    def _why_float(self, name: str, path: str) -> str | None:
        shape, layer = self._source.entries[name].shape, layer_of(path)
        if reason := next((why for why, kind in _NOT_MULTIPLIED.items() if kind.search(layer)), ""):
            return reason
        if is_router(path) or self._is_bare_router(name):
            return "it is a router, and rounding would send tokens to other experts"
        if len(shape) > 2:
            if len(shape) > 3 or not _EXPERTS.search(layer):
                return "it may be a convolution: it has over two axes, and no expert's name"
            if self.axis_order(name) is None:
                return _UNKNOWN_AXES
        elif not path.endswith(("weight", "kernel")):
            return "it is not named like a layer's weight or kernel"
        if min(shape[-2:]) < TILE_N:
            return "it is too narrow to gain from packing"
        return None

    def _is_bare_router(self, name: str) -> bool:
        """A `gate` that is half of an MLP has a twin of its shape, which a router lacks."""
        module = self._modules[_module_of(name)]
        is_gate = re.search(r"\bgate(/wg)?$", layer_of(name)) is not None
        return is_gate and len(module[name]) == 2 and [*module.values()].count(module[name]) == 1


def _module_of(name: str) -> str:
    return layer_of(name).rpartition("/")[0]


def _paths_of(source: Source) -> Mapping[str, list[str]]:
    """In jaxq's own files a tied tensor is stored once, and has several paths."""
    paths = {name: [name] for name in source.entries}
    for path, leaf in nest.leaves(source.tree):
        if isinstance(leaf, nest.Stored) and nest.join(path) != leaf.name:
            paths[leaf.name].append(nest.join(path))
    return paths
