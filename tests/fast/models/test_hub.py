"""A hub that fails or moves never changes a model's answers."""

import json
import shutil
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import _tree_cache, constants, hf_api
from huggingface_hub.utils import _http

from serve_app.config.jobs import JobSettings
from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import StartFailed, Unavailable
from serve_app.engines.vllm.arguments import engine_arguments
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.stored import open_store
from serve_app.metrics.recorder import Recorder
from serve_app.models.hub import model_file
from serve_app.models.versions import check_files, pinned
from tests.support.adapters import blank_adapter
from tests.support.api import COMPLETIONS, open_api
from tests.support.hub import running_hub
from tests.support.jobs import batch_line, file_api, stored_api
from tests.support.local import until
from tests.support.text import BOS_TEMPLATE, ScriptedBackend, write_llama_style_model

MODEL = ModelSettings(model="acme/model")
ADAPTERS = {"adapters": {"tuned": {"model": "sim", "path": "acme/tuned"}}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has one model, whose second end token is only in its generation config."""
    with running_hub() as hub:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        monkeypatch.setattr("serve_app.gateway.frontend.adapters._RETRY_S", 0)
        write_llama_style_model(tmp_path / "model")
        (tmp_path / "model/generation_config.json").write_text('{"eos_token_id": [2, 7]}')
        hub.first = hub.push(MODEL.model, tmp_path / "model")
        yield hub


def forget_listing(tmp_path):
    """Older clients kept no list of a commit's files. This one also remembers it in memory."""
    shutil.rmtree(tmp_path / "cache/models--acme--model/trees")
    _tree_cache._IN_MEMORY_TREE_CACHE.clear()


def end_tokens(model=MODEL):
    return load_served_model(model).text.tokenizer.eos_ids


@pytest.mark.parametrize("status", [429, 503])
def test_only_a_404_means_that_a_file_is_absent(hub, status):
    hub.failing = {"modules.json": status}
    with pytest.raises(StartFailed, match=f"HTTP {status}"):
        model_file(MODEL, "modules.json")

    hub.failing = {}
    assert model_file(MODEL, "modules.json") is None
    hub.failing = {"": status}
    assert model_file(MODEL, "modules.json") is None  # the cache has kept the 404


@pytest.mark.parametrize("listed", [True, False], ids=["by this client", "by an older one"])
def test_a_half_finished_snapshot_does_not_start(hub, tmp_path, listed):
    end_tokens()
    cached = tmp_path / "cache/models--acme--model"
    (cached / "snapshots" / hub.first / "generation_config.json").unlink()
    if not listed:
        forget_listing(tmp_path)

    hub.failing = {"": 503}
    with pytest.raises(StartFailed, match=r"generation_config\.json is not in the local cache"):
        end_tokens()
    hub.failing = {}
    assert end_tokens() == (2, 7)


@pytest.mark.parametrize("trouble", [429, 503, 401, "offline"])
def test_a_complete_cache_starts_without_the_hub(hub, monkeypatch, trouble):
    end_tokens()
    hub.failing = {"": trouble}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")

    assert end_tokens() == (2, 7) and model_file(MODEL, "modules.json") is None


def test_a_whole_download_by_an_older_client_starts_offline(hub, tmp_path, monkeypatch):
    (tmp_path / "model/generation_config.json").rename(tmp_path / "model/.gitattributes")
    (tmp_path / "model/model.safetensors").write_text("weights")
    hub.push(MODEL.model, tmp_path / "model")
    huggingface_hub.snapshot_download(MODEL.model)
    forget_listing(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert end_tokens() == (2,)


@pytest.mark.parametrize(
    ("unread", "trouble"),
    [
        (["params.json", "tekken.json"], "offline"),
        (["params.json", "tekken.json"], 503),
        (["preprocessor_config.json", "processor_config.json", "chat_template.json"], "offline"),
    ],
)
def test_a_cache_starts_without_the_files_that_transformers_does_not_fetch(
    hub, tmp_path, monkeypatch, unread, trouble
):
    for name in unread:
        (tmp_path / "model" / name).write_text("{}")
    hub.push(MODEL.model, tmp_path / "model")
    huggingface_hub.snapshot_download(MODEL.model, ignore_patterns=unread)
    hub.failing = {"": trouble}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")

    check_files(model := pinned(MODEL, {}))
    assert end_tokens(model) == (2, 7)


def test_a_push_changes_nothing_for_a_draft_model(hub, tmp_path):
    def drafting(**given):
        model = ModelSettings(model="acme/model", vllm={"speculative_config": given})
        assert pinned(model, versions).as_configured == model
        return engine_arguments(pinned(model, versions))["speculative_config"]

    versions, draft = {}, hub.push("acme/draft", tmp_path / "model")
    for _ in range(2):
        assert drafting(model="acme/draft") == {"model": "acme/draft", "revision": draft}
        assert drafting(method="mtp") == {"method": "mtp", "revision": hub.first}
        assert drafting(model="ngram") == {"model": "ngram"}
        for repo in ("acme/model", "acme/draft"):
            hub.push(repo, tmp_path / "model")


async def test_an_adapter_that_the_hub_cannot_give_now_is_a_503(hub, tmp_path, monkeypatch):
    hub.push("acme/tuned", blank_adapter(tmp_path / "tuned")["path"])
    hub.failing = {"": 503}
    live = {"adapters": ADAPTERS["adapters"] | {"typo": {"model": "sim", "path": "acme/tunde"}}}
    async with open_api({"lora": True}, live) as api:
        at_gateway = await COMPLETIONS.post(api, model="tuned")
        assert at_gateway.status_code == 503 and at_gateway.headers["retry-after"]

        hub.failing = {}
        await api.service.adapters.current("tuned")
        assert (await COMPLETIONS.post(api, model="typo")).status_code == 400
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "the replica's cache"))
        hub.failing = {"": 429}
        assert (await COMPLETIONS.post(api, model="tuned")).status_code == 503
        hub.failing = {}
        assert (await COMPLETIONS.post(api, model="tuned")).status_code == 200


