"""The controller with more models than GPUs."""

import pytest

from serve_app.core.status import Demand
from tests.support.controller import ActedCluster, release

AT_ZERO = {"min_replicas": 0}


def tell(cluster, model, **demand):
    cluster.controller._traffic[model].observe(cluster.now_s, Demand(**demand))


@pytest.mark.parametrize("new", [[{"model": "other weights", "name": "a"}], []])
def test_a_paused_stream_resumes_before_its_model_is_replaced_or_removed(new):
    cluster = ActedCluster(1)
    cluster.apply(release("a", "b", live={"scaling": {"a": AT_ZERO, "b": AT_ZERO}}))
    cluster.pass_time(10)
    tell(cluster, "b", queued=1)
    cluster.pass_time(5)
    ((old, state),), before = cluster.workers("a").items(), cluster.catalog()["a"]
    assert state == "asleep"
    tell(cluster, "b")
    tell(cluster, "a", queued=1, paused=1)

    names = ["b", *(each["name"] for each in new)]
    changed = release("b", *new, live={"scaling": dict.fromkeys(names, AT_ZERO)})
    build = cluster.apply(changed)
    cluster.pass_time(15)
    assert (cluster.workers("a"), cluster.catalog()["a"]) == ({old: "awake"}, before)
    assert cluster.controller.gateways._published["a"].fingerprint == before.fingerprint

    tell(cluster, "a")
    cluster.pass_time(15)
    assert old not in cluster.workers() and list(cluster.catalog().values()) == changed.settings.models
    assert cluster.rollout.verdict(build) is True


@pytest.mark.parametrize(("least", "cause"), [(1, "need 3 GPUs, and the cluster has 2"), (0, "need 2 GPUs")])
def test_a_model_that_min_replicas_leave_no_room_for_is_told_the_sum(least, cause):
    cluster = ActedCluster(2)
    cluster.apply(release("a", "b", "c", live={"scaling": {"c": {"min_replicas": least}}}))
    cluster.pass_time(5)
    told = cluster.controller.gateways._published
    assert told["a"].failure is None and cause in told["c"].failure

    cluster.gpus = 3
    cluster.pass_time(5)
    assert told["c"].failure is None
