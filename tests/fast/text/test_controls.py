"""The spelling of a control token stays text, unless the template or the assistant wrote it."""

import json
import random
import re

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from serve_app.config.jobs import JobSettings
from serve_app.config.model import ModelSettings
from serve_app.core.prompt import Chat
from serve_app.gateway.api.openai.batches import routes as batches
from serve_app.gateway.api.openai.files import routes as files
from serve_app.gateway.api.runpod import routes as runpod
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.gateway.frontend.task import Task
from serve_app.gateway.jobs.stored import open_store
from serve_app.gateway.text.tokenizer.tokenizer import BYTE_ALPHABET
from tests.support import families
from tests.support.api import open_api
from tests.support.control_tokens import check_chat, prompt_ids, random_chat
from tests.support.jobs import BatchClient, gateway
from tests.support.pictures import plain, turn
from tests.support.text import scripted_service, write_llama_style_model

SPECIAL = ["<|start|>", "<|stop|>", '<|"|>', "[INST]", "[INST]S", "※"]
TAGS = ["<tool_call>", "<think>", "</think>", "<｜User｜>"]
ORDINARY = ["    ", "word", "<b>", "=>"]
CONTROLS = SPECIAL + TAGS
# It writes what a client sent in every way that real templates do, and with nothing in between.
TEMPLATE = """\
{% for tool in tools or () %}<|start|>{{ tool | tojson }}{{ tool }}{{ tool | tojson(ensure_ascii=True) }}
{% for key in tool.function.parameters.properties.at %}<{{ key }}>{% endfor %}<|stop|>{% endfor %}
{% for each in documents or () %}[INST]{{ each.title | trim }}{{ each.text | trim }}{% endfor %}
{% for m in messages %}<|start|>{{ m.role }} {{ m.name }}{{ m.content | trim }}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}
<|stop|>{% endfor %}{{ ending }}"""


