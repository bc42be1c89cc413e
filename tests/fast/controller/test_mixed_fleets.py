"""GPU types and spot nodes, from the config to the hosts that run."""

import pytest

from serve_app.config.model import ModelSettings
from serve_app.controller.scaler import Scaler
from serve_app.core.engine import Capacity
from serve_app.core.errors import ConfigError
from serve_app.core.status import Demand
from serve_app.policy.scaling import Bounds, ReplicaType
from serve_app.protocol.heartbeats import ModelHeartbeat
from tests.support.controller import ActedCluster, release


def cluster_of(model, *nodes, others=(), **scaling):
    """A node's name is its GPU type, a number, and perhaps `spot`."""
    cluster = ActedCluster(0)
    cluster.growth = "on demand"
    join(cluster, *nodes)
    cluster.apply(release({"model": "m", **model}, *others, live={"scaling": {"m": scaling}}))
    cluster.pass_time(6)
    return cluster


def join(cluster, *nodes):
    for name in nodes:
        cluster.join(name, name.split("-")[0], name.endswith("spot"))


def awake_on(cluster):
    return sorted(
        place.node for place, on in cluster.hosts.items() for it in on.values() if it.state == "awake"
    )


def ordered(cluster):
    """The hosts that Serve has been asked for and has no node for."""
    counts = {}
    for group in cluster.rollout.build.environments:
        staying = [
            it
            for it in cluster.hosts
            if it.group == group and it.node not in cluster.controller.nodes.leaving
        ]
        if count := cluster.controller.pool.hosts_wanted(group.name) - len(staying):
            counts[group.gpu + "-spot" * bool(group.spot)] = count
    return counts


def test_the_next_type_is_ordered_only_once_the_first_is_overdue_and_goes_when_the_first_comes():
    cluster = cluster_of({"gpu": ["L4", "T4"]}, "L4-1", min_replicas=2)
    assert (awake_on(cluster), ordered(cluster)) == (["L4-1"], {"L4": 1})

    cluster.pass_time(60)
    assert ordered(cluster) == {"L4": 1, "T4": 1}
    join(cluster, "T4-1")
    cluster.pass_time(5)
    assert (awake_on(cluster), ordered(cluster)) == (["L4-1", "T4-1"], {"L4": 1})

    join(cluster, "L4-2")
    for _ in range(12):
        cluster.pass_time(0.5)
        assert len(awake_on(cluster)) >= 2
    assert (awake_on(cluster), ordered(cluster)) == (["L4-1", "L4-2"], {})


def test_on_demand_is_ordered_after_one_wait_however_many_spot_types_there_are():
    cluster = cluster_of({"gpu": ["L4", "A10G", "T4"], "spot": True}, min_replicas=1)
    assert ordered(cluster) == {"L4-spot": 1}

    cluster.pass_time(60)
    assert ordered(cluster) == {"L4-spot": 1, "A10G-spot": 1, "T4-spot": 1, "L4": 1}
    join(cluster, "A10G-1-spot")
    cluster.pass_time(5)
    assert (awake_on(cluster), ordered(cluster)) == (["A10G-1-spot"], {"L4-spot": 1})


def test_a_type_on_which_the_model_does_not_start_is_passed_over():
    broken = {"type": "L4", "simulated": {"start_error": "Out of memory."}}
    cluster = cluster_of({"gpu": [broken, "T4"]}, "L4-1", "T4-1")
    cluster.pass_time(10)

    assert awake_on(cluster) == ["T4-1"]


