"""Turns tokens into text as they come, never splitting a character or showing a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to.


class Pieces:
    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        # A token's text may depend on the one before it, so the last piece's are decoded again.
        self._old: list[int] = []
        self._new: list[int] = []
        self._taken = 0  # Characters, of those that the new tokens add.
        self._held = ""  # It may be the start of a stop string.
        self.has_stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain, which may be none."""
        self._new.append(token)
        added = self._added()
        whole = added.rstrip(_UNFINISHED)
        fresh, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if added and whole == added:
            self._old, self._new, self._taken = self._new, [], 0
        return self._release(fresh)

    def finish(self) -> str:
        """What was held back. A character that the last token left unfinished is dropped."""
        return "" if self.has_stopped else self._held

    def _added(self) -> str:
        old, both = self._decode(self._old), self._decode(self._old + self._new)
        # A byte that is not yet a character can spoil the bytes before it.
        return both[len(old) :] if both.startswith(old) else self._decode(self._new)

    def _release(self, fresh: str) -> str:
        text = self._held + fresh
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(starts)]
        could_stop = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        cut = next(could_stop, len(text))
        self._held = text[cut:]
        return text[:cut]
