"""The steps that every API format takes between reading a request and writing its reply."""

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
from serve_app.gateway.frontend.keys import check_access
from serve_app.gateway.frontend.names import Named
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Delta, Task


def served_model(service: Service, hint: object, key_name: str) -> Named | None:
    """What `hint` names. Older API formats' clients send any name, which on a server of one model means it.

    Where there is a choice, such a name is more likely one of those, mistyped or removed.
    """
    names = service.names
    if names.strict and not isinstance(hint, str | None):
        raise InvalidRequest("'model' must be a string.", "model")
    if isinstance(hint, str) and hint and (names.strict or names.find(hint) or names.may_be_mistyped(hint)):
        return require_model(service, hint, key_name)
    return None


def served_name(service: Service, hint: object, key_name: str) -> str | None:
    return named.name if (named := served_model(service, hint, key_name)) else None


def require_model(service: Service, name: str, key_name: str) -> Named:
    check_access(service.live(), key_name, service.names.find(name))
    return service.names.require(name)


def model_for(
    service: Service, request: Request, name: str | None, task: str | None = "generate"
) -> ServedModel:
    """The model that a request names, or the default one, which its record then names too."""
    served = service.served(name or None, request.state.key_name, task)
    request.state.model = served.settings.name
    return served


@contextmanager
def fields_named(names: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal name the field as the client did. `names` maps ours to the client's."""
    try:
        yield
    except InvalidRequest as error:
        for ours, theirs in names.items():
            error.args = (re.sub(rf"(?<='){ours}(?=')|\b{ours}(?= \()", theirs, str(error)),)
        error.param = names.get(error.param or "", error.param)
        raise


async def prepare(service: Service, request: Request, task: Task, *, runs_now: bool = True) -> Generation:
    model = model_for(service, request, task.model)
    if runs_now:  # a flood is refused before its prompts are tokenized
        service.backend.check_queue(model.settings.name, task.key_name)
    async with WhileConnected(request.receive):  # images and grammars can take seconds
        run = await service.prepare(task)
    name_unread(request, run.task.prompts[0])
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
