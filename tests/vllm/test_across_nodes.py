"""Real vLLM, with one rank on each of two local Ray nodes."""

import pytest

from tests.support.across_nodes import complete, deploy, join, lose_node_midway, running
from tests.support.real_models import ON_GPU, greedy_ids, reference, tokenizer
from tests.support.server import wait_for
from tests.support.stock_ray import stock_ray
from tests.support.tiny_model import tiny_settings

TOKENS = 600


@pytest.mark.skipif(ON_GPU, reason="local nodes would share a GPU")
@pytest.mark.timeout(900)
def test_two_nodes_give_the_greedy_text_of_one_also_when_a_node_is_lost(tiny_model):
    words = tokenizer(tiny_model)
    ids = greedy_ids(reference(tiny_model), words.encode("A forebay is"), TOKENS)
    with stock_ray("--num-cpus=0") as cluster:
        nodes = {}
        for _ in range(4):
            nodes |= join(cluster, "--num-cpus=1")
        deploy(cluster, tiny_settings(tiny_model), replicas=2)
        wait_for(lambda: len(running(cluster)) == 2, 600)

        assert complete(cluster, TOKENS) == words.decode(ids)
        assert lose_node_midway(cluster, nodes, 1, TOKENS) == words.decode(ids)
        assert cluster.metric("forebay_resumes_total") == 1
