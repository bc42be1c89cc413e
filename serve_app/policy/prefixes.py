"""Prompt prefixes as keys: which requests share them, and which replicas cache them."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from hashlib import blake2b
from itertools import chain, repeat

from serve_app.core.request import Work

# Blocks are short where a few tokens are much of a prompt, and longer after that, for fewer keys.
_SHORT_BLOCKS, _SHORT_TOKENS, _LONG_TOKENS = 16, 64, 256
# An engine ages a block from the end of its request, and a gateway from the start. So it remembers more.
_SURPLUS = 1.25


def _marks(work: Work) -> Iterable[tuple[int, str]]:
    """All that an engine's cache tells apart besides the token ids, each with the first token it affects."""
    if work.cache_salt is not None:
        yield 0, f"salt {work.cache_salt}"
    for image in work.images:
        yield image.start, f"image {image.digest}"


def prefix_keys(work: Work) -> list[int]:
    """A key for each prefix of whole blocks. Equal keys mean equal prefixes, in every process."""
    known = work.block_hashes
    return _chain(work, [*known, *block_hashes(work.prompt_ids, len(known))], [])


def block_hashes(token_ids: list[int], block: int, offset: int = 0) -> list[int]:
    """Of the whole blocks from that one on. `token_ids` lacks the first `offset` tokens."""
    hashes, start = [], tokens_of(block) - offset
    while (end := start + (_SHORT_TOKENS if block < _SHORT_BLOCKS else _LONG_TOKENS)) <= len(token_ids):
        hashes.append(hash(tuple(token_ids[start:end])))
        start, block = end, block + 1
    return hashes


def keys_with_reply(work: Work, keys: list[int], output_ids: list[int]) -> list[int]:
    """The keys of the prompt and its reply. Only what follows the prompt's `keys` is hashed."""
    start = tokens_of(len(keys))
    if len(work.prompt_ids) + len(output_ids) < tokens_of(len(keys) + 1):
        return keys
    return _chain(work, block_hashes(work.prompt_ids[start:] + output_ids, len(keys), start), keys.copy())


def _chain(work: Work, hashes: list[int], keys: list[int]) -> list[int]:
    if not hashes:
        return keys
    key, start = keys[-1] if keys else 0, tokens_of(len(keys))
    marks = sorted((mark for mark in _marks(work) if mark[0] >= start), reverse=True)
    for block in hashes:
        while marks and marks[-1][0] < tokens_of(len(keys) + 1):
            # Python's hash of a text differs between processes. That of numbers does not.
            digest = blake2b(marks.pop()[1].encode(errors="surrogatepass"), digest_size=8).digest()
            key = hash((key, int.from_bytes(digest)))
        keys.append(key := hash((key, block)))
    return keys


def tokens_of(blocks: int) -> int:
    """The length of a prefix of so many blocks."""
    if blocks <= _SHORT_BLOCKS:
        return blocks * _SHORT_TOKENS
    return _SHORT_BLOCKS * _SHORT_TOKENS + (blocks - _SHORT_BLOCKS) * _LONG_TOKENS


def tokens_in(known: Container[int], keys: Sequence[int]) -> int:
    """The length of the longest prefix that is known. Whatever knows a prefix knows the shorter ones too."""
    if not keys or keys[0] not in known:
        return 0
    return tokens_of(bisect_left(keys, True, 1, key=lambda key: key not in known))


class SharedPrefixes:
    """The blocks of a set of prompts. A prefix cache holds each of them once."""

    def __init__(self) -> None:
        self.keys: dict[int, int] = {}  # how many prompts have each
        self.repeated_tokens = 0

    def count(self, keys: Sequence[int], sign: int) -> None:
        """Add a prompt with 1, or remove it with -1."""
        users, own = self.keys, 0
        for key in keys:
            if (before := users.get(key, 0)) + sign:
                users[key] = before + sign
                own += not before
            else:
                del users[key]
                own += 1
        self.repeated_tokens += sign * tokens_of(len(keys) - own)


class PrefixIndex:
    """Which replicas probably cache which prefixes. A set of replicas is an int, with a bit for each."""

    def __init__(self) -> None:
        self.holders: dict[int, int] = {}  # by key

    def warmest(self, keys: Sequence[int], among: int) -> int:
        """Those of `among` that hold the longest prefix, or none."""
        holders = self.holders.get
        if not keys or not holders(keys[0], 0) & among:
            return 0
        blocks = bisect_left(keys, True, 1, key=lambda key: not holders(key, 0) & among)
        return holders(keys[blocks - 1], 0) & among

    def common_tokens(self, keys: Sequence[int], replicas: int) -> int:
        """The longest prefix that more than half of so many replicas hold."""
        holders, half = self.holders.get, replicas // 2
        if not keys or holders(keys[0], 0).bit_count() <= half:
            return 0
        return tokens_of(bisect_left(keys, True, 1, key=lambda key: holders(key, 0).bit_count() <= half))


class PrefixMemory:
    """One replica's part of the index: about as many recent prefixes as its cache holds."""

    def __init__(self, index: PrefixIndex, bit: int, kv_tokens: int) -> None:
        self._holders, self._bit, self._free_tokens = index.holders, bit, int(_SURPLUS * kv_tokens)
        self.keys: OrderedDict[int, int] = OrderedDict()  # the tokens of each block, the stalest first

    def remember(self, keys: Sequence[int]) -> None:
        known, holders, bit = self.keys, self._holders, self._bit
        sizes = chain(repeat(_SHORT_TOKENS, _SHORT_BLOCKS), repeat(_LONG_TOKENS))
        # Backwards, so that a prefix outlives its extensions.
        for key, tokens in reversed(list(zip(keys, sizes, strict=False))):
            if key in known:
                known.move_to_end(key)
            else:
                known[key] = tokens
                holders[key] = holders[key] | bit if key in holders else bit
                self._free_tokens -= tokens
        while self._free_tokens < 0:
            self._evict()

    def clear(self) -> None:
        while self.keys:
            self._evict()

    def _evict(self) -> None:
        key, tokens = self.keys.popitem(last=False)
        self._free_tokens += tokens
        if (holders := self._holders.pop(key)) != self._bit:
            self._holders[key] = holders ^ self._bit
