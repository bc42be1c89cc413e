import pytest

from serve_app.controller.controller import Controller
from serve_app.core.status import Demand, Recent, ReplicaStatus
from serve_app.protocol.heartbeats import POST_EVERY_S
from tests.support.controller import ActedCluster, post_workers, release
from tests.support.fleet import Bench, make_request
from tests.support.local import until
from tests.support.metrics import scraped


def figure(gateway, name):
    return [sample.value for sample in scraped(gateway.exposition()) if sample.name == name]


def post(controller, *gateways):
    for gateway in gateways * 3:
        gateway.take_summary(controller.post_gateway(gateway.heartbeat()))


def target(controller, gateway):
    post(controller, gateway)
    return gateway.status().models[0].target_replicas


def pass_time(controller, seconds):
    for tick in range(round(seconds / POST_EVERY_S)):
        controller.tick(tick * POST_EVERY_S)


def test_counters_add_up_over_gateways_and_outlive_them():
    controller, (first, second) = Controller(), Bench(gateways=2).gateways
    first.recorder.generated_tokens.labels("sim").inc(5)
    second.recorder.generated_tokens.labels("sim").inc(7)
    post(controller, first, second)
    assert (
        figure(first, "forebay_generated_tokens_total")
        == figure(second, "forebay_generated_tokens_total")
        == [12]
    )
    for _ in range(7):
        pass_time(controller, 100)
        post(controller, first)
    assert figure(first, "forebay_generated_tokens_total") == [12]
    assert first.status().gateways == 1


def test_counters_neither_fall_nor_jump_when_the_controller_restarts():
    controller, (gone, first, second) = Controller(), Bench(gateways=3).gateways
    for gateway, tokens in ((gone, 100), (first, 5), (second, 7)):
        gateway.recorder.generated_tokens.labels("sim").inc(tokens)
        post(controller, gateway)
    total = "forebay_generated_tokens_total"
    for more in (1, 2):
        controller, seen = Controller(), [figure(first, total), figure(second, total)]
        first.recorder.generated_tokens.labels("sim").inc(more)
        for tick, gateway in enumerate([first, second] * 3):
            gateway.take_summary(controller.post_gateway(gateway.heartbeat()))
            controller.tick(tick)
            seen.append(figure(gateway, total))
            assert seen[-1] >= seen[-3]
    assert seen[-2:] == [[115], [115]]
    assert first.status().models[0].tokens_per_second == 0


def test_a_gateway_that_was_forgotten_and_comes_back_is_not_counted_twice():
    controller, gateway = Controller(), Bench().gateway
    gateway.recorder.generated_tokens.labels("sim").inc(5)
    post(controller, gateway)
    pass_time(controller, 601)
    post(controller, gateway)
    assert figure(gateway, "forebay_generated_tokens_total") == [5]


async def test_a_dead_replicas_gauges_go():
    controller, bench = Controller(), await Bench().add("a")
    post_workers(controller, ReplicaStatus(id="a", state="running", kv_tokens=10, kv_used_tokens=5))
    post(controller, bench.gateway)
    assert figure(bench.gateway, "forebay_replica_kv_cache_usage_ratio") == [0.5]
    bench.kill("a")
    await bench.pass_time(2)
    assert figure(bench.gateway, "forebay_replica_kv_cache_usage_ratio") == []
    assert figure(bench.gateway, "forebay_replicas") == [0]


async def test_silence_condemns_a_replica_only_when_its_host_hears_nothing_either():
    controller, bench = Controller(), await Bench().add("a")
    bench.muted.add("a")
    await bench.pass_time(16)
    for silent, orders in ((False, []), (True, ["kill"])):
        post(controller, bench.gateway)
        post_workers(controller, status := ReplicaStatus(id="a", state="running"), silent=silent)
        pass_time(controller, 1)
        assert [each.kind for each in post_workers(controller, status, silent=silent).orders] == orders


async def test_the_backlogs_of_all_gateways_size_the_fleet():
    controller, bench = (
        Controller(),
        Bench({"scaling": {"sim": {"min_replicas": 0, "max_replicas": 8}}}, gateways=2),
    )
    post(controller, *bench.gateways)
    pass_time(controller, 1)
    assert target(controller, bench.gateway) == 0
    assert bench.gateway.status().models[0].problem is None
    tasks = [bench.start(make_request([n], 2000), n % 2)[0] for n in range(64)]
    await until(lambda: bench.demand(0).queued + bench.demand(1).queued == 64)
    post(controller, *bench.gateways)
    controller.tick(1)
    post(controller, *bench.gateways)
    (model,) = bench.gateway.status().models
    assert (model.queued, model.target_replicas) == (64, 4)
    assert [replica.state for replica in model.replicas] == ["starting"] * 4
    for task in tasks:
        task.cancel()


