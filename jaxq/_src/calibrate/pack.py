"""`pack`: quantizes the parameters that a function multiplies or looks up."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from jaxq._src.accelerate.kernels import TrainableKernel
from jaxq._src.accelerate.pack import make_trainable, pack_leaves, plan_tree
from jaxq._src.accelerate.packing import Destination, check_destination
from jaxq._src.accelerate.plan import Pack
from jaxq._src.accelerate.reporting import report
from jaxq._src.accelerate.survey import Finding, Survey
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.effort import Effort
from jaxq._src.calibrate.journal import Folder
from jaxq._src.calibrate.leaves import Target, calibrate_leaves, targets_of
from jaxq._src.calibrate.tracing import Batch, read_batches
from jaxq._src.quantize.budget import print_rules
from jaxq._src.quantize.rules import Policy, Rule, Scheme

Tree = TypeVar("Tree")
Value = TypeVar("Value")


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
    bits: float | None = None,
    tune: bool | int = False,
    loss: str = "kl",
    resume: Folder | None = None,
    trainable: bool = False,
    device: Destination = None,
    verbose: bool = False,
) -> Tree:
    """A copy of `params` in which the matrices of `fn(params, *args)` are packed, for `accelerate`.

    Each leaf that is multiplied or looked up is packed along the axes that are contracted. Norms,
    biases, convolutions, routers and tiny matrices stay float, unless a rule says otherwise.

    Args:
        fn: a pure function, from any library. It is traced, and run only to fit the weights.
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
        bits: in place of `format` and `group_size`, the mean size of the packed matrices, with
            their scales and without the tables. Each gets the format and group size that lose
            least on `calibration`, or else on `args`. The choice is printed as rules.
        tune: after calibration, train the scales, level tables and norm gains on the whole model,
            for at most this many passes, or 4 if True. One batch in 8 is held out, and the result
            is the version that does best on those.
        loss: what `bits` and `tune` minimize: "kl" takes the first result for logits along its
            last axis, and "mse" compares all results.
        resume: a folder in which calibration keeps each matrix. The same call goes on from there.
        trainable: keep the float weights, which `accelerate` then rounds on every call, with a
            straight-through gradient. Calling `pack` on them after training packs them.
        device: a device for the whole result, or a mesh to shard it over by Flax's annotations.
            By default each leaf's result is where the leaf is, with its sharding.
        verbose: print the `report`.
    """
    default = Scheme.create(format, group_size, symmetric, activations, rotate)
    policy = Policy(default, rules, embeddings)
    check_destination(device)
    effort = Effort(bits, tune, loss, resume)
    batches = effort.check(default, calibration, trainable)
    args = batches[0] if batches and not args else args
    survey = Survey(fn, params, args)
    findings, inputs = survey.find(), survey.find_inputs()
    plan = plan_tree(survey, findings, policy)
    if bits is not None or batches:
        survey, findings = _in_floats(fn, args, survey, findings)
    floats, ready = survey.structure.unflatten(survey.leaves), {}
    if bits is not None:
        targets, budget = targets_of(survey, findings, plan), effort.budget(policy, bool(batches))
        chosen = budget.choose(fn, floats, targets, inputs.shared, batches or _as_samples(args))
        schemes = _by_leaf(chosen, targets)
        print_rules(policy, {survey.paths[index]: scheme for index, scheme in schemes.items()})
        plan |= _by_leaf({k: Pack(targets[k].step.folding, s) for k, s in chosen.items()}, targets)
    if batches:
        ready = _calibrate(fn, floats, targets_of(survey, findings, plan), batches, effort)
    if trainable:
        packed = make_trainable(params, plan)
    else:
        # A table's look-ups have no norm before them.
        gains = {
            i: g for i, g in inputs.gains.items() if i in findings and not findings[i].is_table
        }
        packed = pack_leaves(params, plan, ready, gains, device)
    if tune:
        tuned = [index for index in ready if not findings[index].is_table]
        packed = effort.tune_leaves(fn, floats, packed, tuned, inputs, batches)
    if verbose:
        print(report(fn, packed, *args))
    return packed


def _in_floats(
    fn: Callable[..., Any], args: Sequence[Any], survey: Survey, findings: dict[int, Finding]
) -> tuple[Survey, dict[int, Finding]]:
    """The same for the float model, in which trainable leaves are not rounded."""
    if not any(isinstance(leaf, TrainableKernel) for leaf in survey.leaves):
        return survey, findings
    leaves = [leaf.weights if isinstance(leaf, TrainableKernel) else leaf for leaf in survey.leaves]
    survey = Survey(fn, survey.structure.unflatten(leaves), args)
    return survey, survey.find()


def _as_samples(args: Batch) -> list[Batch]:
    is_abstract = any(
        isinstance(a, jax.ShapeDtypeStruct | jax.core.Tracer) for a in jax.tree.leaves(args)
    )
    return [] if is_abstract else read_batches([tuple(args)])


def _calibrate(
    fn: Callable[..., Any],
    params: Any,
    targets: Mapping[Hashable, Target],
    batches: list[Batch],
    effort: Effort,
) -> dict[int, QArray]:
    """The matrices of the planned leaves, by their index, except for those left to rounding."""
    found = calibrate_leaves(fn, params, targets, effort.to_fit(batches), effort.resume)
    return _by_leaf(found, targets)


def _by_leaf(
    found: Mapping[Hashable, Value], targets: Mapping[Hashable, Target]
) -> dict[int, Value]:
    return {index: value for key, value in found.items() for index in targets[key].indices}
