"""The simulated engine's KV cache: shared prompt blocks, kept after use until others need the space."""

from collections import OrderedDict

BLOCK_TOKENS = 16


def block_keys(token_ids: list[int], salt: str | None) -> list[int]:
    """One key for each whole block, which also depends on the salt and on every block before it."""
    keys, key = [], hash(salt)
    for end in range(BLOCK_TOKENS, len(token_ids) + 1, BLOCK_TOKENS):
        keys.append(key := hash((key, *token_ids[end - BLOCK_TOKENS : end])))
    return keys


class SimulatedCache:
    def __init__(self, size_tokens: int) -> None:
        self.size_tokens = size_tokens
        self.private_tokens = 0  # held by running requests outside shared blocks
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def used_tokens(self) -> int:
        return self.private_tokens + BLOCK_TOKENS * len(self._users)

    def unheld_tokens(self, keys: list[int]) -> int:
        return BLOCK_TOKENS * sum(key not in self._users for key in keys)

    def hold(self, keys: list[int]) -> int:
        """Take the blocks, and return how many leading tokens were already there."""
        missing = (n for n, key in enumerate(keys) if key not in self._users and key not in self._idle)
        hit_tokens = BLOCK_TOKENS * next(missing, len(keys))
        for key in keys:
            self._idle.pop(key, None)
            self._users[key] = self._users.get(key, 0) + 1
        self._evict()
        return hit_tokens

    def release(self, held: list[int], worth_keeping: list[int]) -> None:
        for key in held:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
        # Tails are evicted first: a block is useless without those before it.
        self._idle.update((key, None) for key in reversed(worth_keeping) if key not in self._users)
        self._evict()

    def _evict(self) -> None:
        while self._idle and self.used_tokens + BLOCK_TOKENS * len(self._idle) > self.size_tokens:
            self._idle.popitem(last=False)
