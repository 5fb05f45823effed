"""Runs a model's programs on its devices, in a few fixed shapes."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxq._src.lm.generation import programs
from jaxq._src.lm.generation.programs import Arrays, Flat, Setup
from jaxq._src.lm.generation.sampling import Rows, Sampler
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.model.layout import Params, by_role
from jaxq._src.lm.model.memory import capacity_of, first_device, needing_memory
from jaxq._src.lm.model.placement import cache_sharding, replicated
from jaxq._src.ops.cached.cache import KVCache
from jaxq._src.ops.cached.operands import Rotary
from jaxq._src.runtime.meshes import count_shards, mesh_axes

# A row's capacity is a power of two. It is at least what these allow, so that few are compiled.
_LEAST_CAPACITY, _LEAST_ROW_BYTES = 1024, 2**28
_MOST_LOGITS_CHUNK = 512
_CPU_BURST_BYTES = 3 * 2**29


class Pace(NamedTuple):
    chunks: tuple[int, ...]  # The sizes in which a prompt is read, from the smallest.
    burst: int  # Steps of decoding in one program.
    rows: int  # The most in a batch, by default. Up to 16, a row's bits depend on no other.
    repeats: int = 2  # This many chunks of one size cost less than one of the next.
    by_layer: bool = False  # Whether a burst, which is then of 1, has a program for each layer.


ACCELERATOR_PACE = Pace((128, 1024), 8, 16)


def cpu_pace(params: Params) -> Pace:
    """A burst spreads the cost of a dispatch, and is still over in a tenth of a second."""
    nbytes = _bytes_of(params)
    # XLA is slow to compile all of a model's float matmuls, and would widen their weights at once.
    is_float = 2 * _bytes_of([w for w in params.values() if isinstance(w, jax.Array)]) > nbytes
    burst = 1 if is_float else min(max(_CPU_BURST_BYTES // nbytes, 1), 16)
    return Pace((64, 256), burst, 8, repeats=3, by_layer=is_float)


class Runner:
    def __init__(
        self, config: Config, params: Params, cache_format: str, mesh: Mesh | None
    ) -> None:
        self.setup, self.cache_format = Setup(config, mesh), cache_format
        self.device = first_device(mesh)
        self._outer, self._layers = by_role(config, params)
        self._weight_bytes = _bytes_of(params)
        self.pace = cpu_pace(params) if self.device.platform == "cpu" else ACCELERATOR_PACE
        self._tables: dict[int, list[Rotary]] = {}
        self._flat: dict[int, Flat] = {}
        self._warm: set[int] = set()  # The capacities for which every chunk has been compiled.

    def capacity_for(self, tokens: int) -> int:
        affordable = 2 ** (max(_LEAST_ROW_BYTES // self._token_bytes, 1).bit_length() - 1)
        generous = min(max(_LEAST_CAPACITY, affordable), 16 * _LEAST_CAPACITY)
        return min(max(_power_of_two(tokens), generous), self.setup.config.context)

    def rows_for(self, prompts: int, capacity: int, most: int | None) -> int:
        """By default, few enough that their caches leave memory to spare."""
        rows = min(_power_of_two(prompts), most or self.pace.rows)
        if most is None and (limit := capacity_of(self.device)) is not None:
            while rows > 1 and self._cache_bytes(rows, capacity) > (limit - self._weight_bytes) / 2:
                rows //= 2
        return rows

    @contextlib.contextmanager
    def room_for(self, rows: int, capacity: int) -> Iterator[None]:
        nbytes = self._weight_bytes + self._cache_bytes(rows, capacity)
        what = f"the weights and a cache of {rows} x {capacity} tokens"
        with needing_memory(
            nbytes, self.device, what, "use fewer rows or tokens, or an int8 cache"
        ):
            yield

    def empty_caches(self, rows: int, capacity: int) -> list[KVCache]:
        setup, format = self.setup, self.cache_format
        return [programs.empty_cache(setup, rows, capacity, format) for _ in self._layers]

    def roll_back(self, caches: list[KVCache], length: int) -> list[KVCache]:
        return [programs.roll_back(self.setup, cache, np.int32(length)) for cache in caches]

    def read_prompt(
        self, tokens: Sequence[int], sampler: Sampler, row: Rows, caches: list[KVCache]
    ) -> tuple[Rows, list[KVCache]]:
        """Appends `tokens` to caches of one row, and chooses the token after them."""
        if (capacity := caches[0].capacity) not in self._warm:
            caches = self._compile_chunks(caches)
            self._warm.add(capacity)
        ids, chunks = np.array([tokens], np.int32), self.pace.chunks
        while ids.size:
            size = next((n for n in chunks if self.pace.repeats * n >= ids.size), chunks[-1])
            chunk, ids = ids[:, :size], ids[:, size:]
            x, caches = self._read_chunk(chunk, size, caches)
        last = programs.take_token(x, np.int32(chunk.size - 1))
        return programs.choose(self.setup, self._outer, last, sampler, row), caches

    def decode(
        self, sampler: Sampler, active: np.ndarray, rows: Rows, caches: list[KVCache]
    ) -> tuple[Rows, list[KVCache], jax.Array]:
        """A burst of steps. The tokens are [burst, rows], or [rows] if it goes by layer."""
        capacity, state = caches[0].capacity, (sampler, self.put(active), rows, caches)
        if capacity not in self._flat:
            self._flat[capacity] = Flat(*jax.tree.flatten(self._arrays(capacity)))
        run = functools.partial(programs.steps, self.pace.burst, self.setup, self._flat[capacity])
        if self.pace.by_layer:
            run = functools.partial(programs.step, self.setup, self._arrays(capacity))
        rows, caches, tokens = run(*state)
        return rows, caches, tokens

    def logits(self, ids: np.ndarray) -> list[jax.Array]:
        """In chunks along the tokens, of which the last is padded."""
        rows, tokens = ids.shape
        capacity = max(_power_of_two(tokens), self.pace.chunks[0])
        size, pieces = min(capacity, _MOST_LOGITS_CHUNK), []
        with self.room_for(rows, capacity):
            caches = self.empty_caches(rows, capacity)
            for start in range(0, tokens, size):
                x, caches = self._read_chunk(ids[:, start : start + size], size, caches)
                pieces.append(programs.to_logits(self.setup, self._outer, x))
            jax.block_until_ready(pieces)
        return pieces

    def put(self, tree: Any) -> Any:
        return replicated(tree, self.setup.mesh)

    def _compile_chunks(self, caches: list[KVCache]) -> list[KVCache]:
        """Runs chunks of nothing but padding, through one layer of each kind."""
        arrays, layers = self._arrays(caches[0].capacity), self.setup.config.layers
        kinds = {(layers[i], jax.tree.structure(w)): i for i, w in enumerate(self._layers)}
        caches = list(caches)
        for size in self.pace.chunks:
            ids, lengths = self.put((np.zeros((1, size), np.int32), np.zeros(1, np.int32)))
            x = programs.embed(self.setup, self._outer, ids)
            for i in sorted(kinds.values()):
                x, caches[i] = programs.run_layer(self.setup, arrays, i, x, caches[i], lengths)
            programs.take_token(x, np.int32(0))
        return caches

    def _read_chunk(
        self, ids: np.ndarray, size: int, caches: list[KVCache]
    ) -> tuple[jax.Array, list[KVCache]]:
        rows, tokens = ids.shape
        padded = np.pad(ids, ((0, 0), (0, size - tokens)))
        padded, lengths = self.put((padded, np.full(rows, tokens, np.int32)))
        x = programs.embed(self.setup, self._outer, padded)
        # Behind a long queue of chunks, Ctrl-C would have to wait for all of them.
        caches[0].lengths.block_until_ready()
        return programs.run_layers(self.setup, self._arrays(caches[0].capacity), x, caches, lengths)

    def _arrays(self, capacity: int) -> Arrays:
        if capacity not in self._tables:
            ropes = self.setup.config.ropes
            self._tables[capacity] = self.put([rope.tables(capacity) for rope in ropes])
        return Arrays(self._outer, self._layers, self._tables[capacity])

    @functools.cached_property
    def _token_bytes(self) -> int:
        config = self.setup.config
        sizes = 1, _LEAST_CAPACITY, config.kv_heads, config.head_dim, self.cache_format
        cache: KVCache = jax.eval_shape(lambda: KVCache.empty(*sizes))
        return len(self._layers) * (cache.nbytes // _LEAST_CAPACITY)

    def _cache_bytes(self, rows: int, capacity: int) -> float:
        """On each device. A batch needs one more row, into which prompts are read."""
        total = (rows + (rows > 1)) * capacity * self._token_bytes
        sharding = cache_sharding(self.setup.mesh, rows, self.setup.config.kv_heads)
        if sharding is None:
            return total
        return total / count_shards(sum(mesh_axes(sharding.spec, 2), ()), sharding.mesh)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _bytes_of(tree: Any) -> int:
    """On each device."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
