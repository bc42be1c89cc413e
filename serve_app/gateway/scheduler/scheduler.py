"""The gateway's `Backend`: a pool of replicas for each model, behind each key's limits."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.backend import Ticket, current_urgency
from serve_app.core.background import every, in_background
from serve_app.core.engine import Capacity
from serve_app.core.errors import ForebayError, QueueFull, Unavailable
from serve_app.core.hooks import lost_hooks
from serve_app.core.request import Work
from serve_app.core.status import Quota, Status, TargetStatus
from serve_app.gateway.scheduler.admission import Admission, AskController
from serve_app.gateway.scheduler.cluster_view import ClusterView
from serve_app.gateway.scheduler.dispatcher import Dispatcher
from serve_app.gateway.scheduler.replica_pool import ReplicaPool, replaced
from serve_app.gateway.scheduler.request_state import Coalescer
from serve_app.gateway.scheduler.stats import TrafficStats
from serve_app.metrics.exposition import render
from serve_app.metrics.recorder import Recorder
from serve_app.protocol.heartbeats import (
    POST_EVERY_S,
    Catalog,
    Contact,
    GatewayHeartbeat,
    ModelSummary,
    Summary,
)
from serve_app.protocol.messages import Report, Send

logger = logging.getLogger("forebay")

_CLAIM_EVERY_TICKS = 4
_RELOAD_S = 5  # before a catalog that could not be loaded is tried again
_NO_NEWS = ModelSummary()
_CLOSING = "The server is shutting down."


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        live: LiveSettings,
        contact: Contact,
        send: Send,
        clock: Callable[[], float] = time.monotonic,
        ask_controller: AskController | None = None,
    ) -> None:
        self._gateway_id, self._link, self._clock = contact.gateway_id, send, clock
        self.recorder = Recorder()
        self._view = ClusterView(contact, self.recorder)
        self._pools: dict[str, ReplicaPool] = {}
        self._retired: dict[tuple[str, str], ReplicaPool] = {}  # by name and fingerprint, until they are idle
        self._stats: dict[str, TrafficStats] = {}  # by name, since the totals of a model must only rise
        self._active: dict[ReplicaPool, None] = {}  # the others cost nothing
        self._unsaid: set[str] = set()  # models that are not active, and may have news for the controller
        self._urgent: set[str] = set()
        self._post_due = asyncio.Event()
        self._load: Callable[[Sequence[ModelSettings]], Awaitable[None]] | None = None
        self._loading: asyncio.Task[None] | None = None
        self._key_limits: Mapping[str, Mapping[str, Any]] = {}
        self.configure(live)
        self.set_models(settings.models)
        self._admission = Admission(contact.gateway_id, ask_controller, lambda: self.gateways, clock)
        self._coalescer = Coalescer(lambda: self._live.http.frames_per_second)
        self._ticks = itertools.count()

    def configure(self, live: LiveSettings) -> None:
        """They may name models that are yet to come, or have gone."""
        self._configured, self._view.configured_s = live, time.time()
        self._rejected_settings: str | None = None
        self._fit_settings()

    def set_key_limits(self, limits: Mapping[str, Mapping[str, Any]]) -> None:
        self._key_limits = limits
        self._fit_settings()

    def live(self) -> LiveSettings:
        return self._live

    def reject_settings(self, why: str) -> None:
        self._rejected_settings = why
        self.recorder.events.record("settings_rejected", f"Keeping the last live settings. {why}")

    def set_models(self, models: Sequence[ModelSettings]) -> None:
        known = self._retired | {(name, pool.fingerprint): pool for name, pool in self._pools.items()}
        self._pools = {}
        for model in models:
            pool = known.pop((model.name, model.fingerprint), None) or self._open_pool(model)
            self._pools[model.name], pool.model, pool.retired = pool, model, False
        self._retired = known
        for (name, _), pool in known.items():
            self._active[pool], pool.retired = None, True
            if name in self._pools:
                pool.hand_over()
            else:  # what waits for a removed model is served while that has replicas
                self._view.say(name, None)
        self._fit_settings()

    def follow_catalog(self, load: Callable[[Sequence[ModelSettings]], Awaitable[None]]) -> None:
        """Call `load` whenever the controller has other models. It must end in `set_models`, or raise."""
        self._load = load

    def check_queue(self, model: str, key_name: str) -> None:
        if current_urgency.get() == "live" and (pool := self._pools.get(model)):
            live, dispatcher = self._live, pool.dispatcher
            try:
                dispatcher.backlog.check(model, key_name, live.share_of(key_name), live.limits)
            except QueueFull:
                dispatcher.stats.turned_away()
                raise

    def admit(self, ticket: Ticket) -> AbstractAsyncContextManager[None]:
        if self._view.summary.closing:
            raise Unavailable(_CLOSING, retry_after_s=5)
        return self._admission.admit(ticket, self._live.share_of(ticket.key_name))

    async def run(self, work: Work, ticket: Ticket, take: Callable[[Any], bool | None]) -> None:
        pool = self._pool_of(work.model, ticket.fingerprint)
        if pool is None or (pool.retired and not ticket.begun):
            raise replaced(work.model)
        dispatcher, self._active[pool] = pool.dispatcher, None
        try:
            request = dispatcher.submit(work, ticket, self._live.share_of(ticket.key_name))
        except QueueFull:
            if ticket.urgency == "live":
                dispatcher.stats.turned_away()
            raise
        if not pool.usable and len(dispatcher.backlog.queue_of(ticket)) == 1:
            self._call_for(pool)
        try:
            await request.deliver(take, self._coalescer)
        except ForebayError as error:
            dispatcher.stats.failed(request, error)
            raise
        finally:
            dispatcher.withdraw(request)
            ticket.used_tokens += request.used_tokens

    def is_awake(self, model: str) -> bool:
        return bool(self._pools[model].usable)

    @property
    def gateways(self) -> int:
        return len(self._view.summary.gateway_pids) or 1

    def status(self) -> Status:
        view, summary = self._view, self._view.summary
        models = [
            pool.status(self._live.scaling_of(name), self._about(name)) for name, pool in self._pools.items()
        ]
        for model in models:
            scaling = self._live.scaling_of(model.name)
            unheard = TargetStatus(first_token_s=scaling.first_token_s, miss_share=scaling.miss_share)
            model.first_token = self._about(model.name).first_token or unheard
            if summary.closing:
                model.problem = _CLOSING
        return Status(
            models=models,
            hosts=sorted(view.hosts.values(), key=lambda host: (host.node or "", host.gpu_ids, host.id)),
            gateways=self.gateways,
            gateway_pids=summary.gateway_pids,
            lost_hooks=lost_hooks(),
            rejected_settings=self._rejected_settings,
            stopped_rollout=summary.stopped_rollout,
            events=[view.events[number] for number in sorted(view.events)],
        )

    @property
    def learnt(self) -> Mapping[str, bytes]:
        return {name: learnt for name, learnt in self._view.learnt.items() if name in self._pools}

    def recall(self, learnt: Mapping[str, bytes]) -> None:
        self._view.recall({name: each for name, each in learnt.items() if name in self._pools})

    def quota(self, key_name: str) -> Quota:
        return self._admission.quota(key_name, self._live.share_of(key_name))

    def exposition(self) -> Iterator[bytes]:
        return render(self.recorder, self._view.totals, self.status())

    def hear(self, report: Report) -> None:
        if (pool := self._pool_of(report.model, report.fingerprint)) is not None:
            self._active[pool], was_awake = None, bool(pool.usable)
            pool.hear(report, self._live.recovery)
            if was_awake != bool(pool.usable) and pool.dispatcher.open:
                self._call_for(pool)

    def lose(self, replica_id: str) -> None:
        """The replica's link has ended."""
        for pool in self._active:
            if replica_id in pool.replicas:
                pool.lose(replica_id, "died")

    def is_outdated(self, model: str) -> bool:
        """Whether the cluster has moved on from the model that this gateway knows by that name."""
        pool = self._pools.get(model)
        return pool is not None and self._about(model).fingerprint not in (None, pool.fingerprint)

    def tick(self) -> None:
        """Call every `HEARTBEAT_S`."""
        claim = next(self._ticks) % _CLAIM_EVERY_TICKS == 0
        self._admission.flush()
        for pool in list(self._active):
            about = self._about(name := pool.model.name)
            pool.tick(self._live, about)
            # Only where other gateways compete for the same replicas.
            if claim and about.queued_elsewhere + about.running_elsewhere:
                pool.dispatcher.claims.capacity()
            if pool.is_idle:
                del self._active[pool]
                self._retired.pop((name, pool.fingerprint), None)
                self._unsaid.add(name)

    def heartbeat(self) -> GatewayHeartbeat:
        urgent, self._urgent = self._urgent, set()
        names = urgent.copy()
        if self._view.takes_news:
            names.update(self._unsaid, (pool.model.name for pool in self._active))
            self._unsaid.clear()
        for name in names & self._pools.keys():
            self._view.say(name, self._pools[name].heartbeat(self._live))
        retired = [version for version, pool in self._retired.items() if pool.dispatcher.open]
        return self._view.heartbeat(urgent, retired)

    def take_summary(self, summary: Summary) -> bool:
        """Take the answer to the last `heartbeat`. Returns whether the next is due at once."""
        self._view.take(summary)
        if summary.catalog and self._load and (self._loading is None or self._loading.done()):
            self._loading = in_background(self._follow(summary.catalog))
        if self._view.more:
            self._post_due.set()
        return self._view.more

    async def keep_posting(self, post: Callable[[], Awaitable[None]]) -> None:
        """Call `post`, which sends a `heartbeat`, every `POST_EVERY_S` and whenever there is urgent news."""

        async def step() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(POST_EVERY_S):
                    await self._post_due.wait()
            self._post_due.clear()
            await post()

        self._post_due.set()
        await every(0, step)

    async def _follow(self, catalog: Catalog) -> None:
        view = self._view
        try:
            assert self._load is not None
            await self._load([view.settings[name] for name in catalog.names])
            view.generation, view.refusal = catalog.generation, None
        except Exception as error:
            if not isinstance(error, ForebayError):
                logger.exception("The gateway could not load its models.")
            view.refusal = catalog.generation, str(error) or type(error).__name__
        self._post_due.set()
        if view.refusal:
            await asyncio.sleep(_RELOAD_S)

    def _fit_settings(self) -> None:
        """An adapter counts only while its base model is here."""
        models, live = (
            [pool.model for pool in self._pools.values()],
            self._configured.with_keys(self._key_limits),
        )
        takes = {name: model.lora and model.task == "generate" for model in models for name in model.names}
        usable = {name: it for name, it in live.adapters.items() if takes.get(it.model) and name not in takes}
        self._live = (
            live if len(usable) == len(live.adapters) else live.model_copy(update={"adapters": usable})
        )
        self._unsaid.update(self._pools)

    def _open_pool(self, model: ModelSettings) -> ReplicaPool:
        if model.name not in self._stats:
            self._stats[model.name] = TrafficStats(model.name, self.recorder)
        stats, capacity = self._stats[model.name], _guess_capacity(model)
        return ReplicaPool(
            model, Dispatcher(self._gateway_id, self._link, self.live, stats, self._clock, capacity)
        )

    def _pool_of(self, model: str, fingerprint: str) -> ReplicaPool | None:
        pool = self._pools.get(model)
        if pool is not None and fingerprint in ("", pool.fingerprint):
            return pool
        return self._retired.get((model, fingerprint))

    def _call_for(self, pool: ReplicaPool) -> None:
        """Half a second is a sixth of a first token's usual target."""
        self._urgent.add(pool.model.name)
        self._post_due.set()

    def _about(self, model: str) -> ModelSummary:
        return self._view.models.get(model, _NO_NEWS)


def _guess_capacity(model: ModelSettings) -> Capacity:
    """What the autoscaler assumes of a model that has never had a replica."""
    slots = model.slots or model.spec.usual_slots
    return Capacity(slots, slots * (model.context_tokens or 4096), model.prefill_tokens or 2048)
