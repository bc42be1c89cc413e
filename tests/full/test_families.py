"""Every family, by its real chat template (from trl) and its models' real output (from canitoolcall).

With FOREBAY_WRITE_DOCS=1 the first test writes the manual's table of families, and otherwise checks it.
"""

import json
import os
import re
from importlib.metadata import distribution
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

import pytest
from canitoolcall import checks
from canitoolcall.fixtures import Family, Fixture
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status
from huggingface_hub import hf_hub_download
from transformers.utils.chat_template_utils import render_jinja_template

from serve_app.config.formats import families
from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.prompt import Chat, JsonSchema
from serve_app.core.request import Sampling
from serve_app.engines import create_engine
from serve_app.gateway.frontend.plan import place_after
from serve_app.gateway.frontend.prompts import render
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.gateway.frontend.task import Task
from serve_app.gateway.text.family import load_family
from serve_app.gateway.text.parsers.parts import Call, Content, Reasoning, joined
from serve_app.gateway.text.parsers.reply import Reading, ReplyParser
from serve_app.local import local_service
from tests.support.families import open_model, parsed_calls, tags_in, tool, write_model
from tests.support.real_models import SMOL

GRANITE = "ibm-granite/granite-4.0-350m"
MANUAL = Path(__file__).parents[2] / "docs" / "tools.md"
TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
FIXTURES = Path(files("canitoolcall") / "_data" / "fixtures")
TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
ENDS_TURN = re.compile(
    r"\s*(<\|(im_end|eot_id|eot|call|observation|content_model_end_sampling)\|>|<EOS>|<turn\|>|</assistant>"
    r"|<\|tool_response>|<｜end▁of▁sentence｜>|<\|user\|>)\s*$"
)

TEXT, OBJECT = {"type": "string", "description": "Text"}, {"type": "object", "description": "More"}
TOOLS = [
    tool(
        "book",
        {"city": TEXT, "code": TEXT, "nights": {"type": "integer", "description": ""}, "party": OBJECT},
    ),
    tool("note", {"text": TEXT}),
]
PARTY = {"ages": [31, 4.5], "lead": {"name": "Zoë 鱻", "vip": True}, "pet": None}
CALLS = [
    ("book", {"city": "Zürich 🦩", "code": "0042", "nights": 3, "party": PARTY}),
    ("note", {"text": 'a < b & "c" {d}'}),
]
QUESTION = {"role": "user", "content": "Book it, and note it."}
THOUGHT, SAID = "Zürich first, then the note.", "One moment."


