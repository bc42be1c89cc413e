import pytest
import pytest_asyncio

from tests.support.api import open_api

pytestmark = pytest.mark.asyncio(loop_scope="module")

DOCUMENTS = ["a river", "b", "some gates"]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api():
    async with open_api(more_models=[{"model": "ranker", "task": "rerank", "context_tokens": 64}]) as client:
        yield client


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
async def test_the_best_documents_come_first_with_the_scores_of_their_pairs(api, path):
    scored = (await api.post("/score", json={"text_1": "q", "text_2": DOCUMENTS})).json()
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    ranked = (await api.post(path, json={"query": "q", "documents": documents, "top_n": 2})).json()

    best = sorted(scored["data"], key=lambda entry: -entry["score"])[:2]
    assert ranked["results"] == [
        {
            "index": each["index"],
            "relevance_score": each["score"],
            "document": {"text": DOCUMENTS[each["index"]]},
        }
        for each in best
    ]
    assert ranked["usage"] == scored["usage"]


@pytest.mark.parametrize(
    ("cut", "tokens"), [({}, 64), ({"max_tokens_per_doc": 5}, 6), ({"truncate_prompt_tokens": 9}, 9)]
)
async def test_a_long_document_is_cut(api, cut, tokens):
    reply = await api.post("/rerank", json={"query": "q", "documents": ["d" * 100_000], **cut})
    assert reply.json()["usage"]["prompt_tokens"] == tokens


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/rerank", {"query": "q", "documents": []}, "empty"),
        ("/rerank", {"query": "q", "documents": ["d"] * 10_001}, "limits.documents"),
        ("/rerank", {"query": "q", "documents": [{"image": "x"}]}, "a list of strings"),
        ("/rerank", {"query": "q", "documents": ["d"], "model": "sim"}, "not reranking"),
        ("/score", {"queries": ["a", "b"], "documents": DOCUMENTS}, "2 queries for 3 documents"),
        ("/score", {"queries": "a"}, "documents"),
        ("/v1/embeddings", {"input": "a", "model": "ranker"}, "serves reranking"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(api, path, body, words):
    reply = await api.post(path, json=body)

    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]
