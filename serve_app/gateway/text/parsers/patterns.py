"""The patterns of a declaration, as markers to read by."""

import re
from functools import cache

import regex

from serve_app.config.formats import CallPattern
from serve_app.gateway.text.parsers.scanner import END, Marker, Markers

# Every repetition is bounded, so that no reply makes the scanner hold text without limit.
SPACE = r"\s{0,64}+"
NAME = r"""[^\s<>\[\](){}"',=]{1,128}"""
PLACEHOLDER = re.compile(r"(\{(?:name|key|any|index|number|type|is_string|json|arguments|value)\})")
_GROUPS = {
    "{name}": f"(?P<name>{NAME})",
    "{key}": r"(?P<key>[^<>\n]{1,256}?)",
    "{any}": r"[^<>\[\]]{0,64}?",
    "{index}": r"\d{1,9}",
    "{number}": r"\d{1,9}",
    "{type}": r"(?P<type>\w{1,16})",
    "{is_string}": r"(?P<type>true|false)",
}
_WORD = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|<?[^<\s]+|<")
_BEGINS_ARGUMENTS = {
    "json": r"(?=\{)",
    "quoted": r"(?=\{)",
    "python": rf"(?=\)|{NAME}{SPACE}=)",
    "tags": r"(?=[^\w.:-])",
}


def words(pattern: str) -> list[str]:
    """A pattern's tags, placeholders and other words, between which white space is optional."""
    pieces = PLACEHOLDER.split(pattern)
    return [word for piece in pieces for word in ([piece] if piece in _GROUPS else _WORD.findall(piece))]


def expression(pattern: str) -> str:
    return SPACE.join(_GROUPS.get(word) or regex.escape(word) for word in words(pattern))


def marker(source: str, starts: str = "", meaning: object = None, sure_after: int | None = None) -> Marker:
    return Marker(regex.compile(source, regex.DOTALL), starts, meaning, sure_after)


def tag(pattern: str, meaning: object = None, *, before: str = "", after: str = "") -> Marker:
    """A marker whose first word, once whole, is never text."""
    first = words(pattern)[0]
    return marker(before + expression(pattern) + after, first[0], meaning, len(first))


class CallSyntax:
    """The markers of one way to write calls."""

    def __init__(self, declared: CallPattern) -> None:
        self.declared = declared
        self.wrapped = "{json}" in declared.call
        self.head, _, self.tail = declared.call.partition("{json}" if self.wrapped else "{arguments}")
        # With no tag to know it by, a call can only open the answer or follow another call.
        self.bare = not any(map(str.isalpha, PLACEHOLDER.split(declared.open + self.head)[0]))
        self._begins = SPACE + _BEGINS_ARGUMENTS[declared.arguments]
        self.tail_words = [(marker(SPACE + expression(word)),) for word in words(self.tail)]
        separator = f"{SPACE}(?:{expression(declared.separator)})?{SPACE}[;,]?{SPACE}"
        close = expression(declared.close) or f"(?<=;{SPACE.removesuffix('+')}){END}"
        self.after_call = (
            marker(separator + expression(self.head) + self._begins, "", "call", None if self.bare else 1),
            marker(separator + close, "", "close", 1 if declared.close else None),
        )
        if declared.arguments == "tags":
            self._read_argument_tags(declared.argument)

    def openers(self, header: str) -> list[Marker]:
        opening = self.declared.open + self.head
        if self.bare:
            return [marker(SPACE + expression(opening) + self._begins, "", self)]
        found = [tag(one, self, after=self._begins) for one in with_and_without(header, opening)]
        if self.declared.close and "{any}" not in self.declared.open:
            found.append(tag(self.declared.open + self.declared.close))  # a list of no calls
        return found

    def _read_argument_tags(self, argument: str) -> None:
        head, _, tail = argument.partition("{value}")
        ends_call = (
            expression(self.tail[: self.tail.find(">") + 1] or self.tail) if self.tail.strip() else END
        )
        self.next_argument = (
            marker(f"(?={SPACE}{ends_call})", "", "end", 1),
            marker(SPACE + expression(head), "", "argument", 1),
        )
        # Only the padding that the pattern itself has is not part of a value.
        self.padding = (marker(regex.escape(pad)),) if (pad := head[len(head.rstrip()) :]) else ()
        pad = tail[: len(tail) - len(tail.lstrip())]
        padded, next_head = f"(?:{regex.escape(pad)})?", expression(PLACEHOLDER.split(head)[0])
        last = f"{expression(self.tail)}{SPACE}(?:{expression(self.declared.close)})?{SPACE}{END}"
        ends = [
            # A value may hold its own closing tag, so what follows the tag decides.
            marker(
                f"{padded}{expression(tail)}(?={SPACE}(?:{next_head}|{ends_call}|{END}))",
                pad[:1] + tail.lstrip()[0],
            ),
            # Models forget the closing tag: at the end of the reply, or on the line before the next argument.
            marker(f"{padded}(?={last})", pad[:1] + self.tail.lstrip()[:1]),
        ]
        if pad:
            unseen = expression(head).replace("?P<key>", "?P<name>")
            ends.append(marker(f"{regex.escape(pad)}(?={unseen})", pad[0]))
        self.value_ends = Markers(ends)


call_syntax = cache(CallSyntax)


def with_and_without(header: str, pattern: str) -> list[str]:
    """A block's opening with its header, and without it where a tag is left to know it by."""
    rest = pattern.removeprefix(header)
    return [pattern, rest] if rest != pattern and rest.startswith("<") else [pattern]
