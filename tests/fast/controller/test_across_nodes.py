"""How the controller places replicas that span nodes."""

import pytest

from serve_app.controller.nodes import NodeResources, Nodes
from serve_app.policy.pool import Fit, Host, Model, Node, Snapshot, Worker
from serve_app.policy.pool.decide import decide
from serve_app.protocol.hosts import Group, Place
from tests.support.controller import ActedCluster, release

WIDE = Model(name="wide", fits=[Fit("wide")], wanted=1, min_replicas=1)


def snapshot(models, hosts, **free_gpus):
    nodes = {name: Node(free_gpus=count) for name, count in free_gpus.items()}
    groups = {"wide": 8, "small": 8}
    return Snapshot(now_s=1e4, models=models, hosts=hosts, groups=groups, spans={"wide": 2}, nodes=nodes)


def idle_host(group, node, *other_nodes):
    worker = Worker(id=node, model=group, state="awake", since_s=0)
    return Host(id=node, group=group, node=node, other_nodes=other_nodes, workers=[worker])


@pytest.mark.parametrize(
    ("gpus", "room"), [([8], 0), ([8, 7], 0), ([8, 8, 8], 1), ([32, 8], 1), ([16, 8, 8], 2)]
)
def test_a_host_needs_a_part_on_each_of_several_nodes(gpus, room):
    nodes = Nodes()
    nodes.observe(
        {str(n): NodeResources({"GPU": it}, {"GPU": it}) for n, it in enumerate(gpus)}, [], "by hand"
    )

    assert nodes.room_for(Group(16, nodes=2), nodes.free([])) == room


def test_a_host_holds_the_gpus_of_its_other_nodes_too():
    nodes, place = Nodes(), Place(id="h", group=Group(16, nodes=2), node="a", other_nodes=("b",))
    nodes.observe(dict.fromkeys("ab", NodeResources({"GPU": 8}, {})), [place], "by hand")

    assert nodes.gpus == 16
    assert [left["GPU"] for left in nodes.free([place]).values()] == [0, 0]


@pytest.mark.parametrize(("free", "held", "released"), [("", "a", 0), ("b", "a", 1), ("", "abc", 2)])
def test_other_hosts_make_way_only_if_that_clears_enough_nodes(free, held, released):
    small = Model(name="small", fits=[Fit("small")], wanted=len(held))
    hosts, gpus = [idle_host("small", node) for node in held], dict.fromkeys(held, 0) | dict.fromkeys(free, 8)

    assert len(decide(snapshot([WIDE, small], hosts, **gpus)).release) == released


def test_a_wide_host_that_makes_way_frees_all_its_nodes():
    wide = Model(name="wide", fits=[Fit("wide")], wanted=1)
    small = Model(name="small", fits=[Fit("small")], wanted=2, min_replicas=2)

    decision = decide(snapshot([wide, small], [idle_host("wide", "a", "b")], a=0, b=0))

    assert (decision.release, decision.hosts["small"]) == (["a"], 2)


def test_a_notice_for_any_of_its_nodes_has_the_whole_replica_replaced_before_it_goes():
    cluster = ActedCluster(gpus=0)
    cluster.more_nodes = dict.fromkeys("abcd", NodeResources({"GPU": 1}, {}))
    cluster.apply(release({"model": "m", "gpus_per_replica": 2, "nodes_per_replica": 2}))
    cluster.pass_time(10)
    ((old, workers),) = cluster.hosts.items()

    cluster.slow.add("m")
    cluster.controller.give_notice({old.other_nodes[0]: 1e12})
    cluster.pass_time(5)
    assert sorted(cluster.workers().values()) == ["awake", "starting"]
    assert [each.deadline for each in cluster.controller.fleet.replicas("m") if each.id in workers] == [1e12]

    cluster.slow.clear()
    cluster.pass_time(10)
    (new,) = cluster.hosts
    assert {*new.nodes, *old.nodes} == set("abcd")
    assert list(cluster.workers().values()) == ["awake"]
