"""Adapters as clients and operators see them."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import pytest_asyncio

from serve_app.config.file import parse_live
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import AdapterRefused, ConfigError
from serve_app.models.adapter_checks import check_base
from serve_app.models.adapter_files import CONFIG, WEIGHTS, read_adapter
from tests.support.adapters import blank_adapter, edit_config
from tests.support.api import HI, ROUTES, open_api
from tests.support.metrics import own_sample

shared = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api():
    async with open_api({"lora": True, "aliases": ["s*"]}) as client:
        yield client


def configure(api, shares=None, **adapters):
    api.service.backend.configure(parse_live({"adapters": adapters, "shares": shares}, api.service.settings))


async def complete(api, model, prompt="Hello", **options):
    return await api.post("/v1/completions", json={"model": model, "prompt": prompt}, **options)


async def text(api, model):
    return (await complete(api, model)).raise_for_status().json()["choices"][0]["text"]


async def state(api, name):
    return next(each for each in (await api.get("/status")).json()["adapters"] if each["name"] == name)


@shared
async def test_every_route_runs_the_adapter_and_none_answers_for_a_mistyped_one(api, tmp_path):
    configure(api, tuned=blank_adapter(tmp_path))
    sample = partial(own_sample, api.service.recorder)
    posts = [route.post for route in ROUTES]
    for path, body in (
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": HI, "max_tokens": 4}),
    ):
        body |= {"max_output_tokens": 16} if "input" in body else {}
        posts.append(lambda api, model, path=path, body=body: api.post(path, json={**body, "model": model}))

    for count, post in enumerate(posts, 1):
        assert (await post(api, model="tuned")).status_code == 200
        assert sample("forebay_adapter_requests_total", {"model": "sim", "adapter": "tuned"}) == count
        mistyped = await post(api, model="tunde")
        assert mistyped.status_code == 404 and "tunde" in mistyped.text
    for path, status in (("/tokenize", 200), ("/embedding", 400)):
        assert (await api.post(path, json={"model": "tuned", "prompt": "Hi"})).status_code == status
        assert (await api.post(path, json={"model": "tunde", "prompt": "Hi"})).status_code == 404
    assert (await api.post("/generate", json={"prompt": "Hi"})).status_code == 200


@shared
async def test_it_is_named_listed_and_counted_until_it_is_removed(api, tmp_path):
    configure(api, sql=blank_adapter(tmp_path, 1))

    reply = (await complete(api, "SQL")).json()

    assert reply["model"] == "sql" and reply["choices"][0]["text"] != await text(api, "sim")
    listed = (await api.get("/v1/models")).json()["data"]
    assert [(card["id"], card["parent"]) for card in listed] == [("sim", None), ("sql", "sim")]
    assert (await api.get("/v1/models/sql")).json() == listed[1]
    assert (await state(api, "sql")).items() >= {"state": "ready", "rank": 4, "replicas": 1}.items()
    metrics = (await api.get("/metrics")).text
    for kind, tokens in (("prompt", "prompt_tokens"), ("generated", "completion_tokens")):
        assert (
            f'_tokens_total{{adapter="sql",kind="{kind}",model="sim"}} {reply["usage"][tokens]}.0' in metrics
        )

    configure(api)

    assert (await api.get("/status")).json()["adapters"] == []
    assert (await complete(api, "sql")).status_code == 404  # though the alias `s*` fits
    assert "sql" not in (await api.get("/metrics")).text


@shared
@pytest.mark.parametrize("folder", ["new", "old"])
async def test_a_replaced_adapter_answers_anew_and_shares_no_cache(api, tmp_path, folder):
    async def ask(model="tuned"):
        reply = (await complete(api, model, f"{folder} " * 50)).json()
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    configure(api, tuned=blank_adapter(tmp_path / "old", 2))
    base, first, again = await ask("sim"), await ask(), await ask()

    configure(api, tuned=blank_adapter(tmp_path / folder, 3))
    replaced = await ask()

    assert len({base[0], first[0], replaced[0]}) == 3 and again[0] == first[0]
    assert first[1] == replaced[1] == 0 < again[1]


def _cut(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])


@shared
@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / CONFIG).unlink(), "no adapter_config.json"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "pickle"),
        (_cut, "cut short"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs"), "LFS"),
        (lambda folder: (folder / CONFIG).write_text("{"), "not valid JSON"),
        (lambda folder: blank_adapter(folder, r=32), "rank is 32, and 'sim' takes at most 16"),
        (lambda folder: edit_config(folder, r=8), "weights of rank 4"),
        (lambda folder: edit_config(folder, lora_alpha="x"), "a number for 'lora_alpha'"),
        (lambda folder: edit_config(folder, use_dora=True), "use_dora"),
        (lambda folder: edit_config(folder, peft_type="IA3"), "only LORA"),
    ],
)
async def test_a_bad_adapter_is_refused_by_name_until_its_files_are_mended(api, tmp_path, spoil, why):
    bad = blank_adapter(tmp_path / "bad")
    spoil(Path(bad["path"]))
    configure(api, bad=bad, good=blank_adapter(tmp_path / "good"))

    refusal = await complete(api, "bad")

    error = refusal.json()["error"]
    assert (refusal.status_code, error["code"]) == (400, "adapter_refused")
    assert "'bad'" in error["message"] and why in error["message"]
    assert why in (described := await state(api, "bad"))["problem"] and described["state"] == "refused"
    assert (await api.get("/health")).status_code == 200
    blank_adapter(tmp_path / "bad")
    assert await text(api, "bad") == await text(api, "good")


@shared
async def test_a_hub_adapter_follows_its_branch_until_a_commit_passes(api, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("serve_app.gateway.frontend.adapters._RETRY_S", 0)
    (repository := tmp_path / "models--acme--tuned").joinpath("refs").mkdir(parents=True)
    configure(api, pushed={"model": "sim", "path": "acme/tuned"})

    for commit, rank, status in (("a" * 40, 32, 400), ("b" * 40, 4, 200), ("c" * 40, 32, 200)):
        blank_adapter(repository / "snapshots" / commit, r=rank)
        (repository / "refs" / "main").write_text(commit)
        assert (await complete(api, "pushed")).status_code == status


def test_a_config_saved_by_another_editor_is_the_same_adapter(tmp_path):
    blank_adapter(tmp_path)
    digest, config = read_adapter(tmp_path).digest(), json.loads((tmp_path / CONFIG).read_text())

    (tmp_path / CONFIG).write_text(json.dumps(config, indent=4), encoding="utf-8-sig", newline="\r\n")

    assert read_adapter(tmp_path).digest() == digest


@pytest.mark.parametrize(
    ("trained_on", "config", "why"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", {"hidden_size": 8}, None),
        ("/gone/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/abc", {}, None),
        ("/trainer/only/base", {}, None),
        ("meta-llama/Llama-3.1-8B", {}, "trained on 'meta-llama/Llama-3.1-8B'"),
        (None, {"hidden_size": 16}, "8 wide, not 16"),
    ],
)
def test_another_base_model_is_told_by_its_name_or_its_shape(tmp_path, trained_on, config, why):
    blank_adapter(tmp_path, base_model_name_or_path=trained_on)
    arguments = read_adapter(tmp_path), ModelSettings(model="meta-llama/Llama-3.1-8B-Instruct"), config
    if why is None:
        assert check_base(*arguments) is None
    else:
        with pytest.raises(AdapterRefused, match=why):
            check_base(*arguments)


async def test_a_keys_right_to_a_model_or_an_adapter_gives_none_to_the_other(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEYS", "ada:a,bob:b")
    async with open_api({"lora": True}) as api:
        configure(
            api, {"ada": {"models": ["hers"]}, "bob": {"models": ["sim"]}}, hers=blank_adapter(tmp_path)
        )
        for secret, allowed, other in (("a", "hers", "sim"), ("b", "sim", "hers")):
            api.headers["authorization"] = f"Bearer {secret}"
            assert [(await complete(api, name)).status_code for name in (allowed, other)] == [200, 404]
            assert [card["id"] for card in (await api.get("/v1/models")).json()["data"]] == [allowed]
        assert "hers" not in (await complete(api, "nothing")).text


@pytest.mark.parametrize(
    ("name", "model", "why"),
    [
        ("plain", "base", "a model has this name"),
        ("a", "bsae", "Did you mean 'base'"),
        ("a", "plain", "lora: true"),
        ("a\n", "base", "cannot be a name"),
    ],
)
def test_a_mistake_in_the_settings_is_named(name, model, why):
    settings = Settings(models=[{"model": "base", "lora": True}, {"model": "plain"}])
    with pytest.raises(ConfigError, match=why):
        parse_live({"adapters": {name: {"model": model, "path": "/a"}}}, settings)
