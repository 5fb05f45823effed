import jax
import pytest


@pytest.fixture(autouse=True)
def full_precision_float_matmuls():
    with jax.default_matmul_precision("highest"):
        yield
