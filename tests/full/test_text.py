"""The gateway's text layer against Transformers, on real tokenizers."""

import json
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import sentencepiece
from transformers import AutoTokenizer

from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.core.prompt import Chat
from serve_app.core.request import Sampling
from serve_app.engines import create_engine
from serve_app.gateway.frontend.embedding import EmbedOptions, encode_input
from serve_app.gateway.frontend.prompts import encode_prompt
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.gateway.frontend.task import Task, ToolChoice
from serve_app.gateway.text.model import load_model_text
from serve_app.gateway.text.tokenizer.detokenizer import Detokenizer
from serve_app.local import local_service
from tests.support.text import CLOCK, WEATHER

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "The river's 42 gates,\n\tand 鱻🦩𠮷  too. "
TALK = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": "Well, "},
]
# It uses what real templates do: white-space control, namespaces, loop controls and Transformers' additions.
RICH_TEMPLATE = """\
{{- bos_token }}
{%- set seen = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson(indent=2) }}{{ tool.function | tojson }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' and skip_system is defined %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
<{{ message.role }} {{ seen.turns }}>{% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant {{ strftime_now('%%') }}>{% endif %}
"""
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Tromsø"}}}
CALLED = [
    *TALK[:2],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain"},
]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def ids_of(prompt, model):
    return encode_prompt(prompt, Task(prompts=[prompt]), model).ids


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.mark.parametrize(
    ("template", "chat"),
    [
        (None, Chat(TALK[1:2])),
        (None, Chat(TALK, add_generation_prompt=False)),
        (None, Chat(TALK, **CONTINUE)),
        (RICH_TEMPLATE, Chat(TALK[:2], template_kwargs={"skip_system": True})),
        (RICH_TEMPLATE, Chat(CALLED, tools=[WEATHER, CLOCK])),
        (RICH_TEMPLATE, Chat(TALK, **CONTINUE)),
    ],
    ids=["prompt", "closed", "continued", "keywords", "tools", "continued and trimmed"],
)
def test_chat_prompts_equal_apply_chat_template(reference, template, chat):
    expected = reference.apply_chat_template(
        chat.messages,
        tools=chat.tools,
        chat_template=template,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        return_dict=False,
        **chat.template_kwargs,
    )

    assert ids_of(chat, load_served_model(ModelSettings(model=SMOL, chat_template=template))) == expected


def test_a_base_model_takes_prompts_but_no_chat_and_nothing_empty():
    model = load_served_model(ModelSettings(model=GPT2))

    assert model.context_tokens == 1024
    assert ids_of(TEXT, model) == AutoTokenizer.from_pretrained(GPT2).encode(TEXT)
    with pytest.raises(InvalidRequest, match="no chat template"):
        ids_of(Chat(TALK), model)
    with pytest.raises(InvalidRequest, match="empty"):
        ids_of("", model)


def test_every_token_streams_as_transformers_decodes_it(reference):
    ids = random.Random(0).sample(range(len(reference)), len(reference))
    detokenizer = Detokenizer(load_model_text(ModelSettings(model=SMOL)).tokenizer)

    streamed = "".join(map(detokenizer.push, ids)) + detokenizer.flush()
    assert streamed == reference.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("text", ["", TEXT, TEXT * 2000], ids=["empty", "short", "long"])
def test_embedding_inputs_are_cut_where_sentence_transformers_cuts_them(text):
    expected = AutoTokenizer.from_pretrained(MINILM).encode(text, truncation=True, max_length=256)

    model = load_served_model(ModelSettings(model=MINILM, task="embed"))
    assert encode_input(text, model, EmbedOptions(keep_tokens=-1)) == (expected, len(expected) == 256)


