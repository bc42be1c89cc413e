"""Documents, files, and conversations that began on another server or model, in the three chat APIs."""

from base64 import b64encode

import pytest
import pytest_asyncio

from serve_app.config.jobs import JobSettings
from serve_app.gateway.jobs.stored import open_store
from tests.support.agents import WEATHER, agents_api, prompt_of
from tests.support.api import open_api, script

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
NOTE = "which you cannot read"
PDF = b64encode(b"%PDF-1.7 plain").decode()
PNG = "data:image/png;base64,AAAA"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api():
    async with open_api() as client:
        client.requests = script(client, "Yes.")
        yield client


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def assistant(*content):
    return user(*content) | {"role": "assistant"}


def post(api, path, turns, **fields):
    body = {"input": turns} if path.startswith(RESPONSES) else {"messages": turns}
    limit = {"max_tokens": 9} if path == MESSAGES else {}
    return api.post(path, json={"model": "sim", **body, **limit, **fields})


async def read(api, path, turns, **fields):
    """The model's prompt, and the names that the reply says were ignored."""
    reply = await post(api, path, turns, **fields)
    assert reply.status_code == 200, reply.text
    return prompt_of(api.requests[-1]), reply.headers.get("x-forebay-ignored")


def document(source, **fields):
    return {"type": "document", "source": source, **fields}


def file_in(path, data):
    if path == MESSAGES:
        header, _, payload = data.removeprefix("data:").partition(";base64,")
        return document({"type": "base64", "media_type": header, "data": payload}, title="n.txt")
    fields = {"filename": "n.txt", "file_data": data}
    return {"type": "file", "file": fields} if path == CHAT else {"type": "input_file", **fields}


def in_order(prompt, *texts):
    for text in texts:
        _, found, prompt = prompt.partition(text)
        assert found, text


async def test_the_model_reads_every_field_of_a_document(api):
    text = {"type": "text", "text": "Heat is extra."}
    blocks = [
        document({"type": "text", "data": "Rent is 900."}, title="Lease", context="Out of date"),
        document({"type": "content", "content": [text]}, citations={"enabled": True}),
        document({"type": "content", "content": "No pets."}),
        {"type": "search_result", "title": "Rules", "source": "wiki/7", "content": [text]},
    ]
    call = {"type": "tool_use", "id": "c", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": blocks}
    for turns in ([user(*blocks)], [user("a"), assistant(call), user(result)]):
        prompt, ignored = await read(api, MESSAGES, turns)
        in_order(
            prompt, "Lease", "Out of date", "Rent is 900.", "Heat", "No pets.", "Rules", "wiki/7", "Heat"
        )
        assert ignored == "messages.citations"


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_a_text_file_is_read_however_it_is_wrapped(api, path):
    def encoded(charset):
        return b64encode("Zoë, 9".encode(charset)).decode()

    forms = [
        f"data:text/plain;base64,{encoded('utf-8')}",
        f"data:application/octet-stream;base64,{encoded('utf-8-sig')}",
        f"data:text/csv;charset=UTF-16;base64,{encoded('utf-16')}",
        *([encoded("utf-8"), "data:,Zo%C3%AB%2C%209"] if path != MESSAGES else []),
    ]
    for data in forms:
        prompt, ignored = await read(api, path, [user(file_in(path, data))])
        assert "n.txt\nZoë, 9<|end|>" in prompt and ignored is None


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": PNG}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (CHAT, {"type": "file", "file": {"file_id": "file-1"}}),
        (CHAT, file_in(CHAT, PDF)),
        (RESPONSES, {"type": "input_image", "image_url": PNG}),
        (RESPONSES, {"type": "input_image", "file_id": "file-1"}),
        (RESPONSES, {"type": "input_file", "file_url": "https://files.invalid/a.pdf"}),
        (RESPONSES, file_in(RESPONSES, "data:text/plain;base64,/w==")),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        (MESSAGES, file_in(MESSAGES, f"data:application/pdf;base64,{PDF}")),
        (MESSAGES, {"type": "container_upload", "file_id": "file_1"}),
    ],
)
async def test_what_cannot_be_read_is_refused_when_new_and_noted_when_old(api, path, part):
    field = "input" if path == RESPONSES else "messages"
    refusal = await post(api, path, [user("a"), assistant("b"), user(part)])
    assert refusal.status_code == 400 and f"'{field}[2].content[0]'" in refusal.text

    counting = {CHAT: "/tokenize", RESPONSES: f"{path}/input_tokens", MESSAGES: f"{path}/count_tokens"}[path]
    for turns in ([user(part), assistant("b"), user("Go on")], [user(part), user("Go on")]):
        prompt, ignored = await read(api, path, turns)
        in_order(prompt, NOTE, "Go on")
        counted = await post(api, counting, turns)
        assert ignored == counted.headers["x-forebay-ignored"] == f"{field}.{part['type']}"


