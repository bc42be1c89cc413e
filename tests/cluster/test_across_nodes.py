"""Replicas that each span two of a Ray cluster's local nodes, with logical GPUs."""

from tests.support.across_nodes import complete, deploy, engine_processes, join, lose_node_midway, running
from tests.support.server import wait_for
from tests.support.stock_ray import stock_ray

MODEL = {"model": "m", "engine": "simulated", "gpu": "H100", "gpus_per_replica": 16}
NODE = ("--num-cpus=0", "--num-gpus=8", '--resources={"accelerator_type:H100": 1}')
TOKENS = 250


def test_a_replica_takes_all_its_nodes_or_none_and_its_streams_survive_the_loss_of_either():
    with stock_ray("--num-cpus=1") as cluster:
        nodes = join(cluster, *NODE) | join(cluster, *NODE) | join(cluster, *NODE)
        deploy(cluster, MODEL, replicas=2)
        wait_for(lambda: running(cluster))
        expected = complete(cluster, TOKENS)
        assert len(running(cluster)) == 1
        assert sorted(bool(engine_processes(node)) for node in nodes.values()) == [False, True, True]

        for rank in (1, 0):
            nodes |= join(cluster, *NODE)  # with the one that is left over, it makes a pair
            wait_for(lambda: len(running(cluster)) == 2)
            assert lose_node_midway(cluster, nodes, rank, TOKENS) == expected
            wait_for(lambda: len(running(cluster)) == 1)
