"""Traces a call with float stand-ins for some leaves. The others stay as the caller gave them."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxq._src.accelerate.kernels import Kernel, PackedKernel, TrainableKernel
from jaxq._src.accelerate.leaves import Packed, flatten


class Traced(NamedTuple):
    jaxpr: Any
    replaced: list[int]  # The places of the leaves whose stand-ins are its first inputs.
    parts: list[Any]  # Its other inputs: the arrays of the packed leaves that have no stand-in.
    rebuild: Callable[[Sequence[Any]], Any]  # The function's result, from the jaxpr's outputs.


class Call:
    """A function with its arguments, as one list of leaves.

    The function counts as an argument, since a module or a `partial` may hold weights.
    """

    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._keywords = dict(kwargs)
        while type(fn) is functools.partial:
            fn, args, self._keywords = fn.func, (*fn.args, *args), fn.keywords | self._keywords
        if inspect.ismethod(fn):
            fn, args = fn.__func__, (fn.__self__, *args)
        self._trees = [fn, *args, *self._keywords.values()]
        self._spans: list[tuple[range, Any]] = []
        self.leaves: list[Any] = []
        self.names: list[str] = []
        labels = ["fn", *(f"argument {place}" for place in range(len(args))), *self._keywords]
        has_weights = False
        for label, tree in zip(labels, self._trees, strict=True):
            paths, leaves, structure = flatten(tree)
            self._spans.append((range(len(self.leaves), len(self.leaves) + len(leaves)), structure))
            self.leaves += leaves
            # The paths in the first tree of weights are the ones that rules are written for.
            prefix = f"{label}/" if has_weights else ""
            self.names += [prefix + path if path else label for path in paths]
            has_weights |= any(isinstance(leaf, Packed) for leaf in leaves)
        self.names = unique(self.names)

    def __call__(self, replaced: Mapping[int, Any]) -> Any:
        """Calls the function with some leaves replaced. Trainable ones become their rounding."""
        replaced = {
            place: replaced[place] if place in replaced else leaf.dequantize()
            for place, leaf in enumerate(self.leaves)
            if place in replaced or isinstance(leaf, TrainableKernel)
        }
        fn, *values = (
            tree
            if replaced.keys().isdisjoint(span)
            else structure.unflatten(replaced.get(place, self.leaves[place]) for place in span)
            for tree, (span, structure) in zip(self._trees, self._spans, strict=True)
        )
        positional = len(values) - len(self._keywords)
        keywords = dict(zip(self._keywords, values[positional:], strict=True))
        return fn(*values[:positional], **keywords)

    def trace(self, types: Mapping[int, Any]) -> Traced:
        """With a stand-in for the leaf at each key of `types`, if the function takes it.

        One that calls jaxq's own operations or layers refuses floats. It gets its QArrays as they
        are, or else also its layers' kernels, or else all its packed leaves.
        """
        try:
            return self._trace(types, [])
        except KeyError as error:
            raise ValueError(
                f"fn looked up the key {error}, which is missing. If it is a parameter's, these "
                "parameters have another structure than those that fn was written and packed for"
            ) from error
        except Exception as error:
            failure = error
        packed = [place for place in types if isinstance(self.leaves[place], Packed)]
        bare = [place for place in packed if not isinstance(self.leaves[place], PackedKernel)]
        note = (
            "jaxq was tracing fn, with a float array in place of each packed leaf. The parameters "
            "must have the structure and shapes of those that were packed, and fn must be one that "
            "jax.jit takes with float parameters."
        )
        in_layer = _in_own_layers(self._trees)
        own = [place for place in packed if place in bare or in_layer[place]]
        other = failure
        for kept in dict.fromkeys(tuple(places) for places in (bare, own, packed) if places):
            try:
                return self._trace({p: aval for p, aval in types.items() if p not in kept}, kept)
            except Exception as error:
                other = error
        if repr(other) != repr(failure):
            note += f" With the packed leaves as they are, it raised {other!r}."
        failure.add_note(note)
        raise failure

    def _trace(self, types: Mapping[int, Any], kept: Sequence[int]) -> Traced:
        outputs: list[Any] = []
        structure: Any = None

        def flat(*given: Any) -> list[jax.Array]:
            nonlocal outputs, structure
            result = self(dict(zip([*types, *kept], given, strict=True)))
            outputs, structure = jax.tree.flatten(result)
            arrays = [leaf for leaf in outputs if isinstance(leaf, jax.Array)]
            outputs = [None if isinstance(leaf, jax.Array) else leaf for leaf in outputs]
            return arrays

        def rebuild(arrays: Sequence[Any]) -> Any:
            rest = iter(arrays)
            return structure.unflatten(next(rest) if leaf is None else leaf for leaf in outputs)

        packed = [self.leaves[place] for place in kept]
        jaxpr = jax.make_jaxpr(flat)(*types.values(), *packed)
        return Traced(jaxpr, list(types), jax.tree.leaves(packed), rebuild)


def _in_own_layers(tree: Any) -> list[bool]:
    """For each leaf, whether it is in a box that only jaxq's layers have."""

    def is_box(node: Any) -> bool:
        return hasattr(type(node), "_belongs_to_a_jaxq_layer")

    nodes = jax.tree.leaves(tree, lambda node: is_box(node) or isinstance(node, Packed | Kernel))
    return [is_box(node) for node in nodes for _ in flatten(node)[1]]


def unique(names: Sequence[str]) -> list[str]:
    """Two leaves may have one path as text, as with the keys "a/b" and "a", "b"."""
    taken: dict[str, None] = {}
    for name in names:
        free = name
        while free in taken:
            free += "~"
        taken[free] = None
    return list(taken)
