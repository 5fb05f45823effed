import os
import zlib

import jax
import numpy as np
import pytest

from gpus import lacks_attention_kernels

# XLA reads these when its back ends start. They let many test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
# For pytest-xdist's workers, whose NumPy threads would otherwise fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

jax.config.update("jax_numpy_rank_promotion", "raise")
# For the tests that ask for a mesh. Everything else stays on the first device.
jax.config.update("jax_num_cpu_devices", 4)
pytest.register_assert_rewrite(
    "oracle", "meshes", "cached_cases", "cpu_cases", "fused_cases", "expert_cases"
)


def pytest_collection_modifyitems(items):
    """On Turing, attention runs in plain JAX and says so. Its results are still checked."""
    if lacks_attention_kernels():
        expected = pytest.mark.filterwarnings("ignore:.*compute capability 8.0:RuntimeWarning")
        for item in items:
            item.add_marker(expected)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so each test has data of its own, the same on every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
