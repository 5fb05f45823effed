"""Stacks of experts that are one tensor, such as `experts.gate_up_proj`: which way they lie."""

from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.scaled import FLOAT8

_PAIR = "gate_up_proj", "down_proj"
# Some versions of transformers store the experts of these models [E, K, N].
_EITHER_WAY = "qwen3_vl_moe", "llama4", "gpt_oss"


def fused_with(shards: Shards, ending: str) -> list[str]:
    """The stacks that have a tensor of their own name plus `ending`."""
    stacks = (name for name, info in shards.tensors.items() if len(info.shape) == 3)
    return [name for name in stacks if name + ending in shards.tensors]


def has_inputs_first(shards: Shards, name: str, model_type: object) -> bool:
    """Whether a stack is [E, K, N] and not [E, N, K].

    One may be square, but a block's two are [hidden, 2 x width] and [width, hidden] only one way.
    """
    block, dot, role = name.rpartition(".")
    pair = [block + dot + part for part in _PAIR]
    if role in _PAIR and all(
        p in shards.tensors and len(shards.tensors[p].shape) == 3 for p in pair
    ):
        for inputs_first in (True, False):
            (hidden, both), (width, outputs) = (_sizes(shards, p, inputs_first) for p in pair)
            if (hidden, both) == (outputs, 2 * width):
                return inputs_first
    if str(model_type).startswith(_EITHER_WAY):
        raise ValueError(
            f"the fused experts of {model_type} may be [E, K, N] or [E, N, K], and the shapes of "
            f"{' and '.join(_PAIR)} do not tell which"
        )
    return False


def _sizes(shards: Shards, name: str, inputs_first: bool) -> tuple[int, int]:
    """K and N. A byte that is no float holds two inputs."""
    info = shards.tensors[name]
    k, n = info.shape[1:] if inputs_first else info.shape[:0:-1]
    return k * (2 if info.dtype.itemsize == 1 and info.dtype not in FLOAT8 else 1), n
