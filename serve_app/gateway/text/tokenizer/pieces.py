"""Cutting a text into pieces whose ids, joined, are those of the whole.

A tokenizer first finds its added tokens. It then normalizes, splits and encodes each stretch between two of
them with no regard to the others. So a text can be cut at such a token, and nowhere else with certainty. The
token goes into both pieces, which lets it strip white space on either side, and tells the tokenizer that the
second piece does not open a text.
"""

import re
import secrets
from collections.abc import Iterator

import tokenizers
from msgspec.json import decode

from serve_app.gateway.text.tokenizer.controls import spelling_pattern


class Cutter:
    """Safe to share between threads."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.name = secrets.token_bytes(16)  # no other tokenizer in this process has it
        added = backend.get_added_tokens_decoder().values()
        normalizes = backend.normalizer and decode(backend.normalizer.__getstate__()).get("normalizers") != []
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

    def pieces(self, text: str, least_chars: int) -> Iterator[str]:
        """Each but the first begins with the token that ends the one before, so its first id is a repeat."""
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
