"""Text to token ids and back, for clients that count or cut their own prompts. It needs no replica."""

from dataclasses import replace

from serve_app.config.live import Limits
from serve_app.core.errors import ContextExceeded, InvalidRequest
from serve_app.core.prompt import Chat, Prompt
from serve_app.gateway.frontend.checks import check_token_ids
from serve_app.gateway.frontend.keys import cache_salt
from serve_app.gateway.frontend.plan import callable_functions
from serve_app.gateway.frontend.prompts import chat_text, encode_prompt, off_loop_if_large
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.frontend.task import Task
from serve_app.gateway.text.tokenizer.tokenizer import check_unicode


async def tokenize(
    given: str | Chat, model: ServedModel, limits: Limits, *, special: bool, names: bool
) -> tuple[list[int], list[str] | None]:
    """The ids, and with `names` each token as the vocabulary spells it."""
    tokenizer, limit = model.text.tokenizer, _limit(model, limits)
    param = "messages" if isinstance(given, Chat) else "prompt"

    def work() -> tuple[list[int], list[str] | None]:
        check_unicode(text := chat_text(given, model)[0] if isinstance(given, Chat) else given, param)
        ids = tokenizer.encode_within(text, special=special, limit=limit)
        if ids is None or len(ids) > limit:
            raise _too_many(param, limit)
        return ids, [tokenizer.backend.id_to_token(each) or "" for each in ids] if names else None

    return await off_loop_if_large(work, given)


async def detokenize(ids: list[int], model: ServedModel, limits: Limits) -> str:
    if len(ids) > (limit := _limit(model, limits)):
        raise _too_many("tokens", limit)

    def work() -> str:
        check_token_ids(ids, max(model.text.vocab_size, model.text.tokenizer.size), "tokens")
        return model.text.tokenizer.decode(ids)

    return await off_loop_if_large(work, ids)


def _limit(model: ServedModel, limits: Limits) -> int:
    return max(limits.tokenize_tokens, model.context_tokens)


def _too_many(param: str, limit: int) -> InvalidRequest:
    return InvalidRequest(
        f"'{param}' has more than {limit} tokens (limits.tokenize_tokens). Send it in parts.", param
    )


async def count_tokens(service: Service, task: Task) -> tuple[int, Prompt]:
    """The count, and the prompt as the model would get it.

    It goes on beyond the context, because a client counts in order to know how much to cut.
    """
    limit = service.live().limits.counted_tokens
    model = replace(service.served(task.model, task.key_name), context_tokens=limit + 1)
    salt = cache_salt(service.live(), task.key_name, task.cache_salt)
    checked = await service.checked(task, model, salt)
    if isinstance(chat := checked.prompts[0], Chat):
        callable_functions(chat, checked, model)  # a count refuses the `tool_choice` that a reply would
    try:
        encoded = await off_loop_if_large(
            lambda: encode_prompt(chat, checked, model, service.token_cache, salt), chat
        )
    except ContextExceeded:
        raise InvalidRequest(
            f"The prompt has more than the {limit} tokens that are counted. "
            "Send less, or raise limits.counted_tokens.",
            "messages",
        ) from None
    return len(encoded.ids), chat
