"""Text to token ids, and each token's bytes."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import tokenizers

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.text.threads import end_turn
from serve_app.gateway.text.tokenizer.controls import ESCAPE, ControlTokens
from serve_app.gateway.text.tokenizer.pieces import Cutter

# The reply parser needs to see these, even where a tokenizer calls them special.
_MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Cutting a text can change the tokens of the word at the cut, so that many are not trusted.
_CUT_SLACK_TOKENS = 64
MOST_CHARS_PER_TOKEN = 5  # in usual text; a wrong guess costs only time


def _byte_alphabet() -> str:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return "".join(chr(byte if byte in printable else next(spare)) for byte in range(256))


BYTE_ALPHABET = _byte_alphabet()
_BYTE_OF = {char: byte for byte, char in enumerate(BYTE_ALPHABET)}


def check_unicode(text: str, param: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"'{param}' is not valid Unicode: it holds half of a surrogate pair "
            f"(U+{ord(text[error.start]):04X}). Send whole characters.",
            param,
        ) from None


class _TokenBytes(dict[int, bytes]):
    """What each token adds to a text. It fills on use, up to the size of the vocabulary."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        # A decoder treats a text's first token apart (SentencePiece drops its space), so each
        # token is decoded behind another.
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self._anchor_chars = len(backend.decode(self._anchor, skip_special_tokens=False))

    def __missing__(self, token_id: int) -> bytes:
        text = self._backend.decode([*self._anchor, token_id], skip_special_tokens=False)
        token = self._backend.id_to_token(token_id) or ""  # a model may have more rows than tokens
        if (byte := _BYTE_FALLBACK.fullmatch(token)) and not text.endswith(token):
            raw = bytes.fromhex(byte[1])
        elif "\ufffd" in text and all(char in _BYTE_OF for char in token):
            raw = bytes(_BYTE_OF[char] for char in token)
        else:
            raw = text[self._anchor_chars :].encode()
        self[token_id] = raw
        return raw


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, backend: tokenizers.Tokenizer, *, eos_ids: Sequence[int], bos_id: int | None) -> None:
        self.backend = backend
        self.eos_ids = tuple(eos_ids)  # the tokenizer's own comes first
        self.bos_id = bos_id
        self.controls = ControlTokens(backend, (*eos_ids, bos_id))
        self._cutters: dict[bool, Cutter] = {}
        self.token_bytes: dict[int, bytes] = _TokenBytes(backend)
        self.special_ids = frozenset(
            token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special and token.content not in _MARKERS
        )
        vocabulary = backend.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token_chars = max(map(len, vocabulary))

    def encode_within(self, text: str, *, special: bool, limit: int) -> list[int] | None:
        """The ids of `text`, or None if just its start has more than `limit`."""
        encoding, whole = self._encode_window(text, special, limit, "start")
        return encoding.ids if whole else None

    def cutter(self, text: str) -> Cutter:
        """For the backend that `text` needs."""
        if (marked := ESCAPE in text) not in self._cutters:
            self._cutters[marked] = Cutter(self.controls.backend if marked else self.backend)
        return self._cutters[marked]

    def encode_end(self, text: str, *, special: bool, limit: int) -> list[int]:
        """The ids of `text`, or of an end of it whose last `limit` ids are the same."""
        ids: list[int] = self._encode_window(text, special, limit, "end")[0].ids
        return ids

    def encode_start(self, text: str, limit: int, *, special: bool = True) -> list[int]:
        """At most `limit` ids: the start of `text`, between the usual special tokens."""
        encoding, _ = self._encode_window(text, False, limit, "start")
        encoding.truncate(max(limit - special * self.backend.num_special_tokens_to_add(False), 0))
        ids: list[int] = self.backend.post_process(encoding, None, special).ids
        return ids

    def encode_pair(
        self, texts: tuple[str, str], limits: tuple[int | None, int | None], limit: int
    ) -> tuple[list[int], list[int]]:
        """The ids and token types of two texts as one input. The longer text is cut first."""
        budget = max(limit - self.backend.num_special_tokens_to_add(True), 0)
        pair = [self._encode_window(text, False, budget, "start")[0] for text in texts]
        sizes = [min(len(encoding), own or len(encoding)) for encoding, own in zip(pair, limits, strict=True)]
        shorter = int(sizes[0] > sizes[1])
        if sum(sizes) > budget:
            sizes[shorter] = min(sizes[shorter], budget // 2)
            sizes[1 - shorter] = budget - sizes[shorter]
        # Cut after joining: `Encoding.truncate` keeps the lost pieces, and a join multiplies them.
        joined, second = self.backend.post_process(pair[0], pair[1]), len(pair[0])
        own = [at for at, special in enumerate(joined.special_tokens_mask) if not special]
        lost = {*own[sizes[0] : second], *own[second + sizes[1] :]}
        kept = [
            each for at, each in enumerate(zip(joined.ids, joined.type_ids, strict=True)) if at not in lost
        ]
        return [token_id for token_id, _ in kept], [kind for _, kind in kept]

    @cached_property
    def frame_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after every text."""
        encoding = self.backend.encode("a")
        start = encoding.special_tokens_mask.index(0)
        end = len(encoding) - encoding.special_tokens_mask[::-1].index(0)
        return encoding.ids[:start], encoding.ids[end:]

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self.backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def token_text(self, token_id: int) -> str:
        """As the vocabulary spells it, which for a special token is its text."""
        return self.backend.id_to_token(token_id) or ""

    def drops_leading_space(self, token_id: int) -> bool:
        """Whether this token's space only marks a word's start, and goes when it opens a text."""
        return self.token_bytes[token_id].startswith(b" ") and not (
            self.backend.decode([token_id], skip_special_tokens=False).startswith(" ")
        )

    def _encode_window(
        self, text: str, special: bool, enough: int, keep: Literal["start", "end"]
    ) -> tuple[tokenizers.Encoding, bool]:
        """Encode one end of `text`, and say if it was all. The context bounds the work, not the request."""
        chars = MOST_CHARS_PER_TOKEN * (enough + _CUT_SLACK_TOKENS)
        backend = self.controls.backend if ESCAPE in text else self.backend
        end_turn()
        while True:
            window = text[:chars] if keep == "start" else text[-chars:]
            # Of the encoding methods, only those for batches release the GIL.
            (encoding,) = backend.encode_batch_fast([window], add_special_tokens=special)
            if chars >= len(text) or len(encoding) > enough + _CUT_SLACK_TOKENS:
                return encoding, chars >= len(text)
            chars *= 2
