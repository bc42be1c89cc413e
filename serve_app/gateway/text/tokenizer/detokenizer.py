"""Token ids to text, one token at a time."""

from codecs import utf_8_decode

from serve_app.gateway.text.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Holds back part of a character until the rest arrives, at a constant cost a token.

    It joins the tokens' bytes, as the grammar engine does, so the text is exactly what a
    constraint saw. `opens_text` drops the space that marks SentencePiece's first word.
    """

    __slots__ = (
        "_after_special",
        "_bytes",
        "_open",
        "_opens_text",
        "_skip",
        "_spaced",
        "_special",
        "_tokenizer",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
        opens_text: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._bytes = tokenizer.token_bytes
        self._special = tokenizer.special_ids
        self._skip = skip_special_tokens
        self._spaced = spaces_between_special_tokens
        self._opens_text = opens_text
        self._after_special = False
        self._open = b""

    def push(self, token_id: int) -> str:
        raw = self._bytes[token_id]
        special = token_id in self._special
        if special:
            if self._skip:
                return ""
            if self._after_special and not self._spaced:
                raw = raw.lstrip(b" ")
        self._after_special = special
        if self._opens_text:
            self._opens_text = False
            if self._tokenizer.drops_leading_space(token_id):
                raw = raw[1:]
        raw = self._open + raw
        text, used = utf_8_decode(raw, "replace", False)
        self._open = raw[used:]
        return text

    def push_all(self, token_ids: list[int]) -> str:
        if self._opens_text or self._after_special or not self._special.isdisjoint(token_ids):
            return "".join(map(self.push, token_ids))
        raw = self._open + b"".join(map(self._bytes.__getitem__, token_ids))
        text, used = utf_8_decode(raw, "replace", False)
        self._open = raw[used:]
        return text

    def holds_bytes(self) -> bool:
        return bool(self._open)

    def flush(self) -> str:
        """A replacement character if the text ends inside a character."""
        text, self._open = self._open.decode(errors="replace"), b""
        return text
