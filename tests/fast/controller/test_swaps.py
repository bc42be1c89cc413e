from msgspec.structs import replace

from serve_app.core.status import Demand
from tests.support.controller import ActedCluster, release
from tests.support.fleet import Bench


def test_a_worker_that_has_just_woken_keeps_its_gpu_before_it_has_told_of_its_streams():
    cluster, at_zero = ActedCluster(1), {"min_replicas": 0}
    gateway = Bench({"scaling": {"sim": at_zero}}).gateway
    idle = gateway.heartbeat().models["sim"]

    def tell(**demands):
        models = {name: replace(idle, demand=demands.get(name, Demand())) for name in "ab"}
        cluster.controller.post_gateway(replace(gateway.heartbeat(), models=models, urgent=list(models)))

    cluster.apply(release("a", "b", live={"scaling": dict.fromkeys("ab", at_zero)}))
    while list(cluster.workers().values()) != ["asleep"] * 2:
        tell()
        cluster.pass_time(0.5)
    while list(cluster.workers("a").values()) != ["awake"]:
        tell(a=Demand(queued=1, arrived=1))
        cluster.pass_time(0.5)

    tell(a=Demand(running=1, arrived=1), b=Demand(queued=1, paused=1, arrived=1))

    assert [each.state for each in cluster.controller.fleet.workers["a"].values()] == ["awake"]
