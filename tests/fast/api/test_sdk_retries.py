"""What the makers' SDKs, with their retries on, do with our answers."""

from contextlib import asynccontextmanager

import anthropic
import openai
import pytest

from serve_app.core import errors
from tests.support.api import HI, ROUTES, counted, open_api, script


@asynccontextmanager
async def sdks(*more_models):
    async with open_api(more_models=more_models, sockets=True) as api:
        options = {"api_key": "any", "max_retries": 1}
        async with (
            openai.AsyncOpenAI(base_url=f"{api.base_url}/v1", **options) as api.openai,
            anthropic.AsyncAnthropic(
                base_url=str(api.base_url), _strict_response_validation=True, **options
            ) as api.anthropic,
        ):
            yield api


async def test_a_failure_that_would_repeat_is_sent_once():
    async with sdks() as api:
        requests = script(api, "", then=errors.GenerationFailed("It would fail anywhere."))
        with pytest.raises(openai.InternalServerError):
            await api.openai.chat.completions.create(model="sim", messages=HI)
        with pytest.raises(openai.InternalServerError):
            await api.openai.responses.create(model="sim", input="Hi", store=False, stream=True)
        with pytest.raises(anthropic.InternalServerError):
            await api.anthropic.messages.create(model="sim", messages=HI, max_tokens=4)
        assert len(requests) == 3
        for route in ROUTES:
            assert (await route.post(api)).headers["x-should-retry"] == "false", route


async def test_a_failure_that_may_pass_is_sent_again():
    async with sdks() as api:
        requests = script(api, "", then=errors.TransientFailure("An image was not in the cache."))
        with pytest.raises(openai.InternalServerError):
            await api.openai.chat.completions.create(model="sim", messages=HI)
        assert len(requests) == 2


async def test_a_feature_that_is_switched_off_is_asked_for_once():
    async with sdks() as api:
        with pytest.raises(openai.APIStatusError):
            await api.openai.batches.list(timeout=5)
        assert counted(api) == 1


async def test_anthropics_sdk_lists_the_models_in_its_own_shape():
    async with sdks({"model": "vectors", "task": "embed"}, {"model": "b"}, {"model": "org/c"}) as api:
        listed = [model async for model in api.anthropic.models.list(limit=2)]
        assert [(model.type, model.display_name) for model in listed] == [
            ("model", name) for name in ("sim", "b", "org/c")
        ]
        earlier = await api.anthropic.models.list(before_id="org/c", limit=1)
        assert ([model.id for model in earlier.data], earlier.has_more) == (["b"], True)
        assert await api.anthropic.models.retrieve("org/c") == listed[2]
        with pytest.raises(anthropic.NotFoundError) as missing:
            await api.anthropic.models.retrieve("other")
        assert missing.value.body["error"]["type"] == "not_found_error"
        assert len((await api.openai.models.list()).data) == 4
