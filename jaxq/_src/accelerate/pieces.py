"""Takes a large kernel apart without copying it, for a device to work on piece by piece."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxq._src.ops.contraction import Folding


def each_matrix(kernel: Any, folding: Folding) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each matrix's index in the stack and its weights [K, N], wherever the kernel is."""
    if isinstance(kernel, jax.Array) and _is_on_host(kernel):
        kernel = np.asarray(kernel)  # NumPy slices and transposes without copying.
    *batch, k, n = folding.folded_shape
    for layer in np.ndindex(kernel.shape[: -len(folding.shape)]):
        one = (kernel[layer] if layer else kernel).reshape(folding.split_shape)
        matrices = one.transpose(folding.batch + folding.inputs + folding.outputs)
        matrices = matrices.reshape(*batch, k, n)
        for index in np.ndindex(*batch):
            yield layer + index, matrices[index] if index else matrices


def _is_on_host(array: jax.Array) -> bool:
    is_offloaded = "host" in (array.sharding.memory_kind or "")
    return is_offloaded or all(device.platform == "cpu" for device in array.devices())
