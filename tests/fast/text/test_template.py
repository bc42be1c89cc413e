import pytest

from serve_app.config.formats import families
from serve_app.core.errors import InvalidRequest, StartFailed
from serve_app.core.prompt import Chat
from serve_app.gateway.text.chat.template import ChatTemplate, template_source
from tests.support.text import WEATHER

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}|{% endfor %}"
HI = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
ROUND_TRIP = [
    HI,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    {"role": "tool", "tool_call_id": "2", "content": [{"type": "text", "text": "Wind"}]},
]


def render(messages, source=PLAIN, **options):
    return ChatTemplate(source, {}).render(Chat(messages, **options), families().tools["hermes"])


def test_text_parts_and_the_developer_role_become_plain_messages():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "{{ b }}"}]

    assert render([{"role": "developer", "content": parts}]) == "[system]a\n{{ b }}|"


def test_a_template_that_knows_developers_gets_the_role():
    source = "{% if messages[0].role == 'developer' %}known{% endif %}"

    assert render([{"role": "developer", "content": "a"}], source) == "known"


def test_a_template_with_tools_gets_them_and_parsed_arguments():
    source = "{{ tools | tojson }}{% for m in messages if 'tool_calls' in m %}"
    source += "{{ m.tool_calls[0].function.arguments.city }}{% endfor %}"
    text = render([{**HI, "tool_calls": None}, *ROUND_TRIP], source, tools=[WEATHER])

    assert text.startswith('[{"type": "function", "function": {"name": "weather"')
    assert "<today>" in text
    assert text.endswith("]Oslo")


def test_a_template_without_tools_gets_everything_as_text():
    text = render([{"role": "system", "content": "Be brief."}, *ROUND_TRIP], tools=[WEATHER])

    assert text.startswith('[system]Be brief.\n\nYou can call these functions:\n{"name": "weather"')
    assert text.endswith(
        '[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>|'
        "[user]<tool_response>\nRain\n</tool_response>\n<tool_response>\nWind\n</tool_response>|"
    )


def test_tools_go_in_the_first_turn_when_the_template_has_no_system_role():
    source = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + PLAIN

    assert render([HI], source, tools=[WEATHER]).startswith("[user]You can call")
    with pytest.raises(InvalidRequest, match="No system"):
        render([{"role": "system", "content": "a"}], source)


def test_a_final_message_can_be_continued():
    messages = [HI, {"role": "assistant", "content": "Well, "}]

    assert render(messages, continue_final_message=True) == "[user]Hi|[assistant]Well, "
    assert messages[-1]["content"] == "Well, "


def test_keyword_arguments_reach_the_template_but_cannot_replace_the_messages():
    assert render([HI], "{{ enable_thinking }}", template_kwargs={"enable_thinking": False}) == "False"
    with pytest.raises(InvalidRequest, match="may not set 'messages'"):
        render([HI], template_kwargs={"messages": []})


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ("Hi", "must be a list"),
        (["Hi"], "'role'"),
        ([{"role": "user"}], "no 'content'"),
        ([{"role": "user", "content": 5}], "string or a list"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio.*only text"),
        ([{"role": "user", "content": [{"type": "text"}]}], "no string"),
        ([{"role": "assistant", "tool_calls": [{}]}], "needs a 'function'"),
    ],
)
def test_bad_messages_are_refused_with_the_cause(messages, cause):
    with pytest.raises(InvalidRequest, match=cause):
        render(messages)


@pytest.mark.parametrize("source", ["{{ messages.__class__.__name__ }}", "{{ messages.append(1) }}"])
def test_templates_run_in_a_sandbox(source):
    with pytest.raises(InvalidRequest, match="unsafe"):
        render([HI], source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_setting_is_a_template_or_a_file_however_saved(tmp_path, encoding):
    (path := tmp_path / "chat.jinja").write_bytes(f"é\r\n{PLAIN}".encode(encoding))

    assert template_source(PLAIN) == PLAIN
    assert render([HI], template_source(str(path))) == "é\n[user]Hi|"


def test_a_bad_setting_fails_the_start(tmp_path):
    with pytest.raises(StartFailed, match="nor an existing file"):
        template_source(str(tmp_path / "missing.jinja"))
    with pytest.raises(StartFailed, match="line 1"):
        render([HI], "{% for %}")


def test_a_call_that_the_model_wrote_badly_can_be_answered():
    call = {"function": {"name": "f", "arguments": "{'oops"}}
    source = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert "{'oops" in render([HI, {"role": "assistant", "tool_calls": [call]}], source)


def test_a_template_that_reads_only_parts_loses_no_text():
    source = "{% for m in messages %}[{{ m.role }}]"
    source += "{% for part in m.content %}{{ part.text }}{% endfor %}|{% endfor %}"

    assert render([{"role": "system", "content": "Be brief."}, HI], source) == "[system]Be brief.|[user]Hi|"


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system') }}", ""])
def test_a_system_message_opens_the_first_turn_when_the_template_has_no_such_role(on_system):
    source = f"{{% for m in messages %}}{{% if m.role == 'system' %}}{on_system}{{% else %}}"
    source += "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"

    assert render([{"role": "system", "content": "Be brief."}, HI], source) == "[user]Be brief.\n\nHi"
