"""Arguments written as Python's literals, or as Gemma's, passed on as JSON while they arrive."""

import json
from functools import cache
from json.encoder import encode_basestring

import regex

from serve_app.gateway.text.parsers.arguments import Emit, escaped, loads
from serve_app.gateway.text.parsers.patterns import NAME, SPACE, marker
from serve_app.gateway.text.parsers.scanner import END, Marker, Markers, Scanner, Step

_DEEPEST = 64
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {
    "n": "\n",
    "t": "\t",
    "r": "\r",
    "b": "\b",
    "f": "\f",
    "\n": "",
    **{char: char for char in "\\'\"/"},
}
_ESCAPE = marker(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|[^uxU\udfff])", "\\", "escape")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_CLOSE = {closer: (marker(rf"{SPACE},?{SPACE}\{closer}"),) for closer in _CLOSERS.values()}
_END_OF_KEYWORDS = (marker(rf"{SPACE},?{SPACE}(?=\))"),)
_COMMA, _COLON = (marker(f"{SPACE},"),), (marker(f"{SPACE}:"),)
_KEYWORD = (marker(f"{SPACE}({NAME}){SPACE}="),)
_BARE_KEY = marker(rf"{SPACE}([^:{{}}\[\]]{{1,256}}+)(?=:)", "", "key")


@cache
def _syntax(quote: str) -> tuple[tuple[Marker, ...], tuple[Marker, ...]]:
    """What a value and a key can begin with. A string's marker means the markers that end it."""
    if quote:
        strings = [marker(SPACE + regex.escape(quote), "", Markers([marker(regex.escape(quote), quote[0])]))]
    else:
        # Some templates do not escape quotes, so a quote ends a string only where a string can end.
        ends = rf"(?={SPACE}[,:)\]}}{END}])"
        strings = [
            marker(SPACE + one, "", Markers([_ESCAPE, marker(one + ends, one[0])]))
            for one in ('"""', "'''", '"', "'")
        ]
    bracket = marker(rf"{SPACE}([\[({{])", "", "bracket")
    word = marker(rf"{SPACE}([^\s,\])}}<]{{1,256}}+)(?=[\s,\])}}])", "", "word")
    return (*strings, bracket, word), (*strings, _BARE_KEY)


class Literals:
    """With no `quote`, the literals are Python's. Each method says whether what it read was whole."""

    def __init__(self, scanner: Scanner, emit: Emit, quote: str) -> None:
        self._scanner, self._emit = scanner, emit
        self._values, self._keys = _syntax(quote)

    def keywords(self) -> Step[bool]:
        """`a=1, b="x"`, up to the parenthesis that closes them."""
        take, before = self._scanner.take, "{"
        while not (yield from take(_END_OF_KEYWORDS)):
            yield from take(_COMMA)
            if not (found := (yield from take(_KEYWORD))):
                return False
            self._emit(f"{before}{encode_basestring(found[1][1])}: ")
            before = ", "
            if not (yield from self.value()):
                return False
        self._emit("{}" if before == "{" else "}")
        return True

    def value(self, depth: int = 0, *, key: bool = False) -> Step[bool]:
        if depth > _DEEPEST or not (
            found := (yield from self._scanner.take(self._keys if key else self._values))
        ):
            return False
        meaning, match = found[0].meaning, found[1]
        if meaning == "bracket":
            return (yield from self._items(_CLOSERS[match[1]], depth))
        if isinstance(meaning, Markers):
            return (yield from self._string(meaning))
        word = match[1].strip() if key else _WORDS.get(match[1], match[1])
        self._emit(encode_basestring(word) if key else _scalar(word))
        return True

    def _items(self, closer: str, depth: int) -> Step[bool]:
        take, first = self._scanner.take, True
        self._emit("{" if closer == "}" else "[")
        while not (yield from take(_CLOSE[closer])):
            if not first:
                if not (yield from take(_COMMA)):
                    return False
                self._emit(", ")
            first = False
            if closer == "}":
                if not (yield from self.value(depth, key=True)) or not (yield from take(_COLON)):
                    return False
                self._emit(": ")
            if not (yield from self.value(depth + 1)):
                return False
        self._emit("}" if closer == "}" else "]")
        return True

    def _string(self, ends: Markers) -> Step[bool]:
        self._emit('"')
        while found := (yield from self._scanner.until(ends, lambda text: self._emit(escaped(text)))):
            if found[0] is not _ESCAPE:
                self._emit('"')
                return True
            if len(code := found[1][1]) > 1:
                self._emit(json.dumps(chr(int(code[1:], 16)))[1:-1])
            else:
                self._emit(escaped(_ESCAPES.get(code, f"\\{code}")))
        return False


def _scalar(word: str) -> str:
    """A number, or one of JSON's three words. Anything else was meant as a string."""
    if loads(word) is not ...:
        return word
    if regex.fullmatch(r"[+-]?(\d+\.\d*|\.\d+)|\+\d+", word, regex.ASCII):
        return repr(float(word))
    return encode_basestring(word)
