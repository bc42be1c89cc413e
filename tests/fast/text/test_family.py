"""Telling a model's formats from its template, and writing earlier turns as the template needs them."""

import pytest

from serve_app.cli.check import check
from serve_app.config.formats import families
from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.prompt import Chat
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.gateway.text.family import load_family
from tests.support.families import write_model

TOOLS = families().tools
HI = {"role": "user", "content": "Hi"}


def template(call, more=""):
    turn = "[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}" + more
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return "{{ tools | tojson if tools }}{% for m in messages %}" + turn + calls + "{% endfor %}"


MINIMAX = template(
    '<minimax:tool_call>\n<invoke name="{{ f.name }}">{% for k, v in f.arguments.items() %}'
    '<parameter name="{{ k }}">{{ v }}</parameter>{% endfor %}</invoke></minimax:tool_call>'
)
KIMI = template("<|tool_calls_section_begin|>{{ c.id }} {{ f.arguments | tojson }}", "{{ m.thinking }}")
MISTRAL = template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}")
PYTHONIC = template("[{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}='{{ v }}'{% endfor %})]")
PYTHONIC += "{{ '[assistant]' if add_generation_prompt }}"
UNKNOWN = template('<odd>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}</odd>')


def family_of(source, **settings):
    return load_family(ModelSettings(model="m", **settings), {"default": source}, {})


def history(source, **turn):
    calls = [{"id": f"toolu_{name}", "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": f"toolu_{name}", "content": name.upper()} for name in "ba"]
    family = family_of(source)
    chat = Chat([HI, {"role": "assistant", "tool_calls": calls, **turn}, *results])
    return family.templates["default"].render(chat, family.tool_format).removeprefix("[user]Hi")


@pytest.mark.parametrize(
    ("source", "setting", "name"),
    [
        (MINIMAX, "auto", "minimax_m2"),
        (PYTHONIC, "auto", "pythonic"),
        (KIMI, "auto", "kimi_k2"),
        (MISTRAL, "auto", "mistral"),
        ("{{ '<|start_header_id|>' }}", "auto", "llama3"),
        ("{{ messages[0].content }}", "auto", "hermes"),
        ("{{ '[TOOL_CALLS]' }}", "mistral", "mistral_v3"),
        (UNKNOWN, "qwen3_xml", "qwen3_coder"),
    ],
)
def test_the_format_is_told_from_the_template_or_by_vllms_name(source, setting, name):
    family = family_of(source, tool_format=setting)

    assert (family.tool_format, family.warning) == (TOOLS[name], None)


def test_tools_in_an_unknown_form_are_told_of_at_start_and_in_check(tmp_path, caplog, capsys):
    model = write_model(tmp_path / "model", chat_template=UNKNOWN)
    load_served_model(ModelSettings(**model))
    application = f"{{name: forebay, import_path: 'serve_app:build', args: {{models: [{model}]}}}}"
    (config := tmp_path / "config.yaml").write_text(f"applications: [{application}]")
    check(config)

    assert all(
        "tools in a form that Forebay does not know" in text
        for text in (caplog.text, capsys.readouterr().out)
    )


def test_the_shipped_format_needs_a_model_that_ships_one():
    with pytest.raises(StartFailed, match="response_template"):
        family_of(UNKNOWN, tool_format="hf")


def test_earlier_calls_get_the_ids_and_reasoning_the_name_that_the_template_needs():
    assert history(KIMI, reasoning="Hm.") == (
        "[assistant]Hm.<|tool_calls_section_begin|>functions.a:0 {}"
        "<|tool_calls_section_begin|>functions.b:1 {}[toolfunctions.b:1]B[toolfunctions.a:0]A"
    )
    text = history(MISTRAL)
    call_id = text.partition("[CALL_ID]")[2].partition("[")[0]
    assert len(call_id) == 9 and call_id.isalnum() and text.endswith(f"[tool{call_id}]A")


def test_a_template_that_writes_one_call_a_turn_loses_none():
    source = template("{% if loop.first %}<tool_call>{{ f | tojson }}</tool_call>{% endif %}")

    assert history(source).replace('{"name": "', "").replace('", "arguments": {}}', "") == (
        "[assistant]<tool_call>a</tool_call>[tooltoolu_a]A[assistant]<tool_call>b</tool_call>[tooltoolu_b]B"
    )