async def test_an_agent_goes_on_after_a_tool_gave_an_image(api):
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [image]}
    prompt, ignored = await read(api, MESSAGES, [user("a"), assistant(call), user(result)])
    in_order(prompt, "<tool_response>", NOTE)
    assert ignored == "messages.image"


_SHELL = [{"stdout": "GOT", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
OPENAI_TOOLS = {
    "web_search": [{"action": {"type": "search", "query": "ASKED"}, "results": [{"snippet": "GOT"}]}],
    "file_search": [{"queries": ["ASKED"], "results": [{"text": "GOT"}]}],
    "code_interpreter": [{"code": "ASKED", "outputs": [{"type": "logs", "logs": "GOT"}]}],
    "image_generation": [{"revised_prompt": "ASKED", "result": "AAAA", "error": {"message": "GOT"}}],
    "mcp": [{"server_label": "mcp", "name": "dice", "arguments": '{"n": "ASKED"}', "output": "GOT"}],
    "tool_search": [{"arguments": {"query": "ASKED"}}, {"tools": [{"type": "function", "name": "GOT"}]}],
    "shell": [{"call_id": "c", "action": {"commands": ["ASKED"]}}, {"call_id": "c", "output": _SHELL}],
    "local_shell": [{"call_id": "c", "action": {"command": ["ASKED"]}}, {"id": "c", "output": "GOT"}],
    "apply_patch": [{"call_id": "c", "operation": {"path": "ASKED"}}, {"call_id": "c", "output": "GOT"}],
}


def items_of(tool):
    output = "tool_search_output" if tool == "tool_search" else f"{tool}_call_output"
    return [
        {"type": kind, **each}
        for kind, each in zip((f"{tool}_call", output), OPENAI_TOOLS[tool], strict=False)
    ]


@pytest.mark.parametrize("tool", OPENAI_TOOLS)
async def test_the_calls_of_openais_own_tools_reach_the_model_as_calls_and_results(api, tool):
    prompt, _ = await read(api, RESPONSES, [user("First"), *items_of(tool)])
    in_order(prompt, "First", f'<tool_call>\n{{"name": "{tool}', "ASKED", "<tool_response>", "GOT")
    assert "AAAA" not in prompt
    assert ("You can call" in prompt) == (tool == "tool_search")


async def test_a_stored_conversation_keeps_them_and_its_files(tmp_path):
    file = user(file_in(RESPONSES, "data:,Lease"))
    async with agents_api(await open_store(JobSettings(path=str(tmp_path / "jobs.db")))) as api:
        api.requests = script(api, "Yes.")
        first = await post(
            api, RESPONSES, [file, *(item for tool in OPENAI_TOOLS for item in items_of(tool))]
        )
        before = prompt_of(api.requests[-1])
        prompt, _ = await read(api, RESPONSES, "Go on", previous_response_id=first.json()["id"])
    assert prompt.startswith(before) and "Lease" in prompt


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("web_search", [{"type": "web_search_result", "title": "GOT", "encrypted_content": "AAAA"}]),
        ("web_search", {"type": "web_search_tool_result_error", "error_code": "GOT"}),
        ("web_fetch", {"type": "web_fetch_result", "content": document({"type": "text", "data": "GOT"})}),
        ("code_execution", {"type": "code_execution_result", "stdout": "GOT", "content": []}),
        (
            "tool_search",
            {"type": "found", "tool_references": [{"type": "tool_reference", "tool_name": "GOT"}]},
        ),
        ("mcp", "GOT"),
    ],
)
async def test_the_calls_of_anthropics_own_tools_do_too(api, kind, content):
    call = {"type": "server_tool_use", "id": "s", "name": kind, "input": {"query": "ASKED"}}
    result = {"type": f"{kind}_tool_result", "tool_use_id": "s", "content": content}
    turn = assistant(call, result, {"type": "text", "text": "So."})
    prompt, ignored = await read(api, MESSAGES, [user("a"), turn, user("Go on")])
    in_order(
        prompt,
        f'<tool_call>\n{{"name": "{kind}',
        "ASKED",
        "<tool_response>",
        "GOT",
        "assistant:\nSo.",
        "Go on",
    )
    assert "AAAA" not in prompt and (NOTE in prompt) == (ignored is not None) == ("AAAA" in str(content))


