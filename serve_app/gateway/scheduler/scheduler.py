"""The gateway's `Backend`: a pool of replicas for each model, behind each key's limits."""

import itertools
import os
import time
from collections.abc import Callable, Set
from contextlib import AbstractAsyncContextManager
from typing import Any

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.backend import Ticket, current_urgency
from serve_app.core.engine import Capacity
from serve_app.core.errors import Unavailable
from serve_app.core.hooks import lost_hooks
from serve_app.core.request import Work
from serve_app.core.status import Quota, Status
from serve_app.gateway.scheduler.admission import Admission, AskController
from serve_app.gateway.scheduler.dispatcher import Dispatcher
from serve_app.gateway.scheduler.replica_pool import ReplicaPool
from serve_app.gateway.scheduler.request_state import Coalescer
from serve_app.gateway.scheduler.stats import TrafficStats
from serve_app.metrics.recorder import Recorder
from serve_app.metrics.samples import Samples, render, samples_of
from serve_app.protocol.heartbeats import Contact, GatewayHeartbeat, ModelSummary, Summary, Totals
from serve_app.protocol.messages import Report, Send

_CLAIM_EVERY_TICKS = 4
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
        self._contact, self._clock = contact, clock
        self.configure(live)
        self.recorder = Recorder()
        self._summary, self._totals = Summary(), Totals()
        self._posted: Samples = {}
        self._pools = {}
        for model in settings.models:
            stats, capacity = TrafficStats(model.name, self.recorder), _guess_capacity(model)
            dispatcher = Dispatcher(contact.gateway_id, send, self.live, stats, clock, capacity)
            self._pools[model.name] = ReplicaPool(model, dispatcher)
        self._admission = Admission(contact.gateway_id, ask_controller, lambda: self._gateways, clock)
        self._coalescer = Coalescer(lambda: self._live.http.frames_per_second)
        self._ticks = itertools.count()

    def configure(self, live: LiveSettings) -> None:
        self._live, self._configured_s = live, time.time()
        self._rejected_settings: str | None = None

    def live(self) -> LiveSettings:
        return self._live

    def reject_settings(self, why: str) -> None:
        self._rejected_settings = why

    def list_replicas(self, model: str, replica_ids: Set[str]) -> None:
        self._pools[model].list_replicas(replica_ids)

    def take_summary(self, summary: Summary) -> None:
        """The answer to the last `heartbeat`."""
        self._summary = summary
        if summary.samples is not None:
            self._totals = Totals(summary.controller_id, summary.samples, self._posted)

    def condemned(self, model: str) -> Set[str]:
        """The replicas that the controller wants killed."""
        return self._pools[model].replicas.keys() & self._summary.condemned

    def check_queue(self, model: str, key_name: str) -> None:
        if current_urgency.get() == "live":
            backlog = self._pools[model].dispatcher.backlog
            backlog.check(model, key_name, self._live.share_of(key_name), self._live.limits)

    def admit(self, ticket: Ticket) -> AbstractAsyncContextManager[None]:
        if self._summary.closing:
            raise Unavailable(_CLOSING, retry_after_s=5)
        return self._admission.admit(ticket, self._live.share_of(ticket.key_name))

    async def run(self, work: Work, ticket: Ticket, take: Callable[[Any], bool | None]) -> None:
        dispatcher = self._pools[work.model].dispatcher
        request = dispatcher.submit(work, ticket, self._live.share_of(ticket.key_name))
        try:
            await request.deliver(take, self._coalescer)
        finally:
            dispatcher.withdraw(request)
            ticket.used_tokens += request.used_tokens

    def status(self) -> Status:
        models = [
            pool.status(self._live.scaling_of(name), self._about(name)) for name, pool in self._pools.items()
        ]
        if self._summary.closing:
            for model in models:
                model.problem = _CLOSING
        return Status(
            models=models,
            gateways=self._gateways,
            gateway_pids=self._summary.gateway_pids,
            lost_hooks=lost_hooks(),
            rejected_settings=self._rejected_settings,
            stopped_rollout=self._summary.stopped_rollout,
            events=self._summary.events,
        )

    def quota(self, key_name: str) -> Quota:
        return self._admission.quota(key_name, self._live.share_of(key_name))

    def exposition(self) -> bytes:
        return render(self.recorder, self._totals.cluster, self.status())

    def hear(self, report: Report) -> None:
        if (pool := self._pools.get(report.model)) is not None:
            pool.hear(report, self._live.recovery)

    def lose(self, replica_id: str) -> None:
        """The replica's link has ended."""
        for pool in self._pools.values():
            if replica_id in pool.replicas:
                pool.lose(replica_id, "died")

    def is_outdated(self, model: str) -> bool:
        """Whether the cluster has moved on from the model that this gateway knows by that name."""
        return model in self._pools and self._pools[model].outdated_s > 0

    def tick(self) -> None:
        """Call every `HEARTBEAT_S`."""
        claim = next(self._ticks) % _CLAIM_EVERY_TICKS == 0
        self._admission.flush()
        for name, pool in self._pools.items():
            about = self._about(name)
            pool.tick(self._live, about)
            # Only where other gateways compete for the same replicas.
            if claim and about.queued_elsewhere + about.running_elsewhere:
                pool.dispatcher.claim_capacity()

    def heartbeat(self) -> GatewayHeartbeat:
        models = {name: pool.heartbeat(self._live) for name, pool in self._pools.items()}
        self._posted = samples_of(self.recorder)
        asked = self._summary.samples is None or not self._totals.controller_id
        return GatewayHeartbeat(
            self._contact,
            os.getpid(),
            self._configured_s,
            models,
            self._posted,
            self._summary.closing,
            self._totals if asked else None,
        )

    @property
    def _gateways(self) -> int:
        return len(self._summary.gateway_pids) or 1

    def _about(self, model: str) -> ModelSummary:
        return self._summary.models.get(model) or ModelSummary()


def _guess_capacity(model: ModelSettings) -> Capacity:
    """What the autoscaler assumes of a model that has never had a replica."""
    slots = model.slots or model.spec.usual_slots
    return Capacity(slots, slots * (model.context_tokens or 4096), model.prefill_tokens or 2048)
