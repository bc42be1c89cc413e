"""Random conversations that grow and are edited, and the check that the token cache changes no id."""

import json
import random

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat
from serve_app.core.request import Request
from serve_app.gateway.frontend.prompts import render
from serve_app.gateway.frontend.token_cache import TokenCache
from serve_app.policy.prefixes import prefix_keys
from tests.support.families import tool

FILLERS = (
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "a",
    "The river ",
    "<",
    "|",
    ">",
    "'s",
    "42",
    "鱻",
    "\u0338",
    "e\u0301",
    "Ａ",
)


def random_text(draw, spellings, most=8):
    kinds = [FILLERS, FILLERS, spellings or FILLERS]
    return "".join(draw.choice(draw.choice(kinds)) for _ in range(draw.randint(1, most)))


def growing_chats(draw, spellings, turns):
    """The model may write control tokens. A client spells them in the last turns, which marks the text."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    for turn in range(turns):
        spelt = spellings if turn >= turns - 2 else ()
        reply = {"role": "assistant", "content": random_text(draw, spellings)}
        reply["reasoning_content"] = random_text(draw, ())
        answer = {"role": "user", "content": random_text(draw, spelt)}
        if draw.random() < 0.5:
            function = {"name": "look", "arguments": json.dumps({"at": random_text(draw, ())})}
            reply["tool_calls"] = [{"id": f"call{turn:05}", "type": "function", "function": function}]
            answer |= {"role": "tool", "tool_call_id": f"call{turn:05}"}
        if draw.random() < 0.2:
            at = draw.randrange(len(messages))
            messages[at] = {**messages[at], "content": random_text(draw, spelt)}
        messages += reply, answer
        yield Chat(list(messages), [tool("look")], {"date_string": f"{turn // 3 + 1} May"})


def check_text(cache, tokenizer, text):
    ids, hashes = cache.encode(text, tokenizer, 10**6, "key", None)
    assert ids == tokenizer.encode_within(text, special=False, limit=10**6), text
    plain, known = (
        Request(model="", prompt_ids=ids, block_hashes=each, max_tokens=1) for each in ((), hashes)
    )
    assert prefix_keys(known) == prefix_keys(plain)
    assert len(hashes) == len(prefix_keys(plain))


def check_conversations(model, spellings, conversations, turns=6):
    """Gives the share of the text that was tokenized."""
    draw, chars, cache = random.Random(24), 0, TokenCache(lambda: 2**24, least_chars=1)
    for _ in range(conversations):
        for chat in growing_chats(draw, spellings, turns):
            try:
                text = render(chat, model)
            except InvalidRequest:  # some templates refuse a reply that spells their own tokens
                continue
            check_text(cache, model.text.tokenizer, text)
            chars += len(text)
    return cache.tokenized_chars / chars
