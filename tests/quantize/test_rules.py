"""The rule engine that models, trees and the command line share."""

import pytest

from jaxq._src.quantize.rules import Policy, Scheme, Weight, is_router

DEFAULT = Scheme.create("int4", 32, activations="int8")


def choose(weights, rules=None, embeddings="int8"):
    choices = Policy(DEFAULT, rules, embeddings).choose(dict(enumerate(weights)), "weight")
    return [scheme and str(scheme.weights_only) for scheme, _ in choices.values()]


@pytest.mark.parametrize(
    "spelling",
    ["layers/{}/{}", "layers/{}/{}/kernel", "layers/{}/{}/kernel/value", "layers.{}.{}.weight"],
)
@pytest.mark.parametrize("first", ["layers/0/*", "layers.0.*"])
def test_the_same_rules_serve_models_trees_and_checkpoints(spelling, first):
    weights = [Weight([spelling.format(i, name)]) for i in (0, 1) for name in ("up", "down")]
    assert choose(weights, {first: None, "*/down": "int8"}) == [None, None, "int4/32", "int8"]


def test_a_pattern_that_matches_as_it_is_spelled_matches_nothing_else():
    weights = [Weight([path]) for path in ("a/down", "b/down/kernel", "c.down")]
    assert choose(weights, {"*/down": None}) == [None, "int4/32", "int4/32"]


def test_only_a_rule_packs_what_stays_in_float_by_default():
    weights = [Weight([name], float_because="a router") for name in "ab"]
    assert choose(weights, {"b": "int8"}) == [None, "int8"]


def test_tied_weights_follow_each_other_and_inherit_no_activations():
    weights = {
        "table": Weight(["table"], is_embedding=True, tie=0),
        "head": Weight(["head"], tie=0),
        "up": Weight(["up"]),
    }
    assert choose(weights.values()) == ["int8", "int8", "int4/32"]
    choices = Policy(DEFAULT, {"head": "int4"}, "int8").choose(weights, "weight")
    assert choices["table"] == choices["head"] == (DEFAULT.weights_only, "head")
    assert choices["up"] == (DEFAULT, None)


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"rules\['up'\] matches no weight; did you mean '\*/up'"):
        choose([Weight(["mlp.up.weight"])], {"up": None})


def test_routers():
    routers = ["blk.0.ffn_gate_inp.weight", "moe/router/kernel", "0.block_sparse_moe.gate.weight"]
    assert all(map(is_router, routers))
    assert not any(map(is_router, ["mlp/gate/kernel", "mlp.gate_proj.weight", "moe/gate_up"]))
