"""Reading text that is still arriving, from generators that yield whenever they need more of it.

What a scanner finds does not depend on how the text is cut: the earliest marker wins, then the first
in its list, and a marker that may yet match is waited for.
"""

import re
from collections.abc import Callable, Container, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

import regex

T = TypeVar("T")
Step = Generator[None, None, T]

END = "\udfff"  # stands after a reply for patterns to see. No decoded text holds half a surrogate pair


class Marker(NamedTuple):
    pattern: regex.Pattern[str]
    starts: str = ""  # the characters that a match can begin with, for `Scanner.until`
    meaning: Any = None  # for the caller, to tell which marker was found
    sure_after: int | None = None  # if the token limit cuts it after this many characters, it is not text


class Markers:
    def __init__(self, markers: Iterable[Marker]) -> None:
        self.all = tuple(markers)
        starts = "".join(marker.starts for marker in self.all) or END
        self.find_start = re.compile(f"[{re.escape(starts)}]").search


Found = tuple[Marker, regex.Match[str]]


class Scanner:
    """A match with a group called `name` counts only if the name is among those given."""

    __slots__ = ("cut", "ended", "text")

    def __init__(self, text: str = "") -> None:
        self.text = text  # not yet read
        self.ended = False
        self.cut = False  # whether the token limit ended it

    def until(
        self, markers: Markers, emit: Callable[[str], None], names: Container[str] = ()
    ) -> Step[Found | None]:
        """Emit the text before the next marker, and take that marker. None is the end of the reply."""
        find_start = markers.find_start
        while True:
            text, found = self.text, None
            start = find_start(text)
            while start and not (found := self._match(markers.all, start.start(), names)):
                start = find_start(text, start.end())
            if before := (text[: start.start()] if start else text):
                emit(before)
            if found and not found[1].partial:
                self.text = text[found[1].end() :]
                return found
            if self.ended:
                self.text = ""
                return None
            self.text = text[len(before) :]
            yield

    def take(self, markers: Iterable[Marker], names: Container[str] = ()) -> Step[Found | None]:
        """Take the marker that the text begins with, if it begins with one."""
        while (found := self._match(markers, 0, names)) and found[1].partial:
            if self.ended:
                self.text = ""
                return None
            yield
        if found:
            self.text = self.text[found[1].end() :]
        return found

    def _match(self, markers: Iterable[Marker], at: int, names: Container[str]) -> Found | None:
        whole = self.ended and not self.cut
        text = self.text + END if whole else self.text
        for marker in markers:
            if not (match := marker.pattern.match(text, at, partial=not whole)):
                continue
            if not match.partial:
                if "name" not in marker.pattern.groupindex or match["name"] in names:
                    return marker, match
            elif not self.ended or len(text[at:].strip()) >= (marker.sure_after or len(text) + 1):
                return marker, match
        return None
