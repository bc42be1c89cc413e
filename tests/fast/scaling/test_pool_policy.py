"""What the pool's policy answers to one snapshot."""

from dataclasses import replace

from serve_app.core.status import Demand
from serve_app.policy.pool import Fit, Host, Model, Node, Snapshot, Worker
from serve_app.policy.pool.decide import decide
from serve_app.policy.pool.worth import PATIENCE_S

NOW_S = 1000.0
GROUPS = {"one": 1, "two": 2, "cpu": 0}
GB = 10**9


def model(name, wanted=1, *, queued=0, running=0, waited_s=0.0, rate=0, group="one", share=0.9, **settings):
    """It has had `rate` requests a second for the last five minutes."""
    made = Model(name=name, fits=[Fit(group, share, 0.02)], wanted=wanted, **settings)
    for arrived in range(int(300 * rate) + 1):
        made.traffic.observe(NOW_S - waited_s - 300 + arrived / (rate or 1), Demand(arrived=arrived))
    made.traffic.observe(NOW_S - waited_s, Demand(queued=queued, running=running, arrived=arrived + queued))
    return made


def worker(name, state="awake", share=0.9, *, id=None, since_s=0.0, **settings):
    return Worker(
        id=id or name, model=name, state=state, since_s=since_s, share=share, residue=0.02, **settings
    )


def decision(models, *hosts, free_gpus=0, free_bytes=1000 * GB, elastic=False, group="one"):
    listed = [Host(id=f"h{n}", group=group, node="n", workers=workers) for n, workers in enumerate(hosts)]
    nodes = {"n": Node(free_gpus=free_gpus, free_bytes=free_bytes)}
    return decide(
        Snapshot(now_s=NOW_S, models=models, hosts=listed, groups=GROUPS, nodes=nodes, elastic=elastic)
    )


def steps(decided):
    return [f"{action.kind} {action.worker or action.model} {action.host}" for action in decided.actions]


def test_with_gpus_to_spare_each_replica_gets_a_host_and_an_idle_one_gives_it_back():
    models = [model("a", 2), model("b", 0), model("c", 3, group="cpu", share=1)]
    assert decision(models, free_gpus=4) == ([], {"one": 2, "two": 0, "cpu": 3}, [])
    assert steps(decision(models, [], [], free_gpus=2)) == ["start a h0", "start a h1"]

    assert steps(decision([model("a", 0)], [worker("a")])) == ["drain a h0"]
    assert steps(decision([model("a", 0)], [worker("a", "draining")])) == ["stop a h0"]
    assert decision([model("a", 0)], []) == ([], {"one": 0, "two": 0, "cpu": 0}, ["h0"])


def test_scale_down_lets_replies_finish_and_takes_the_cache_that_is_worth_least():
    hosts = [worker("a", id="cold")], [worker("a", id="warm", cache_worth=9)]
    assert steps(decision([model("a")], *hosts)) == ["drain cold h0"]

    draining = worker("a", "draining", id="cold", since_s=NOW_S - 1, running=1)
    assert steps(decision([model("a")], [draining], hosts[1])) == []
    assert steps(decision([model("a", 2)], [draining], hosts[1])) == ["wake cold h0"]
    assert steps(decision([model("a")], [replace(draining, drain_s=1)], hosts[1])) == ["stop cold h0"]


def test_a_sleeper_takes_the_idle_gpu_before_the_busy_one():
    models = [model("busy", running=1), model("idle"), model("c", queued=1)]
    busy = [worker("busy", running=1), worker("c", "asleep", id="c0")]
    decided = decision(models, busy, [worker("idle"), worker("c", "asleep", id="c1")])

    assert steps(decided) == ["sleep idle h1", "wake c1 h1"]
    assert decided.actions[0].reason == "c has 1 in its queue, and takes its place."


def test_a_busy_gpu_is_taken_only_when_a_target_is_at_stake():
    host = [worker("busy", running=8), worker("c", "asleep")]
    busy = model("busy", running=8)

    assert steps(decision([busy, model("c", queued=1, first_token_s=30)], host)) == []
    assert steps(decision([busy, model("c", queued=1)], host)) == ["sleep busy h0", "wake c h0"]


def test_one_request_does_not_make_many_late_but_does_not_starve_either():
    host, hot = [worker("hot", running=8), worker("c", "asleep")], model("hot", running=8, rate=3)

    assert steps(decision([hot, model("c", queued=1)], host)) == []
    starving = model("c", queued=1, waited_s=PATIENCE_S)
    assert steps(decision([hot, starving], host)) == ["sleep hot h0", "wake c h0"]


def test_min_replicas_are_never_put_to_sleep():
    models = [model("a", min_replicas=1), model("b"), model("c", queued=9, waited_s=PATIENCE_S)]
    decided = decision(models, [worker("a"), worker("c", "asleep")], [worker("b")])

    assert steps(decided) == ["sleep b h1", "start c h1"]


