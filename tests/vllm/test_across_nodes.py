"""Real vLLM, with one stage of a pipeline on each of two local Ray nodes."""

import pytest

from tests.support.across_nodes import complete, deploy, join, lose_node_midway, running
from tests.support.real_models import ON_GPU, SMOL, greedy_ids, reference, tokenizer, vllm_model
from tests.support.server import wait_for
from tests.support.stock_ray import stock_ray

TOKENS = 80


@pytest.mark.skipif(ON_GPU, reason="local nodes would share a GPU")
@pytest.mark.timeout(1200)
def test_two_nodes_give_the_greedy_text_of_one_also_when_either_is_lost():
    model = vllm_model(SMOL, {"pipeline_parallel_size": 2}, context_tokens=256, prefill_tokens=64)
    with stock_ray("--num-cpus=0") as cluster:
        nodes = {}
        for _ in range(5):
            nodes |= join(cluster, "--num-cpus=1")
        deploy(cluster, model, replicas=2)
        words = tokenizer(SMOL)
        ids = greedy_ids(reference(SMOL), words.encode("A forebay is"), TOKENS, eos_token_id=None)
        expected = words.decode(ids, skip_special_tokens=True)

        for losses, rank in enumerate((1, 0), 1):
            wait_for(lambda: len(running(cluster)) == 2, 600)
            assert complete(cluster, TOKENS) == expected
            assert lose_node_midway(cluster, nodes, rank, TOKENS) == expected
            wait_for(lambda losses=losses: cluster.metric("forebay_resumes_total") == losses, 30)