async def test_a_model_whose_template_has_no_tools_makes_a_required_call():
    settings = Settings(models=[{"model": SMOL, "engine": "transformers", "context_tokens": 512}])
    chat = Chat([{"role": "user", "content": "What is the weather in Oslo?"}], tools=[WEATHER])
    task = Task(
        prompts=[chat], max_tokens=80, sampling=Sampling(temperature=0), tool_choice=ToolChoice(required=True)
    )
    async with local_service(settings, LiveSettings(), create_engine) as service:
        run = await service.prepare(task)
        (reply,) = await run.collect()
    (call,) = reply.parts

    assert (reply.finish, call.name) == ("stop", "weather")
    assert list(json.loads(call.arguments)) == ["city"]


@pytest.fixture
def sentencepiece_folder(tmp_path):
    """Only a tokenizer.model, trained with Llama's options."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The river runs past the mill and its gates, and the tide turns too."] * 20),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "config.json").write_text('{"model_type": "llama", "max_position_embeddings": 512}')
    return tmp_path


def check_against_sentencepiece(folder, **settings):
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    model = load_served_model(ModelSettings(model=str(folder), **settings))
    ids = ids_of(TEXT, model)

    assert ids == [pieces.bos_id(), *pieces.encode(TEXT)]
    assert "".join(map(Detokenizer(model.text.tokenizer).push, ids)) == f" {TEXT}"
    assert model.text.tokenizer.eos_ids == (pieces.eos_id(),)


def test_a_sentencepiece_only_tokenizer_is_converted(sentencepiece_folder):
    options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (sentencepiece_folder / "tokenizer_config.json").write_text(json.dumps(options))

    check_against_sentencepiece(sentencepiece_folder)


def test_a_tokenizer_that_is_code_runs_only_when_trusted(sentencepiece_folder, monkeypatch):
    # Transformers copies the code to its cache, and imports it from there.
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(sentencepiece_folder / "cache")
    )
    (sentencepiece_folder / "own.py").write_text(
        "from transformers.tokenization_utils_sentencepiece import SentencePieceBackend\n\n"
        "class Own(SentencePieceBackend):\n"
        "    def build_inputs_with_special_tokens(self, ids, pair=None):\n"
        "        return [self.bos_token_id, *ids]\n"
    )
    options = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    options |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (sentencepiece_folder / "tokenizer_config.json").write_text(json.dumps(options))
    (sentencepiece_folder / "config.json").write_text('{"model_type": "own", "max_position_embeddings": 512}')

    with pytest.raises(StartFailed, match="trust_remote_code: true"):
        load_model_text(ModelSettings(model=str(sentencepiece_folder)))
    check_against_sentencepiece(sentencepiece_folder, trust_remote_code=True)


def test_a_folder_with_no_tokenizer_says_so(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')

    with pytest.raises(StartFailed, match="has no tokenizer"):
        load_model_text(ModelSettings(model=str(tmp_path)))


class RefusingHub(BaseHTTPRequestHandler):
    """Answers as the hub does for the error that the model's name spells, and to all else with 403."""

    def do_GET(self):
        codes = {"GatedRepo": 403, "RepoNotFound": 404, "RevisionNotFound": 404}
        code = next((code for code in codes if code in self.path), "")
        self.send_response(codes.get(code, 403))
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


LOAD = """
import sys
from serve_app.core.errors import StartFailed
from serve_app.config.model import ModelSettings
from serve_app.gateway.text.model import load_model_text
for name in sys.argv[1:]:
    try:
        print(load_model_text(ModelSettings(model=name)).context_tokens)
    except StartFailed as error:
        print(error)
print("torch" in sys.modules or "transformers" in sys.modules)
"""


@pytest.mark.parametrize("offline", [False, True])
def test_without_the_hub_a_cached_model_loads_and_any_other_gets_one_message(offline):
    load_model_text(ModelSettings(model=SMOL))
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            **os.environ,
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", LOAD, SMOL, "a/GatedRepo", "a/RepoNotFound", "a/RevisionNotFound"]
        lines = subprocess.check_output(command, env=environment, text=True).splitlines()
        hub.shutdown()

    causes = ["not in the local cache"] * 3 if offline else ["is gated.", "no such model", "no revision"]
    assert (lines[0], lines[-1]) == ("8192", "False")
    for line, cause in zip(lines[1:-1], causes, strict=True):
        assert cause in line
