"""What the controller makes of the gateways' heartbeats, for one model's autoscaler."""

import asyncio

from msgspec import json

from serve_app.controller.scaler import Scaler
from serve_app.core.engine import Capacity
from serve_app.core.status import Demand
from serve_app.policy.scaling import Bounds, ReplicaType
from serve_app.policy.scaling.autoscaler import Learnt
from serve_app.protocol.heartbeats import ModelHeartbeat
from tests.support.fleet import Bench, make_request
from tests.support.local import until

CAPACITY = Capacity(16, 10**6, 2048)


def learnt_by(scaler):
    return json.decode(scaler.learnt(), type=tuple[float, Learnt])[1]


def tell(scaler, now_s, demand, ready, startups_s=None, min_replicas=0, types=()):
    bounds = Bounds(min_replicas, 20, None, True, 300)
    heartbeat = ModelHeartbeat(demand, bounds, CAPACITY, list(ready), [], [], types=list(types))
    scaler.decide({"gateway": heartbeat}, startups_s or {}, None, now_s)


async def test_a_gateway_that_has_met_one_type_names_it_and_counts_its_draining_replicas_streams():
    """Another gateway may have met two, and the controller adds theirs up."""
    bench = await Bench(gpu="T4").add("draining")
    stream, ids = bench.start(make_request(max_tokens=50_000))
    await until(lambda: ids)
    (await bench.add("ready")).list(["ready"])
    await bench.pass_time(0.25)

    types = bench.gateway.heartbeat().models["sim"].types

    assert [(it.name, it.ready, it.running) for it in types] == [("T4", 1, 1)]
    stream.cancel()
    await asyncio.wait([stream])


def test_a_cold_start_after_a_restart_goes_by_what_was_learnt_of_the_type():
    before, targets = Scaler("m"), []
    for now_s in range(200):  # requests of 2 s, but only one a second can start
        demand = Demand(running=2, queued=20, arrived=22 + now_s, finished=now_s)
        tell(before, now_s, demand, "a", types=[ReplicaType("T4", CAPACITY, 1, 2, now_s)])

    for stored in (None, before.learnt()):
        scaler = Scaler("m")
        if stored:
            scaler.recall(stored)
        for now_s in range(30):
            tell(scaler, now_s, Demand(queued=now_s, arrived=now_s), "")
        targets.append(scaler.target)

    assert targets[0] < targets[1]


def test_a_long_wait_for_a_gpu_is_not_taken_for_a_start_up():
    scaler = Scaler("m")

    tell(scaler, 0, Demand(), "", min_replicas=2)
    tell(scaler, 200, Demand(), "a", {"a": 40}, min_replicas=2)
    tell(scaler, 7200, Demand(), "ab", {"a": 40, "b": 40}, min_replicas=2)

    assert learnt_by(scaler).startups_s == [200, 40]