def test_notice_orders_every_replacement_at_once_and_on_demand_too():
    cluster = cluster_of({"gpu": "T4", "spot": True}, "T4-1-spot", "T4-2-spot", min_replicas=2)

    cluster.controller.give_notice({"T4-1-spot": 5000.0, "T4-2-spot": None})
    cluster.pass_time(0.5)

    assert ordered(cluster) == {"T4-spot": 2, "T4": 2}
    shown = {
        each.node: (each.state, each.spot, each.deadline) for each in cluster.controller.fleet.replicas("m")
    }
    assert shown == {"T4-1-spot": ("running", True, 5000.0), "T4-2-spot": ("running", True, None)}
    assert [each.kind for each in cluster.events].count("node_leaving") == 2
    join(cluster, "T4-3", "T4-4-spot")
    cluster.pass_time(6)
    assert (awake_on(cluster), ordered(cluster)) == (["T4-3", "T4-4-spot"], {"T4-spot": 1})


def test_a_silent_spot_node_is_replaced_while_serve_still_lists_its_host():
    cluster = cluster_of({"gpu": "T4", "spot": True}, "T4-1-spot", "T4-2")
    post = cluster._post
    cluster._post = lambda place: place.group.spot or post(place)

    cluster.pass_time(7)

    assert "T4-2" in awake_on(cluster)


def test_the_floor_stays_on_demand_and_the_rest_returns_to_spot():
    nodes = "T4-1", "T4-2", "T4-3-spot", "T4-4-spot"
    cluster = cluster_of({"gpu": "T4", "spot": True}, *nodes, min_replicas=2, min_on_demand=1)
    assert awake_on(cluster) == ["T4-1", "T4-3-spot"]
    assert [each.kind for each in cluster.events].count("replica_started") == 2

    for name in nodes[2:]:
        cluster.lose(name)
    cluster.pass_time(6)
    assert awake_on(cluster) == ["T4-1", "T4-2"]

    join(cluster, "T4-5-spot", "T4-6-spot")
    cluster.pass_time(6)
    assert [name.endswith("spot") for name in awake_on(cluster)] == [False, True]
    assert ordered(cluster) == {}


def test_a_model_without_spot_keeps_off_the_spot_nodes_of_another():
    cluster = cluster_of({"gpu": "T4", "spot": True}, "T4-1-spot", "T4-2-spot", others=["steady"])

    assert (list(cluster.workers("m").values()), cluster.workers("steady")) == (["awake"], {})


def test_the_first_spot_model_moves_only_the_replicas_that_are_on_spot_nodes():
    def apply(*others, **more):
        model = {"model": "m", "gpu": "T4", **more}
        time_s = cluster.apply(release(model, *others, live={"scaling": {"m": {"min_replicas": 2}}}))
        cluster.pass_time(8)
        return cluster.controller.verdict(time_s)

    cluster = cluster_of({"gpu": "T4"}, "T4-1", "T4-2-spot", min_replicas=2)
    before, thrifty = cluster.workers("m"), {"model": "thrifty", "gpu": "L4", "spot": True}
    join(cluster, "L4-1-spot")

    assert apply(thrifty) is True
    assert (cluster.workers("m"), ordered(cluster)) == (before, {"T4": 1})
    join(cluster, "T4-3")
    cluster.pass_time(6)
    assert (awake_on(cluster), ordered(cluster)) == (["L4-1-spot", "T4-1", "T4-3"], {})
    assert len((after := cluster.workers("m")).keys() & before) == 1

    for others, alias in (([thrifty], "a"), ([], "b"), ([], "c")):
        assert apply(*others, aliases=[alias]) is True
        assert {place.group for place in cluster.hosts} <= cluster.rollout.build.environments.keys()
        assert (cluster.workers("m"), ordered(cluster)) == (after, {})


def test_a_config_applies_while_a_removed_model_with_several_types_ends_its_streams(monkeypatch):
    other = {"model": "other", "gpu": "A10G"}
    cluster = cluster_of({"gpu": ["L4", "T4"]}, "L4-1", "A10G-1", others=[other])
    monkeypatch.setattr(cluster.controller.gateways, "retired", lambda: {("m", "")})

    for alias in "ab":
        time_s = cluster.apply(release({**other, "aliases": [alias]}))
        cluster.pass_time(4)
        assert cluster.controller.verdict(time_s) is True
    assert (awake_on(cluster), ordered(cluster)) == (["A10G-1", "L4-1"], {})


