"""Builds a JAX primitive from a short description of an operation.

An operation takes `operands`, a pytree of arrays, and `options`, a hashable value. Its primitive
takes the leaves, and has the parameters `tree` and `options`. It gives an array, or a tuple if its
signature has several results.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.ad_checkpoint
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, partial_eval, xla

from jaxq._src.ops.partition import register_lowerings
from jaxq._src.ops.signature import Shard, Signature
from jaxq._src.runtime.meshes import MeshAxes, mesh_axes, typed_like

Operands = TypeVar("Operands")
Options = TypeVar("Options")
Output = TypeVar("Output")

Dot = tuple[Any, Any, jax.lax.DotDimensionNumbers]  # The types of its operands, and their axes.

_NAMES: list[str] = []


class MappedAxis(NamedTuple):
    """The axis that a vmap adds."""

    size: int
    split_over: MeshAxes  # The Explicit axes of a mesh that split it.

    @classmethod
    def of(cls, leaves: Sequence[jax.Array], axes: Sequence[int | None]) -> "MappedAxis":
        """From the arguments of a batching rule."""
        seen = [
            cls(leaf.shape[axis], mesh_axes(jax.typeof(leaf).sharding.spec, leaf.ndim)[axis])
            for leaf, axis in zip(leaves, axes, strict=True)
            if axis is not None
        ]
        return max(seen, key=lambda one: len(one.split_over))


@dataclasses.dataclass(frozen=True)
class Op(Generic[Operands, Options, Output]):
    primitive: Primitive

    def __call__(self, operands: Operands, options: Options) -> Output:
        leaves, tree = jax.tree.flatten(operands)
        output: Output = _unpacked(self.primitive.bind(*leaves, tree=tree, options=options))
        return output


def define_op(
    name: str,
    describe: Callable[[Operands, Options], Signature],
    lower: Callable[[Operands, Options, Shard], Output],
    *,
    batch: Callable[[Operands, Any, MappedAxis, Options], tuple[Output, int]] | None = None,
    jvp: Callable[[Operands, Any, Options], tuple[Output, Any]] | None = None,
    transpose: Callable[[Any, Operands, Options], jax.Array] | None = None,
    as_dot: Callable[[Operands, Options], Dot] | None = None,
) -> Op[Operands, Options, Output]:
    """Defines the primitive `jaxq_{name}`, for every platform and every kind of mesh.

    Args:
        name: also that of its native handler, if it has one.
        describe: (abstract operands, options) -> the results' types, and how a mesh may split them.
        lower: (a device's operands, options, shard) -> its output, by `handlers.call` or in JAX.
        batch: (operands, where each has the mapped axis, that axis, options) -> (output, where).
            By default the mapped axis goes in front of every operand and every result.
        jvp: (operands, their tangents, options) -> (output, its tangent).
        transpose: (cotangent, operands, options) -> the cotangent of the first operand, for an
            operation that is linear in that one.
        as_dot: (abstract operands, options) -> the dot that `jax.checkpoint`'s policies should
            take the call for.
    """
    primitive = Primitive(f"jaxq_{name}")
    primitive.multiple_results = True
    op: Op[Operands, Options, Output] = Op(primitive)
    _NAMES.append(name)

    def abstract_eval(*avals: Any, tree: Any, options: Options) -> list[Any]:
        return describe(tree.unflatten(avals), options).result_types

    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    register_lowerings(primitive, describe, lambda *arguments: _packed(lower(*arguments)))
    batch = batch or functools.partial(_batch_in_front, op)
    batching.primitive_batchers[primitive] = functools.partial(_batch, batch)
    if jvp is not None:
        ad.primitive_jvps[primitive] = functools.partial(_jvp, jvp)
    if transpose is not None:
        ad.primitive_transposes[primitive] = functools.partial(_transpose, name, transpose)
    if as_dot is not None:
        rule = functools.partial(_save_or_recompute, as_dot)
        partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule
    return op


def operation_names() -> tuple[str, ...]:
    return tuple(_NAMES)


def to_front(operands: Operands, mapped: Any, new: MappedAxis) -> Operands:
    """With each leaf's mapped axis first. A leaf that has none is broadcast, and split alike."""

    def move(leaf: jax.Array, axis: int | None) -> Any:
        taken = sum(mesh_axes(jax.typeof(leaf).sharding.spec, leaf.ndim), ())
        free = tuple(name for name in new.split_over if name not in taken)
        return batching.bdim_at_front(leaf, axis, new.size, free or None)

    moved: Operands = jax.tree.map(move, operands, mapped)
    return moved


def _packed(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


def _unpacked(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _batch_in_front(op: Any, operands: Any, mapped: Any, new: MappedAxis, options: Any) -> Any:
    return op(to_front(operands, mapped, new), options), 0


def _batch(
    rule: Any, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, options: Any
) -> tuple[Sequence[jax.Array], Sequence[int]]:
    new = MappedAxis.of(leaves, axes)
    output, axis = rule(tree.unflatten(leaves), tree.unflatten(axes), new, options)
    results = _packed(output)
    return results, [axis] * len(results)


def _jvp(rule: Any, primals: Any, tangents: Any, *, tree: Any, options: Any) -> tuple[Any, Any]:
    output, tangent = rule(tree.unflatten(primals), tree.unflatten(tangents), options)
    return _packed(output), _packed(tangent)


def _transpose(
    name: str, rule: Any, cotangents: Sequence[Any], *leaves: Any, tree: Any, options: Any
) -> list[jax.Array | None]:
    first, *rest = leaves
    if any(map(ad.is_undefined_primal, rest)):
        raise NotImplementedError(f"jaxq.{name} is linear only in x")
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(leaves)
    cotangent = _unpacked([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    pulled_back = rule(cotangent, tree.unflatten(leaves), options)
    return [typed_like(pulled_back, first.aval), *[None] * len(rest)]


def _save_or_recompute(
    as_dot: Any, policy: Any, unknown: Sequence[bool], in_backward: Sequence[bool], equation: Any
) -> tuple[Any, Any, list[bool], list[bool], list[Var]]:
    """Does what `jax.checkpoint` does with any equation, but also asks the policy about a dot.

    Args:
        unknown: for each operand, whether it depends on tangents.
        in_backward: for each operand, whether the backward pass has it already.

    Returns:
        The equation of the forward pass and that of the backward pass, either of which may be
        None; `unknown` and `in_backward` for the results; and the operands that must be kept.
    """
    no, yes = ([flag] * len(equation.outvars) for flag in (False, True))
    pairs = zip(equation.invars, in_backward, strict=True)
    missing = [operand for operand, present in pairs if isinstance(operand, Var) and not present]
    if any(unknown):
        return None, equation, yes, yes, missing
    avals, params = [operand.aval for operand in equation.invars], equation.params
    *factors, axes = as_dot(params["tree"].unflatten(avals), params["options"])
    defaults = dict.fromkeys(("precision", "preferred_element_type", "out_sharding"))
    verdicts = (
        policy(equation.primitive, *avals, **params),
        policy(jax.lax.dot_general_p, *factors, dimension_numbers=axes, **defaults),
    )
    if any(verdict in (True, jax.ad_checkpoint.Saveable) for verdict in verdicts):
        return equation, None, no, no, []
    return equation, equation, no, yes, missing
