import pytest
import pytest_asyncio

from serve_app.config.keys import KEYS_VARIABLE
from tests.support.api import CHAT_STREAM, HI, events, open_api

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api():
    more = [{"model": "vectors", "task": "embed"}, {"model": "ranker", "task": "rerank"}]
    async with open_api(more_models=more) as client:
        yield client


def lasting(reply):
    return {name: value for name, value in reply.items() if name not in ("id", "created", "usage")}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 3, "temperature": 0}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 3, "temperature": 0, "messages": None}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/embeddings", {"messages": HI, "model": "vectors"}),
        ("/rerank", {"query": "a", "documents": ["b", "c"]}),
        ("/score", {"queries": "a", "documents": ["b", "c"]}),
        ("/score", {"text_1": "a", "text_2": "b"}),
    ],
)
async def test_a_body_is_answered_as_its_own_route_answers_it(api, path, body):
    invoked = await api.post("/invocations", json=body)

    assert invoked.status_code == 200
    assert lasting(invoked.json()) == lasting((await api.post(path, json=body)).json())


async def test_a_reply_streams(api):
    body = {"messages": HI, "max_tokens": 3, "temperature": 0, "stream": True}

    invoked, direct = [events(await api.post(path, json=body)) for path in ("/invocations", CHAT_STREAM.path)]

    assert [chunk["choices"] for chunk in invoked[:-1]] == [chunk["choices"] for chunk in direct[:-1]] != []


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        ({"inputs": "a"}, {}, "exactly one of"),
        ({"prompt": "a", "input": "a"}, {}, "exactly one of"),
        ({"messages": HI, "model": ["sim"]}, {}, "'model'"),
        ({"prompt": "a"}, {"X-Amzn-SageMaker-Adapter-Identifier": "sql"}, "Name the adapter"),
    ],
)
async def test_an_unclear_request_is_refused(api, body, headers, cause):
    response = await api.post("/invocations", json=body, headers=headers)

    assert response.status_code == 400 and cause in response.json()["error"]["message"]


async def test_only_the_ping_needs_no_key(monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "secret")
    async with open_api() as api:
        assert (await api.get("/ping")).status_code == 200
        assert (await api.post("/invocations", json={"prompt": "a"})).status_code == 401
