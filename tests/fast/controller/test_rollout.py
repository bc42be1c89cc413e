import pytest

from serve_app.controller.release import Release
from serve_app.controller.rollout import Deployed, GatewayCounts
from tests.support.controller import SETTLED, ActedCluster, release

WORKING = release("a", "b")
RETUNED = release("a", {"model": "b", "slots": 4})
REPLACED = release("a", {"model": "other weights", "name": "b"})
BROKEN = release("a", {"model": "b", "simulated": {"start_error": "Out of memory."}})
AT_ZERO = {"min_replicas": 0}


def serving(gpus, working=WORKING):
    cluster = ActedCluster(gpus)
    build = cluster.apply(working)
    cluster.pass_time(5)
    assert cluster.rollout.verdict(build) is True
    cluster.events.clear()
    return cluster


def rollout_events(cluster):
    return [each.kind for each in cluster.events if each.kind.startswith("rollout")]


@pytest.mark.parametrize(
    ("changed", "restarted"),
    [
        (RETUNED, {"b"}),
        (release("b", "a", "c"), set()),
        (release("a", {"model": "b", "chat_template": "{{ messages }}", "aliases": ["bee"]}), set()),
        (release("a", "b", runtime_env={"env_vars": {"HF_TOKEN": "new"}}), {"a", "b"}),
        (release("a", {"model": "b", "gpus_per_replica": 2}), {"b"}),
    ],
)
@pytest.mark.parametrize("gpus", [3, 5])
def test_only_what_a_replica_reads_restarts_it(changed, restarted, gpus):
    cluster = serving(gpus)
    before = {name: cluster.workers(name) for name in "ab"}
    build = cluster.apply(changed)
    cluster.pass_time(15)
    assert {name for name in "ab" if cluster.workers(name) != before[name]} == restarted
    assert list(cluster.workers().values()) == ["awake"] * len(changed.settings.models)
    assert list(cluster.catalog().values()) == changed.settings.models
    assert cluster.rollout.verdict(build) is True and cluster.rollout.working == changed
    assert rollout_events(cluster) == ["rollout_started", "rollout_finished"]


@pytest.mark.parametrize("changed", [RETUNED, REPLACED])
def test_the_old_replica_and_settings_serve_until_the_new_one_does(changed):
    cluster = serving(3)
    (old,), cluster.slow = cluster.workers("b"), {"b"}
    build = cluster.apply(changed)
    cluster.pass_time(10)
    assert sorted(cluster.workers("b").values()) == ["awake", "starting"]
    assert list(cluster.catalog().values()) == WORKING.settings.models
    assert cluster.rollout.verdict(build) is False and cluster.rollout.working == WORKING
    cluster.slow, cluster.streams = set(), {old}
    cluster.pass_time(60)
    assert cluster.workers("b")[old] == "draining"
    assert list(cluster.catalog().values()) == changed.settings.models


def test_with_no_free_gpu_a_name_changes_hands_as_soon_as_its_old_replica_goes():
    cluster = serving(2)
    cluster.slow = {"b"}
    cluster.apply(REPLACED)
    cluster.pass_time(5)
    assert list(cluster.workers("b").values()) == ["starting"]
    assert cluster.catalog()["b"].model == "other weights"


@pytest.mark.parametrize(("gpus", "stays"), [(3, True), (2, False)])
def test_a_removed_model_serves_until_the_end_unless_an_added_one_needs_its_gpu(gpus, stays):
    cluster = serving(gpus)
    cluster.slow = {"c"}
    cluster.apply(release("a", "c"))
    cluster.pass_time(5)
    assert list(cluster.workers("c").values()) == ["starting"]
    assert ("b" in cluster.catalog()) == bool(cluster.workers("b")) == stays
    cluster.slow = set()
    cluster.pass_time(5)
    assert list(cluster.catalog()) == ["a", "c"] and not cluster.workers("b") and len(cluster.hosts) == 2


@pytest.mark.parametrize("gpus", [2, 3])
def test_the_first_failed_start_brings_the_working_config_back(gpus):
    cluster = serving(gpus)
    before, build = cluster.workers(), cluster.apply(BROKEN)
    cluster.pass_time(10)
    cause, restored = "A new replica of 'b' did not start. Out of memory.", cluster.restored
    assert cluster.rollout.verdict(build) == restored.stopped == cause
    assert not restored.needs_rollout_from(WORKING)
    cluster.apply(restored)
    cluster.pass_time(5)
    assert cluster.restored is None and cluster.rollout.stopped == cause
    assert list(cluster.workers().values()) == ["awake"] * 2 and (cluster.workers() == before) == (gpus == 3)
    assert rollout_events(cluster) == ["rollout_started", "rollout_stopped"]
    cluster.apply(WORKING)
    assert cluster.rollout.stopped is None


def test_a_failed_config_is_tried_again_only_if_a_gpu_is_free():
    cluster = serving(2)
    for _ in range(2):
        before = cluster.workers()
        cluster.apply(BROKEN)
        cluster.pass_time(10)
        cluster.apply(cluster.restored)
        cluster.pass_time(5)
    assert cluster.workers() == before
    assert "Out of memory. This config has failed before" in cluster.rollout.stopped


