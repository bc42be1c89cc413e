"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopMatcher:
    """Holds back only text that may yet become a stop string."""

    __slots__ = ("_first_chars", "_held", "_include", "_stops", "matched")

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self._stops = sorted(stops)
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._include = include
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, *, armed: bool = True) -> str:
        """The text that is now safe to send. A stop string that ends while not `armed` is plain text."""
        if not self._held and self._first_chars.isdisjoint(text):
            return text
        seen = len(self._held)
        text = self._held + text
        if armed and (span := self._first_match(text, seen)):
            end, start = span
            self.matched, self._held = text[start:end], ""
            return text[: end if self._include else start]
        cut = self._open_from(text)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, seen: int) -> tuple[int, int] | None:
        """The (end, start) of the stop that ends first, which does not depend on how the text was cut."""
        spans = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(seen - len(stop) + 1, 0))) >= 0
        ]
        return min(spans, default=None)

    def _open_from(self, text: str) -> int:
        """Where the longest tail begins that is the start of a stop string."""
        for start, char in enumerate(text):
            if char in self._first_chars:
                tail = text[start:]
                nearest = bisect_left(self._stops, tail)
                if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                    return start
        return len(text)