async def test_a_compacted_conversation_goes_on(api):
    sealed = {"type": "compaction", "encrypted_content": "AAAA"}
    for path, turn, field in ((RESPONSES, sealed, "input"), (MESSAGES, assistant(sealed), "messages")):
        prompt, ignored = await read(api, path, [turn, user("Go on")])
        in_order(prompt, NOTE, "Go on")
        assert ignored == f"{field}.compaction" and "AAAA" not in prompt

    weather = {"name": "weather", "input_schema": WEATHER, "input_examples": [{"city": "Lima"}]}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": weather}}
    summary = sealed | {"content": "We chose Oslo.", "tool_changes": [added]}
    prompt, ignored = await read(api, MESSAGES, [assistant(summary), user("Go on")])
    in_order(prompt, "weather", "Lima", "We chose Oslo.", "Go on")
    assert ignored is None


async def test_a_system_turn_is_cleared_when_it_says(api):
    reminder = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    assert "Be brief." in (await read(api, MESSAGES, [user("a"), reminder]))[0]
    assert "Be brief." not in (await read(api, MESSAGES, [user("a"), reminder, assistant("b"), user("c")]))[0]


async def test_an_output_with_no_call_is_read_as_text(api):
    output = {"type": "function_call_output", "name": "create_thread", "output": "Sort the list"}
    in_order((await read(api, RESPONSES, [output]))[0], "user:", "create_thread", "Sort the list")


async def test_a_custom_tools_call_in_a_chat_reaches_the_model(api):
    call = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "ASKED"}}
    turns = [user("a"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "GOT"}]
    in_order((await read(api, CHAT, turns))[0], "patch", "ASKED", "GOT")


@pytest.mark.parametrize("kind", ["image_generation", "web_search_preview"])
async def test_a_hosted_tool_is_ignored_unless_it_is_forced(api, kind):
    tools = [{"type": kind}]
    assert (await read(api, RESPONSES, "Hi", tools=tools))[1] == f"tools.{kind}"
    assert (await post(api, RESPONSES, "Hi", tools=tools, tool_choice=tools[0])).status_code == 400


async def test_a_responses_metadata_has_openais_bounds(api):
    most = {f"{at:064}": "v" * 512 for at in range(16)}
    assert (await post(api, RESPONSES, "Hi", metadata=most)).json()["metadata"] == most
    for metadata in (most | {"more": ""}, {"k" * 65: ""}, {"k": "v" * 513}):
        refusal = await post(api, RESPONSES, "Hi", metadata=metadata)
        assert refusal.status_code == 400 and "'metadata" in refusal.text


