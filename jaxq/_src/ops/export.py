"""What `jax.export` needs to know about jaxq."""

import json
from typing import Any

import jax

from jaxq._src.array.qarray import QArray
from jaxq._src.array.streams import StreamArray
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats import get_format
from jaxq._src.ops.define import operation_names
from jaxq._src.runtime import native
from jaxq._src.runtime.native import LAYOUT_VERSION


def disabled_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` of `jax.export.export` that let a program call jaxq's kernels."""
    operations = *operation_names(), "dequantize"
    return [jax.export.DisabledSafetyCheck.custom_call(native.target(op)) for op in operations]


def _to_json(static: tuple[Any, ...]) -> bytes:
    return json.dumps(static, default=lambda codec: codec.name).encode()


def _from_json(text: bytes) -> tuple[Any, ...]:
    return tuple(get_format(v) if isinstance(v, str) else v for v in json.loads(text))


# So that an exported function can take these as arguments.
for _kind in (QArray, StreamArray, InputTransform):
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"jaxq.{_kind.__name__}_v{LAYOUT_VERSION}",
        serialize_auxdata=_to_json,
        deserialize_auxdata=_from_json,
    )