async def test_a_batch_waits_for_an_adapter_that_the_hub_cannot_give_now(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("serve_app.gateway.frontend.adapters._OUTAGE_RETRY_S", 0.01)
    hub.push("acme/tuned", blank_adapter(tmp_path / "tuned")["path"])
    hub.failing = {"": 503}
    store = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    async with file_api(store, model={"lora": True}, live=ADAPTERS) as api:
        adapters, current = api.service.adapters, api.service.adapters.current

        async def mended_after_a_failure(name):
            try:
                return await current(name)
            finally:
                hub.failing = {}

        monkeypatch.setattr(adapters, "current", mended_after_a_failure)
        _, done, failed = await api.finish(
            await api.start([batch_line(name, model="tuned") for name in "ab"])
        )
    await store.close()

    assert (len(done), len(failed)) == (2, 0)


@pytest.mark.parametrize(
    ("template", "status"), [(BOS_TEMPLATE + "{# the same #}", 200), ("{{ messages }}", 400)]
)
async def test_an_adapter_that_was_trained_with_another_template_is_refused(tmp_path, template, status):
    live = {"adapters": {"tuned": blank_adapter(tmp_path)}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    async with open_api({"lora": True, "chat_template": BOS_TEMPLATE}, live) as api:
        reply = await COMPLETIONS.post(api, model="tuned")

    assert (reply.status_code, "another chat template" in reply.text) == (status, status == 400)


def test_a_push_changes_nothing_for_a_model_or_tokenizer_that_is_pinned(hub, tmp_path):
    model, versions = ModelSettings(model="acme/model", tokenizer="acme/words"), {}
    words = hub.push("acme/words", tmp_path / "model")
    first = pinned(model, versions)
    write_llama_style_model(tmp_path / "next", added=["<new>"])
    for repo in ("acme/model", "acme/words"):
        hub.push(repo, tmp_path / "next")

    later, afresh = pinned(model, versions), pinned(model, {})
    assert later == first and later.as_configured == model and afresh.fingerprint != first.fingerprint
    arguments, tokenizer = engine_arguments(later), load_served_model(later).text.tokenizer
    assert (arguments["revision"], arguments["tokenizer_revision"]) == (hub.first, words)
    assert tokenizer.eos_ids == (2, 7) and tokenizer.backend.token_to_id("<new>") is None


async def test_gateways_agree_on_an_adapters_commit_until_it_is_added_again(hub, tmp_path):
    settings = Settings(models=[{"model": "sim", "engine": "simulated", "lora": True}])
    versions, live = {}, LiveSettings(**ADAPTERS)

    async def gateway():
        return (
            await Service.create(settings, lambda: live, ScriptedBackend(), Recorder(), versions)
        ).adapters

    first = hub.push("acme/tuned", blank_adapter(tmp_path / "a")["path"])
    one = await gateway()
    assert (await one.current("tuned")).commit == first
    second = hub.push("acme/tuned", blank_adapter(tmp_path / "b", seed=1)["path"])
    assert (await (await gateway()).current("tuned")).commit == first

    live = LiveSettings()
    one.follow_settings()
    live = LiveSettings(**ADAPTERS)
    assert (await one.current("tuned")).commit == second


async def test_status_shows_each_commit(hub, tmp_path):
    tuned = hub.push("acme/tuned", blank_adapter(tmp_path / "tuned")["path"])
    async with open_api({"lora": True, "tokenizer": "acme/model"}, ADAPTERS) as api:
        await COMPLETIONS.post(api, model="tuned")
        status = (await api.get("/status")).json()

    assert (status["models"][0]["tokenizer_commit"], status["adapters"][0]["commit"]) == (hub.first, tuned)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_folder_that_was_overwritten_starts_no_process_and_continues_no_stream(tmp_path, name):
    write_llama_style_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(bytes(10**6))
    model = pinned(ModelSettings(model=str(tmp_path)), {})
    (tmp_path / name).write_bytes(same := (tmp_path / name).read_bytes())
    check_files(model)
    assert pinned(model.as_configured, {}).fingerprint == model.fingerprint

    (tmp_path / name).write_bytes(same[::-1].replace(b"\0", b"\1"))
    with pytest.raises(StartFailed, match="never mixes two versions"):
        check_files(model)
    assert pinned(model.as_configured, {}).fingerprint != model.fingerprint


async def test_stored_work_outlasts_an_outage_of_its_adapters_hub(hub, tmp_path, monkeypatch):
    async def counted(name):
        try:
            return await current(name)
        except Unavailable as refusal:
            refusals.append(refusal)
            raise

    monkeypatch.setattr("serve_app.gateway.frontend.adapters._OUTAGE_RETRY_S", 0.01)
    hub.push("acme/tuned", blank_adapter(tmp_path / "tuned")["path"])
    hub.failing, refusals = {"": 503}, []
    store = await open_store(JobSettings(path=str(tmp_path / "jobs.db")))
    async with stored_api(store, model={"lora": True}, live=ADAPTERS) as api:
        current, api.service.adapters.current = api.service.adapters.current, counted
        batch_id = await api.start([batch_line(name, 1, model="tuned") for name in "ab"])
        job = await api.stored.jobs.submit(b'{"prompt": "Hi"}', key_name="anonymous", model="sim\x1ftuned")
        await until(lambda: len(refusals) > 6)
        hub.failing = {}

        _, output, errors = await api.finish(batch_id)
        assert (len(output), errors) == (2, [])
        await api.jobs.until(job.id, "COMPLETED")
    await store.close()
