"""What a model's own files ask for is honoured, and an answer that is not whole or not a number says so."""

import json
import math
from contextlib import asynccontextmanager, nullcontext

import httpx
import pytest

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import AdapterRefused, StartFailed
from serve_app.core.events import Event, Logprob, Vector
from serve_app.core.status import Quota
from serve_app.gateway.api.app import create_app
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Task
from serve_app.metrics.recorder import Recorder
from tests.support.adapters import blank_adapter
from tests.support.api import (
    CHAT,
    COMPLETIONS,
    FASTCHAT,
    FASTCHAT_STREAM,
    OPENAI,
    ROUTES,
    frames,
    open_api,
    script,
)
from tests.support.text import BOS_TEMPLATE, ScriptedBackend, scripted_service, write_llama_style_model

BOS_ID, END_ID = 1, 2
CLASSIFIER = {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
PAIR_TEMPLATE = (
    "q:{{ (messages | selectattr('role', 'eq', 'query') | first).content }} "
    "d:{{ messages[-1].content }} {{ instruction | default('relevant') }}?"
)
PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}, "default_prompt_name": "passage"}


@asynccontextmanager
async def serving(folder, files, **settings):
    """A real tokenizer beside these files. A vector is the ids that the engine got."""
    tokenizer = write_llama_style_model(folder)
    for name, content in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        earlier = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(earlier | content))
    service = await scripted_service({"model": str(folder), **settings})
    service.backend.quota = lambda key_name: Quota(None, None)
    transport = httpx.ASGITransport(create_app(service))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as api:
        api.backend = service.backend
        api.last_input = lambda: tokenizer.decode(service.backend.requests[-1].prompt_ids)
        yield api


def embed(api, text="hi", **fields):
    return api.post("/v1/embeddings", json={"input": text, **fields})


async def test_a_long_input_is_refused_by_openais_route_and_reported_by_fastchats(tmp_path):
    files = {"sentence_bert_config.json": {"max_seq_length": 8}}
    async with serving(tmp_path, files, task="embed") as api:
        refused = await embed(api, "hi " * 8)
        assert refused.status_code == 400 and "truncate_prompt_tokens" in refused.text
        assert (await embed(api, "hi " * 7)).json()["usage"]["prompt_tokens"] == 8
        assert (await embed(api, "hi " * 99, truncate_prompt_tokens=-1)).json()["usage"]["prompt_tokens"] == 8
        for words, said in ((7, None), (8, True)):
            reply = (await api.post("/embedding", json={"prompt": "hi " * words})).json()
            assert (len(reply["response"]), reply.get("truncated")) == (8, said)


@pytest.mark.parametrize(("chars", "said"), [(60, None), (61, True)])
async def test_fastchat_says_when_a_prompt_lost_its_start(chars, said):
    async with open_api({"context_tokens": 64}) as api:
        assert (await FASTCHAT.post(api, "a" * chars)).json().get("truncated") is said
        streamed = frames(await FASTCHAT_STREAM.post(api, "a" * chars))
        assert {frame.get("truncated") for frame in streamed} == {said}


async def test_a_rerank_names_the_pairs_that_were_cut():
    async with open_api({"task": "rerank", "context_tokens": 64}) as api:
        body = {"query": "q", "documents": ["d" * 63, "d" * 64]}
        ranked = (await api.post("/v2/rerank", json=body)).json()
        scored = (await api.post("/score", json={"queries": "q", "documents": body["documents"]})).json()
        whole = (await api.post("/v2/rerank", json=body | {"documents": ["d"]})).json()

    for entries in (ranked["results"], scored["data"]):
        assert [entry["index"] for entry in entries if entry.get("truncated")] == [1]
    assert ranked["meta"]["warnings"][0].endswith("index 1.") and "meta" not in whole


async def test_an_embedders_default_prompt_goes_before_each_text(tmp_path):
    async with serving(tmp_path, {"config_sentence_transformers.json": PROMPTS}, task="embed") as api:
        for name, read in ((None, "passage: hi"), ("query", "query: hi"), ("", "hi")):
            await embed(api, prompt_name=name)
            assert api.last_input() == read
        assert "'query', 'passage'" in (await embed(api, prompt_name="qeury")).text


async def test_a_prompt_that_the_pooling_must_leave_out_is_refused(tmp_path):
    files = {"config_sentence_transformers.json": PROMPTS, "1_Pooling/config.json": {"include_prompt": False}}
    async with serving(tmp_path, files, task="embed") as api:
        assert "include_prompt" in (await embed(api)).json()["error"]["message"]
        assert (await embed(api, prompt_name="")).status_code == 200