def test_a_late_failure_of_an_earlier_configs_replica_does_not_stop_the_mended_one():
    cluster = serving(4)
    cluster.apply(BROKEN)
    while len(cluster.workers("b")) < 2:
        cluster.pass_time(0.5)
    build = cluster.apply(RETUNED)
    cluster.pass_time(10)
    assert "start_failed" in [each.kind for each in cluster.events]
    assert cluster.rollout.verdict(build) is True and cluster.rollout.stopped is None


def test_a_first_deploy_tries_every_model_and_fails_for_one_that_cannot_start():
    names = "abcde"
    live = {"scaling": dict.fromkeys(names, AT_ZERO)}
    cluster = ActedCluster(2)
    build = cluster.apply(
        release(*names[:-1], {"model": "e", "simulated": {"start_error": "Gated."}}, live=live)
    )
    cluster.pass_time(30)
    assert all(cluster.workers(name) for name in names[:-1])
    assert cluster.rollout.verdict(build) == "A new replica of 'e' did not start. Gated."
    assert cluster.restored is None


@pytest.mark.parametrize(("gpus", "tried"), [(3, True), (2, False)])
def test_an_added_model_at_zero_is_tried_if_a_gpu_is_free(gpus, tried):
    cluster = serving(gpus)
    build = cluster.apply(release("a", "b", "c", live={"scaling": {"c": AT_ZERO}}))
    cluster.pass_time(5)
    assert cluster.rollout.verdict(build) is True and bool(cluster.workers("c")) == tried


def test_a_config_that_cannot_be_built_is_taken_back_once():
    rollout = serving(2).rollout
    invalid = Release({"args": {"models": [{"model": "a", "slot": 4}]}})
    assert rollout.observe(Deployed(invalid)) is None
    restored = rollout.observe(Deployed(invalid, build_failure="Did you mean 'slots'?"))
    assert restored.stopped == rollout.stopped == "Did you mean 'slots'?"
    assert rollout.observe(Deployed(restored, build_failure="The disk is full.")) is None
    assert rollout.gateway_may_start(0)


def test_a_rollout_times_out_while_nothing_moves():
    cluster, slow = serving(3), release("a", {"model": "b", "slots": 4})
    slow.config["args"]["rollout_timeout_s"], cluster.slow = 20, {"b"}
    cluster.apply(slow)
    cluster.pass_time(19)
    assert cluster.restored is None
    cluster.pass_time(4)
    assert "replica of 'b' was not ready after 20 s" in cluster.restored.stopped
    assert list(cluster.workers("b").values()) == ["awake"]


def test_new_gateways_wait_for_the_new_replicas_and_their_failure_stops_the_rollout():
    cluster = serving(3)
    cluster.slow, cluster.gateways = {"b"}, GatewayCounts(outdated=1)
    cluster.apply(RETUNED)
    cluster.pass_time(5)
    assert not cluster.controller.gateway_may_start()
    cluster.slow = set()
    cluster.pass_time(5)
    assert cluster.controller.gateway_may_start() and cluster.rollout.working == WORKING
    cluster.controller.post_gateway_failure("g", "The store is away.")
    cluster.gateways = GatewayCounts(outdated=1, failure="a traceback")
    cluster.pass_time(5)
    assert cluster.restored.stopped == "A new gateway did not start. The store is away."
    assert list(cluster.catalog().values()) == WORKING.settings.models


def test_a_new_controller_goes_on_with_a_rollout_and_restarts_nothing():
    cluster = serving(3)
    cluster.slow = {"b"}
    build = cluster.apply(RETUNED)
    cluster.pass_time(5)
    before = cluster.workers()
    cluster.replace_controller()
    cluster.pass_time(5)
    assert cluster.workers() == before
    cluster.slow = set()
    cluster.pass_time(5)
    assert cluster.rollout.verdict(build) is True and cluster.workers().keys() < before.keys()


def test_only_valid_live_settings_join_the_working_config():
    cluster = serving(2)
    good, bad = release("a", "b", live={"routing": "lighter_of_two"}), release("a", "b", live={"limit": {}})
    for each in (good, bad):
        assert cluster.rollout.observe(Deployed(each, SETTLED)) is None
    assert cluster.rollout.working == good


def test_a_file_that_was_refused_is_shown_until_the_next_deploy():
    cluster = serving(2)
    cluster.rollout.refuse("Line 3 is not valid YAML.")
    cluster.pass_time(1)
    assert cluster.restored is None and cluster.rollout.stopped == "Line 3 is not valid YAML."
    cluster.apply(WORKING)
    assert cluster.rollout.stopped is None


def test_a_deleted_application_leaves_nothing_to_go_back_to():
    rollout = serving(2).rollout
    rollout.observe(None)
    assert rollout.observe(Deployed(RETUNED, build_failure="No such model.")) is None
