"""A model's aliases, and its defaults for what a request leaves out."""

import json

import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.gateway.frontend.served_model import load_served_model
from tests.support.api import CHAT, HI, PREDICT, ROUTES, open_api, script
from tests.support.text import write_llama_style_model


async def test_an_alias_reaches_its_model_and_a_name_wins_over_a_pattern():
    async with open_api({"aliases": ["small", "gpt-*"]}, more_models=[{"model": "gpt-own"}]) as api:
        replies = [
            await CHAT.post(api, model=name) for name in ("small", "SMALL", "gpt-4o", "gpt-own", "gpt")
        ]
        listed = (await api.get("/v1/models")).json()["data"]

    assert [reply.json().get("model") for reply in replies] == ["sim", "sim", "sim", "gpt-own", None]
    assert [(entry["id"], entry["root"]) for entry in listed] == [
        ("sim", "sim"),
        ("small", "sim"),
        ("gpt-own", "gpt-own"),
    ]


async def test_sampling_defaults_apply_only_where_a_request_is_silent():
    async with open_api(
        {"sampling_defaults": {"temperature": 0.3, "top_k": 5, "max_new_tokens": 10**6}}
    ) as api:
        requests = script(api, "Hi")
        for route in (route for route in ROUTES if route is not PREDICT):
            await route.post(api, temperature=None)
            await route.post(api, temperature=1)
            assert [(each.sampling.temperature, each.sampling.top_k) for each in requests[-2:]] == [
                (0.3, 5),
                (1, 5),
            ]
        await CHAT.post(api, tokens=None)

    assert requests[-1].max_tokens + len(requests[-1].prompt_ids) == 4096


async def test_a_requests_template_variables_win_over_the_models():
    model = {"chat_template": "{{ a }}{{ b }}", "chat_template_kwargs": {"a": "x", "b": "y"}}
    async with open_api(model) as api:
        reply = await api.post("/tokenize", json={"messages": HI, "chat_template_kwargs": {"b": "z"}})

    assert bytes(reply.json()["tokens"]) == b"xz"


def test_a_generation_config_is_read_and_the_settings_win_over_it(tmp_path):
    write_llama_style_model(tmp_path)
    stored = {"temperature": 9, "top_p": 0.8, "max_new_tokens": 7, "do_sample": False}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))

    def defaults(**settings):
        return load_served_model(ModelSettings(model=str(tmp_path), **settings)).sampling_defaults

    assert defaults(generation_config="none") == {}
    for source in ("auto", str(tmp_path)):
        merged = defaults(generation_config=source, sampling_defaults={"temperature": 0})
        assert merged == {"temperature": 0, "top_p": 0.8, "max_tokens": 7}
    with pytest.raises(StartFailed, match=r"'temperature'.*sampling_defaults"):
        defaults()
    with pytest.raises(StartFailed, match="does not exist"):
        defaults(generation_config=str(tmp_path / "missing"))


async def test_a_server_can_insist_on_a_models_name():
    async with open_api(live={"http": {"require_model": True}}) as api:
        assert "'model' is required" in CHAT.error(await CHAT.post(api))
        assert (await CHAT.post(api, model="sim")).status_code == 200