@pytest.mark.parametrize("own", [True, False])
async def test_a_reranker_reads_its_template_and_a_cut_keeps_the_templates_end(tmp_path, own):
    files = {
        "config.json": CLASSIFIER,
        "tokenizer_config.json": {"chat_template": PAIR_TEMPLATE} if own else {},
    }
    template = None if own else PAIR_TEMPLATE
    async with serving(tmp_path, files, task="rerank", context_tokens=40, chat_template=template) as api:
        await api.post("/rerank", json={"query": "why", "documents": ["so"], "instruction": "good"})
        assert api.last_input() == "q:why d:so good?"
        cut = await api.post("/rerank", json={"query": "why", "documents": ["hi " * 500]})

        assert api.last_input().startswith("q:why d:hi hi") and api.last_input().endswith("hi relevant?")
        assert cut.json()["results"][0]["truncated"] and 38 <= cut.json()["usage"]["prompt_tokens"] <= 40


async def test_a_control_token_in_a_rerankers_texts_stays_text(tmp_path):
    files = {"config.json": CLASSIFIER, "tokenizer_config.json": {"chat_template": PAIR_TEMPLATE + "</s>"}}
    async with serving(tmp_path, files, task="rerank", context_tokens=60) as api:
        for document, cut in (("</s>", None), ("</s>" * 500, True)):
            body = {"query": "</s>", "documents": [document], "instruction": "</s>"}
            reply = (await api.post("/rerank", json=body)).raise_for_status().json()

            ids = api.backend.requests[-1].prompt_ids
            assert (ids.count(END_ID), ids[-1], reply["results"][0].get("truncated")) == (1, END_ID, cut)
            assert api.last_input().startswith("q:</s> d:</s>")


async def test_an_embedder_that_was_saved_for_messages_reads_each_text_in_its_template(tmp_path):
    files = {
        "sentence_bert_config.json": {"modality_config": {"text": {}, "message": {}}, "max_seq_length": 40},
        "config_sentence_transformers.json": PROMPTS,
    }
    async with serving(tmp_path, files, task="embed") as api:
        await embed(api)
        assert api.last_input().replace(" ", "") == "[system]passage:[user]hi"
        assert (await embed(api, "hi " * 99)).status_code == 400
        await embed(api, "</s>" * 99, prompt_name="", truncate_prompt_tokens=-1)

        ids = api.backend.requests[-1].prompt_ids
        assert api.last_input().startswith("[user]</s>") and 36 <= len(ids) <= 40
        assert (ids.count(BOS_ID), ids.count(END_ID), ids[-1]) == (1, 1, END_ID)


async def test_such_an_embedder_does_not_start_without_its_template(tmp_path):
    files = {
        "sentence_bert_config.json": {"modality_config": {"message": {}}},
        "tokenizer_config.json": {"chat_template": None},
    }
    with pytest.raises(StartFailed, match="chat_template"):
        async with serving(tmp_path, files, task="embed"):
            pass


@pytest.mark.parametrize("base_template", [BOS_TEMPLATE, None])
@pytest.mark.parametrize(("end", "refused"), [("</s>", False), ({"content": "<unk>"}, True), ("<end>", True)])
async def test_an_adapter_with_another_end_token_is_refused(tmp_path, base_template, end, refused):
    write_llama_style_model(base := tmp_path / "base", chat_template=base_template)
    adapter = blank_adapter(tmp_path / "tuned", base_model_name_or_path=str(base)) | {"model": str(base)}
    (tmp_path / "tuned" / "tokenizer_config.json").write_text(json.dumps({"eos_token": end}))
    live = LiveSettings(adapters={"tuned": adapter})
    settings = Settings(models=[{"model": str(base), "lora": True}])
    service = await Service.create(settings, lambda: live, ScriptedBackend(), Recorder())

    with pytest.raises(AdapterRefused, match="another end token") if refused else nullcontext():
        assert (await service.prepare(Task(prompts=["hi"], model="tuned"))).model == "tuned"


async def test_a_reranker_whose_texts_would_run_together_does_not_start(tmp_path):
    with pytest.raises(StartFailed, match="chat_template"):
        async with serving(tmp_path, {"config.json": CLASSIFIER}, task="rerank"):
            pass


