"""Prompts and constraints as clients give them, before they become token ids and grammars."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ImagePart:
    """An image among the parts of a message's content."""

    url: str
    where: str  # its place in the client's request
    detail: str | None = None
    kind: str = "image"  # its type there
    newest: bool = True  # whether it is in the newest user message


@dataclass(frozen=True)
class ImageText:
    """How a model's chat template writes an image."""

    marker: str  # the token that the processor expands
    written: str  # the marker, with whatever the template puts around it


@dataclass(frozen=True)
class Chat:
    """Messages in OpenAI's form, to go through the model's chat template."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    image_text: ImageText | None = None  # with it, the slots for images in the messages are filled
    ignored: Sequence[str] = ()  # the kinds of part that the model is not given, to name in the reply


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class JsonSchema:
    schema: Mapping[str, Any] | bool | str  # a string holds the schema as JSON
    whitespace: str | None = None  # a regex for what follows each comma and colon


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Choice:
    options: Sequence[str]


@dataclass(frozen=True)
class Ebnf:
    text: str  # in Lark or GBNF


@dataclass(frozen=True)
class Tagged:
    """Free text, in which a trigger must go on as one of the structures."""

    structures: Sequence[dict[str, Any]]  # each with `begin`, `schema` and `end`
    triggers: Sequence[str]


Constraint = JsonSchema | Regex | Choice | Ebnf | Tagged
