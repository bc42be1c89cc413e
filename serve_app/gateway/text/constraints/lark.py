"""Writing a Lark grammar for llguidance, rule by rule."""

import json
import re
from collections.abc import Mapping, Sequence

ANY_TEXT = "/(?s:.)*/"

# The lexer takes the longest match and never goes back, so what two rules may share stands alone.
_LEXEMES = re.compile(r"[:,] |[\s{}\[\],]|(?:(?!: )[^\s{}\[\],])+")


class Lark:
    """`special_ids` holds the special tokens in the formats' patterns. No text matches such a token."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._rules}.items())

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        self._rules[name := f"rule_{len(self._rules)}"] = '""'
        return name

    def define(self, name: str, body: str) -> str:
        self._rules[name] = body or '""'
        return name

    def rule(self, body: str, option: str = "") -> str:
        if (body, option) not in self._names:
            name = self._names[body, option] = f"rule_{len(self._rules)}"
            self.define(name + option, body)
        return self._names[body, option]

    def either(self, options: Sequence[str]) -> str:
        return self.rule(" | ".join(option or '""' for option in options))

    def text(self, text: str) -> str:
        """Fixed text of a format."""
        return " ".join(
            f"<[{self._special_ids[piece]}]>"
            if index % 2
            else " ".join(map(literal, _LEXEMES.findall(piece)))
            for index, piece in enumerate(self._split(text))
            if piece
        )

    def has_special(self, text: str) -> bool:
        return len(self._split(text)) > 1

    def until(self, closer: str, body: str = ANY_TEXT) -> str:
        """Text that matches the terminal `body`, up to and with the first `closer`."""
        before, *rest = self._split(closer)
        terminal = f"({body}) {literal(before)}" if before else body
        if not rest:
            return self.rule(terminal, "[lazy]")
        return f"{self.terminal(terminal)} {self.text(''.join(rest))}"

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            self._names[body, "terminal"] = self.define(f"TERMINAL_{len(self._rules)}", body)
        return self._names[body, "terminal"]

    def listed(self, items: Sequence[tuple[str, bool]], separator: str, more: str | None = None) -> str:
        """Items in their order, each with whether it is required, and then any number of `more`."""
        rest = f"({separator} {more})*" if more else ""
        first = f"({more} {rest})?" if more else ""
        for item, required in reversed(items):
            first = self.either([f"{item} {rest}"] + ([] if required else [first]))
            rest = self.rule(f"({separator} {item}){'' if required else '?'} {rest}")
        return first


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
