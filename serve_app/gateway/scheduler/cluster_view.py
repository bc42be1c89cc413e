"""A gateway's side of its heartbeats: its copy of what the controller knows, and what it has yet to tell."""

import os
import secrets
import time
from collections.abc import Collection, Mapping

from serve_app.config.model import ModelSettings
from serve_app.core.fleet_events import FleetEvent
from serve_app.core.status import HostStatus
from serve_app.metrics.recorder import Recorder, Series
from serve_app.metrics.totals import Totals, merged, total
from serve_app.protocol.changes import Unsent, apply
from serve_app.protocol.heartbeats import (
    MODELS_AT_ONCE,
    SERIES_AT_ONCE,
    Contact,
    GatewayHeartbeat,
    ModelHeartbeat,
    ModelSummary,
    Summary,
)

_NEWS_EVERY = 32  # heartbeats, in a run of them


class ClusterView:
    def __init__(self, contact: Contact, recorder: Recorder) -> None:
        self.summary = Summary()  # the last
        self.models: dict[str, ModelSummary] = {}
        self.settings: dict[str, ModelSettings] = {}
        self.hosts: dict[str, HostStatus] = {}
        self.events: dict[int, FleetEvent] = {}
        self.totals: Totals = {}
        self.learnt: dict[str, bytes] = {}
        self.configured_s = time.time()
        self.generation = ""
        self.refusal: tuple[str, str] | None = None
        self.more = False  # whether either side has changes left over, so that a heartbeat is due at once
        self._contact, self._recorder, self._origin = contact, recorder, secrets.token_hex(4)
        self._number = self._answered = 0
        self._said: dict[str, ModelHeartbeat] = {}
        self._models, self._learnt = Unsent[str](MODELS_AT_ONCE), Unsent[str](MODELS_AT_ONCE)
        self._counts, self._totals = Unsent[Series](SERIES_AT_ONCE), Unsent[Series](SERIES_AT_ONCE)

    @property
    def takes_news(self) -> bool:
        """Under load there is always some. A run of heartbeats would never end if each took it in."""
        return not self.more or self._number % _NEWS_EVERY == 0

    def say(self, model: str, heartbeat: ModelHeartbeat | None) -> None:
        if heartbeat != self._said.get(model):
            apply(self._said, {model: heartbeat})
            self._models.keys.add(model)

    def recall(self, stored: Mapping[str, bytes]) -> None:
        self._learnt.keys |= stored.keys() - self.learnt.keys()
        self.learnt = {**stored, **self.learnt}

    def heartbeat(self, urgent: Collection[str], retired: list[tuple[str, str]]) -> GatewayHeartbeat:
        if self.takes_news:
            self._counts.keys.update(self._recorder.take_changed())
        self._number += 1
        totals = self._totals.take(self.totals.get)
        # A new controller must know the old totals first, or it would take all counts for new traffic.
        counts = {} if totals else self._counts.take(self._recorder.read)
        return GatewayHeartbeat(
            contact=self._contact,
            pid=os.getpid(),
            number=self._number,
            answered=self._answered,
            session=self.summary.session,
            configured_s=self.configured_s,
            closing=self.summary.closing,
            urgent=list(urgent),
            generation=self.generation,
            refusal=self.refusal,
            retired=retired,
            models=self._models.take(self._said.get, first=urgent),
            origin=self._origin,
            counts=counts,
            peaks=self._recorder.take_peaks(counts),
            totals=totals,
            learnt=self._learnt.take(self.learnt.get),
            events=self._recorder.events.take(),
        )

    def take(self, summary: Summary) -> None:
        """The answer to the last `heartbeat`."""
        unsent = self._models, self._counts, self._totals, self._learnt
        for table in unsent:
            table.confirm()
        if summary.start_over:
            self._origin = secrets.token_hex(4)
            self._recorder.reset()
        if self.summary.session not in ("", summary.session):
            self._start_session()
        self.summary, self._answered = summary, self._number
        apply(self.models, summary.models)
        apply(self.settings, summary.settings)
        apply(self.learnt, summary.learnt)
        apply(self.hosts, summary.hosts)
        apply(self.events, summary.events)
        for series, parts in summary.totals.items():
            if parts is None:
                self.totals.pop(series, None)
            elif known := self.totals.get(series):  # a new controller may not have heard all of it yet
                self.totals[series] = max(merged(known, parts), known, key=total)
            else:
                self.totals[series] = parts
        self.more = summary.more or any(table.keys for table in unsent)

    def _start_session(self) -> None:
        self._models.keys.update(self._said)
        self._totals.keys.update(self.totals)
        self._learnt.keys.update(self.learnt)
        for family in self._recorder.families.values():
            self._counts.keys.update(family.members)
        self.hosts.clear()
        self.events.clear()
