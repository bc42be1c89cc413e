"""Keys, budgets and the ledger, as the makers' SDKs see them."""

import anthropic
import httpx
import openai
import pytest

from serve_app.config.jobs import JobSettings
from serve_app.gateway.accounts.periods import DAY_S
from serve_app.gateway.api.app import create_app
from serve_app.gateway.jobs.stored import open_store
from tests.support.accounts import NOON, server
from tests.support.api import HI, ROUTES
from tests.support.local import serve_http


@pytest.fixture
async def sqlite(tmp_path):
    store = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    yield store
    await store.close()


async def test_a_colleagues_key_from_its_making_to_its_end_with_the_makers_sdks(sqlite, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "boss:boss-secret")
    live = {"prices": {"sim": {"input": 1000, "output": 2000}}}
    async with server(sqlite, live=live) as api, serve_http(create_app(api.service, api.stored)) as url:
        secret = (await api.key("ann", tokens_per_day=40))["authorization"].split()[1]
        strict = {"api_key": secret, "_strict_response_validation": True}
        async with (
            openai.AsyncOpenAI(base_url=f"{url}/v1", admin_api_key="boss-secret", **strict) as sdk,
            anthropic.AsyncAnthropic(base_url=url, **strict) as claude,
            httpx.AsyncClient(base_url=url, headers={"x-api-key": "boss-secret"}) as plain,
        ):
            reply = await claude.messages.create(
                model="sim", messages=HI, max_tokens=40, metadata={"user_id": "u"}
            )
            with pytest.raises(openai.RateLimitError, match="again at 2027-01-16T00:00:00Z") as refusal:
                await sdk.chat.completions.create(model="sim", messages=HI, stream=True, user="u")
            with pytest.raises(anthropic.RateLimitError):
                await claude.messages.create(
                    model="sim", messages=HI, max_tokens=1, metadata={"user_id": "u"}
                )
            assert (refusal.value.code, refusal.value.type) == ("insufficient_quota",) * 2
            assert refusal.value.response.headers["retry-after"] == str(DAY_S // 2)

            ledger, by = sdk.admin.organization.usage, ["api_key_id", "user_id"]
            [bucket] = (
                await ledger.completions(start_time=NOON, group_by=by, models=["sim"], batch=False)
            ).data
            [result], tokens = bucket.results, (reply.usage.input_tokens, reply.usage.output_tokens)
            assert (result.api_key_id, result.user_id, result.input_tokens, result.output_tokens) == (
                "ann",
                "u",
                *tokens,
            )
            assert result.errors == 2  # so neither SDK sent its request again
            [cost] = (await ledger.costs(start_time=NOON, group_by=["line_item"])).data[0].results
            assert (cost.line_item, cost.amount.value) == (
                "sim",
                pytest.approx((tokens[0] + 2 * tokens[1]) / 1000),
            )
            first = await ledger.embeddings(start_time=NOON - DAY_S, limit=1)
            second = await ledger.embeddings(start_time=NOON - DAY_S, limit=1, page=first.next_page)
            assert (first.data[0].end_time, first.has_more, second.has_more) == (
                second.data[0].start_time,
                True,
                False,
            )

            assert (await plain.delete("/keys/ann")).json()["status"] == "revoked"
            with pytest.raises(openai.AuthenticationError, match="revoked"):
                await sdk.models.list()
            for route in ROUTES:
                (await route.post(plain)).raise_for_status()
            assert (await api.counts(api_key_ids="boss"))[0] == len(ROUTES)
