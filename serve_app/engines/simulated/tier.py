"""The simulated engine's KV cache beyond the GPU: in host memory, or as empty blocks in a real folder."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from itertools import takewhile

from serve_app.config.model import ModelSettings
from serve_app.engines.block_folder import CHECKSUM_BYTES, BlockFolder
from serve_app.engines.simulated.cache import BLOCK_TOKENS


class HostTier:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._names: OrderedDict[str, None] = OrderedDict()  # the stalest first

    async def check(self) -> None:
        pass

    async def count(self, names: list[str]) -> int:
        """How many leading blocks it has."""
        return len(list(takewhile(self._names.__contains__, names)))

    async def keep(self, names: list[str], known: int) -> None:
        """It has been given the first `known` of them before."""
        for name in reversed(names):
            self._names[name] = self._names.pop(name, None)
        while len(self._names) > self._blocks:
            self._names.popitem(last=False)


class SharedTier:
    def __init__(self, folder: str, blocks: int) -> None:
        self._folder, self._blocks = BlockFolder(folder, blocks * CHECKSUM_BYTES), blocks

    async def check(self) -> None:
        await asyncio.to_thread(self._folder.check)

    async def count(self, names: list[str]) -> int:
        return await asyncio.to_thread(self._folder.count, names)

    async def keep(self, names: list[str], known: int) -> None:
        with suppress(OSError):
            await asyncio.to_thread(self._folder.write, dict.fromkeys(names[known : self._blocks], b""))
        if not known:
            await asyncio.to_thread(self._folder.touch, names)


Tier = HostTier | SharedTier


def tier_of(model: ModelSettings, tokens: int) -> Tier | None:
    if model.shared_cache:
        return SharedTier(model.shared_cache, tokens // BLOCK_TOKENS)
    return HostTier(tokens // BLOCK_TOKENS) if tokens else None
