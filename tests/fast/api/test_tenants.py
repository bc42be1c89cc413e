"""What one key may do, and may learn of another."""

import pytest

from serve_app.config.file import parse_live
from serve_app.config.settings import Settings
from serve_app.core.errors import ConfigError
from tests.support.api import COMPLETIONS, HI, ROUTES, open_api, script

OTHER = [{"model": "other", "aliases": ["second"], "simulated": {"step_ms": 0}}]


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "ada:a,bob:b,cy:c")


def key(secret):
    return {"authorization": f"Bearer {secret}"}


async def test_a_key_uses_and_lists_only_its_models():
    async with open_api(
        live={"shares": {"ada": {"models": ["second"]}, "bob": {}}}, more_models=OTHER
    ) as api:
        for route in ROUTES:
            refused = await route.post(api, model="sim", headers=key("a"))
            assert refused.status_code == 404 and "second" in route.error(refused), route
            assert (await route.post(api, model="other", headers=key("a"))).status_code == 200
            assert (await route.post(api, model="sim", headers=key("b"))).status_code == 200
        for path in ("/embedding", "/tokenize", "/v1/completions"):
            assert (await api.post(path, json={"prompt": "Hi"}, headers=key("a"))).status_code == 404, path
        listed = (await api.get("/v1/models", headers=key("a"))).json()["data"]
        assert {model["id"] for model in listed} <= {"other", "second"} and listed
        assert (await api.get("/v1/models/sim", headers=key("a"))).status_code == 404


@pytest.mark.parametrize("hidden", ["sim", "SIM", "vectors"])
async def test_a_hidden_model_cannot_be_told_from_one_that_does_not_exist(hidden):
    async def answers(model):
        replies = [await route.post(api, model=model) for route in ROUTES]
        for path, body in {
            "/v1/embeddings": {"input": "a"},
            "/v1/rerank": {"query": "a", "documents": ["b"]},
            "/v1/messages/count_tokens": {"messages": HI},
            "/v1/responses/input_tokens": {"input": "a"},
            "/invocations": {"messages": HI},
            "/embedding": {"prompt": "a"},
            "/tokenize": {"prompt": "a"},
        }.items():
            replies.append(await api.post(path, json=body | {"model": model}))
        replies.append(await api.get(f"/v1/models/{model}"))
        return [(reply.status_code, reply.text) for reply in replies]

    shares = {"ada": {"models": ["second"]}}
    async with open_api(None, {"shares": shares}, [*OTHER, {"model": "vectors", "task": "embed"}]) as api:
        api.headers.update(key("a"))
        unknown = await answers("nothing")
        assert {status for status, _ in unknown} == {404}
        assert await answers(hidden) == unknown


def test_a_mistyped_model_in_a_keys_list_is_refused():
    with pytest.raises(ConfigError, match=r"shares\.ada\.models.*Did you mean 'llama'"):
        parse_live({"shares": {"ada": {"models": ["lama"]}}}, Settings(models=[{"model": "llama"}]))


async def test_a_plain_client_reads_neither_status_nor_metrics():
    async with open_api(live={"shares": {"ada": {"role": "Client"}, "bob": {"role": "operator"}}}) as api:
        for path in ("/status", "/metrics", "/load"):
            refused = await api.get(path, headers=key("a"))
            assert refused.status_code == 403 and "bob" not in refused.text
            assert (await api.get(path, headers=key("b"))).status_code == 200
        assert (await COMPLETIONS.post(api, headers=key("a"))).status_code == 200


async def test_a_key_is_taken_from_either_header():
    async with open_api() as api:
        for headers in ({"x-api-key": "a"}, {"x-api-key": "a", "authorization": "Bearer stale"}):
            assert (await COMPLETIONS.post(api, headers=headers)).status_code == 200
        assert (await COMPLETIONS.post(api, headers={"x-api-key": "wrong"})).status_code == 401


async def test_replies_to_a_limited_key_say_what_is_left():
    limits = {"requests_per_minute": 2, "tokens_per_minute": 1000}
    async with open_api(live={"shares": {"ada": limits, "bob": {}}}) as api:
        replies = [await COMPLETIONS.post(api, headers=key("a")) for _ in range(3)]
        free = await COMPLETIONS.post(api, headers=key("b"))

    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["1", "0", "0"]
    first = replies[0].headers
    assert (first["x-ratelimit-limit-requests"], first["x-ratelimit-limit-tokens"]) == ("2", "1000")
    assert 0 < float(first["x-ratelimit-reset-requests"].removesuffix("s")) <= 60
    assert not any(name.startswith("x-ratelimit") for name in free.headers)


async def test_a_key_with_its_own_prefix_cache_shares_none():
    async with open_api(live={"shares": {"ada": {}, "default": {"cache_group": "team"}}}) as api:

        async def cached(secret, **fields):
            reply = await COMPLETIONS.post(api, "x" * 200, headers=key(secret), **fields)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [await cached(secret) for secret in "aabc"] == [False, True, False, True]
        requests = script(api, "a")
        await cached("a")
        await cached("b", cache_salt=requests[0].cache_salt)
        assert requests[1].cache_salt != requests[0].cache_salt
