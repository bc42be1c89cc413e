from dataclasses import replace

import pytest

from serve_app.controller.release import Release
from serve_app.controller.rollout import GATEWAYS, Deployed, ReplicaCounts, Rollout
from serve_app.core.fleet_events import take_events

SETTLED = ReplicaCounts(current=1)
UNTOUCHED = ReplicaCounts(outdated=1)


def release(*models, live=None, **application):
    models = [
        {"engine": "simulated", **({"model": each} if isinstance(each, str) else each)} for each in models
    ]
    deployments = [{"name": "Gateway", "user_config": live or {}}]
    return Release({"args": {"models": models}, "deployments": deployments, **application})


WORKING = release("a", "b")
RETUNED = release("a", {"model": "b", "slots": 4})
REPLACED = release("a", {"model": "other weights", "name": "b"})


def deployed(release, gateways=UNTOUCHED, **models):
    return Deployed(release, {GATEWAYS: gateways, "a": SETTLED, **models})


@pytest.fixture
def start_failures():
    return {}


@pytest.fixture
def rollout(start_failures):
    rollout = Rollout(start_failures)
    rollout.observe(deployed(WORKING, SETTLED, b=SETTLED), 0)
    take_events()
    yield rollout
    take_events()


@pytest.mark.parametrize(
    ("changed", "restarted"),
    [
        (RETUNED, ["b"]),
        (release("b", "a", "c"), ["c"]),
        (release("a", {"model": "b", "chat_template": "{{ messages }}", "aliases": ["bee"]}), []),
        (release("a", "b", runtime_env={"env_vars": {"HF_TOKEN": "new"}}), ["a", "b"]),
    ],
)
def test_only_what_a_replica_reads_restarts_it(changed, restarted):
    assert changed.needs_rollout_from(WORKING)
    assert changed.restarted_models(WORKING) == restarted


def test_the_old_gateways_serve_until_every_replica_is_new(rollout):
    steps = [Deployed(RETUNED), deployed(RETUNED, b=ReplicaCounts(target=2, current=1, outdated=1))]
    for step in steps:
        assert rollout.observe(step, 1) is None
        assert not rollout.gateway_may_start()
    rollout.observe(deployed(RETUNED, b=ReplicaCounts(target=2, current=2)), 2)
    assert rollout.gateway_may_start()
    assert rollout.working == WORKING
    rollout.observe(deployed(RETUNED, SETTLED, b=SETTLED), 3)
    assert rollout.working == RETUNED
    assert [each.kind for each in take_events()] == ["rollout_started", "rollout_finished"]


def test_the_first_replica_of_other_weights_waits_for_the_gateways_that_can_use_it(rollout):
    rollout.observe(deployed(REPLACED, b=UNTOUCHED), 1)
    assert not rollout.gateway_may_start()
    assert not rollout.replica_may_serve("b")
    assert rollout.gateway_may_start()
    rollout.observe(deployed(REPLACED, SETTLED, b=UNTOUCHED), 2)
    assert rollout.replica_may_serve("b")


def test_after_an_upgrade_a_new_replica_waits_for_the_new_controller_and_the_new_gateways():
    rollout, upgraded = Rollout({}), replace(WORKING, code="newer")
    rollout.adopt(WORKING)
    assert not rollout.replica_may_serve("b") and not rollout.gateway_may_start()
    rollout.observe(deployed(upgraded, a=UNTOUCHED, b=UNTOUCHED), 1)
    assert not rollout.replica_may_serve("b") and rollout.gateway_may_start()
    rollout.observe(deployed(upgraded, SETTLED, a=UNTOUCHED, b=UNTOUCHED), 2)
    assert rollout.replica_may_serve("b")
    take_events()


@pytest.mark.parametrize(
    "state",
    [
        deployed(REPLACED, b=ReplicaCounts()),
        deployed(release("a", "c"), c=ReplicaCounts()),
        deployed(RETUNED, ReplicaCounts(), b=UNTOUCHED),
    ],
    ids=["the old replica gave up its GPU", "so did a removed model's", "the old gateway died"],
)
def test_a_new_gateway_does_not_wait_when_the_old_cannot_serve(rollout, state):
    rollout.observe(state, 1)
    assert rollout.gateway_may_start()


