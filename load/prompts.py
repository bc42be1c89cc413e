"""Made-up requests of a given size that share no prefix."""

import random
from enum import StrEnum
from typing import Any

# These ids are ordinary tokens in byte-level vocabularies, the simulated one included.
_TOKEN_IDS = range(33, 127)
_WORDS = ("the", "of", "and", "to", "in", "is", "for", "on", "with", "as", "at", "by", "we", "it", "or", "be")
# Each is one token in real vocabularies, and together they have about 4 characters a token, as code has.
_PROSE = [f" {word}" for word in (*_WORDS, "file", "test", "value", "line", "name", "error", "that", "from")]


class Form(StrEnum):
    IDS = "ids"  # exact in size with any tokenizer
    TEXT = "text"  # a short word for each token
    CHAT = "chat"  # the same text as one user message


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


def prose(chance: random.Random, count: int) -> str:
    """So many words, each behind a space."""
    return "".join(chance.choices(_PROSE, k=max(count, 0)))


def characters(chance: random.Random, count: int) -> str:
    return words(chance, count // 3 + 1)[:count]


def token_ids(chance: random.Random, count: int) -> list[int]:
    return chance.choices(_TOKEN_IDS, k=count)


def completion(model: str, prompt: str | list[int], max_tokens: int) -> dict[str, Any]:
    """A greedy request that runs to `max_tokens`."""
    return {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


def request(
    model: str, form: Form, chance: random.Random, prompt_tokens: int, max_tokens: int
) -> dict[str, Any]:
    make = token_ids if form is Form.IDS else words
    body = completion(model, make(chance, max(prompt_tokens, 1)), max(max_tokens, 1))
    if form is Form.CHAT:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return body
