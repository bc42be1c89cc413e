"""The steps that every API format takes between its decode and its encode."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Chat, Prompt
from serve_app.gateway.api.http.body import name_ignored
from serve_app.gateway.api.http.connection import WhileConnected
from serve_app.gateway.frontend.decoding import INLINE_LOGPROBS
from serve_app.gateway.frontend.generation import Generation
from serve_app.gateway.frontend.names import Named
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta, Task


def served_model(service: Service, hint: object) -> Named | None:
    """What `hint` names. Older API formats' clients send any name, which on a server of one model means it.

    Where there is a choice, such a name is more likely one of those, mistyped or removed.
    """
    if service.names.strict and not isinstance(hint, str | None):
        raise InvalidRequest("'model' must be a string.", "model")
    if not isinstance(hint, str) or not hint:
        return None
    names = service.names
    if (named := names.find(hint)) is None and (names.strict or names.may_be_mistyped(hint)):
        return names.require(hint)
    return named


def served_name(service: Service, hint: object) -> str | None:
    return named.name if (named := served_model(service, hint)) else None


@contextmanager
def fields_named(names: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal name the field as the client did. `names` is by the frontend's name."""
    try:
        yield
    except InvalidRequest as error:
        for ours, theirs in names.items():
            error.args = (re.sub(rf"(?<='){ours}(?=')|\b{ours}(?= \()", theirs, str(error)),)
        error.param = names.get(error.param or "", error.param)
        raise


async def prepare(service: Service, request: Request, task: Task, *, runs_now: bool = True) -> Generation:
    request.state.model = service.model(task.model).name
    if runs_now:  # a flood is refused before its prompts are tokenized
        service.backend.check_queue(service.served(task.model, task.key_name).settings.name, task.key_name)
    async with WhileConnected(request.receive):  # images and grammars can take seconds
        run = await service.prepare(task)
    name_unread(request, chat := run.task.prompts[0])
    if isinstance(chat, Chat) and "documents" in chat.template_kwargs:
        sources = (template.source for template in run.served.family.templates.values())
        name_ignored(request, () if any("documents" in each for each in sources) else ["documents"])
    return run


def name_unread(request: Request, prompt: Prompt) -> None:
    """Have the reply name the kinds of part in a chat that the model is not given."""
    if isinstance(prompt, Chat):
        name_ignored(request, prompt.ignored)


async def collect(request: Request, run: Generation) -> list[Delta]:
    async with WhileConnected(request.receive):
        return await run.collect()


def json_reply(content: object) -> Response:
    return Response(encode(content), media_type="application/json")


async def built_reply(build: Callable[[], object], choices: Sequence[Delta]) -> Response:
    """Log-probabilities can make a reply of millions of objects, which is built off the event loop."""
    tables = (table for choice in choices for table in (choice.logprobs, choice.prompt_logprobs) if table)
    entries = sum(len(table) * (1 + len(table[-1].top)) for table in tables)
    return json_reply(build() if entries <= INLINE_LOGPROBS else await asyncio.to_thread(build))
