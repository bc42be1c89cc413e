"""Which deployment a gateway belongs to. Deployments may share a store, and each runs only its own work.

No one fact names a deployment: a restart changes its cluster and may change its port, and an edit changes its
models. So the store keeps a list of deployments, and a starting gateway looks for itself there. Since that is
a guess, what has finished does not depend on it: its owner can still ask for it by its id.
"""

import asyncio
import hashlib
import itertools
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from serve_app.core.request import ANONYMOUS
from serve_app.gateway.accounts.tables import Guard
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.job import Job, label, label_in
from serve_app.gateway.jobs.store import Store, StoreUnavailable

logger = logging.getLogger("forebay")


class Site(NamedTuple):
    """Where a gateway runs."""

    application: str = ""
    cluster: str = ""
    address: str = ""  # that it listens on


class Listing(Struct, frozen=True, kw_only=True):
    """A deployment as it last started. Its fields are part of the stored format."""

    name: str = ""
    application: str
    cluster: str
    address: str
    models: frozenset[tuple[str, str]]  # each one's name and weights
    key_names: frozenset[str]  # empty if they could not be read

    def shares_model(self, other: "Listing") -> bool:
        """Under one name, or with the same weights."""
        return any(a[0] == b[0] or a[1] == b[1] for a in self.models for b in other.models)

    def shares_port(self, other: "Listing") -> bool:
        return self.address.rpartition(":")[2] == other.address.rpartition(":")[2]

    def is_twin_of(self, other: "Listing") -> bool:
        """Alike but for the models. Between machines, a port alone says little."""
        shares_key = bool(self.key_names & other.key_names)
        return shares_key and (self.application, self.address) == (other.application, other.address)


def is_same_deployment(earlier: Listing, now: Listing, *, running: bool | None) -> bool:
    """`running` is None on a store that spans machines, where an upgrade runs two clusters at once."""
    if earlier.cluster == now.cluster:
        return True
    if earlier.application != now.application or running:
        return False
    if running is False and earlier.shares_port(now):
        return earlier.shares_model(now)
    same_keys = earlier.key_names == now.key_names or not (earlier.key_names and now.key_names)
    if earlier.address == now.address:
        return bool(earlier.models & now.models) and (same_keys or earlier.is_twin_of(now))
    # This may be a second server. Within one deployment, each would cancel the work of keys that it lacks.
    keys_kept = same_keys or (running is False and earlier.key_names <= now.key_names)
    return keys_kept and earlier.models <= now.models


