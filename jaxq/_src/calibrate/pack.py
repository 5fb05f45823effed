"""`pack`: quantizes the parameters that a function multiplies or looks up."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from jaxq._src.accelerate.kernels import TrainableKernel
from jaxq._src.accelerate.leaves import flatten
from jaxq._src.accelerate.pack import make_trainable, pack_leaves, plan_tree
from jaxq._src.accelerate.packing import Destination, check_destination
from jaxq._src.accelerate.plan import Keep, Pack
from jaxq._src.accelerate.reporting import report
from jaxq._src.accelerate.survey import Survey, tie_of
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.leaves import Target, calibrate_leaves
from jaxq._src.calibrate.tracing import Batch, read_batches
from jaxq._src.quantize.rules import Policy, Rule, Scheme

Tree = TypeVar("Tree")


def pack(
    fn: Callable[..., Any],
    params: Tree,
    *args: Any,
    format: str = "int4",
    group_size: int | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    rotate: bool = False,
    rules: Mapping[str, Rule] | None = None,
    embeddings: Rule = "int8",
    calibration: Iterable[Any] | None = None,
    trainable: bool = False,
    device: Destination = None,
    verbose: bool = False,
) -> Tree:
    """A copy of `params` in which the matrices of `fn(params, *args)` are packed, for `accelerate`.

    Each leaf that is multiplied or looked up is packed along the axes that are contracted. Norms,
    biases, convolutions, routers and tiny matrices stay float, unless a rule says otherwise.

    Args:
        fn: a pure function, from any library. It is traced, and run only to calibrate.
        params: any pytree. Its arrays may be NumPy's, or abstract.
        args: sample arguments. Their arrays may be abstract, and other values stay as they are.
        format: as in `quantize`, and so are `group_size` and `symmetric`.
        activations: as in `matmul`. A table's tied head takes them only from its own rule.
        rotate: round the weights for inputs that a Hadamard matrix has mixed, which spreads the
            outliers of both. It costs time on each call, and such matmuls are not fused.
        rules: maps glob patterns over paths, such as "layers/0/down", to a format, to None for
            float, or to a dict with any of the five options above as its keys.
            The first match wins. A pattern that matches no leaf is an error.
        embeddings: the rule for the tables that `rules` does not match.
        calibration: batches of sample data, each the argument after `params` or a tuple of them.
            The weights are then chosen to keep the products' results on them. Without `args`,
            the first batch serves as those.
        trainable: keep the float weights, which `accelerate` then rounds on every call, with a
            straight-through gradient. Calling `pack` on them after training packs them.
        device: a device for the whole result, or a mesh to shard it over by Flax's annotations.
            By default each leaf's result is where the leaf is, with its sharding.
        verbose: print the `report`.
    """
    default = Scheme.create(format, group_size, symmetric, activations, rotate)
    policy = Policy(default, rules, embeddings)
    check_destination(device)
    if trainable and calibration is not None:
        raise ValueError("calibration gives packed weights, so it cannot go with trainable=True")
    batches = [] if calibration is None else read_batches(calibration)
    args = batches[0] if batches and not args else args
    survey = Survey(fn, params, args)
    findings, inputs = survey.find(), survey.find_inputs()
    plan = plan_tree(survey, findings, policy)
    # A table's look-ups have no norm before them.
    gains = {i: g for i, g in inputs.gains.items() if i in findings and not findings[i].is_table}
    ready = _calibrate(fn, params, args, plan, batches) if batches else {}
    packed = (
        make_trainable(params, plan)
        if trainable
        else pack_leaves(params, plan, ready, gains, device)
    )
    if verbose:
        print(report(fn, packed, *args))
    return packed


def _calibrate(
    fn: Callable[..., Any],
    params: Any,
    args: Sequence[Any],
    plan: Mapping[int, Pack | Keep],
    batches: list[Batch],
) -> dict[int, QArray]:
    """The matrices of the planned leaves, by their index, except for those left to rounding."""
    _, leaves, structure = flatten(params)
    leaves = [leaf.weights if isinstance(leaf, TrainableKernel) else leaf for leaf in leaves]
    params = structure.unflatten(leaves)
    survey = Survey(fn, params, args)
    findings = survey.find()
    targets: dict[Hashable, Target] = {}
    for index, step in plan.items():
        if isinstance(step, Pack):
            name, key = survey.names[index], (tie_of(leaves[index], index), step)
            first = Target(name, f"leaf {name!r}", step, findings[index].is_table, [])
            targets.setdefault(key, first).indices.append(index)
    found = calibrate_leaves(fn, params, targets, batches)
    return {index: qw for key, qw in found.items() for index in targets[key].indices}
