"""The ids and block hashes of text that a key has sent before, so that a turn tokenizes only what is new.

It holds pieces of the text that the chat template wrote, by their digests. So it is right whatever a template
does to earlier turns, and it keeps no text.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

from serve_app.gateway.text.threads import end_turn
from serve_app.gateway.text.tokenizer.tokenizer import MOST_CHARS_PER_TOKEN, Tokenizer
from serve_app.policy.prefixes import block_hashes

LEAST_CHARS = 2048  # of a piece: a longer one makes fewer entries, and more to tokenize again at each turn
_LONG_CHARS = 8192  # a few milliseconds of tokenizing, for which another thread may as well run
_ENTRY_BYTES = 600  # beside its ids
_TOKEN_BYTES = 8
_EVICTED_SHARE = 16  # a key gives up a sixteenth at once, since finding that key looks at all of them
# One object for each id that has been seen. Packed ids would take half the memory, but a prompt is made
# of these many times as fast.
_IDS: dict[int, int] = {}


@dataclass(slots=True)
class _Piece:
    ids: tuple[int, ...]
    # A hash of all text up to its end when it was last seen, and the hashes of the blocks that ended in it.
    blocks: tuple[int | None, list[int]]

    @property
    def size_bytes(self) -> int:
        return _ENTRY_BYTES + _TOKEN_BYTES * len(self.ids)


class TokenCache:
    """Safe to share between threads.

    When it is full, the key that holds most gives way, so no key can take another's equal share.
    """

    def __init__(self, limit_bytes: Callable[[], int], least_chars: int = LEAST_CHARS) -> None:
        self._limit_bytes, self._least_chars = limit_bytes, least_chars
        self._pieces: dict[str, OrderedDict[bytes, _Piece]] = {}  # by key, the stalest first
        self.held_bytes = Counter[str]()  # by key
        self.tokenized_chars = 0
        self._lock = threading.Lock()

    def encode(
        self, text: str, tokenizer: Tokenizer, limit: int, key_name: str, salt: str | None
    ) -> tuple[list[int] | None, tuple[int, ...]]:
        """The ids of `text` and their block hashes. Like `encode_within`, it may give up beyond `limit`."""
        cutter = tokenizer.cutter(text)
        scope = cutter.name + repr(salt).encode()
        texts, repeats = zip(*cutter.pieces(text, self._least_chars), strict=True)
        digests = [sha256(scope + each.encode()).digest() for each in texts]
        with self._lock:
            held = self._pieces.get(key_name) or OrderedDict()
            pieces = {digest: held[digest] for digest in digests if digest in held}
        new = {digest: each for digest, each in zip(digests, texts, strict=True) if digest not in pieces}
        new_chars = sum(map(len, new.values()))
        # The context bounds the work and the memory, even of a text that only repeats one piece.
        far_beyond = max(new_chars, len(text) // 4) > MOST_CHARS_PER_TOKEN * limit
        if far_beyond and tokenizer.encode_within(text, special=False, limit=limit) is None:
            return None, ()
        if new_chars > _LONG_CHARS:
            end_turn()
        # In one call, since each must wait to get the GIL back.
        encodings = cutter.backend.encode_batch_fast(list(new.values()), add_special_tokens=False)
        for digest, encoding in zip(new, encodings, strict=True):
            found = encoding.ids
            pieces[digest] = _Piece(tuple(map(_IDS.setdefault, found, found)), (None, []))

        ids, hashes, chain = list[int](), list[int](), 0
        for digest, repeated_tokens in zip(digests, repeats, strict=True):
            piece, chain = pieces[digest], hash((chain, digest))
            ids += piece.ids[repeated_tokens:]
            if (blocks := piece.blocks)[0] != chain:
                piece.blocks = blocks = chain, block_hashes(ids, len(hashes))
            hashes += blocks[1]
        self._keep(key_name, pieces, new_chars)
        return ids, tuple(hashes)

    def _keep(self, key_name: str, pieces: dict[bytes, _Piece], new_chars: int) -> None:
        with self._lock:
            self.tokenized_chars += new_chars
            held = self._pieces.setdefault(key_name, OrderedDict())
            for digest, piece in pieces.items():
                if digest in held:
                    held.move_to_end(digest)
                else:
                    held[digest] = piece
                    self.held_bytes[key_name] += piece.size_bytes
            while self.held_bytes.total() > self._limit_bytes():
                self._evict(max(self.held_bytes, key=self.held_bytes.__getitem__))

    def _evict(self, key_name: str) -> None:
        held = self._pieces[key_name]
        for _ in range(len(held) // _EVICTED_SHARE or 1):
            self.held_bytes[key_name] -= held.popitem(last=False)[1].size_bytes
        if not held:
            del self._pieces[key_name], self.held_bytes[key_name]