async def test_a_real_model_calls_a_strict_tool_and_then_answers_in_the_response_format():
    weather = tool("get_weather", {"city": {"enum": ["OSL", "LIM"]}}, ["city"], strict=True)
    celsius = JsonSchema(
        {"type": "object", "properties": {"celsius": {"type": "integer"}}, "required": ["celsius"]}
    )
    settings = Settings(models=[{"model": GRANITE, "engine": "transformers", "context_tokens": 1024}])
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    async with local_service(settings, LiveSettings(), create_engine) as service:

        async def reply():
            task = Task(
                prompts=[Chat(messages, [weather])],
                constraint=celsius,
                sampling=Sampling(temperature=0),
                max_tokens=120,
            )
            return (await (await service.prepare(task)).collect())[0].parts

        (call,) = await reply()
        function = {"name": call.name, "arguments": call.arguments}
        messages.append({"role": "assistant", "tool_calls": [{"id": "1", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": "7 degrees Celsius"})
        (answer,) = await reply()

    assert (json.loads(call.arguments), json.loads(answer.text)) == ({"city": "OSL"}, {"celsius": 7})


def conversation(calls, features=None):
    """As a client sends it or, given a template's features, as Transformers must be given it."""
    listed = []
    for at, (name, arguments) in enumerate(calls):
        given = (
            arguments
            if features and not features.arguments_as_text
            else json.dumps(arguments, ensure_ascii=False)
        )
        listed.append(
            {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": given}}
        )
    turn = {"role": "assistant", "content": SAID, "reasoning_content": THOUGHT, "tool_calls": listed}
    if features and features.refuses_text_beside_reasoning:
        turn |= {"content": "", features.reasoning_in: f"{THOUGHT}\n\n{SAID}"}
    elif features and features.reasoning_in:
        turn[features.reasoning_in] = THOUGHT
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in listed]
    return [QUESTION, turn, *results]


def reference(source, messages, prompt):
    options = {"add_generation_prompt": prompt, "enable_thinking": True, **TOKENS}
    return render_jinja_template([messages], tools=TOOLS, chat_template=source, **options)[0][0]


def round_trip(source, family):
    """Returns the model's turn, the end of the prompt before it, and the message that it holds."""
    template = family.templates["default"]
    features, calls = template.features, CALLS[:1] if template.features.one_call_a_turn else CALLS
    if features.tools_in == "variable":
        ours = template.render(
            Chat(conversation(calls), TOOLS, {"enable_thinking": True}), family.tool_format
        )
        assert ours == reference(source, conversation(calls, features), True)
    prompt = reference(source, [QUESTION], True)
    whole = reference(source, conversation(calls, features)[:2], False)
    prompt, whole = (text.partition(QUESTION["content"])[2] for text in (prompt, whole))
    # A prompt may close an empty reasoning, where a turn with reasoning goes on.
    shared = "".join(
        a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))
    )
    shared = shared[: shared.rfind("<")] if shared.count("<") > shared.count(">") else shared
    turn = ENDS_TURN.sub("", whole[len(shared) :])
    thought, said = (text if text in turn else "" for text in (THOUGHT, SAID))
    if features.refuses_text_beside_reasoning:
        thought, said = f"{THOUGHT}\n\n{SAID}", ""
    return turn, shared, (thought, said, calls)


def read(turn, prompt, family, size):
    tools = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    place = place_after(family.reasoning_format, Chat([QUESTION]), prompt)
    formats = {"tool_format": family.tool_format, "reasoning_format": family.reasoning_format}
    parser = ReplyParser(Reading(**formats, tools=tools, place=place, split=True))
    parts = [part for at in range(0, len(turn), size) for part in parser.feed(turn[at : at + size])]
    parts = joined(parts + parser.finish())
    thought, said = (
        "".join(part.text for part in parts if type(part) is kind) for kind in (Reasoning, Content)
    )
    calls = [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, Call)]
    return thought, said.strip(), calls


def name_of(form, declared):
    return next(name for name, each in declared.items() if each is form)


async def test_each_template_with_tools_renders_as_in_transformers_and_parses_back(tmp_path):
    rows, served, failures = {}, set(), {}
    for path in sorted(TEMPLATES.glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        family = load_family(ModelSettings(model="m"), {"default": source}, TOKENS)
        features = family.templates["default"].features
        assert family.warning is None, path.name
        if not (features.sample_turn or features.tools_in):
            continue
        formats = (
            name_of(family.tool_format, families().tools),
            name_of(family.reasoning_format, families().reasoning),
        )
        if features.sample_turn:
            try:
                turn, prompt, message = round_trip(source, family)
                for size in (1, 2, 3, 5, 8, len(turn)):
                    assert read(turn, prompt, family, size) == message
                if formats not in served:
                    served.add(formats)
                    await through_the_gateway(tmp_path / path.stem, formats, turn, prompt, message)
            except Exception as error:
                failures[path.stem] = repr(error)[:600]
        if "training" not in path.stem:
            calls = (
                "not in its template"
                if not features.sample_turn
                else "one"
                if features.one_call_a_turn
                else "several"
            )
            row = (f"`{formats[0]}`", f"`{formats[1]}`" if family.reasons else "", calls)
            rows.setdefault(row, set()).add(path.stem)

    assert failures == {}
    for names in rows.values():
        names -= {name for name in names if re.sub(r"_v\d+$", "", name) in names - {name}}
    lines = ["| Chat templates | `tool_format` | `reasoning_format` | Calls in a turn |", "|---|---|---|---|"]
    lines += sorted(f"| {', '.join(sorted(names))} | {' | '.join(row)} |" for row, names in rows.items())
    table, manual = "\n".join(lines), MANUAL.read_text(encoding="utf-8")
    if os.environ.get("FOREBAY_WRITE_DOCS") == "1":
        manual = re.sub(r"\| Chat templates \|.*?(?=\n\n)", lambda _: table, manual, flags=re.DOTALL)
        MANUAL.write_text(manual, encoding="utf-8")
    assert f"{table}\n\n" in manual


async def through_the_gateway(folder, formats, turn, prompt, message):
    """Once for each pair of formats, with the family's tags as special tokens."""
    settings = write_model(folder, tags_in(turn)) | {
        "tool_format": formats[0],
        "reasoning_format": formats[1],
    }
    async with open_model(settings) as model:
        for options in ({"stream": True}, {"stream": True, "step": 7}, {}):
            reply = await model.say(turn, prompt_end=prompt, tools=TOOLS, **options)
            assert (reply["reasoning"], reply["content"].strip(), parsed_calls(reply)) == message


# For a fixture's model: its formats, and how its prompt ends where the fixture does not say.
MODELS = {
    "Llama-3": ("llama3", "think", ""),
    "Llama-4": ("llama4_pythonic", "think", ""),
    r"Qwen3-Coder|Qwen3\.": ("qwen3_coder", "qwen3", ""),
    "Qwen3": ("hermes", "qwen3", ""),
    "gemma-4": ("gemma4", "gemma4", ""),
    "GLM-4.5": ("glm45", "glm45", ""),
    "GLM": ("glm47", "glm47", "<think>"),
    "Mistral-7B": ("mistral_v3", "mistral", ""),
    "Magistral-Small-2506": ("mistral", "think", ""),
    "mistralai": ("mistral", "mistral", ""),
    "gpt-oss": ("openai", "openai_gptoss", "<|start|>assistant"),
    "Kimi-K3": ("kimi_k3", "kimi_k3", "<|open|>think<|sep|>"),
    "Kimi-K2.6": ("kimi_k2", "kimi_k2", "<think>"),
    "Kimi": ("kimi_k2", "kimi_k2", ""),
    "DeepSeek-V4.1": ("deepseek_v41", "deepseek_v41", ""),
    "DeepSeek-V4": ("deepseek_v4", "deepseek_v4", ""),
    "DeepSeek-V3.2": ("deepseek_v32", "deepseek_v3", ""),
    "DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3", ""),
    "DeepSeek": ("deepseek_v3", "deepseek_v3", ""),
}


def as_result(reply):
    calls = tuple(ParsedToolCall(*call) for call in reply["calls"])
    return ParseResult(content=reply["content"], reasoning_content=reply["reasoning"], tool_calls=calls)


async def test_real_replies_parse_as_canitoolcall_expects_but_for_those_that_the_manual_lists(tmp_path):
    groups, statuses = {}, {}
    for path in sorted(FIXTURES.glob("*/*.jsonl")):
        for line in filter(None, path.read_text(encoding="utf-8").split("\n")):
            given = json.loads(line)
            formats = next(formats for name, formats in MODELS.items() if re.search(name, given["models"][0]))
            groups.setdefault((path.parent, formats), []).append(given)
    for (folder, (tool_format, reasoning_format, prompt_end)), fixtures in groups.items():
        family = Family.from_dict(json.loads((folder / "family.json").read_text(encoding="utf-8")))
        special = tags_in(" ".join(family.markers))
        settings = write_model(tmp_path / "model", special, base=hf_hub_download(SMOL, "tokenizer.json"))
        async with open_model(
            settings | {"tool_format": tool_format, "reasoning_format": reasoning_format}
        ) as model:
            for given in fixtures:
                body = {"tools": given["tools"], "prompt_end": given.get("generation_prompt", prompt_end)}
                body |= {"text": given["raw_output"], "cut": "truncated" in given["tags"]}
                steps = {"token": 1, "rand:1:8": 3, "one": 100_000}
                streams = {
                    name: as_result(await model.say(**body, stream=True, step=step))
                    for name, step in steps.items()
                }
                seen = Observation(nonstream=as_result(await model.say(**body)), streams=streams)
                statuses[given["id"]] = checks.case_status(
                    checks.run_checks(Fixture.from_dict(given), family, seen)
                )

    exact, spaced = (list(statuses.values()).count(status) for status in (Status.PASS, Status.SOFT_PASS))
    failed = {name for name, status in statuses.items() if status not in (Status.PASS, Status.SOFT_PASS)}
    manual = MANUAL.read_text(encoding="utf-8")
    assert exact + spaced >= 0.97 * len(statuses)
    assert failed == {name for name in statuses if f"`{name}`" in manual}
    assert f"{exact + spaced} of its {len(statuses)}" in manual


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
def test_mistrals_own_tokenizer_file_gives_the_ids_that_its_own_library_does(tmp_path, has_tokenizer_json):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    (tmp_path / "tekken.json").symlink_to(files("mistral_common") / "data" / "tekken_240718.json")
    (tmp_path / "params.json").write_text('{"max_position_embeddings": 4096}')
    if has_tokenizer_json:
        write_model(tmp_path, chat_template=None, bos_token="<s>", eos_token="</s>")
    model = load_served_model(ModelSettings(model=str(tmp_path)))
    messages = conversation(CALLS)
    messages[1] = {"role": "assistant", "tool_calls": messages[1]["tool_calls"]}
    text = render(Chat(messages, TOOLS), model)

    assert model.family.tool_format is families().tools["mistral_v3"]
    assert "[AVAILABLE_TOOLS]" in text
    if not has_tokenizer_json:
        theirs = MistralTokenizer.from_file(tmp_path / "tekken.json")
        expected = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(messages, TOOLS)).tokens
        assert model.text.tokenizer.backend.encode(text, add_special_tokens=False).ids == expected


async def test_a_response_template_that_ships_with_a_model_reads_its_replies(tmp_path):
    call = {"open": "<|go|>", "close": "<|done|>", "repeats": True, "content": "json"}
    fields = {
        "thinking": {"open": "<|hm|>", "close": "<|so|>", "content": "text"},
        "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"content": "text"},
    }
    text = '<|hm|>Easy.<|so|>On it.<|go|>{"name": "note", "arguments": {"text": "é"}}<|done|>'
    shipped = {"start_anchor": "[user]Hi", "fields": fields}
    async with open_model(write_model(tmp_path, tags_in(text), response_template=shipped)) as model:
        for stream in (False, True):
            reply = await model.say(text, tools=TOOLS, stream=stream)
            assert (reply["reasoning"], reply["content"]) == ("Easy.", "On it.")
            assert parsed_calls(reply) == [("note", {"text": "é"})]
        assert (await model.post(tools=TOOLS, thinking_token_budget=1)).status_code == 400
