"""What `jax.export` needs to know about jaxq."""

import dataclasses
import json
from typing import Any

import jax

from jaxq._src.array.qarray import QArray, unflatten
from jaxq._src.array.streams import Streams
from jaxq._src.array.tiles import Tiles
from jaxq._src.array.transform import ExtendedTransform, InputTransform
from jaxq._src.array.transposed import Transposed
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.ops.define import operation_names
from jaxq._src.runtime import native
from jaxq._src.runtime.native import LAYOUT_VERSION


def disabled_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` of `jax.export.export` that let a program call jaxq's kernels."""
    operations = *operation_names(), "dequantize", "fused_matmul"
    return [jax.export.DisabledSafetyCheck.custom_call(native.target(op)) for op in operations]


def _to_json(static: tuple[Any, ...]) -> bytes:
    codec, group_size, k_padding, n_padding, storage = static
    sizes = group_size, k_padding, n_padding, *dataclasses.astuple(storage)
    return json.dumps([codec.name, *sizes]).encode()


def _from_json(text: bytes) -> tuple[Any, ...]:
    name, group_size, k_padding, n_padding, *of_streams = json.loads(text)
    storage = Streams(*of_streams) if of_streams else Tiles()
    return get_format(name), group_size, k_padding, n_padding, storage


def register(kind: type, to_json: Any, from_json: Any, from_children: Any = None) -> None:
    """Lets an exported function take a `kind` as an argument."""
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jaxq.{kind.__name__}_v{LAYOUT_VERSION}",
        serialize_auxdata=to_json,
        deserialize_auxdata=from_json,
        from_children=from_children,
    )


def _dump_tuple(static: tuple[Any, ...]) -> bytes:
    return json.dumps(static).encode()


def _load_tuple(text: bytes) -> tuple[Any, ...]:
    return tuple(json.loads(text))


register(QArray, _to_json, _from_json)
register(InputTransform, _dump_tuple, _load_tuple)
register(ExtendedTransform, _dump_tuple, _load_tuple)
register(Transposed, _dump_tuple, _load_tuple)
# Programs from release 0.1.0 hold sub1 under this name.
register(
    type("StreamArray", (), {}),
    None,
    lambda text: (get_format("sub1"), PER_CHANNEL, 0, 0, Streams(*json.loads(text))),
    unflatten,
)
