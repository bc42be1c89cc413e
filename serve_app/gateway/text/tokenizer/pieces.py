"""Cutting a text into pieces whose ids, joined, are those of the whole.

A tokenizer first finds its added tokens. It then normalizes, splits and encodes each stretch between two of
them with no regard to the others. So a text can be cut at such a token. The token goes into both pieces,
which lets it strip white space on either side, and tells the tokenizer that the second piece does not open
a text.

Most tokenizers also split a stretch into words, and encode each alone. Where that is known of one, a text
can be cut between a letter and a space too.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import tokenizers
from msgspec.json import decode

from serve_app.gateway.text.tokenizer.controls import spelling_pattern

_WORD_END = re.compile(" (?<=[a-z] )")
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_OPENER, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
# The branches of the regexes that split words. None looks back, or runs from a letter into a space.
_BRANCHES = (
    _SUFFIX,
    *(_OPENER + word for word in (r"\p{L}+", r"[\p{L}\p{M}]+")),
    *(
        f"{_OPENER}{word}{end}"
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for end in ("", f"{_SUFFIX}?")
    ),
    *(r"\p{N}", r"\p{N}{1,3}", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
)
_KNOWN_REGEX = re.compile(rf"(?:(?:{'|'.join(map(re.escape, _BRANCHES))})\|)+")


class Cutter:
    """Safe to share between threads."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.name = secrets.token_bytes(16)  # no other tokenizer in this process has it
        added = backend.get_added_tokens_decoder().values()
        normalizes = bool(_steps(backend.normalizer, "normalizers"))
        self._cuts_words = _keeps_words_apart(backend)
        # Whether one of the others is found depends on its neighbours.
        certain = [
            token.content
            for token in added
            if not (token.single_word or (token.normalized and normalizes))
            and token.content == token.content.strip()
        ]
        self._candidate = re.compile(spelling_pattern(filter(None, certain)))
        self._all = {token.content for token in added}
        self._joined = "\0".join(self._all)
        self._starts = {each[:size] for each in self._all for size in range(1, len(each))}
        self._ends = {each[size:] for each in self._all for size in range(1, len(each))}
        self._verdicts: dict[str, bool] = {}  # at most one for each added token

    def pieces(self, text: str, least_chars: int) -> Iterator[tuple[str, int]]:
        """Each comes with how many of its first tokens repeat the end of the one before."""
        # Added tokens come first, since after an edit those cuts fall where they did before.
        for place, stretch in enumerate(self._stretches(text, least_chars)):
            start, repeated_tokens = 0, 1 if place else 0
            while self._cuts_words and (found := _WORD_END.search(stretch, start + least_chars)):
                yield stretch[start : found.start()], repeated_tokens
                start, repeated_tokens = found.start(), 0
            yield stretch[start:], repeated_tokens

    def _stretches(self, text: str, least_chars: int) -> Iterator[str]:
        start, position = 0, least_chars
        while found := self._candidate.search(text, position):
            end = found.end(found.lastindex or 0)
            if self._stands_alone(text[found.start() : end]):
                yield text[start:end]
                start, position = found.start(), end + least_chars
            else:
                position = found.end()
        yield text[start:]

    def _stands_alone(self, token: str) -> bool:
        """Whether no added token can overlap it, so that the tokenizer finds it wherever it is spelt."""
        if token not in self._verdicts:
            places = range(len(token) + 1)
            parts = {token[start:end] for end in places for start in range(end)} - {token}
            self._verdicts[token] = (
                self._joined.count(token) == 1
                and self._all.isdisjoint(parts)
                and not any(token[:at] in self._ends or token[at:] in self._starts for at in places)
            )
        return self._verdicts[token]


def _keeps_words_apart(backend: tokenizers.Tokenizer) -> bool:
    """Whether it is certain that no id depends on both sides of a `_WORD_END`."""
    added = backend.get_added_tokens_decoder().values()
    *splits, last = _steps(backend.pre_tokenizer, "pretokenizers") or [{"type": None}]
    return (
        last["type"] == "ByteLevel"
        and all(map(_is_known_split, splits))
        and all(step["type"] == "NFC" for step in _steps(backend.normalizer, "normalizers"))
        and not any(token.single_word or _WORD_END.search(f"{token.content} ") for token in added)
        and len(backend.pre_tokenizer.pre_tokenize_str("two words")) == 2
    )


def _is_known_split(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "Split", "behavior": "Isolated" | "Removed", "pattern": {"Regex": regex}}:
            return bool(_KNOWN_REGEX.fullmatch(f"{regex}|"))
    return bool(step["type"] == "Digits")


def _steps(stage: Any, listed_as: str) -> list[dict[str, Any]]:
    """Of a normalizer or a pre-tokenizer, which may be a sequence of them."""
    if stage is None:
        return []
    described = decode(stage.__getstate__())
    return list(described.get(listed_as, [described]))
