"""Heartbeats carry only changes, and the copies still agree after any loss."""

from random import Random

import pytest

from serve_app.controller import counters
from serve_app.controller.gateways import Gateways
from serve_app.core.fleet_events import MAX_EVENTS, FleetEvent
from serve_app.core.status import HostStatus, WorkerStatus
from serve_app.gateway.scheduler import cluster_view
from serve_app.metrics.totals import merged, total, without
from serve_app.protocol.heartbeats import ModelSummary
from tests.support.fleet import Bench
from tests.support.metrics import scraped


def settle(controller, *gateways):
    for gateway in gateways * 3:  # to finish what is left over, to tell the news, and to hear it
        while gateway.take_summary(controller.post(gateway.heartbeat())):
            pass


def shown(gateway):
    return {key[2]: total(parts)[0] for key, parts in gateway._view.totals.items() if "key_tokens" in key[0]}


def test_an_idle_cluster_sends_no_entry_and_a_change_sends_only_itself():
    controller, (first, second) = Gateways(), Bench(gateways=2).gateways
    for key in range(600):
        first.recorder.key_tokens.labels("sim", str(key), "prompt").inc()
    settle(controller, first, second)
    assert len(shown(second)) == 600
    for changed in ([], [("forebay_key_tokens_total", "sim", "7", "prompt")]):
        for series in changed:
            first.recorder.key_tokens.labels(*series[1:]).inc()
        controller.publish("sim", None)
        first.take_summary(controller.post(heartbeat := first.heartbeat()))
        second.take_summary(summary := controller.post(second.heartbeat()))
        assert list(heartbeat.counts) == list(summary.totals) == changed
        assert not (heartbeat.models or heartbeat.totals or summary.models or summary.events)


@pytest.mark.parametrize("seed", range(8))
def test_counters_never_fall_or_double_through_lost_messages_and_restarts(seed, monkeypatch):
    monkeypatch.setattr(cluster_view, "SERIES_AT_ONCE", 4)
    monkeypatch.setattr(counters, "GONE_S", 10)
    random, controller, (*gateways, gone) = Random(seed), Gateways(), Bench(gateways=4).gateways
    truth, seen = dict.fromkeys("abcdefgh", 100), [{} for _ in gateways]
    for key in truth:
        gone.recorder.key_tokens.labels("sim", key, "prompt").inc(100)
    settle(controller, gone, *gateways)
    for step in range(400):
        gateway = gateways[number := step % len(gateways)]
        truth[key := random.choice("abcdefgh")] += 1
        gateway.recorder.key_tokens.labels("sim", key, "prompt").inc()
        heartbeat = gateway.heartbeat()
        if random.random() > 0.1 and (summary := controller.post(heartbeat)) and random.random() > 0.2:
            gateway.take_summary(summary)
        if random.random() < 0.02:
            controller = Gateways()
        if not number:
            controller.tick(step)
        now = shown(gateway)
        assert all(seen[number].get(key, 0) <= now[key] <= truth[key] for key in truth)
        seen[number] = now
    settle(controller, *gateways)
    assert [shown(gateway) for gateway in gateways] == [truth] * len(gateways)


def test_status_events_and_metrics_show_each_gpu_and_its_swaps():
    controller, gateway = Gateways(), Bench().gateway
    worker = WorkerStatus(id="w", model='s"m', state="asleep", share=0.02, reason="'coder' waits.")
    controller.publish_hosts([host := HostStatus(id="h", node="n", gpu_ids=["0"], workers=[worker])])
    controller.publish("sim", ModelSummary(target_replicas=0))
    controller.add_events([FleetEvent(0, "replica_lost", "It died.", "sim")])
    controller.add_events([FleetEvent(1, "replica_slept", "'coder' waits.", "sim")] * 150)
    controller.tick(0)
    settle(controller, gateway)
    status = gateway.status()
    assert status.hosts == [host]
    assert [event.kind for event in status.events] == ["replica_lost", *["replica_slept"] * MAX_EVENTS]
    samples = [(each.name, each.labels, each.value) for each in scraped(gateway.exposition())]
    assert ("forebay_swaps_total", {"model": "sim", "action": "sleep"}, 150) in samples
    labels = {"host": "h", "node": "n", "gpu": "0", "model": 's"m', "replica": "w", "state": "asleep"}
    assert ("forebay_replica_gpu_memory_ratio", labels, 0.02) in samples
    controller.publish_hosts([])
    settle(controller, gateway)
    assert gateway.status().hosts == []


def test_a_copy_from_before_a_gateway_was_forgotten_adds_only_what_is_new():
    before = {"gone": (5,), "old": (1,)}
    assert total(merged(without(before, "gone"), before | {"new": (2,)}, alive={"old", "new"})) == (8,)