def test_a_types_settings_go_over_the_models():
    t4 = {"type": "t4", "gpus_per_replica": 2, "vllm": {"max-num-seqs": 8, "enforce_eager": True}}
    model = ModelSettings(model="m", gpu=["l4", t4], slots=64, vllm={"quantization": "awq"})

    found = [(it.gpu, it.gpus, it.slots, it.vllm, it.precision()) for it in model.variants]

    assert found == [
        ("L4", 1, 64, {"quantization": "awq"}, "auto awq"),
        ("T4", 2, 8, {"quantization": "awq", "enforce_eager": True}, "float16 awq"),
    ]


@pytest.mark.parametrize(
    ("model", "scaling", "message"),
    [
        ({"gpu": ["L4", "T5"]}, {}, "unknown GPU type 'T5'"),
        ({"gpu": "A100-80GB"}, {}, "Did you mean 'A100'"),
        ({"gpu": "B200"}, {}, "Choose from"),
        ({"gpu": "L4, T4"}, {}, r"as a list: \[L4, T4\]"),
        ({"gpu": [{"type": "T4", "gpu": "L4"}]}, {}, "'gpu' cannot be set for one type"),
        ({"gpu": [{"type": "T4", "max_replicas": 2}]}, {}, "'max_replicas' cannot be set for one type"),
        ({"gpu": [{"type": "T4", "dtype": "half"}]}, {}, "belongs in the engine's block"),
        ({"gpu": ["L4", "l4"]}, {}, "names the L4 twice"),
        ({"gpu": ["L4", 4]}, {}, "or a list of them"),
        ({"gpu": [{"slots": 4}]}, {}, "names one in 'type'"),
        ({"gpu": [{"type": "T4", "slots": 0}]}, {}, "gpu T4: slots: "),
        ({"gpu": [{"type": "T4", "slot": 1}]}, {}, "Did you mean 'slots'"),
        ({"gpu": [{"type": "T4", "vllm": {"max_model_len": 9}}]}, {}, "'context_tokens' must be the same"),
        ({"gpu": [{"type": "T4", "model": "other"}]}, {}, "'model' must be the same"),
        ({"gpu": [{"type": "T4", "vllm": {"hf_overrides": {}}}]}, {}, "'vllm.hf_overrides' must be the same"),
        ({"gpus_per_replica": 0, "spot": True}, {}, "for models on GPUs"),
        ({}, {"min_on_demand": 1}, "needs 'spot: true'"),
        ({"spot": True}, {"min_on_demand": 2}, "above min_replicas"),
    ],
)
def test_a_mistake_is_named(model, scaling, message):
    with pytest.raises(ConfigError, match=message):
        _ = release({"model": "m", **model}, live={"scaling": {"m": scaling}}).live


@pytest.mark.parametrize("last_to_join", [0, 1])
def test_each_type_counts_for_what_it_holds_whichever_joined_last(last_to_join):
    scaler, capacities = Scaler("m"), (Capacity(64, 10**6, 2048), Capacity(8, 10**6, 2048))
    for now_s in range(0, 900, 3):
        types = [
            ReplicaType("T4", capacities[1], 6, 24, round(2.4 * now_s)),
            ReplicaType("H100", capacities[0], 1, 64, round(6.4 * now_s)),
        ]
        demand = Demand(running=88, arrived=round(8.8 * now_s), finished=round(8.8 * now_s))
        ready, bounds = list("abcdefg"), Bounds(1, 20, None, True, 300)
        heartbeat = ModelHeartbeat(demand, bounds, capacities[last_to_join], ready, [], [], types=types)
        scaler.decide({"gateway": heartbeat}, {}, None, now_s, ["H100", "T4"])

    assert scaler.target in (4, 5)