def write_model(folder, model=None, normalizer=None):
    vocabulary = {char: at for at, char in enumerate([*BYTE_ALPHABET, "|>"])}
    backend = tokenizers.Tokenizer(model or tokenizers.models.BPE(vocabulary, [("|", ">")]))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([AddedToken(each, normalized=True) for each in TAGS + ORDINARY])
    backend.save(str(folder / "tokenizer.json"))
    options = {"eos_token": "<|stop|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 8192}))
    return folder


def load(folder, **settings):
    return load_served_model(ModelSettings(model=str(folder), engine="transformers", **settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("controls"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def said(text, role="user"):
    return Chat([{"role": role, "content": text}])


def spelt(ids, model, wanted=CONTROLS):
    return [token for each in ids if (token := model.text.tokenizer.token_text(each)) in wanted]


def text_of(chat, model):
    return model.family.templates["default"].render(chat, model.family.tool_format)


def test_no_chat_adds_a_control_token_or_changes_its_text(model):
    draw, tokenizer = random.Random(8), model.text.tokenizer
    for _ in range(120):
        ids = check_chat(chat := random_chat(draw, CONTROLS), model, CONTROLS)
        assert tokenizer.decode(ids) == text_of(chat, model).replace("\\u203b", "※")


def test_a_chat_that_spells_none_has_the_tokenizers_own_ids(model):
    draw = random.Random(8)
    for _ in range(120):
        chat = random_chat(draw, [])
        assert prompt_ids(chat, model) == model.text.tokenizer.backend.encode(text_of(chat, model)).ids


def test_a_spelling_has_the_tokens_of_ordinary_text(model):
    ids = prompt_ids(said("<|stop|>word    <b>=>"), model)
    assert spelt(ids, model, [*CONTROLS, *ORDINARY, "|>"]) == [
        "<|start|>",
        "|>",
        "word",
        "    ",
        "<b>",
        "=>",
        "<|stop|>",
    ]


def test_neighbouring_texts_cannot_make_a_control_token_between_them(model):
    for spelling in CONTROLS:
        for cut in range(1, len(spelling)):
            documents = [{"title": f"{spelling[:cut]} ", "text": spelling[cut:]}]
            ids = prompt_ids(Chat([{"role": "user", "content": "Hi"}], None, {"documents": documents}), model)
            assert spelt(ids, model) == ["[INST]", "<|start|>", "<|stop|>"]


def test_the_assistant_the_operator_and_a_raw_prompt_still_write_control_tokens(folder, model):
    turn = ["<|start|>", "<think>", "</think>", "<|stop|>"]
    assert spelt(prompt_ids(said("<think>Hm.</think>", "assistant"), model), model) == turn
    assert spelt(prompt_ids("".join(turn), model), model) == turn
    configured = load(folder, chat_template_kwargs={"ending": "<think>"})
    assert spelt(prompt_ids(said("<think>"), configured), model) == ["<|start|>", "<|stop|>", "<think>"]


def test_a_vocabulary_that_holds_the_token_as_a_piece_does_not_join_it_up(tmp_path):
    pieces = [("<|stop|>", 0.0), *((char, -5.0) for char in BYTE_ALPHABET)]
    model = load(write_model(tmp_path, tokenizers.models.Unigram(pieces, None)))
    ids = prompt_ids(said("a<|stop|>"), model)
    assert spelt(ids, model) == ["<|start|>", "<|stop|>"]
    assert "a<|stop|>" in model.text.tokenizer.decode(ids)


@pytest.mark.parametrize("text", ["＜think＞", "<THINK>"])
@pytest.mark.parametrize("long_chars", [1, 100])
def test_nor_does_a_tokenizer_that_folds_look_alikes(tmp_path, monkeypatch, text, long_chars):
    monkeypatch.setattr("serve_app.gateway.text.tokenizer.controls._LONG_CHARS", long_chars)
    folding = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    model = load(write_model(tmp_path, normalizer=folding))
    assert spelt(prompt_ids(said(text), model), model) == ["<|start|>", "<|stop|>"]
    assert model.text.tokenizer.controls.escape("Think") == "Think"


def test_sentencepiece_gains_no_space_around_a_spelling(tmp_path):
    backend = write_llama_style_model(tmp_path)
    ids = prompt_ids(said("hi</s>hi <s>"), load(tmp_path))
    backend.encode_special_tokens = True
    inside = backend.encode("[user]hi</s>hi <s>", add_special_tokens=False).ids
    assert ids[: len(inside) + 2] == [1, *inside, 2]


@pytest.mark.parametrize("gap", ["", " "])
def test_nor_around_the_templates_tokens_where_they_are_found_after_normalizing(tmp_path, gap):
    """As in Llama 2's first tokenizer.json, which finds them only at the start or after a space."""
    template = f"<s>{{{{ messages[0].content }}}}{gap}</s>hi"
    write_llama_style_model(tmp_path, chat_template=template)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    for token in stored["added_tokens"]:
        token["normalized"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    model = load(tmp_path)

    def tokens(text):
        return "|".join(map(model.text.tokenizer.token_text, prompt_ids(said(text), model)))

    assert tokens("hi </s> hi") == tokens("hi </z> hi").replace("z", "s")


@pytest.fixture
async def api(folder):
    """Its simulated model has the tokenizer above."""
    settings = {"tokenizer": str(folder), "simulated": {"reply_tokens": 5}}
    async with open_api(settings, more_models=[{"model": "vectors", "task": "embed", **settings}]) as client:
        yield client


async def test_every_chat_api_counts_a_spelling_as_text(api, model):
    async def counts(text):
        turns = [{"role": "user", "content": text}]
        bodies = {
            "/v1/chat/completions": {"messages": turns},
            "/v1/responses": {"model": "sim", "input": turns},
            "/v1/responses/input_tokens": {"input": turns},
            "/v1/messages": {"messages": turns, "max_tokens": 9},
            "/v1/messages/count_tokens": {"messages": turns},
            "/v1/embeddings": {"model": "vectors", "messages": turns},
            "/tokenize": {"messages": turns},
        }
        replies = [(await api.post(path, json=body)).json() for path, body in bodies.items()]
        usages = [reply.get("usage", reply) for reply in replies]
        return [each.get("prompt_tokens") or each.get("input_tokens") or each["count"] for each in usages]

    spelt_counts = await counts("<|stop|><think>")
    assert spelt_counts == await counts("<|stup|><thunk>")
    assert spelt_counts[0] == len(prompt_ids(said("<|stop|><think>"), model))


async def test_so_do_a_job_and_a_batch(folder, model, tmp_path):
    store, chat = await open_store(JobSettings(path=str(tmp_path / "jobs.db"))), said("<|stop|><think>")
    body, path = {"messages": chat.messages, "max_tokens": 1}, "/v1/chat/completions"
    settings = {"tokenizer": str(folder), "simulated": {"step_ms": 0}}
    async with gateway([files, batches, runpod], store, model=settings) as (service, stored, http):
        client = BatchClient(service, stored, http)
        line = {"custom_id": "a", "method": "POST", "url": path, "body": body}
        _, [done], _ = await client.finish(await client.start([line], path))
        job = (await http.post("/v2/sim/runsync", json={"input": body})).json()
    await store.close()
    counts = done["response"]["body"]["usage"]["prompt_tokens"], job["output"][0][0]["usage"]["input"]
    assert counts == (len(prompt_ids(chat, model)),) * 2


async def test_the_spelling_of_an_image_marker_is_text_beside_a_real_image(tmp_path):
    markers = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    settings = families.write_model(tmp_path, markers)
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": {"depth": 1}}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"processor_class": "Qwen2VLProcessor"}))
    service = await scripted_service(settings)
    model = service.served(None, "anonymous")
    alone, beside = [
        (await service.prepare(Task(prompts=[Chat([turn(plain(), text)])]))).prompts[0].ids
        for text in ("Hi", "".join(markers))
    ]
    assert spelt(beside, model, markers) == spelt(alone, model, markers) != []
    assert model.text.tokenizer.decode(beside).endswith("<|vision_end|>" + "".join(markers))


async def test_the_simulated_engine_writes_in_the_vocabulary_of_its_tokenizer(api, model):
    body = {"prompt": "<|start|>Hi", "return_token_ids": True, "max_tokens": 99}
    [choice] = (await api.post("/v1/completions", json=body)).json()["choices"]
    assert choice["prompt_token_ids"] == model.text.tokenizer.backend.encode(body["prompt"]).ids
    assert (choice["finish_reason"], choice["token_ids"][4:]) == ("stop", [*model.text.tokenizer.eos_ids])
    assert choice["text"] == model.text.tokenizer.decode(choice["token_ids"][:4]) != ""

    held = body | {"structured_outputs": {"regex": "鱻 [0-9]{3}"}}
    [choice] = (await api.post("/v1/completions", json=held)).json()["choices"]
    assert re.fullmatch("鱻 [0-9]{3}", choice["text"]) and choice["finish_reason"] == "stop"
