"""The controller's side of the gateways' heartbeats: what each has said, and what each has yet to hear."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from msgspec.structs import replace

from serve_app.config.model import ModelSettings
from serve_app.controller.counters import GONE_S, Counters
from serve_app.core.fleet_events import SWAPS, EventLog, FleetEvent, Outbox
from serve_app.core.status import HostStatus
from serve_app.metrics.recorder import Recorder, Series
from serve_app.policy.kills import KillBudget
from serve_app.protocol.changes import Unsent, apply
from serve_app.protocol.heartbeats import (
    MODELS_AT_ONCE,
    POST_EVERY_S,
    SERIES_AT_ONCE,
    Catalog,
    Contact,
    GatewayHeartbeat,
    ModelHeartbeat,
    ModelSummary,
    Summary,
)

QUIET_S = 3  # gauges and demand older than this no longer count
_IDLE_LOST_S = 10  # a gateway with no requests may only be loading a model


class _Gateway:
    def __init__(self, last: GatewayHeartbeat) -> None:
        self.last, self.age_s, self.session = last, 0.0, secrets.token_hex(8)
        self.lost = False
        self.models: dict[str, ModelHeartbeat] = {}
        self.troubled: set[str] = set()  # the models of which it has a silent or stalled replica
        self.summaries, self.settings, self.hosts = (Unsent[str](MODELS_AT_ONCE) for _ in range(3))
        self.totals, self.events = Unsent[Series](SERIES_AT_ONCE), Unsent[int](SERIES_AT_ONCE)
        self.learnt = Unsent[str](MODELS_AT_ONCE)
        self.tables = self.summaries, self.settings, self.hosts, self.totals, self.events, self.learnt

    def report_if_lost(self, events: Outbox) -> None:
        """Once for each silence. One that was told to stop says so first."""
        if self.age_s <= QUIET_S or self.lost or self.last.leaving or self.last.closing:
            return
        requests = sum(model.demand.queued + model.demand.running for model in self.models.values())
        if requests or self.age_s > _IDLE_LOST_S:
            self.lost = True
            message = f"Its process ({self.last.pid}) has died or frozen, which cuts off the replies on it."
            events.record("gateway_lost", message, replica=self.last.contact.gateway_id, requests=requests)


class Gateways:
    def __init__(self) -> None:
        self.closing = False
        self.events = Outbox()  # the controller's own
        self.stopped_rollout: str | None = None
        self._all: dict[str, _Gateway] = {}
        self._present: dict[str, _Gateway] = {}  # those that have posted lately, the newest settings last
        self._changed: set[str] = set()
        self._published: dict[str, ModelSummary] = {}
        self._learnt: dict[str, bytes] = {}
        self._hosts: dict[str, HostStatus] = {}
        self._settings: dict[str, ModelSettings] = {}
        self._catalog: Catalog | None = None
        self._kills: defaultdict[str, KillBudget] = defaultdict(KillBudget)
        self._log, self._counters = EventLog(), Counters(self._tell_total)
        self._recorder, self._origin = Recorder(), secrets.token_hex(4)

    def __len__(self) -> int:
        """With those that are quiet, until they are forgotten."""
        return len(self._all)

    def contacts(self) -> list[Contact]:
        return [each.last.contact for each in self._present.values()]

    def about(self, model: str) -> dict[str, ModelHeartbeat]:
        """What each gateway last said of the model, by its id. The last has the newest settings."""
        return {id: each.models[model] for id, each in self._present.items() if model in each.models}

    def take_changed(self) -> set[str]:
        """The models for which `about` has changed since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def all_serve(self, generation: str) -> bool:
        return all(each.last.generation == generation for each in self._present.values())

    def refusal(self, generation: str) -> str | None:
        """Why a gateway could not load that catalog, if one could not."""
        return dict(filter(None, (each.last.refusal for each in self._present.values()))).get(generation)

    def retired(self) -> set[tuple[str, str]]:
        """The name and fingerprint of each changed or removed model that still has open requests."""
        return {version for each in self._present.values() for version in each.last.retired}

    def open_requests(self) -> int | None:
        """None until every gateway has stopped admitting."""
        if not all(each.last.closing for each in self._present.values()):
            return None
        demands = (model.demand for each in self._present.values() for model in each.models.values())
        return sum(demand.queued + demand.running for demand in demands) + len(self.retired())

    def condemned(self, heard_from: Container[str], now_s: float) -> list[str]:
        """The replicas to kill. Silence needs a second witness, since one gateway's link may be bad."""
        condemned = []
        for gateway in self._present.values():
            for name in gateway.troubled:
                model = gateway.models[name]
                lost = [*model.stalled, *(id for id in model.silent if id not in heard_from)]
                condemned += self._kills[name].condemn(lost, len(model.ready), model.kill_after_s, now_s)
        return list(dict.fromkeys(condemned))

    def set_models(self, generation: str, models: Sequence[ModelSettings]) -> None:
        """Have the gateways serve these models."""
        settings = {model.name: model for model in models}
        changed = _differing(self._settings, settings)
        for gateway in self._all.values():
            gateway.settings.keys |= changed
        self._settings, self._catalog = settings, Catalog(generation, list(settings))

    def publish(self, model: str, summary: ModelSummary | None) -> None:
        """Tell the gateways of a model's replicas and target, if that is news. The traffic is added here."""
        if summary != self._published.get(model):
            apply(self._published, {model: summary})
            self._tell_of([model])

    def learnt(self, model: str) -> bytes | None:
        """What was last published, or else the first that a gateway had kept."""
        return self._learnt.get(model)

    def publish_learnt(self, model: str, learnt: bytes | None) -> None:
        apply(self._learnt, {model: learnt})
        for gateway in self._all.values():
            gateway.learnt.keys.add(model)

    def publish_hosts(self, hosts: Sequence[HostStatus]) -> None:
        earlier, self._hosts = self._hosts, {host.id: host for host in hosts}
        changed = _differing(earlier, self._hosts)
        for gateway in self._all.values():
            gateway.hosts.keys |= changed

    def add_events(self, events: Iterable[FleetEvent]) -> None:
        for event in events:
            changed = self._log.add(event)
            for gateway in self._all.values():
                gateway.events.keys.update(changed)
            if event.kind in SWAPS and event.model:
                for action in SWAPS.values():  # from zero, or increase() misses the first of each
                    self._recorder.swaps.labels(event.model, action).inc(action == SWAPS[event.kind])

    def post(self, heartbeat: GatewayHeartbeat) -> Summary:
        self.add_events(self.events.take() + heartbeat.events)
        gateway_id = heartbeat.contact.gateway_id
        gateway = self._all.get(gateway_id)
        if gateway and heartbeat.number < gateway.last.number:
            return Summary()  # it was overtaken, so its sender no longer waits for the answer
        if gateway is None:
            gateway = self._all[gateway_id] = self._meet(heartbeat)
        elif heartbeat.answered == gateway.last.number:
            for table in gateway.tables:
                table.confirm()
        gateway.last, gateway.age_s, gateway.lost = heartbeat, 0, False
        self._review()
        apply(gateway.models, heartbeat.models)
        for model in heartbeat.learnt.keys() - self._learnt.keys():
            self.publish_learnt(model, heartbeat.learnt[model])
            self._changed.add(model)
        gateway.troubled -= heartbeat.models.keys()
        gateway.troubled |= {
            name for name, it in heartbeat.models.items() if it and (it.silent or it.stalled)
        }
        self._changed.update(heartbeat.models)
        # The others hear of its demand. It hears of a model once it has one by that name.
        self._tell_of(heartbeat.models)
        # From another session, a count would look like a rise from zero.
        if heartbeat.session in ("", gateway.session):
            self._counters.inherit(heartbeat.totals)
            self._counters.count(heartbeat.origin, heartbeat.counts, heartbeat.peaks)
        return self._answer(gateway)

    def tick(self, now_s: float) -> None:
        """Call every `POST_EVERY_S`. Ages are counted in ticks, so a pause here blames nobody."""
        for gateway_id, gateway in list(self._all.items()):
            gateway.age_s += POST_EVERY_S
            gateway.report_if_lost(self.events)
            if gateway.age_s > GONE_S:
                del self._all[gateway_id]
        self._review()
        self.add_events(self.events.take())
        own = self._recorder
        self._counters.count(self._origin, {series: own.read(series) for series in own.take_changed()}, {})
        self._tell_of(self._counters.tick(now_s))

    def _meet(self, heartbeat: GatewayHeartbeat) -> _Gateway:
        gateway = _Gateway(heartbeat)
        gateway.totals.keys.update(self._counters.totals)
        gateway.settings.keys.update(self._settings)
        gateway.hosts.keys.update(self._hosts)
        gateway.learnt.keys.update(self._learnt)
        gateway.events.keys.update(self._log.events)
        return gateway

    def _review(self) -> None:
        """A gateway's demand counts only while it is present."""
        present = [(id, each) for id, each in self._all.items() if each.age_s <= QUIET_S]
        earlier, self._present = self._present, dict(sorted(present, key=lambda x: x[1].last.configured_s))
        for gateway_id in earlier.keys() ^ self._present.keys():
            models = (earlier | self._present)[gateway_id].models
            self._changed.update(models)
            self._tell_of(models)

    def _answer(self, gateway: _Gateway) -> Summary:
        summary = Summary(
            models=gateway.summaries.take(lambda model: self._summary_of(model, gateway)),
            gateway_pids=[each.last.pid for each in self._present.values()],
            closing=self.closing,
            stopped_rollout=self.stopped_rollout,
            session=gateway.session,
            start_over=gateway.last.origin in self._counters.departed,
            totals=gateway.totals.take(self._counters.totals.get),
            hosts=gateway.hosts.take(self._hosts.get),
            events=gateway.events.take(self._log.events.get),
            settings=gateway.settings.take(self._settings.get),
            learnt=gateway.learnt.take(self._learnt.get),
        )
        summary.more = any(table.keys for table in gateway.tables)
        catalog = self._catalog
        if catalog and catalog.generation != gateway.last.generation and not gateway.settings.keys:
            summary.catalog = catalog
        return summary

    def _summary_of(self, model: str, reader: _Gateway) -> ModelSummary | None:
        if model not in reader.models:
            return None
        summary = replace(self._published.get(model) or ModelSummary())
        for other in self._present.values():
            if other is not reader and (heard := other.models.get(model)):
                summary.queued_elsewhere += heard.demand.queued
                summary.running_elsewhere += heard.demand.running
        if recent := self._counters.recent.get(model):
            summary.tokens_per_second, summary.recent = recent.tokens_per_second, recent.figures
        return summary

    def _tell_of(self, models: Collection[str]) -> None:
        for gateway in self._all.values():
            gateway.summaries.keys.update(models)

    def _tell_total(self, series: Series) -> None:
        for gateway in self._all.values():
            gateway.totals.keys.add(series)


def _differing(earlier: Mapping[str, object], later: Mapping[str, object]) -> set[str]:
    pairs = ((key, earlier.get(key), later.get(key)) for key in earlier.keys() | later.keys())
    return {key for key, was, now in pairs if was is not now and was != now}