def test_a_late_failure_of_an_earlier_configs_replica_does_not_stop_the_mended_one(rollout):
    def failing(cause):
        return deployed(RETUNED, b=ReplicaCounts(outdated=1, failure=f"StartFailed: {cause}"))

    rollout.observe(Deployed(RETUNED), 20)
    rollout.observe(deployed(RETUNED, b=UNTOUCHED), 21)
    rollout.note_start_failure("b", "It is gated.", began_s=10)
    assert rollout.observe(failing("It is gated."), 22) is None

    rollout.note_start_failure("b", "It is gated.", began_s=22)
    assert "It is gated." in rollout.observe(failing("It is gated."), 30).stopped


def test_the_first_failed_start_brings_the_working_config_back(rollout, start_failures):
    rollout.observe(Deployed(RETUNED), 1)
    start_failures["b"] = "Out of memory."
    restored = rollout.observe(deployed(RETUNED, b=ReplicaCounts(outdated=1, failure="a traceback")), 2)
    assert not restored.needs_rollout_from(WORKING)
    assert not rollout.gateway_may_start()
    for state in (Deployed(restored), deployed(restored, SETTLED, b=SETTLED)):
        assert rollout.observe(state, 3) is None
        assert rollout.stopped == "A new replica of 'b' did not start. Out of memory."
    assert [each.kind for each in take_events()] == ["rollout_started", "rollout_stopped"]
    rollout.observe(Deployed(WORKING), 4)
    assert rollout.stopped is None


def test_another_models_trouble_does_not_stop_a_rollout(rollout):
    assert rollout.observe(deployed(RETUNED, a=ReplicaCounts(failure="lost"), b=UNTOUCHED), 1) is None


def test_a_config_that_cannot_be_built_is_taken_back_once(rollout):
    invalid = release({"model": "a", "slot": 4})
    rollout.observe(Deployed(invalid), 1)
    assert rollout.bound("a", 3, 3) == 3
    restored = rollout.observe(Deployed(invalid, build_failure="Did you mean 'slots'?"), 2)
    assert restored.stopped == "Did you mean 'slots'?"
    assert rollout.observe(Deployed(restored, build_failure="The disk is full."), 3) is None
    assert rollout.gateway_may_start()


def test_a_rollout_times_out_only_while_nothing_moves(rollout):
    assert rollout.observe(deployed(RETUNED, b=ReplicaCounts(outdated=2)), 0) is None
    halfway = deployed(RETUNED, b=ReplicaCounts(current=1, outdated=1))
    assert rollout.observe(halfway, 1700) is None
    assert rollout.observe(halfway, 3400) is None
    assert "rollout_timeout_s" in rollout.observe(halfway, 3600).stopped


def test_a_changing_model_keeps_one_replica_and_obeys_its_new_maximum(rollout):
    rollout.observe(deployed(RETUNED, b=UNTOUCHED), 1)
    assert [rollout.bound("b", 0, 1), rollout.bound("b", 0, 0), rollout.bound("b", 4, 4)] == [1, 0, 1]
    assert [rollout.bound("a", 0, 1), rollout.bound("a", 4, 4)] == [0, 4]


def test_a_rollout_goes_on_without_replicas_that_find_no_gpu(rollout):
    wide = release("a", {"model": "b", "slots": 4}, live={"scaling": {"b": {"max_replicas": 8}}})
    for now_s, target in ((1, 8), (200, 4)):
        rollout.observe(deployed(wide, b=ReplicaCounts(target=8, outdated=4, placed=4)), now_s)
        assert rollout.bound("b", 8, 8) == target


def test_only_valid_live_settings_join_the_working_config(rollout):
    good, bad = release("a", "b", live={"routing": "lighter_of_two"}), release("a", "b", live={"limit": {}})
    for each in (good, bad):
        assert rollout.observe(deployed(each, SETTLED, b=SETTLED), 1) is None
    assert rollout.working == good
    assert take_events() == []


def test_a_file_that_was_refused_is_shown_until_the_next_deploy_and_stops_no_rollout(rollout):
    halfway = deployed(RETUNED, b=UNTOUCHED)
    rollout.observe(halfway, 1)
    rollout.refuse("Line 3 is not valid YAML.")
    assert rollout.observe(halfway, 2) is None
    assert rollout.stopped == "Line 3 is not valid YAML."
    rollout.observe(replace(halfway, applied_s=3), 3)
    assert rollout.stopped is None


def test_a_deleted_application_leaves_nothing_to_go_back_to(rollout):
    rollout.observe(None, 1)
    assert rollout.observe(Deployed(RETUNED, build_failure="No such model."), 2) is None
