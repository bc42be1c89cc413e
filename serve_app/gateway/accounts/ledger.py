"""One gateway's side of the ledger: it adds up usage in memory, and writes it to the store exactly once."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from operator import add
from typing import Any, NamedTuple, Protocol

from msgspec import json, msgpack

from serve_app.config.live import LiveSettings, Price
from serve_app.core.background import every
from serve_app.core.errors import SwitchedOff, Unavailable
from serve_app.gateway.accounts.archive import JOURNAL, Archive
from serve_app.gateway.accounts.block import MAX_USER_ROWS, OTHER_USERS
from serve_app.gateway.accounts.budgets import Budgets, spender_in
from serve_app.gateway.accounts.counts import Amount, Counts
from serve_app.gateway.accounts.keys import StoredKeys
from serve_app.gateway.accounts.periods import DAY_S, HOUR_S, Period
from serve_app.gateway.accounts.tables import Cell, Guard, Tables, read_one

logger = logging.getLogger("forebay")

WRITE_EVERY_S = 1.0
_FOLD_EVERY_S = 30
_ADDED_AT_ONCE = 256
_READ_WAIT_S = 1.0  # how long a request waits to learn what its key has spent
_RESERVED_S = 5  # how long the reservations of a silent gateway count
_WRITER_KEPT_S = 7 * DAY_S
_SPENT, _RESERVED, _WRITERS = "spent", "reserved", "writers"


class _Write(NamedTuple):
    mark: bytes  # what this gateway's field in `_WRITERS` holds once it has happened
    changes: dict[Cell, bytes | float | None]
    spent: dict[str, float]


class Stream(Protocol):
    def charge(self) -> None:
        """Add what an open request has used since it last did."""


class Ledger:
    """It counts nothing until it runs on a store."""

    def __init__(self, live: Callable[[], LiveSettings], keys: StoredKeys) -> None:
        self.live, self.keys = live, keys
        self.clock: Callable[[], float] = time.time
        self.budgets = Budgets(lambda: self.clock())
        self.streams: set[Stream] = set()
        self.archive: Archive | None = None
        self._id = secrets.token_hex(8)
        self._added: list[tuple[tuple[str, ...], str, Sequence[float]]] = []
        self._rows: dict[tuple[int, tuple[str, ...]], Sequence[float]] = {}
        self._mark = b""
        self._unconfirmed: _Write | None = None
        self._has_reserved = self._has_journaled = False
        self._has_read_all_spending = False
        self._folded_at = self._swept_at = 0.0
        self._syncing = asyncio.Lock()
        self._reading: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def running(
        self, tables: Tables, clock: Callable[[], float], gateways: Callable[[], int]
    ) -> AsyncIterator[None]:
        self._tables, self.clock, self._gateways, self.archive = tables, clock, gateways, Archive(tables)
        loops = [asyncio.create_task(every(WRITE_EVERY_S, step)) for step in (self._try_sync, self._tidy)]
        try:
            yield
        finally:
            for task in (tasks := [*loops, *filter(None, [self._reading])]):
                task.cancel()
            await asyncio.wait(tasks)
            if self._added or self._rows or self.streams or self._unconfirmed or self._has_reserved:
                await self._try_sync()
            self.archive = None

    def price_of(self, model: str, base_model: str) -> Price | None:
        prices = self.live().prices
        return prices.get(model) or prices.get(base_model)

    def add(self, labels: tuple[str, ...], base_model: str, figures: Sequence[float]) -> None:
        """Take `Labels`, and `FIGURES` without the cost. Pricing waits, since many can share it."""
        if self.archive is not None:
            self._added.append((labels, base_model, figures))
            if len(self._added) >= _ADDED_AT_ONCE:
                self.add_up()

    def add_up(self) -> None:
        alike: defaultdict[tuple[tuple[str, ...], str], list[Sequence[Any]]] = defaultdict(list)
        for labels, base_model, figures in self._added:
            alike[labels, base_model].append(figures)
        self._added, rows, hour = [], self._rows, int(self.clock()) // HOUR_S * HOUR_S
        for (labels, base_model), group in alike.items():
            errors, gpu_s, *counts = map(sum, zip(*group, strict=True))
            amount = Counts(*counts).amount(self.price_of(labels[1], base_model))
            self.budgets.spend(labels[0], amount)
            row, figures = (hour, labels), [errors, gpu_s, amount[1], *counts]
            if len(rows) >= MAX_USER_ROWS and labels[-1] and row not in rows:  # the store has long been down
                row = hour, (*labels[:-1], OTHER_USERS)
            rows[row] = list(map(add, rows[row], figures)) if row in rows else figures

    async def learn_spending(self, key_name: str) -> None:
        """Before a check of the key's budget. While the store is down, what was last read must do."""
        if self.archive is None:
            raise SwitchedOff(f"The key '{key_name}' has a budget, and this server has no store to keep it.")
        if self.budgets.watch(key_name):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_READ_WAIT_S):
                while not self.budgets.watch(key_name) and not self.budgets.store_is_down:
                    if self._reading is None or self._reading.done():
                        self._reading = asyncio.create_task(self._try_sync())
                    await asyncio.shield(self._reading)
        if not (self._has_read_all_spending or self.budgets.watch(key_name)):
            raise Unavailable(
                f"The key '{key_name}' has a budget, and this gateway has not been able to read from the "
                "store what it has spent. Try again."
            )

    async def check_budget(self, key_name: str) -> None:
        """Refuse work that would only fail when its turn came."""
        if (share := self.live().share_of(key_name)).has_budget:
            await self.learn_spending(key_name)
            self.budgets.check(key_name, share)

    async def settled(self) -> Archive:
        """The archive, with all that this gateway has counted and all that the others have written."""
        assert self.archive is not None
        await self.sync()
        await self.archive.fold()
        return self.archive

    async def sync(self, also: Collection[str] = ()) -> None:
        """Write what is new. Then read what the busy keys with a budget, and these, have spent."""
        async with self._syncing:
            for stream in self.streams:
                stream.charge()
            self.add_up()
            if self._unconfirmed:
                await self._send(self._unconfirmed)
            if write := self._next_write():
                await self._send(write)
            if key_names := {*self.budgets.watched(), *also}:
                await self._read_spending(key_names)

    async def _try_sync(self) -> None:
        budgets = self.budgets
        try:
            await self.sync()
        except Unavailable as error:
            if not budgets.store_is_down:
                logger.warning("Usage is kept in memory until the store takes it. %s", error)
            budgets.store_is_down = True
        else:
            budgets.store_is_down = False
        budgets.wake()

    def _next_write(self) -> _Write | None:
        now, reservations = self.clock(), self.budgets.reservations()
        if not (self._rows or reservations or self._has_reserved):
            return None
        spent, name = dict(self.budgets.unwritten), secrets.token_hex(8)
        changes: dict[Cell, bytes | float | None] = {(_SPENT, at): amount for at, amount in spent.items()}
        changes[_RESERVED, self._id] = json.encode([now, reservations]) if reservations else None
        if self._rows:
            changes[JOURNAL, name] = msgpack.encode([(*row, figures) for row, figures in self._rows.items()])
        self._rows, self._has_reserved = {}, bool(reservations)
        return _Write(json.encode([now, name]), changes, spent)

    async def _send(self, write: _Write) -> None:
        """A write whose answer was lost is sent again as it was. Its guard lets only one copy through."""
        self._unconfirmed = write
        while not await self._tables.write(Guard(_WRITERS, self._id, self._mark, write.mark), write.changes):
            # Otherwise the store has lost this gateway's last mark, as it does when it is restored.
            self._mark = await read_one(self._tables, _WRITERS, self._id)
            if self._mark == write.mark:
                break
        self._mark, self._unconfirmed, self._has_journaled = write.mark, None, True
        self.budgets.wrote(write.spent)

    async def _read_spending(self, key_names: Collection[str]) -> None:
        # In this order, what another gateway settles in between counts twice for a second, and not never.
        others: defaultdict[str, Amount] = defaultdict(lambda: (0, 0))
        for gateway, raw in (await self._tables.read(_RESERVED)).items():
            written_at, reservations = json.decode(raw)
            if gateway != self._id and written_at > self.clock() - _RESERVED_S:
                for name, (tokens, cost) in reservations.items():
                    others[name] = others[name][0] + tokens, others[name][1] + cost
        fields = [at for name in key_names for at in self.budgets.fields_of(name)]
        written = await self._tables.read(_SPENT, fields)
        self.budgets.gateways = self._gateways()
        self.budgets.hear(key_names, {at: float(written.get(at, 0)) for at in fields}, others)

    async def _tidy(self) -> None:
        if (now := self.clock()) - self._folded_at < _FOLD_EVERY_S or self.archive is None:
            return
        self._folded_at = now
        self.budgets.forget_ended_periods()
        with suppress(Unavailable):
            # So that, should the store go down, this gateway knows of the keys that it has not served lately.
            spenders, share_of = set(map(spender_in, await self._tables.fields(_SPENT))), self.live().share_of
            if budgeted := [name for name in spenders if share_of(name).has_budget]:
                await self.sync(budgeted)
            self._has_read_all_spending = True
            if self._has_journaled:
                await self.archive.fold()
                self._has_journaled = False
                if now - self._swept_at >= HOUR_S:
                    await self._sweep(self.archive, now)
                    self._swept_at = now

    async def _sweep(self, archive: Archive, now: float) -> None:
        """Delete what is too old to keep."""
        cells = await archive.expired(now)
        # A gateway whose clock is behind may still be in the day before.
        cells += [
            (_SPENT, at) for at in await self._tables.fields(_SPENT) if Period.named(at).end < now - DAY_S
        ]
        for table, kept_s in ((_RESERVED, HOUR_S), (_WRITERS, _WRITER_KEPT_S)):
            rows = await self._tables.read(table)
            cells += [(table, gateway) for gateway, raw in rows.items() if json.decode(raw)[0] < now - kept_s]
        if cells:
            await self._tables.write(Guard("versions", "none", b"", b""), dict.fromkeys(cells))