def test_small_models_share_a_gpu():
    models = [model("embedder", share=0.3), model("reranker", share=0.3), model("chat")]

    assert decision(models, free_gpus=4).hosts["one"] == 2
    assert sorted(steps(decision(models, [], []))) == [
        "start chat h0",
        "start embedder h1",
        "start reranker h1",
    ]


def test_a_sleeper_gives_up_its_weights_and_then_its_process_as_host_memory_runs_short():
    models = [model("a", weights_bytes=16 * GB), model("b", queued=1)]
    host = [worker("a"), worker("b", "asleep")]
    outcomes = [decision(models, host, free_bytes=free * GB).actions[0] for free in (20, 10, -1)]

    assert [(each.kind, each.keep_weights) for each in outcomes[:2]] == [("sleep", True), ("sleep", False)]
    assert outcomes[2].kind == "stop"


def test_a_sleeper_that_cannot_drop_its_weights_is_stopped_but_only_for_a_far_busier_model():
    def order_for_c(rate, unloads):
        models = [model("a", rate=rate, weights_bytes=16 * GB), model("b", queued=9)]
        models.append(model("c", 0, rate=0.01, weights_bytes=16 * GB, unloads=unloads))
        host = [worker("a"), worker("b", "asleep"), worker("c", "asleep")]
        return [each.kind for each in decision(models, host, free_bytes=GB).actions if each.model == "c"]

    assert order_for_c(0.03, unloads=True) == ["sleep"]
    assert order_for_c(0.03, unloads=False) == []
    assert order_for_c(0.3, unloads=False) == ["stop"]


def test_the_least_used_sleeper_is_stopped_when_their_residues_no_longer_fit():
    models = [model("a", rate=0.01), model("b", rate=0.02), model("rare"), model("c", queued=9, share=0.96)]
    host = [worker("a"), worker("b", "asleep"), worker("rare", "asleep")]

    assert steps(decision(models, host)) == ["stop rare h0", "sleep a h0", "start c h0"]


def test_a_gpu_is_freed_ahead_only_where_a_whole_swap_would_be_late():
    host = [worker("a"), worker("b", "asleep")]

    def ahead(**times):
        return steps(decision([model(name, rate=0.01, first_token_s=5, **times) for name in "ab"], host))

    assert ahead(sleep_s=3, wake_s=3) == ["sleep a h0"]
    assert ahead(sleep_s=2, wake_s=2) == ahead(sleep_s=9, wake_s=9) == []


def test_a_rollout_starts_the_new_replica_first_where_there_is_room_and_else_one_at_a_time():
    new = model("a", 2, min_replicas=2, version="2")
    old = [worker("a", id="old0", running=1)], [worker("a", id="old1")]

    assert decision([new], *old, free_gpus=1).hosts["one"] == 3
    assert steps(decision([new], *old, [])) == ["start a h2"]
    assert steps(decision([new], *old, [worker("a", "starting", version="2")])) == []
    assert steps(decision([new], *old, [worker("a", version="2")])) == ["drain old1 h1"]
    assert steps(decision([new], *old)) == ["drain old1 h1"]
    assert steps(decision([new], old[0], [worker("a", "draining", id="old1")])) == [
        "stop old1 h1",
        "start a h1",
    ]
    assert steps(decision([replace(new, may_start=False)], *old)) == []


def test_a_model_of_two_gpus_gets_them_from_hosts_of_one():
    models = [model("a"), model("b"), model("big", queued=1, group="two")]
    decided = decision(models, [worker("a")], [worker("b")])

    assert steps(decided) == ["stop a h0", "stop b h1"]
    assert (decided.hosts, decided.release) == ({"one": 0, "two": 1, "cpu": 0}, ["h0", "h1"])


def test_a_cluster_that_can_grow_is_asked_for_nodes_and_gets_idle_ones_back():
    host = [worker("a"), worker("b", "asleep"), worker("c", "asleep")]
    assert decision([model(name) for name in "abc"], host, elastic=True).hosts["one"] == 3

    idle, asleep = [model(name, 0) for name in "bc"], host[1:]
    assert decision(idle, asleep, elastic=True).release == ["h0"]
    assert decision(idle, asleep).release == []


def test_a_trial_takes_only_an_idle_gpu_and_gives_way_to_a_request():
    new = model("new", 0, trial=True)
    assert steps(decision([model("a", running=1), new], [worker("a", running=1)])) == []
    assert steps(decision([model("a"), new], [worker("a")])) == ["sleep a h0", "start new h0"]

    host = [worker("a", "asleep"), worker("new", "starting")]
    assert steps(decision([model("a"), new], host)) == []
    assert steps(decision([model("a", queued=1), new], host)) == ["stop new h0", "wake a h0"]


def test_sleepers_that_wait_for_the_same_memory_do_not_block_each_other():
    models = [model(name, queued=1, waited_s=PATIENCE_S, share=1) for name in "ab"]

    assert steps(decision(models, [worker(name, "asleep", 1) for name in "ab"])) == ["stop b h0", "wake a h0"]
