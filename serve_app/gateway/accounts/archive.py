"""The ledger in the store. Gateways append to a journal, which any of them folds into one block a period."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from msgspec import msgpack

from serve_app.core.errors import Unavailable
from serve_app.gateway.accounts.block import Block, Labels
from serve_app.gateway.accounts.periods import KEPT_DAYS, Period
from serve_app.gateway.accounts.tables import Cell, Guard, Tables, read_one

JOURNAL, BLOCKS, KEY_NAMES = "journal", "blocks", "key-names"
Entry = list[tuple[int, Labels, list[float]]]
"""What one write adds to the journal: each row's hour, labels and figures."""

_MAX_CONFLICTS = 20


class Archive:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._folding = asyncio.Lock()

    async def fold(self) -> None:
        """The blocks change and the entries go in one write, so none is counted twice or lost."""
        async with self._folding:
            for _ in range(_MAX_CONFLICTS):
                version = await read_one(self._tables, "versions", BLOCKS)
                if not (journal := await self._tables.read(JOURNAL)):
                    return
                added = await asyncio.to_thread(_by_period, journal.values())
                stored = await self._tables.read(BLOCKS, list(added))
                changes: dict[Cell, bytes | None] = {(JOURNAL, field): None for field in journal}
                changes |= await asyncio.to_thread(_merged, stored, added)
                guard = Guard("versions", BLOCKS, version, secrets.token_hex(8).encode())
                if await self._tables.write(guard, changes):
                    return
        raise Unavailable("Other gateways keep changing the ledger. Try again.")

    async def read(self, period: Period, wanted: Mapping[str, Collection[str]], by: Collection[str]) -> Block:
        """The rows whose labels have the wanted values, summed by these labels."""
        if not (raw := await read_one(self._tables, BLOCKS, period.name)):
            return Block.of([])
        return await asyncio.to_thread(lambda: Block.decode(raw).only(wanted).summed(by))

    async def knows(self, key_name: str) -> bool:
        return bool(await read_one(self._tables, KEY_NAMES, key_name))

    async def expired(self, now: float) -> list[Cell]:
        periods = map(Period.named, await self._tables.fields(BLOCKS))
        return [(BLOCKS, each.name) for each in periods if each < Period.oldest(each.width, now)]


def _by_period(entries: Collection[bytes]) -> dict[str, Block]:
    hours: defaultdict[int, list[tuple[Labels, Sequence[float]]]] = defaultdict(list)
    for entry in entries:
        for hour, labels, figures in msgpack.decode(entry, type=Entry):
            hours[hour].append((labels, figures))
    blocks: dict[str, Block] = {}
    for hour, rows in hours.items():
        block = Block.of(rows)
        for name in (Period.at(width, hour).name for width in KEPT_DAYS):
            blocks[name] = blocks[name].plus(block) if name in blocks else block
    return blocks


def _merged(stored: Mapping[str, bytes], added: Mapping[str, Block]) -> dict[Cell, bytes]:
    changes: dict[Cell, bytes] = {}
    for name, block in added.items():
        earlier = Block.decode(stored[name]) if name in stored else Block.of([])
        changes[BLOCKS, name] = earlier.plus(block).encode()
        changes |= {(KEY_NAMES, key_name): b"1" for key_name in block.names[0]}
    return changes
