"""Calls, loops and branches with weights inside. Each is built again around a walked body."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxq._src.accelerate.digits import Digits
from jaxq._src.accelerate.program import Program
from jaxq._src.accelerate.views import View
from jaxq._src.accelerate.walk import Outcome, Site
from jaxq._src.runtime.jaxprs import scan_counts


def _call(site: Site) -> Outcome:
    return Outcome(*site.enter(site.params["call_jaxpr"], site.views))


def _jit(site: Site) -> Outcome:
    program, results = site.enter(site.params["jaxpr"], site.views)
    donated = zip(site.params["donated_invars"], site.views, strict=True)
    options: dict[str, Any] = {
        "donate_argnums": [
            place for place, (gone, view) in enumerate(donated) if gone and not view
        ],
        "compiler_options": dict(site.params["compiler_options_kvs"]) or None,
    }
    for name, views, kind in (
        ("in_shardings", site.views, tuple),
        ("out_shardings", results, list),
    ):
        # A sharding is that of the float array, so packed leaves keep their own.
        shardings = kind(
            sharding if isinstance(sharding, jax.sharding.Sharding) and not view else None
            for sharding, view in zip(site.params[name], views, strict=True)
        )
        if any(shardings):
            options[name] = shardings
    return Outcome(jax.jit(program, **options), results)


def _remat(site: Site) -> Outcome:
    program, results = site.enter(site.params["jaxpr"], site.views)
    prevent_cse = site.params["prevent_cse"]
    prevent_cse = any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse
    is_recomputation = prevent_cse and site.params["differentiated"]
    body = jax.checkpoint(program, prevent_cse=prevent_cse, policy=site.params["policy"])

    def run(*operands: Any) -> Any:
        # Without the barrier, XLA would keep the forward pass's values after all.
        return body(*(lax.optimization_barrier(operands) if is_recomputation else operands))

    return Outcome(run, results)


def _scan(site: Site) -> Outcome:
    shared, carried = scan_counts(site.params)
    first = shared + carried
    site.to_float(range(shared, first), "it is carried from step to step")
    for place, view in enumerate(site.views[first:], first):
        if view and view.packing and not set(view.axes[0]) <= set(view.stack):
            site.to_float([place], "its first axis is not a stack that it was packed as")
    stacks = site.views[first:]
    rows = [view and _one_step(view) for view in stacks]
    views = [*site.views[:first], *rows]

    # A gradient's forward pass hands the weights of each step on to the backward pass.
    unchecked, _ = site.scope.walker.walk_once(site.params["jaxpr"], views, site.is_backward)
    floats = [
        place
        for place, view in enumerate(unchecked.results)
        if view and (place < carried or not _can_be_collected(view))
    ]
    program, results = site.enter(site.params["jaxpr"], views, floats)
    options = {name: site.params[name] for name in ("length", "reverse", "unroll")}

    def run(*operands: Any) -> list[Any]:
        xs = [
            x.restacked(view, _loop_first(view)) if view else x
            for x, view in zip(operands[first:], stacks, strict=True)
        ]

        def body(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
            parts = zip(sliced, xs, stacks, strict=True)
            sliced = [x._replace(matrices=part) if view else part for part, x, view in parts]
            pairs = zip(program(*operands[:shared], *carry, *sliced), results, strict=True)
            outputs = [y.restacked(view, _own_stack(view)) if view else y for y, view in pairs]
            return outputs[:carried], outputs[carried:]

        scanned = [x.matrices if view else x for x, view in zip(xs, stacks, strict=True)]
        carry, ys = lax.scan(body, list(operands[shared:first]), scanned, **options)
        return [*carry, *ys]

    loop = program.traced_once((shared, carried, *stacks, *options.values()), run)
    collected = (v.restacked(_own_stack(v)) if v and v.packing else v for v in results)
    return Outcome(loop, [view and view.stacked(options["length"], 0) for view in collected])


def _can_be_collected(view: View) -> bool:
    """Whether the same view holds for each step, once its matrices are cut from their stack."""
    first_fixed = view.k_axis if view.packing else 0
    return not view.is_scaled and all(axis < first_fixed for axis in view.shifted)


def _own_stack(view: View) -> list[Digits]:
    return [(digit,) for digit in view.stack]


def _loop_first(view: View) -> list[Digits]:
    """The stack's axes, with the one that a scan runs over in front."""
    return [view.axes[0], *((digit,) for digit in view.stack if digit not in view.axes[0])]


