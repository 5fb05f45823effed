"""Two `jax.distributed` processes on loopback, each with two simulated devices."""

import socket

import jax
import pytest

from processes import run_processes

WORKER = """
import sys
import jax
address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)

import numpy as np
import jaxq
from meshes import AUTO, EXPLICIT, assert_sharded, make_mesh, place, run
from oracle import Scheme, assert_product, normal, random_weights, weights_of

rng = np.random.default_rng(0)
up, down = random_weights(rng, (64, 256)), random_weights(rng, (256, 64), Scheme("int8", -1))
x, bias, w = normal(rng, (4, 64)), normal(rng, 64), normal(rng, (64, 64))
for mode in (AUTO, EXPLICIT):
    mesh = make_mesh(mode, model=4)
    layers = place(up.qw, mesh, None, "model"), place(down.qw, mesh, "model")
    assert not layers[0].codes.is_fully_addressable
    y, collectives = run(lambda x, ws: jaxq.matmul(x @ ws[0], ws[1], bias), place(x, mesh), layers)
    assert collectives == [("all-reduce", "f32")], collectives
    assert_product(y, x, up.dense @ down.dense, bias)

qw = jaxq.quantize(place(w, mesh, None, "model"), "int8")
assert_sharded(qw, mesh, None, "model")
assert np.abs(weights_of(jax.device_get(place(qw, mesh))).dense - w).max() < np.abs(w).max() / 100
print("done", jax.process_index(), "of", jax.process_count())
jax.distributed.shutdown()
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it runs on CPUs alone")
def test_tensor_parallel_over_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    outputs = run_processes(
        WORKER, [(address, 0), (address, 1)], JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"
    )
    for index, printed in enumerate(outputs):
        assert f"done {index} of 2" in printed
