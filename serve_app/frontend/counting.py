"""Counting a prompt's tokens, which needs no replica."""

from dataclasses import replace

from serve_app.core.errors import ContextExceeded, InvalidRequest
from serve_app.core.prompt import Prompt
from serve_app.frontend.plan import with_switches
from serve_app.frontend.prompts import encode_prompt, off_loop_if_large
from serve_app.frontend.service import Service
from serve_app.frontend.task import Task
from serve_app.frontend.tenants import cache_salt


async def count_tokens(service: Service, task: Task) -> tuple[int, Prompt]:
    """The count, and the prompt as the model would get it.

    It goes on beyond the context, because a client counts in order to know how much to cut.
    """
    limit, task = service.live().limits.counted_tokens, with_switches(task)
    model = replace(service.served(task.model, task.key_name), context_tokens=limit + 1)
    task = await service.with_pictures(task, model, cache_salt(service.live(), task.key_name, None))
    try:
        encoded = await off_loop_if_large(lambda: encode_prompt(task.prompts[0], task, model), task.prompts)
    except ContextExceeded:
        raise InvalidRequest(
            f"The prompt has more than the {limit} tokens that are counted. "
            "Send less, or raise limits.counted_tokens.",
            "messages",
        ) from None
    return len(encoded.ids), task.prompts[0]