def _one_step(view: View) -> View:
    step = view.keeping(range(1, len(view.axes)))
    if view.packing:
        return step.restacked(_loop_first(view)[1:])
    return step.noting(indexed=view.notes.indexed + view.axes[0])


def _while(site: Site) -> Outcome:
    tested = site.params["cond_nconsts"]
    first = tested + site.params["body_nconsts"]
    site.to_float(range(first, len(site.views)), "it is carried from step to step")
    state = site.views[first:]
    test, _ = site.enter(site.params["cond_jaxpr"], site.views[:tested] + state)
    body, _ = site.enter(site.params["body_jaxpr"], site.views[tested:], range(len(state)))

    def run(*operands: Any) -> Any:
        return lax.while_loop(
            lambda state: test(*operands[:tested], *state)[0],
            lambda state: body(*operands[tested:first], *state),
            list(operands[first:]),
        )

    return Outcome(body.traced_once((test, tested, first), run))


def _cond(site: Site) -> Outcome:
    jaxprs, views = site.params["branches"], site.views[1:]
    unchecked = [site.scope.walker.walk_once(one, views, site.is_backward)[0] for one in jaxprs]
    floats = [place for place in range(len(site.eqn.outvars)) if not _agree(unchecked, place)]
    programs, found = zip(*(site.enter(one, views, floats) for one in jaxprs), strict=True)
    results = [_either(list(filter(None, column))) for column in zip(*found, strict=True)]

    def branch(program: Program, *operands: Any) -> list[Any]:
        outputs = program(*operands)
        for place, view in enumerate(results):
            if view and not program.results[place]:  # Scales of zero make weights of zero.
                other = next(one for one in programs if one.results[place])
                outputs[place] = jax.tree.map(
                    jnp.zeros_like, jax.eval_shape(other, *operands)[place]
                )
        return outputs

    branches = [functools.partial(branch, program) for program in programs]
    if (platforms := site.params.get("branches_platforms")) is None:
        return Outcome(lambda index, *operands: lax.switch(index, branches, *operands), results)
    # Each branch must be lowered only for its own platforms. None stands for all the others.
    pairs = zip(platforms, branches, strict=True)
    named = {name: branch for names, branch in pairs for name in names or ("default",)}
    return Outcome(lambda _, *operands: lax.platform_dependent(*operands, **named), results)


def _agree(branches: Sequence[Program], place: int) -> bool:
    """Whether each gives weights that are packed alike, or zeros, as a gradient's branches do."""
    views = {one.results[place] for one in branches if not _is_blank(one, one.outputs[place])}
    return len(views) == 1 and all(view and not view.notes.rows for view in views)


def _is_blank(program: Program, atom: Any) -> bool:
    """Whether it is all zeros, or has no values in particular."""
    if isinstance(atom, Literal):
        return not np.any(atom.val)
    eqn = next((step.eqn for step in program.steps if atom in step.outputs), None)
    if eqn is not None and eqn.primitive.name == "broadcast_in_dim":
        return _is_blank(program, eqn.invars[0])
    return eqn is not None and eqn.primitive.name in ("empty", "empty2")


def _either(views: Sequence[View]) -> View | None:
    names = dict.fromkeys(name for view in views for name in view.names)
    return views[0].replace(names=tuple(names)) if views else None


RULES = {
    "closed_call": _call,
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
}