class Deployment:
    """Its name is found at first use, since a gateway starts while the store is down."""

    def __init__(self, store: Store, service: Service, site: Site) -> None:
        self._store, self._service, self._site = store, service, site
        self._name = service.settings.jobs.deployment
        self._listing: Listing | None = None  # a deployment that the settings name has none
        self._listed_from: object = service.settings
        self._finding: asyncio.Task[str] | None = None
        self._leave: Callable[[], None] | None = None

    async def name(self) -> str:
        if self._name is None:
            # Callers share one try, or each would wait in turn for a store that hangs.
            if self._finding is None or self._finding.done():
                self._finding = asyncio.create_task(self._find_name())
            self._name = await asyncio.shield(self._finding)
        elif self._listing and self._listed_from is not self._service.settings:
            self._listed_from = self._service.settings
            self._finding = asyncio.create_task(self._list_anew(self._listing))
        return self._name

    async def may_read(self, name: str) -> bool:
        """Whether that deployment's finished items may be this server's, from before a change."""
        if (own := self._listing) is not None:
            for other in _decoded(await self._store.deployments()):
                if other.name == name:
                    return other.shares_model(own) or not await self._runs(other)
        return False

    async def predecessors(self) -> list[str]:
        """The stopped deployments that had this port. To their clients, this is the same server."""
        name = await self.name()
        if (own := self._listing) is None:
            return []
        is_like = own.is_twin_of if self._store.spans_machines else own.shares_port
        return [
            other.name
            for other in _decoded(await self._store.deployments())
            if other.name != name and is_like(other) and not await self._store.attended(other.cluster)
        ]

    async def accounts_name(self) -> str:
        """Whose usage and keys it has. They stay with a port, even when a change of models renames it."""
        name, tables = await self.name(), self._store.tables()
        if self._listing is None:  # it may have a listing from before it was named, which looks stopped
            with suppress(StoreUnavailable):
                await tables.write(Guard("named", name, b"", b"1"), {})
        while name not in (homes := await tables.read("homes")):
            left = [homes[one] for one in await self.predecessors() if one in homes]
            # Those of a stopped deployment may have gone to one that runs.
            heirs = [it for it in _decoded(await self._store.deployments()) if homes.get(it.name) in left]
            in_use = {homes.get(each.name) for each in heirs if await self._store.attended(each.cluster)}
            in_use |= {homes.get(each) for each in await tables.fields("named")}
            home = next((each for each in left if each not in in_use), name.encode())
            try:
                await tables.write(Guard("homes", name, b"", home), {})
            except StoreUnavailable:
                return home.decode()  # a store that is read-only can still be read
        return homes[name].decode()

    def close(self) -> None:
        if self._finding is not None:
            self._finding.cancel()
        if self._leave is not None:
            self._leave()

    async def _find_name(self) -> str:
        site, keys = self._site, self._service.keys
        models = sorted((model.name, model.model) for model in self._service.settings.models)
        cluster = repr((site.application, site.cluster or models))
        now = Listing(
            application=site.application,
            cluster=hashlib.sha256(cluster.encode()).hexdigest()[:16],
            address=site.address,
            models=frozenset(models),
            key_names=frozenset(keys.configured if keys.required else [ANONYMOUS]),
        )
        self._leave = self._leave or await self._store.attend(now.cluster)
        while True:
            listed = _decoded(stored := await self._store.deployments())
            earlier = await self._earlier(listed, now)
            now = replace(now, name=earlier.name if earlier else _new_name(now, listed))
            others = [each for each in listed if each is not earlier]
            try:
                if now == earlier or await self._store.swap_deployments(
                    stored, msgspec.json.encode([now, *others])
                ):
                    break
            except StoreUnavailable:
                if earlier is None:
                    raise
                break  # a store that is read-only can still be read
        if others and not earlier:
            logger.warning(
                "This is a new deployment, '%s'. It does not run the work that the store holds for %s. "
                "To take one's place, set jobs.deployment to its name.",
                now.name,
                ", ".join(f"'{each.name}'" for each in others[:10]),
            )
        self._listing = now
        return now.name

    async def _list_anew(self, listing: Listing) -> str:
        """After a change of models. A server that is restarted with them must still find its work."""
        models = frozenset((model.name, model.model) for model in self._service.settings.models)
        self._listing = listing = replace(listing, models=models)
        try:
            while listing not in (listed := _decoded(stored := await self._store.deployments())):
                others = [each for each in listed if each.name != listing.name]
                await self._store.swap_deployments(stored, msgspec.json.encode([self._listing, *others]))
                listing = self._listing
        except StoreUnavailable:
            self._listed_from = None  # the next use tries again
        return listing.name

    async def _earlier(self, listed: list[Listing], now: Listing) -> Listing | None:
        def likeness(each: Listing) -> tuple[bool, bool, bool, int]:
            shared = len(each.models & now.models)
            return each.cluster == now.cluster, each.shares_port(now), each.models == now.models, shared

        # Of equals, the list has the latest first.
        for each in sorted(listed, key=likeness, reverse=True):
            if is_same_deployment(each, now, running=await self._runs(each)):
                return each
        return None

    async def _runs(self, other: Listing) -> bool | None:
        return None if self._store.spans_machines else await self._store.attended(other.cluster)


def _decoded(stored: bytes) -> list[Listing]:
    return msgspec.json.decode(stored or b"[]", type=list[Listing])


def _new_name(new: Listing, listed: list[Listing]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_.-]", "-", min(new.models)[0].rpartition("/")[2])[:48]
    taken = {each.name for each in listed}
    return next(name for number in itertools.count(1) if (name := f"{stem}-{number}") not in taken)


class Index:
    """One kind's labels as a deployment sees them: its own items, and those that belong to no deployment."""

    def __init__(self, store: Store, deployment: Deployment) -> None:
        self.store, self.deployment = store, deployment

    async def has(self, job: Job) -> bool:
        return job.deployment in ("", await self.deployment.name())

    async def labels(self, *parts: str) -> list[str]:
        """The labels in use that begin with these parts."""
        older, own = await asyncio.gather(*map(self.store.labels, await self._both(parts)))
        return older + own

    async def ids(self, *parts: str, limit: int | None = None) -> list[str]:
        older, own = await asyncio.gather(*(self.store.ids(name, limit) for name in await self._both(parts)))
        return (older + own)[:limit]

    async def listed(self, key_name: str) -> list[str]:
        """A key's files or batches: those of this deployment, and those that its predecessors finished."""
        ids = await self.ids("owned", key_name)
        # On another machine, a server that is down for a moment may only look like this one.
        for name in () if self.store.spans_machines else await self.deployment.predecessors():
            ids += await self.store.ids(label_in(name, "finished", key_name))
        return ids

    async def count(self, *parts: str) -> int:
        return sum(await asyncio.gather(*map(self.store.count, await self._both(parts))))

    async def _both(self, parts: tuple[str, ...]) -> tuple[str, str]:
        return label(*parts), label_in(await self.deployment.name(), *parts)
