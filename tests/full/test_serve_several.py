"""`forebay serve A B C --gpus 1`, with three real models under the Transformers engine."""

import psutil

from serve_app.config.model import ModelSettings
from serve_app.models.hub import download_weights, weights_bytes
from tests.support.real_models import MINILM, SMOL
from tests.support.server import forebay_up, wait_for

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REQUESTS = {
    SMOL: ("completions", {"prompt": "A forebay is", "max_tokens": 8, "temperature": 0}, "choices"),
    MINILM: ("embeddings", {"input": "A forebay"}, "data"),
    RERANKER: ("rerank", {"query": "A forebay", "documents": ["A pool"]}, "results"),
}


def test_three_models_share_one_gpu_and_a_sleep_frees_the_weights():
    for model in REQUESTS:
        download_weights(ModelSettings(model=model))

    def ask(model):
        route, body, field = REQUESTS[model]
        return (
            server.http.post(f"/v1/{route}", json={"model": model, **body}).raise_for_status().json()[field]
        )

    def replicas(state):
        listed = server.status()["models"]
        return {m["name"]: each["pid"] for m in listed for each in m["replicas"] if each["state"] == state}

    def wait_until_awake(*models):
        wait_for(lambda: replicas("running").keys() == set(models))

    with forebay_up(None, *REQUESTS, "--gpus", "1", verb="serve", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        answers = {SMOL: ask(SMOL)}
        wait_until_awake(SMOL)
        chat = psutil.Process(replicas("running")[SMOL])
        awake_bytes = chat.memory_info().rss

        answers |= {model: ask(model) for model in (MINILM, RERANKER)}
        wait_until_awake(MINILM, RERANKER)
        pids = replicas("running") | replicas("asleep")
        # The weights are stored in 16 bits, and loaded in 32.
        assert awake_bytes - chat.memory_info().rss > 0.9 * 2 * weights_bytes(ModelSettings(model=SMOL))

        assert {model: ask(model) for model in REQUESTS} == answers
        wait_until_awake(MINILM, RERANKER)
        assert replicas("running") | replicas("asleep") == pids, "each was woken, and none started again"
