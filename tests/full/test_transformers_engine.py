import pytest
import pytest_asyncio

from tests.support.constraint_contract import ConstraintContract
from tests.support.embedding_contract import EmbeddingContract
from tests.support.engine_contract import RealModelContract, assert_death_reaches_everyone
from tests.support.real_models import GPT2, MINILM, SENTENCES, SMOL, greedy_ids, reference, started
from tests.support.reference_contract import ReferenceContract

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def model():
    return {"model": SMOL, "engine": "transformers", "prefill_tokens": 64}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def subject(model):
    async with started(model) as subject:
        yield subject


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def embedder():
    async with started({"model": MINILM, "engine": "transformers", "task": "embed"}) as subject:
        yield subject


@pytest.fixture(scope="module")
def expected_vectors():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM).encode(SENTENCES)


class TestTransformers(RealModelContract, ReferenceContract, ConstraintContract, EmbeddingContract):
    pass


async def test_gpt2_equals_generate_and_closing_ends_every_stream():
    async with started({"model": GPT2, "engine": "transformers"}) as gpt2:
        requests = [gpt2.request(prompt) for prompt in ("Hello", "The capital of France is")]

        assert await gpt2.all_ids(*requests) == [
            greedy_ids(reference(GPT2), r.prompt_ids, 6) for r in requests
        ]
        await assert_death_reaches_everyone(gpt2, gpt2.engine.close)
