"""`report`: what `accelerate` does with each weight."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxq._src.accelerate.digits import count
from jaxq._src.accelerate.kernels import PackedKernel, TrainableKernel
from jaxq._src.accelerate.leaves import Packed, as_kernel, open_leaf
from jaxq._src.accelerate.notices import describe_float_use
from jaxq._src.accelerate.program import Kind, Use
from jaxq._src.accelerate.running import plan_call
from jaxq._src.accelerate.survey import Finding, Survey, tie_of
from jaxq._src.ops.fused.lowering import describe_launches
from jaxq._src.ops.matmul.explain import explain, platform_of
from jaxq._src.runtime.meshes import known_sharding

_HEADINGS = ("weight", "shape", "format", "bytes", "uses")


def report(fn: Callable[..., Any], params: Any, *args: Any) -> str:
    """A table of the weights of `accelerate(fn)(params, *args)`. Nothing is run.

    Each leaf of two or more axes has its format, its bytes, and either its uses with their
    kernels or the reason why it is float. Then come the fused calls, and the packed share.

    Args:
        fn: as in `pack`, and so are `args`.
        params: what `pack` gave, or any tree with QArrays.
    """
    survey = Survey(fn, params, args)
    findings, found = survey.find(), _packed_uses(survey)
    uses = collections.defaultdict(list)
    for use in found:
        for name in use.view.names if use.kind is not Kind.FUSED else ():
            uses[name].append(use)
    followed = set(survey.inputs)
    rows: list[Sequence[str]] = [_HEADINGS]
    first_names: dict[Any, str] = {}
    packed = matrices = everything = size_in_bytes = 0
    for index, (name, leaf) in enumerate(zip(survey.names, survey.leaves, strict=True)):
        if not isinstance(leaf, Packed | TrainableKernel) and index not in findings:
            continue
        finding, size = findings.get(index, Finding()), math.prod(leaf.shape)
        format, said = _describe(leaf, uses[name], finding)
        said = said if index in followed else "fn hands it to jaxq's operations itself"
        first_name = first_names.setdefault(tie_of(leaf, index), name)
        if first_name == name:
            everything, size_in_bytes = everything + size, size_in_bytes + _count_bytes(leaf)
            packed += size * isinstance(leaf, Packed)
            matrices += size * bool(index not in findings or finding.folding or finding.is_missed)
        if len(leaf.shape) > 1 or isinstance(leaf, Packed):
            held = f"{_count_bytes(leaf):,}" if first_name == name else f"as {first_name}"
            rows.append((name, "x".join(map(str, leaf.shape)), format, held, said))
    return (
        f"{_lay_out(rows)}\n\n{_list_fusions(found, survey.leaves)}"
        f"packed: {packed / (matrices or 1):.1%} of the {matrices:,} weights in matrices that are "
        f"multiplied or looked up\n"
        f"all parameters: {everything:,} weights in {size_in_bytes:,} bytes"
    )


def _packed_uses(survey: Survey) -> Sequence[Use]:
    opened = {
        place: open_leaf(survey.leaves[index], survey.names[index])
        for place, index in enumerate(survey.inputs)
        if index is not None and isinstance(survey.leaves[index], Packed)
    }
    views = [opened[p].view if p in opened else None for p in range(len(survey.inputs))]
    return plan_call(survey.traced.jaxpr, views).program.uses


def _list_fusions(uses: Sequence[Use], leaves: Sequence[Any]) -> str:
    arrays = jax.tree.leaves([leaf for leaf in leaves if isinstance(leaf, Packed)])
    platform = platform_of(*arrays)
    meshes = (sharding.mesh for sharding in map(known_sharding, arrays) if sharding)
    devices = max((mesh.size for mesh in meshes), default=1)
    lines: collections.Counter[str] = collections.Counter()
    for use in uses:
        if use.fused and use.x:
            how = describe_launches(platform, devices, use.x.shape, use.fused)
            lines[f"{use.operation} ({', '.join(use.view.names)}): {how}"] += 1
    return "".join(f"fused: {line}\n" for line in _counted(lines)) + "\n" * bool(lines)


def _counted(counts: collections.Counter[str]) -> list[str]:
    return [text if times == 1 else f"{times} x {text}" for text, times in counts.items()]


def _describe(leaf: Any, uses: list[Use], finding: Finding) -> tuple[str, str]:
    """The leaf's format, and what is done with it."""
    if isinstance(leaf, TrainableKernel):
        return str(leaf.dtype), f"float: trains as {leaf.scheme}"
    if not isinstance(leaf, Packed):
        return str(
            leaf.dtype
        ), f"float: {finding.float_because or 'skipped, though it can be packed'}"
    kernel = as_kernel(leaf)
    counts = collections.Counter(_describe_use(use, kernel) for use in uses)
    return str(kernel.scheme), "; ".join(_counted(counts)) or "unused"


def _describe_use(use: Use, kernel: PackedKernel) -> str:
    if use.kind is Kind.FLOAT:
        return f"dequantized for {describe_float_use(use)}"
    if use.x is None:
        return str(use.kind.value)
    sizes = f"{use.kind.value} of {use.x.shape[0]} x {count(use.inputs)} x {count(use.outputs)}"
    if use.kind is not Kind.MATMUL:
        return sizes
    *stack, k, _ = kernel.matrix.shape
    x = jax.ShapeDtypeStruct((*stack, use.x.shape[0], k), use.x.dtype)
    return f"{sizes}, kernel {explain(x, kernel.matrix, kernel.activations).partition(',')[0]}"


def _count_bytes(leaf: Any) -> int:
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in jax.tree.leaves(leaf))


def _lay_out(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line: str = "{{:{}}}  {{:{}}}  {{:{}}}  {{:>{}}}  {{}}".format(*widths)
    return "\n".join(line.format(*row) for row in rows)