@pytest.mark.parametrize(("min_replicas", "problem"), [(1, "It is gated."), (0, None)])
def test_a_failed_start_is_the_models_problem_unless_it_rests_at_zero(min_replicas, problem):
    cluster, live = ActedCluster(1), {"scaling": {"sim": {"min_replicas": min_replicas}}}
    cluster.apply(release({"model": "sim", "simulated": {"start_error": "It is gated."}}, live=live))
    gateway = Bench(live).gateway
    for _ in range(6):
        post(cluster.controller, gateway)
        cluster.pass_time(0.5)
    assert cluster.controller.failures() == ["It is gated."]
    assert gateway.status().models[0].problem == problem


def test_a_gateway_hears_that_a_newer_forebay_has_taken_over():
    controller, gateway = Controller(), Bench().gateway
    post(controller, gateway)
    pass_time(controller, 1)
    assert not gateway.is_outdated("sim")
    controller.superseded = True
    pass_time(controller, 1)
    post(controller, gateway)
    assert gateway.is_outdated("sim")


def test_a_gateway_whose_reports_pause_does_not_blind_the_autoscaler():
    def targets(pause_s):
        controller, found = Controller(), []
        gateways = Bench({"scaling": {"sim": {"max_replicas": 8, "reserve": False}}}, gateways=2).gateways
        for tick in range(120):
            now_s = tick * POST_EVERY_S
            for gateway in gateways[: 1 if 30 - pause_s <= now_s < 30 else 2]:
                heartbeat, done, queued = gateway.heartbeat(), 1_000_000 + tick, 40 * (now_s > 35)
                heartbeat.models["sim"].ready = ["a"]
                heartbeat.models["sim"].demand = Demand(
                    running=6, queued=queued, arrived=done + 6 + queued, finished=done
                )
                controller.post_gateway(heartbeat)
            controller.tick(now_s)
            found.append(controller.scalers.get("sim").target)
        return found[60], found[-1]

    (at_rest, under_load), (_, unpaused) = targets(pause_s=5), targets(pause_s=0)
    assert at_rest == 1 < under_load
    assert abs(under_load - unpaused) <= 1


def test_first_token_times_and_errors_cover_all_gateways_for_ten_seconds():
    controller, gateways = Controller(), Bench(gateways=2).gateways
    post(controller, *gateways)
    controller.tick(0)
    for gateway, wait_s in zip(gateways, (0.2, 0.4), strict=True):
        gateway.recorder.time_to_first_token.labels("sim").observe(wait_s)
        for outcome in ("ok", "cancelled", "overloaded"):
            gateway.recorder.requests.labels("sim", "/v1/completions", outcome).inc()
    seen = []
    for now_s in (1, 12):
        post(controller, *gateways)
        controller.tick(now_s)
        post(controller, *gateways)
        seen.append(gateways[0].status().models[0].recent)
    assert seen == [
        Recent(first_token_mean_s=0.3, first_token_p95_s=0.4, errors={"overloaded": 2}),
        Recent(),
    ]


def test_the_p95_is_never_above_the_slowest_request_of_the_last_ten_seconds():
    controller, gateway, seen = Controller(), Bench().gateway, []
    for now_s, waits_s in ((0, ()), (1, (5.1, 9.9)), (6, ()), (12, (5.2, 5.5)), (17, ()), (23, (400,))):
        for wait_s in waits_s:
            gateway.recorder.time_to_first_token.labels("sim").observe(wait_s)
        post(controller, gateway)
        controller.tick(now_s)
        post(controller, gateway)
        seen.append(gateway.status().models[0].recent.first_token_p95_s)
    assert seen == [None, 9.75, 9.75, 5.5, 5.5, 400]


@pytest.mark.parametrize(
    ("running", "leaving", "quiet_s", "lost"),
    [(2, False, 4, [2]), (2, False, 30, [2]), (0, False, 4, []), (0, False, 11, [0]), (0, True, 30, [])],
)
def test_a_gateway_that_falls_silent_without_a_goodbye_is_reported_once(running, leaving, quiet_s, lost):
    controller, (dying, other) = Controller(), Bench(gateways=2).gateways
    heartbeat = dying.heartbeat()
    heartbeat.leaving, heartbeat.models["sim"].demand = leaving, Demand(running=running)
    controller.post_gateway(heartbeat)
    for tick in range(2 * quiet_s):
        controller.tick(tick / 2)
        post(controller, other)
    assert [event.requests for event in other.status().events if event.kind == "gateway_lost"] == lost


def test_a_new_controller_keeps_the_ready_replicas_and_those_that_are_starting():
    controller, gateway = Controller(), Bench({"scaling": {"sim": {"max_replicas": 8}}}).gateway
    for tick in range(60):
        post_workers(controller, *(ReplicaStatus(id=id, state="running") for id in "abcdef"))
        heartbeat = gateway.heartbeat()
        heartbeat.models["sim"].ready = ["a", "b", "c", "d"]
        heartbeat.models["sim"].demand = Demand(running=5, arrived=1005 + tick, finished=1000 + tick)
        controller.post_gateway(heartbeat)
        controller.tick(tick * POST_EVERY_S)

        assert controller.scalers.get("sim").target == 6
