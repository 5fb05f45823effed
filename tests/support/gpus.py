"""What the GPU under test cannot run."""

import jax
import pytest

from jaxq._src.runtime import native


def lacks_attention_kernels():
    return jax.default_backend() == "gpu" and native.oldest_cuda_architecture() < 80


def skip_without_attention_kernels():
    if lacks_attention_kernels():
        pytest.skip("this card has no attention kernel")
