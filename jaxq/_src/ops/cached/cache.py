"""`KVCache`: the keys and values of the tokens that a layer has seen."""

import dataclasses
import json
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.runtime.checks import as_array
from jaxq._src.runtime.meshes import constrain, count_shards, mesh_axes
from jaxq._src.runtime.native import LAYOUT_VERSION

DTYPES = {
    "bfloat16": jnp.bfloat16,
    "float16": jnp.float16,
    "float32": jnp.float32,
    "int8": jnp.int8,
    "fp8": jnp.float8_e4m3fn,
}
# These are kept as their bits. XLA's CPU back end would widen the whole buffer to write one token.
_STORED_DTYPES = DTYPES | {"bfloat16": jnp.uint16, "fp8": jnp.uint8}
SCALED_FORMATS = ("int8", "fp8")
DIM_MULTIPLE = 16  # The depth of one product on tensor cores.
_COUNTERS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """One layer's keys and values, for `cached_attention`. It is a pytree; `empty` makes one.

    Attributes:
        keys: [batch, kv_heads, capacity, head_dim rounded up to 16]. bfloat16 and fp8 are held as
            unsigned integers with the same bits.
        values: of the same shape.
        key_scales: float32 [batch, kv_heads, capacity] for int8 and fp8, else None.
        value_scales: likewise.
        lengths: int32 [batch], the tokens that each row holds. What lies past them is never used.
        counters: zeros. The CUDA kernel's blocks count their arrivals here, and clear them again.
    """

    keys: jax.Array
    values: jax.Array
    key_scales: jax.Array | None
    value_scales: jax.Array | None
    lengths: jax.Array
    counters: jax.Array
    format: str = dataclasses.field(metadata={"static": True})
    head_dim: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(
        cls,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_dim: int,
        format: DTypeLike = "bfloat16",
        *,
        sharding: NamedSharding | None = None,
    ) -> "KVCache":
        """A cache whose rows have length 0.

        Args:
            capacity: the most tokens that a row can hold.
            format: "bfloat16", "float16", "float32", or "int8" or "fp8", which have a scale for
                each token of each head.
            sharding: of the two axes [batch, kv_heads].
        """
        name = format_name(format)
        rows = check_count(batch, "batch", least=0), check_count(kv_heads, "kv_heads")
        tokens = *rows, check_count(capacity, "capacity")
        head_dim = check_count(head_dim, "head_dim")
        stored = *tokens, head_dim + -head_dim % DIM_MULTIPLE
        if sharding is not None:
            _check_sharding(sharding, rows)

        def scales() -> jax.Array | None:
            return _zeros(tokens, jnp.float32, sharding) if name in SCALED_FORMATS else None

        # Each leaf has a buffer of its own, so that the cache can be donated.
        return cls(
            keys=_zeros(stored, _STORED_DTYPES[name], sharding),
            values=_zeros(stored, _STORED_DTYPES[name], sharding),
            key_scales=scales(),
            value_scales=scales(),
            lengths=_zeros(rows[:1], jnp.int32, sharding),
            counters=_zeros((*rows, _COUNTERS), jnp.int32, sharding),
            format=name,
            head_dim=head_dim,
        )

    @property
    def capacity(self) -> int:
        return self.keys.shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[-3]

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def replace(self, *, lengths: ArrayLike) -> "KVCache":
        """The same buffers with other lengths, to reset rows or roll them back.

        Args:
            lengths: integers [batch], or one for all rows.
        """
        checked = check_lengths(lengths, self.lengths.shape, "lengths")
        # The sum has the sharding of the present lengths, and is a buffer of its own.
        return dataclasses.replace(self, lengths=jnp.zeros_like(self.lengths) + checked)

    def __repr__(self) -> str:
        shape = getattr(self.keys, "shape", None)
        if shape is None or len(shape) < 4:  # A tree of something else, such as shardings.
            return f"KVCache({vars(self)})"
        batch = shape[0] if len(shape) == 4 else shape[:-3]
        return (
            f"KVCache(batch={batch}, capacity={self.capacity}, kv_heads={self.kv_heads}, "
            f"head_dim={self.head_dim}, format={self.format!r})"
        )


def format_name(format: Any) -> str:
    """The name of a cache's format, which may be given as a dtype."""
    for name, dtype in DTYPES.items():
        if format == name if isinstance(format, str) else format in (dtype, np.dtype(dtype)):
            return name
    names = ", ".join(map(repr, DTYPES))
    raise ValueError(f"a cache's format must be one of {names}; got {format!r}")


def check_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python int, not traced; make it a static argument")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if (count := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def check_lengths(value: ArrayLike, batch: tuple[int, ...], name: str) -> jax.Array:
    """int32 of the batch's shape. A constant stays one, so that an overflow can be seen early."""
    lengths = as_array(value, name)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {lengths.dtype}")
    if lengths.shape not in (batch, ()):
        raise ValueError(f"{name} has shape {lengths.shape}, but the batch has shape {batch}")
    with jax.ensure_compile_time_eval():
        if not np.can_cast(lengths.dtype, np.int32):
            least = -1 if jnp.issubdtype(lengths.dtype, jnp.signedinteger) else 0
            lengths = jnp.clip(lengths, least, np.iinfo(np.int32).max)
        lengths = lengths.astype(jnp.int32)
        return lengths if lengths.shape == batch else jnp.broadcast_to(lengths, batch)


def _check_sharding(sharding: Any, rows: tuple[int, int]) -> None:
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) > 2:
        raise ValueError(f"sharding must be a NamedSharding of [batch, kv_heads], got {sharding}")
    split = mesh_axes(sharding.spec, 2)
    for name, size, axes in zip(("batch", "kv_heads"), rows, split, strict=True):
        if size % (shards := count_shards(axes, sharding.mesh)):
            raise ValueError(f"{name}={size} cannot be split among {shards} devices")


def _zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding | None) -> jax.Array:
    if sharding is None:
        return jnp.zeros(shape, dtype)
    sharding = sharding.update(spec=jax.P(*sharding.spec[: len(shape)]))
    if isinstance(jnp.zeros(()), jax.core.Tracer):
        placed: jax.Array = constrain(jnp.zeros(shape, dtype), sharding)
        return placed
    return jnp.zeros(shape, dtype, device=sharding)


jax.export.register_pytree_node_serialization(
    KVCache,
    serialized_name=f"jaxq.KVCache_v{LAYOUT_VERSION}",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
    from_children=lambda static, leaves: KVCache(*leaves, *static),
)