@pytest.mark.parametrize("number", [math.nan, math.inf])
async def test_what_is_not_a_number_is_never_served(number):
    async def embed_badly(work, ticket, take):
        await run(
            work, ticket, lambda result: take(Vector([number]) if isinstance(result, Vector) else result)
        )

    async def generate_badly(request):
        yield Event([65], "length", [Logprob(-1.0, [(66, number)])])

    others = [{"model": "vectors", "task": "embed"}, {"model": "ranker", "task": "rerank"}]
    async with open_api(more_models=others) as api:
        for engine in api.service.backend.engines.values():
            engine.generate = generate_badly
        run = api.service.backend.run
        api.service.backend.run = embed_badly
        replies = [
            await embed(api),
            await embed(api, encoding_format="base64"),
            await api.post("/embedding", json={"prompt": "a"}),
            await api.post("/rerank", json={"query": "q", "documents": ["d"]}),
            await COMPLETIONS.post(api, tokens=1, logprobs=1),
        ]

    assert [(reply.status_code, "dtype" in reply.text) for reply in replies] == [(500, True)] * 5


@pytest.mark.parametrize(
    ("folder", "config", "settings"),
    [
        ("Qwen3-Embedding-0.6B", {}, {}),
        ("a", {"is_matryoshka": True}, {}),
        ("a", {"matryoshka_dimensions": [2]}, {}),
        ("a", {}, {"matryoshka": True}),
    ],
)
async def test_a_matryoshka_model_gives_shorter_unit_vectors(tmp_path, folder, config, settings):
    async with serving(tmp_path / folder, {"config.json": config}, task="embed", **settings) as api:
        whole, short = [
            (await embed(api, "abc", dimensions=n)).json()["data"][0]["embedding"] for n in (None, 2)
        ]

        assert short == pytest.approx([value / math.hypot(*whole[:2]) for value in whole[:2]])
        assert (await embed(api, "abc", dimensions=99)).status_code == 400


async def test_as_many_inputs_pass_as_the_apis_makers_allow(tmp_path):
    async with serving(tmp_path, {}, task="embed") as api:
        assert len((await embed(api, ["a"] * 2048)).json()["data"]) == 2048
    async with open_api({"task": "rerank"}, {"limits": {"queue_requests": 4}}) as api:
        assert api.service.live().limits.documents >= 10_000
        documents = list("abcdefghijk")
        ranked = (await api.post("/score", json={"queries": "q", "documents": documents})).json()["data"]
        last = (await api.post("/score", json={"queries": "q", "documents": "k"})).json()["data"]
        assert (len(ranked), ranked[-1]["score"]) == (11, last[0]["score"])


async def test_the_generation_config_applies_but_not_to_the_older_formats(tmp_path):
    files = {"generation_config.json": {"temperature": 0.3, "top_k": 5}}
    async with serving(tmp_path, files, sampling_defaults={"min_p": 0.1}) as api:
        api.backend.ids = [300]
        for route in ROUTES:
            await route.post(api)
            sampling = api.backend.requests[-1].sampling
            assert (sampling.temperature == 0.3, sampling.top_k == 5) == (route in OPENAI,) * 2, route
            assert sampling.min_p == 0.1


@pytest.mark.parametrize(("setting", "content"), [(None, "Yes."), (False, "<think>Hm.</think>Yes.")])
async def test_reasoning_in_a_known_format_is_split(setting, content):
    template = BOS_TEMPLATE + "{# <think></think> #}"
    async with open_api({"chat_template": template, "split_reasoning": setting}) as api:
        script(api, "<think>Hm.</think>Yes.")
        assert CHAT.text(await CHAT.post(api, tokens=99), "") == content


async def test_a_pattern_takes_no_name_that_may_be_an_adapters():
    live = {"adapters": {"sql-writer": {"model": "sim", "path": "/missing"}}}
    async with open_api({"lora": True, "aliases": ["*"]}, live) as api:
        for name, status in (("sql-writter", 404), ("sql", 404), ("claude-haiku-4-5", 200), ("gpt-4o", 200)):
            assert (await CHAT.post(api, model=name)).status_code == status, name


async def test_with_several_models_no_route_answers_a_mistyped_name():
    async with open_api({"aliases": ["*"]}, more_models=[{"model": "acme/coder"}]) as api:
        assert (await CHAT.post(api, model="acme/codre")).status_code == 404
        assert (await CHAT.post(api, model="anything")).status_code == 200
    async with open_api(more_models=[{"model": "acme/coder"}]) as api:
        for route in ROUTES:
            assert "not served" in route.error(await route.post(api, model="codre")), route
        assert (await api.post("/embedding", json={"prompt": "a", "model": "codre"})).status_code == 404
