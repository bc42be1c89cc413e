import asyncio

import numpy as np
import pytest
import pytest_asyncio

from serve_app.core.errors import EngineDied
from tests.support.embedding_contract import EmbeddingContract
from tests.support.real_models import MINILM, SENTENCES, embed_request, started, tokenizer, vllm_model
from tests.support.server import gone


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def embedder():
    async with started(vllm_model(MINILM, {"distributed_executor_backend": "mp"}, task="embed")) as subject:
        yield subject


@pytest.fixture(scope="module")
def expected_vectors():
    """The model's recipe, a normalised mean: sentence-transformers is not installed beside vLLM."""
    from transformers import AutoModel

    network = AutoModel.from_pretrained(MINILM).requires_grad_(False)
    inputs = (tokenizer(MINILM)(text, return_tensors="pt") for text in SENTENCES)
    means = np.array([network(**text).last_hidden_state[0].mean(0).numpy() for text in inputs])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


class TestVllmEmbeddings(EmbeddingContract):
    pass


@pytest.mark.asyncio(loop_scope="module")
async def test_closing_ends_open_work_and_leaves_no_process(embedder):
    (core,) = embedder.engine.vllm.processes
    family = [core, *core.children(recursive=True)]
    requests = [embed_request([2000 + n] * 200) for n in range(64)]
    backlog = [asyncio.create_task(embedder.engine.embed(request)) for request in requests]
    await asyncio.sleep(0)

    await embedder.engine.close()

    assert isinstance((await asyncio.gather(*backlog, return_exceptions=True))[-1], EngineDied)
    assert [process for process in family if not gone(process)] == []
