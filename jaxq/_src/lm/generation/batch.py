"""Decodes many prompts in a few rows. A row that has finished takes the next prompt."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxq._src.lm.generation import programs
from jaxq._src.lm.generation.replies import Reply
from jaxq._src.lm.generation.runner import Runner
from jaxq._src.lm.generation.sampling import Rows, Sampler, new_rows
from jaxq._src.lm.model.placement import spans_processes
from jaxq._src.ops.cached.cache import KVCache


@dataclasses.dataclass
class History:
    """Caches of one row and the tokens in them, which a later prompt that shares them can skip."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    caches: list[KVCache] | None = None
    skipped: int = 0  # Of the last prompt's tokens.


class _Burst(NamedTuple):
    """Steps that a device is still working on."""

    tokens: jax.Array
    replies: list[Reply | None]  # Those that the rows served when it began.


def run_batch(
    runner: Runner,
    replies: Sequence[Reply],
    sampler: Sampler,
    most_rows: int | None = None,
    history: History | None = None,
) -> Iterator[None]:
    """Completes the replies, and yields whenever some have grown. `history` is for a single one."""
    capacity = runner.capacity_for(max(len(reply.prompt) + reply.limit for reply in replies))
    rows = runner.rows_for(len(replies), capacity, most_rows)
    if spans_processes(runner.setup.mesh):  # Their random seeds and their memory may differ.
        sampler, agreed = multihost_utils.broadcast_one_to_all((sampler, np.int32(rows)))
        rows = int(agreed)
    with runner.room_for(rows, capacity):
        yield from _Batch(runner, sampler, rows, capacity).run(replies, history or History())


class _Batch:
    def __init__(self, runner: Runner, sampler: Sampler, rows: int, capacity: int) -> None:
        self._runner, self._sampler, self._capacity = runner, runner.put(sampler), capacity
        self._replies: list[Reply | None] = [None] * rows
        self._to_start = [0] * rows  # The steps that each row's reply may still need.
        self._rows = self._new_rows([()] * rows, 0)
        # A prompt is read into caches of one row, which a batch of several then copies.
        self._caches = runner.empty_caches(rows, capacity) if rows > 1 else []

    def run(self, replies: Sequence[Reply], history: History) -> Iterator[None]:
        waiting = collections.deque(enumerate(replies))
        bursts: collections.deque[_Burst] = collections.deque()
        # An accelerator has its next burst before the host reads the last, so it never idles.
        depth = 1 if self._runner.device.platform == "cpu" else 2
        while waiting or any(map(_is_open, self._replies)):
            for row in range(len(self._replies)):
                while waiting and not _is_open(self._replies[row]):
                    self._admit(row, *waiting.popleft(), history, is_alone=len(replies) == 1)
                    yield
            while len(bursts) < depth and (active := self._active()).any():
                bursts.append(self._start_burst(active))
            if bursts:
                _deliver(bursts.popleft())
                yield
        if len(replies) == 1:
            history.tokens = replies[0].prompt + replies[0].tokens[:-1]
            history.caches = self._caches

    def _admit(self, row: int, index: int, reply: Reply, history: History, is_alone: bool) -> None:
        runner, is_only_row = self._runner, len(self._replies) == 1
        caches, history.caches = history.caches, None
        if is_only_row and self._caches:
            caches = self._caches
        if caches is None or caches[0].capacity < self._capacity:
            caches = None  # Freed before the larger ones are made.
            history.skipped, caches = 0, runner.empty_caches(1, self._capacity)
        else:
            history.skipped = _shared_start(history.tokens, reply.prompt[:-1]) if is_alone else 0
            caches = runner.roll_back(caches, history.skipped)
        own = self._new_rows([reply.prompt], index)
        own, caches = runner.read_prompt(
            reply.prompt[history.skipped :], self._sampler, own, caches
        )
        if is_only_row:
            self._rows, self._caches = own, caches
        else:
            setup, place = runner.setup, np.int32(row)
            self._rows = programs.insert_row(setup, self._rows, own, place)
            pairs = zip(self._caches, caches, strict=True)
            self._caches = [programs.insert_cache(setup, *pair, place) for pair in pairs]
            history.caches = caches
        self._replies[row], self._to_start[row] = reply, reply.limit - 1
        reply.add(np.asarray(own.tokens).item())

    def _active(self) -> np.ndarray:
        pairs = zip(self._replies, self._to_start, strict=True)
        return np.array([_is_open(reply) and steps > 0 for reply, steps in pairs], np.int32)

    def _start_burst(self, active: np.ndarray) -> _Burst:
        self._rows, self._caches, tokens = self._runner.decode(
            self._sampler, active, self._rows, self._caches
        )
        self._to_start = [steps - self._runner.pace.burst for steps in self._to_start]
        return _Burst(
            tokens, [r if on else None for r, on in zip(self._replies, active, strict=True)]
        )

    def _new_rows(self, prompts: Sequence[Sequence[int]], first: int) -> Rows:
        vocabulary = self._runner.setup.config.vocabulary
        rows: Rows = self._runner.put(new_rows(self._sampler, vocabulary, prompts, first))
        return rows


def _deliver(burst: _Burst) -> None:
    for step in np.atleast_2d(np.asarray(burst.tokens)).tolist():
        for reply, token in zip(burst.replies, step, strict=True):
            if reply is not None and not reply.is_done:
                reply.add(token)


def _is_open(reply: Reply | None) -> bool:
    return reply is not None and not reply.is_done


def _shared_start(old: Sequence[int], new: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))
