"""The one place that sees the whole cluster: it sums the gateways' figures, and decides what runs where.

No token passes through it. While it is away, requests flow and only scaling, swaps and figures wait.
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from serve_app.config.live import Scaling
from serve_app.controller.fleet import Fleet
from serve_app.controller.gateways import Gateways
from serve_app.controller.nodes import Nodes
from serve_app.controller.pool import Measure, Pool, Want
from serve_app.controller.release import Build, ModelVersion, Release
from serve_app.controller.rollout import History, Rollout
from serve_app.controller.scalers import Scalers
from serve_app.core.gpus import Footprint
from serve_app.core.status import Demand
from serve_app.policy.allowance import Entry, KeyLedger, Verdict
from serve_app.policy.pool.plan import ACTIVE
from serve_app.policy.pool.traffic import Traffic
from serve_app.policy.scaling import Bounds
from serve_app.protocol.heartbeats import (
    POST_EVERY_S,
    REMOVED,
    GatewayHeartbeat,
    ModelHeartbeat,
    ModelSummary,
    Summary,
)
from serve_app.protocol.hosts import HostHeartbeat, HostReply

_LISTEN_TICKS = 4  # for which a new controller only learns what runs
_ORDERS_WAIT_S = 3
_SCALED_AT_ONCE = 8  # models
# While no request waits, a tick's first posts of news get a decision each, and later ones share one.
_LONE_POSTS, _POSTS_A_DECISION = 4, 10
_REMOVED = Bounds(**Scaling(min_replicas=0).model_dump())


class Controller:
    def __init__(self, measure: Measure = lambda *_: Footprint()) -> None:
        self.gateways, self.nodes = Gateways(), Nodes()
        self.fleet = Fleet(self.gateways.events)
        self.pool = Pool(self.fleet, self.nodes, measure)
        self.rollout = Rollout(self.fleet, self.pool.has_room)
        self.scalers, self._keys = Scalers(self.gateways), KeyLedger()
        self._traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
        self._heard: dict[str, ModelHeartbeat] = {}  # from the gateway with the newest settings
        self._found: dict[str, int] = {}  # each model's replicas when this controller began
        self._catalog: dict[str, ModelVersion] = {}
        self._generation = ""
        self._published: tuple[Build | None, bool] = None, False
        self._listen_ticks = self._unasked_ticks = self._posts = 0
        self.superseded = False  # a newer Forebay's controller starts the workers now
        self.now_s = 0.0

    @property
    def deserted(self) -> bool:
        return not (self.gateways or self.fleet.hosts) and self._unasked_ticks > _LISTEN_TICKS

    def recover(self, history: History | None, working: Release | None) -> None:
        """Take over from an earlier controller, if there was one."""
        self.rollout.adopt(history, working)
        self._listen_ticks = _LISTEN_TICKS if history and history.target else 0

    def failures(self) -> list[str]:
        causes = [self.rollout.gateway_failure, *(each.cause for each in self.fleet.failures.values())]
        return list(filter(None, causes))

    def awaited(self) -> dict[str, str | None]:
        """The models that have yet to have a worker, each with the host on which one is starting."""
        workers = {name: self.fleet.workers[name].values() for name in sorted(self.rollout.untried)}
        return {name: next((each.status.host for each in found), None) for name, found in workers.items()}

    def stop_admitting(self) -> int | None:
        """Close the gateways to new work. Returns the requests still open, once all have closed."""
        self.gateways.closing = True
        return self.gateways.open_requests()

    def release_hosts(self) -> None:
        """The application has gone, or newer gateways have taken over."""
        for host in self.fleet.hosts.values():
            host.released = True

    def hosts_wanted(self, group: str, running: Collection[str] = (), at_hand: bool = False) -> int | None:
        """Serve asks, and says which of the group's hosts are alive."""
        self._unasked_ticks = 0
        self.fleet.list_hosts(group, running)
        return self.pool.hosts_wanted(group, at_hand=at_hand)

    def give_notice(self, deadlines: Mapping[str, float | None]) -> None:
        """The nodes that are leaving, each with its deadline in Unix time, if it has one."""
        self.nodes.leaving = deadlines
        self.fleet.give_notice(deadlines)
        if deadlines and self.fleet.moved:
            self._act()
            self._publish()

    def post_build(self, build: Build) -> None:
        self.rollout.propose(build)
        self._act()

    def verdict(self, time_s: float) -> bool | str | None:
        return self.rollout.verdict(time_s)

    def gateway_may_start(self) -> bool:
        return self.rollout.gateway_may_start(self.now_s)

    def post_gateway_failure(self, gateway_id: str, cause: str) -> None:
        self.rollout.gateway_failure = cause
        self.gateways.events.record("start_failed", cause, replica=gateway_id)

    def post_key_entries(self, gateway_id: str, entries: list[Entry]) -> list[Verdict]:
        return [self._keys.apply(gateway_id, entry, self.now_s) for entry in entries]

    def post_gateway(self, heartbeat: GatewayHeartbeat) -> Summary:
        self.gateways.stopped_rollout = self.rollout.stopped
        summary = self.gateways.post(heartbeat)
        if heartbeat.urgent:
            self._scale(heartbeat.urgent)
            self._act()
        return summary

    def post_host(self, heartbeat: HostHeartbeat) -> HostReply:
        self.gateways.add_events(heartbeat.events)
        self.fleet.post(heartbeat, self.now_s)
        if self.fleet.moved:
            self._posts += 1
            is_due = self._posts <= _LONE_POSTS or self._posts % _POSTS_A_DECISION == 0
            if is_due or any(each.waits for each in self._traffic.values()):
                self._act()
        self._publish()
        return self.fleet.reply_to(heartbeat, self.gateways.contacts())

    async def wait_for_orders(self, host_id: str, obeyed: int) -> bool:
        """Whether the host has orders to fetch. It is told at once, since a request may be waiting."""
        if (host := self.fleet.hosts.get(host_id)) is None:
            await asyncio.sleep(POST_EVERY_S)
            return False
        if host.last_order <= obeyed:
            host.told.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(host.told.wait(), _ORDERS_WAIT_S)
        return host.last_order > obeyed

    def tick(self, now_s: float) -> None:
        """Call every `POST_EVERY_S`. Ages are counted in ticks, so a pause here condemns nobody."""
        for _ in self.tick_in_parts(now_s):
            pass

    def tick_in_parts(self, now_s: float) -> Iterator[None]:
        """Calls can be answered between the parts, each of which is short however many models are busy."""
        self.now_s, self._listen_ticks = now_s, max(self._listen_ticks - 1, 0)
        self._unasked_ticks, self._posts = self._unasked_ticks + 1, 0
        self.gateways.tick(now_s)
        self.fleet.tick()
        self._keys.keep_only({contact.gateway_id for contact in self.gateways.contacts()})
        heard = {record.id for _, record in self.fleet.each() if not record.silent}
        self.fleet.kill(self.gateways.condemned(heard, now_s), now_s)
        due = list(self.scalers.due())
        for first in range(0, len(due), _SCALED_AT_ONCE):
            self._scale(due[first : first + _SCALED_AT_ONCE])
            yield
        self._act()
        yield
        self._publish()
        self.gateways.publish_hosts(self.fleet.statuses())

    def _scale(self, models: Iterable[str]) -> None:
        for name in models:
            workers = self.fleet.workers[name].values()
            sleeps = any(each.state in ("sleeping", "asleep", "waking") for each in workers)
            wake_s = self.fleet.took_s[name].get("wake") if sleeps else None
            starts_s = {each.id: each.took_s.get("start", 0) for each in workers}
            gpus = list(self._catalog[name].variants) if name in self._catalog else []
            self.scalers.decide(name, starts_s, wake_s, gpus, self.now_s)
            if (heartbeats := self.gateways.about(name)) and (scaler := self.scalers.get(name)):
                *_, self._heard[name] = heartbeats.values()
                if not self._listen_ticks and name not in self.rollout.untried:
                    scaler.meet_cluster(sum(each.state in ACTIVE for each in workers), self.now_s)
                self._traffic[name].observe(self.now_s, scaler.demand)
            self.fleet.touched.add(name)

    def _act(self) -> None:
        """Move the rollout on, and have the pool give its orders."""
        rollout, gateways = self.rollout, self.gateways
        if (target := rollout.history.target) is None or self._listen_ticks or not self.nodes.totals:
            return
        assert rollout.build is not None
        known = rollout.history.retiring, rollout.history.catalog, rollout.build.models
        self.pool.survey(target.environments, [model for each in known for model in each.values()])
        if not self.superseded:
            follow = gateways.all_serve(self._generation)
            paused = {name for name, each in self._traffic.items() if each.demand.paused}
            rollout.has_heard_gateway = bool(gateways.contacts())
            rollout.step(follow, gateways.refusal(self._generation), paused, self.now_s)
        self._follow_catalog(rollout.history)
        assert rollout.build is not None
        models = rollout.history.retiring | rollout.history.catalog | rollout.models
        wants = {name: self._want(model, rollout.build) for name, model in models.items()}
        self.pool.decide(wants, self.now_s)
        self.fleet.moved = False

    def _follow_catalog(self, history: History) -> None:
        if history.catalog is not self._catalog:
            self._catalog = history.catalog
            digests = "".join(model.digest for model in self._catalog.values())
            self._generation = hashlib.sha256(digests.encode()).hexdigest()[:16]
            self.gateways.set_models(self._generation, [model.settings for model in self._catalog.values()])
        if history.retiring and self.gateways.all_serve(self._generation):
            in_use = {name for name, _ in self.gateways.retired()}
            for name in history.retiring.keys() - in_use - self._catalog.keys():
                self.scalers.forget(name)
                for table in (self._heard, self._found, self._traffic, self.fleet.took_s):
                    table.pop(name, None)
            if (kept := history.retiring.keys() & in_use - self._catalog.keys()) != history.retiring.keys():
                history.retiring = {name: history.retiring[name] for name in kept}

    def _want(self, model: ModelVersion, build: Build) -> Want:
        name, rollout = model.name, self.rollout
        heard, scaler, configured = self._heard.get(name), self.scalers.get(name), build.bounds.get(name)
        bounds, traffic = heard.bounds if heard else configured or _REMOVED, self._traffic[name]
        if scaler and scaler.target is not None:
            replicas = scaler.target
        else:  # until a gateway has told of its traffic, nothing that runs is put away
            awake = sum(each.state == "awake" for each in self.fleet.workers[name].values())
            # A replacement runs beside the replica that it replaces, and must not count as one more.
            replicas = min(awake, max(self._found.setdefault(name, awake), bounds.max_replicas))
        if configured is None:  # it serves until the gateways have dropped it, and its streams have ended
            least = 0
            if name not in self._catalog:  # nothing would wake it again, so it must not sleep
                least = replicas = int(any(it.state == "awake" for it in self.fleet.workers[name].values()))
                traffic.demand = Demand()
            bounds = replace(bounds, min_replicas=least)
        elif name in rollout.changed:
            least = max(bounds.min_replicas, min(configured.min_replicas, 1))
            most = configured.max_replicas
            replicas, bounds = min(replicas, most), replace(bounds, min_replicas=min(least, most))
        return Want(
            model=model,
            replicas=replicas,
            bounds=bounds,
            traffic=traffic,
            slots=heard.capacity.slots if heard else model.settings.spec.usual_slots,
            trial=rollout.needs_trial(model),
        )

    def _publish(self) -> None:
        build, names, self.fleet.touched = self.rollout.build, self.fleet.touched, set()
        if build is not self._published[0] or self.superseded != self._published[1]:
            self._published = build, self.superseded
            names |= self._heard.keys()
        models = self.rollout.models
        for name in names:
            scaler, model = self.scalers.get(name), models.get(name)
            failure = self.fleet.failures.get(model.version) if model else None
            gpus = {each.status.gpu for each in self.fleet.workers[name].values()}
            summary = ModelSummary(
                target_replicas=scaler.target if scaler else None,
                first_token=scaler.first_token if scaler else None,
                replicas=self.fleet.replicas(name),
                decisions=list(scaler.decisions) if scaler else [],
                failure=failure.cause if failure else self.pool.shortages.get(name),
                fingerprint=REMOVED if self.superseded else model.fingerprint if model else None,
                context_tokens=model.settings.context_tokens if model else None,
                precisions=model.precisions(gpus) if model else None,
            )
            self.gateways.publish(name, summary if scaler or summary.replicas or model else None)
