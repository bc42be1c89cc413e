"""Random chats that spell control tokens wherever a client can, and the check that these stay text."""

import json

from serve_app.core.prompt import Chat
from serve_app.gateway.frontend.prompts import encode_prompt
from serve_app.gateway.frontend.task import Task

_KEYS = ("type", "description", "enum")
_FILLERS = ("", " ", "\n", "a", "word ", "<", "|", ">", "[", "]", '"', "\\", "9", "鱻", "    ", "<b>")


def prompt_ids(chat, model):
    return encode_prompt(chat, Task(prompts=[chat], max_tokens=1), model).ids


def random_chat(draw, spellings):
    """`draw` is a `random.Random`. With no spellings the chat only comes close to one."""

    def text():
        pieces = [
            draw.choice(draw.choice([_FILLERS, spellings or _FILLERS])) for _ in range(draw.randint(1, 4))
        ]
        return "w" * draw.randint(0, 1) + "".join(pieces) + "w" * draw.randint(0, 1)

    def content():
        whole = f"w{text()}"
        cut = draw.randint(1, len(whole))
        return draw.choice([whole, [{"type": "text", "text": each} for each in (whole[:cut], whole[cut:])]])

    function = {"name": "look", "arguments": json.dumps({"at": "it"})}
    messages = [
        *[{"role": "system", "content": content()}] * draw.randint(0, 1),
        {"role": "user", "content": content(), "name": text()},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call00001", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "call00001", "content": content(), "name": text()},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": content()},
    ]
    # Qwen3-Coder's template writes a schema's other keys between angle brackets.
    bare = draw.choice([each[1:-1] for each in spellings if each[0] + each[-1] == "<>"] or ["note"])
    at = {"type": "string", "description": text(), "enum": [text()], bare: text()}
    parameters = {"type": "object", "properties": {"at": at, f"w{text()}": at}, "required": ["at"]}
    tool = {"type": "function", "function": {"name": "look", "description": text(), "parameters": parameters}}
    return Chat(messages, [tool], {"documents": [{"title": text(), "text": text()}]})


def check_chat(chat, model, spellings):
    """Gives the prompt's ids, which must hold just the control tokens of a harmless chat like it."""
    tokenizer, template = model.text.tokenizer, model.family.templates["default"]
    control_ids = {tokenizer.backend.token_to_id(each) for each in spellings}
    spoilt = {ord(each[0]): "_" for each in spellings}

    def harmless(value):
        if isinstance(value, dict):
            at = "enum" in value
            return {
                f"{key}_" if at and key not in _KEYS else harmless(key): harmless(value[key]) for key in value
            }
        return list(map(harmless, value)) if isinstance(value, list) else value.translate(spoilt)

    like = Chat(harmless(chat.messages), harmless(chat.tools), harmless(chat.template_kwargs))
    expected = tokenizer.backend.encode(
        template.render(like, model.family.tool_format), add_special_tokens=False
    )
    ids = prompt_ids(chat, model)
    found, allowed = ([each for each in listed if each in control_ids] for listed in (ids, expected.ids))
    assert found == allowed, tokenizer.decode(ids)
    return ids
