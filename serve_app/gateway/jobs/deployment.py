"""Which deployment a gateway belongs to. Deployments may share a store, and each sees only its own part.

No one fact names a deployment: a restart changes its cluster and may change its port, and an edit changes its
models. So the store keeps a list of deployments, and a starting gateway looks for itself there.
"""

import asyncio
import hashlib
import itertools
import logging
import re
from collections.abc import Callable
from typing import NamedTuple, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from serve_app.core.request import ANONYMOUS
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.job import Job, Kind, label, label_in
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


def is_same_deployment(earlier: Listing, now: Listing, *, running: bool | None, has_work: bool) -> bool:
    """`running` is None on a store that spans machines, where an upgrade runs two clusters at once."""
    if earlier.cluster == now.cluster:
        return True
    if earlier.application != now.application or running:
        return False
    other_keys = earlier.key_names and now.key_names and earlier.key_names.isdisjoint(now.key_names)
    if earlier.address != now.address:
        return earlier.models <= now.models and not other_keys
    if running is None:
        return not earlier.models.isdisjoint(now.models) and not other_keys
    # To its clients this is the same server, so they keep their files. But it takes on no other model's work.
    return not has_work or not dict(earlier.models).keys().isdisjoint(dict(now.models))


class Deployment:
    """Its name is found at first use, since a gateway starts while the store is down."""

    def __init__(self, store: Store, service: Service, site: Site) -> None:
        self._store, self._service, self._site = store, service, site
        self._name = service.settings.jobs.deployment
        self._finding: asyncio.Task[str] | None = None
        self._leave: Callable[[], None] | None = None

    async def name(self) -> str:
        if self._name is None:
            # Callers share one try, or each would wait in turn for a store that hangs.
            if self._finding is None or self._finding.done():
                self._finding = asyncio.create_task(self._find_name())
            self._name = await asyncio.shield(self._finding)
        return self._name

    def close(self) -> None:
        if self._finding is not None:
            self._finding.cancel()
        if self._leave is not None:
            self._leave()

    async def _find_name(self) -> str:
        site, keys = self._site, self._service.keys
        models = sorted((model.name, model.model) for model in self._service.settings.models)
        now = Listing(
            application=site.application,
            cluster=_digest(site.application, site.cluster or models),
            address=site.address,
            models=frozenset(models),
            key_names=frozenset(keys.names if keys.required else [ANONYMOUS]),
        )
        self._leave = self._leave or await self._store.attend(now.cluster)
        while True:
            stored = await self._store.deployments()
            listed = msgspec.json.decode(stored or b"[]", type=list[Listing])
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
                "This is a new deployment, '%s'. The store also holds the work, responses and files of %s. "
                "To take one's place, set jobs.deployment to its name.",
                now.name,
                ", ".join(f"'{each.name}'" for each in others[:10]),
            )
        return now.name

    async def _earlier(self, listed: list[Listing], now: Listing) -> Listing | None:
        def likeness(each: Listing) -> tuple[bool, bool, int, bool]:
            shared = len(each.models & now.models)
            return each.cluster == now.cluster, each.models == now.models, shared, each.address == now.address

        # Of equals, the list has the latest first.
        for each in sorted(listed, key=likeness, reverse=True):
            work = [
                await self._store.of(kind).labels(label_in(each.name, state))
                for kind in get_args(Kind)
                for state in ("waiting", "held")
            ]
            running = await self._store.attended(each.cluster)
            if is_same_deployment(each, now, running=running, has_work=any(work)):
                return each
        return None


def _new_name(new: Listing, listed: list[Listing]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_.-]", "-", min(new.models)[0].rpartition("/")[2])[:48]
    taken = {each.name for each in listed}
    return next(name for number in itertools.count(1) if (name := f"{stem}-{number}") not in taken)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Index:
    """One kind's labels as a deployment sees them: its own items, and those that belong to no deployment."""

    def __init__(self, store: Store, deployment: Deployment) -> None:
        self._store = store
        self.deployment = deployment

    async def has(self, job: Job) -> bool:
        return job.deployment in ("", await self.deployment.name())

    async def labels(self, *parts: str) -> list[str]:
        """The labels in use that begin with these parts."""
        older, own = await asyncio.gather(*map(self._store.labels, await self._both(parts)))
        return older + own

    async def ids(self, *parts: str, limit: int | None = None) -> list[str]:
        older, own = await asyncio.gather(*(self._store.ids(name, limit) for name in await self._both(parts)))
        return (older + own)[:limit]

    async def count(self, *parts: str) -> int:
        return sum(await asyncio.gather(*map(self._store.count, await self._both(parts))))

    async def _both(self, parts: tuple[str, ...]) -> tuple[str, str]:
        return label(*parts), label_in(await self.deployment.name(), *parts)
