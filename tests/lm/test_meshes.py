"""A model on a mesh, in one process and in two."""

import socket

import jax
import numpy as np
import pytest

import jaxq.lm
from jaxq._src.lm.generation import programs
from language_models import EXPECTED, IDS, MODELS, assert_logits, float_model
from meshes import AUTO, EXPLICIT, assert_sharded, make_mesh, run
from processes import run_processes

LAYER = "model.layers.0"


def test_tensor_and_data_parallel():
    given, mesh = make_mesh(EXPLICIT), make_mesh(AUTO)
    with jax.set_mesh(given):
        model = jaxq.lm.load(MODELS / "mistral", None, "float32", mesh=given)
    assert_sharded(model.params[f"{LAYER}.mlp.up_proj.weight"], mesh, None, "model")
    assert_sharded(model.params[f"{LAYER}.mlp.down_proj.weight"], mesh, "model")
    assert_sharded(model._runner.empty_caches(2, 256)[0].keys, mesh, "data", "model")
    prompts = [IDS[0], IDS[1, :3], IDS[1]]
    expected = float_model("mistral").generate(prompts, 5, batch_size=2)
    with jax.set_mesh(given):
        assert model.generate(prompts, 5, batch_size=2) == expected
        assert list(float_model("mistral").stream(IDS[0], 5)) == expected[0]


def test_packed_experts_are_split_and_no_weight_is_gathered():
    mesh, folder = make_mesh(AUTO, expert=2, model=2), MODELS / "granitemoe"
    model, alone = (jaxq.lm.load(folder, "int8", "float32", mesh=m) for m in (mesh, None))
    stack = model.params[f"{LAYER}.mlp.experts.down_proj"].matrix
    assert_sharded(stack, mesh, ("expert", "model"))
    assert_sharded(model.params[f"{LAYER}.self_attn.q_proj.weight"].matrix, mesh, None, "expert")

    def logits(model):
        runner = model._runner

        def step(arrays, caches):
            x = programs.embed(runner.setup, arrays.outer, IDS[:, :3])
            x, _ = programs.run_layers(runner.setup, arrays, x, caches, np.int32([3, 3]))
            return programs.to_logits(runner.setup, arrays.outer, x)

        return run(step, runner._arrays(8), runner.empty_caches(2, 8))

    actual, collectives = logits(model)
    assert {dtype for _, dtype in collectives} == {"f32"}
    assert_logits(actual, logits(alone)[0], 1e-4 if jax.default_backend() == "cpu" else 2e-2)
    assert_logits(actual, EXPECTED["granitemoe"][:, :3], 0.1)


WORKER = """
import sys
import jax
address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import jaxq.lm
from language_models import MODELS

model = jaxq.lm.load(MODELS / "mistral", None, mesh=2)
(shard,) = model.params["lm_head.weight"].addressable_shards
assert shard.data.shape == (32, 24)
model.save(folder)
# Without a seed, the processes must agree on one. With top_k=1 it does not matter which.
print("reply", model.generate([5, 6, 7], 4, temperature=1, top_k=1))
jax.distributed.shutdown()
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it runs on CPUs alone")
def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    arguments = [(address, index, tmp_path) for index in range(2)]
    outputs = run_processes(WORKER, arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
    original = float_model("mistral")
    for printed in outputs:
        assert f"reply {original.generate([5, 6, 7], 4)}" in printed
    jax.tree.map(
        np.testing.assert_array_equal, jaxq.lm.load(tmp_path, None).params, original.params
    )