async def test_documents_that_the_template_has_no_place_for_are_named_as_ignored(api):
    assert (await read(api, CHAT, [user("Hi")], documents=[{"text": "Rent is 900."}]))[1] == "documents"


async def test_a_speakers_name_and_a_spoken_reply_are_named_as_ignored(api):
    turns = [user("Hi") | {"name": "ann"}, {"role": "assistant", "audio": {"id": "audio_1"}}, user("Go on")]
    assert (await read(api, CHAT, turns))[1] == "messages.name, messages.audio"


async def test_a_name_that_the_template_shows_is_not_named_as_ignored():
    template = "{% for m in messages %}{{ m.name if m.role == 'user' }}: {{ m.content }}{% endfor %}"
    async with open_api({"chat_template": template}) as api:
        api.requests = script(api, "Yes.")
        assert await read(api, CHAT, [user("Hi") | {"name": "ann"}]) == ("ann: Hi", None)
        turns = [user("Hi"), assistant("Yes?") | {"name": "bot"}, user("Go on")]
        assert (await read(api, CHAT, turns))[1] == "messages.name"


RENT = {"type": "text", "media_type": "text/plain", "data": "Rent is 900."}
HELLO = {"type": "input_file", "filename": "n.txt", "file_data": "data:text/plain;base64,aGVsbG8="}
SEARCH = {"type": "tool_search_call", "call_id": "s1", "arguments": {"query": "mail"}}
FOUND = {"type": "tool_search_output", "call_id": "s1", "tools": []}
WEB_SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
WEB_RESULT = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
COMPACTION = {"type": "compaction", "encrypted_content": "AAAA"}
LONE_OUTPUT = {"type": "function_call_output", "name": "create_thread", "output": "Sort the list"}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
LATER = [assistant("b"), user("Go on")]


@pytest.mark.parametrize(
    ("path", "turns", "texts", "ignored"),
    [
        (MESSAGES, [user(document(RENT, context="Out of date"))], ["Out of date", "Rent is 900."], None),
        (
            MESSAGES,
            [user(document({"type": "content", "content": [{"type": "text", "text": "x7"}]}))],
            ["x7"],
            None,
        ),
        (RESPONSES, [user(HELLO)], ["n.txt", "hello"], None),
        (RESPONSES, [user("a"), SEARCH, FOUND], ["tool_search", "mail", "<tool_response>", "none"], None),
        (
            MESSAGES,
            [user("a"), assistant(WEB_SEARCH, WEB_RESULT), user("b")],
            ["web_search", "<tool_response>"],
            None,
        ),
        (RESPONSES, [COMPACTION, user("Go on")], [NOTE, "Go on"], "input.compaction"),
        (RESPONSES, [user({"type": "input_image", "image_url": PNG}), *LATER], [NOTE], "input.input_image"),
        (MESSAGES, [user(IMAGE_BLOCK), *LATER], [NOTE], "messages.image"),
        (RESPONSES, [LONE_OUTPUT], ["create_thread", "Sort the list"], None),
    ],
)
async def test_the_barest_form_of_each_reaches_the_model(api, path, turns, texts, ignored):
    prompt, named = await read(api, path, turns)
    in_order(prompt, *texts)
    assert named == ignored


@pytest.mark.parametrize(
    "path", [MESSAGES, f"{MESSAGES}/count_tokens", RESPONSES, f"{RESPONSES}/input_tokens"]
)
async def test_a_forced_call_of_a_missing_tool_is_refused_when_counted_too(api, path):
    named, any_tool = ("tool", {"type": "any"}) if path.startswith(MESSAGES) else ("function", "required")
    for choice, words in (({"type": named, "name": "gone"}, "names 'gone'"), (any_tool, "lists none")):
        reply = await post(api, path, [user("Hi")], tool_choice=choice)
        assert reply.status_code == 400 and words in reply.text
