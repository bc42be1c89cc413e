"""Prompts as token ids that fit the context."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from serve_app.config.live import Limits
from serve_app.core.errors import ContextExceeded, GenerationFailed, InvalidRequest
from serve_app.core.prompt import Chat, Prompt
from serve_app.core.request import Image
from serve_app.gateway.frontend.checks import check_reply_size, check_token_ids
from serve_app.gateway.frontend.images.pictures import IllustratedChat
from serve_app.gateway.frontend.images.placing import Placed, locate, place
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.task import NO_LIMIT, CheckedTask
from serve_app.gateway.frontend.token_cache import LEAST_CHARS, TokenCache
from serve_app.gateway.text.threads import off_loop
from serve_app.gateway.text.tokenizer.tokenizer import check_unicode

T = TypeVar("T")

# About a millisecond of tokenizing. Below that, a thread costs more than it spares the loop.
_INLINE_CHARS = 2000


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: list[int]
    text: str | None  # None if the client sent ids
    max_tokens: int
    images: tuple[Image, ...] = ()
    truncated: bool = False  # whether it lost tokens that the client did not ask to cut
    block_hashes: tuple[int, ...] = ()  # if the token cache had them


async def off_loop_if_large(work: Callable[[], T], material: Any) -> T:
    return work() if _is_small(material) else await off_loop(work)


def encode_prompts(
    task: CheckedTask, model: ServedModel, limits: Limits, cache: TokenCache, salt: str | None
) -> list[EncodedPrompt]:
    if task.prompt_ids:
        prompts = _as_encoded_before(task, model)
    else:
        prompts = [encode_prompt(prompt, task, model, cache, salt) for prompt in task.prompts]
    check_reply_size(
        task, sum(len(each.ids) for each in prompts), sum(each.max_tokens for each in prompts), limits
    )
    return prompts


def _as_encoded_before(task: CheckedTask, model: ServedModel) -> list[EncodedPrompt]:
    # The context may have shrunk since the earlier run. The reply then ends for its length.
    delivered, prompts = max(map(len, task.delivered_ids), default=0), []
    for ids in task.prompt_ids:
        left = max(delivered, model.context_tokens - len(ids))
        max_tokens = left if task.max_tokens is None else max(delivered, min(task.max_tokens, left))
        prompts.append(EncodedPrompt(ids, model.text.tokenizer.decode(ids), max_tokens))
    if isinstance(chat := task.prompts[0], IllustratedChat):
        placed = place(chat, partial(render, model=model))
        if [picture.digest for picture, _ in placed.pictures] != list(task.image_digests):
            raise GenerationFailed(
                "An image changed at its address while this job was under way. Retry the job."
            )
        return [replace(prompts[0], images=locate(placed, prompts[0].ids, model))]
    return prompts


def encode_prompt(
    prompt: Prompt,
    task: CheckedTask,
    model: ServedModel,
    cache: TokenCache | None = None,
    salt: str | None = None,
) -> EncodedPrompt:
    context, tokenizer = model.context_tokens, model.text.tokenizer
    param = "messages" if isinstance(prompt, Chat) else "prompt"
    reply_tokens = 1 if task.max_tokens is None else task.max_tokens
    if reply_tokens == 0 and task.sampling.prompt_logprobs is not None:
        reply_tokens = 1  # an engine scores a prompt only on the way to a token
    keep = NO_LIMIT if task.truncate_prompt else task.keep_prompt_tokens
    if task.fit_max_tokens and (keep != NO_LIMIT or reply_tokens >= context):
        reply_tokens = min(reply_tokens, 1)
    prompt_limit = context - reply_tokens
    if keep is not None:
        keep = prompt_limit if keep == NO_LIMIT else min(keep, context)

    given, placed = chat_text(prompt, model) if isinstance(prompt, Chat) else (prompt, None)
    special = task.add_special_tokens and not isinstance(prompt, Chat)
    text = tokenizer.controls.unescape(given) if isinstance(given, str) else None
    truncated, hashes, vocab_size = False, tuple[int, ...](), model.text.vocab_size
    if placed:
        _check_images_fit(placed, context)
    if keep is not None and keep > 0 and not placed:
        cut = partial(_cut, given, model=model, special=special, start=task.keep_prompt_start, param=param)
        if len(ids := cut(keep)) == keep and task.truncate_prompt:
            truncated = len(cut(keep + 1)) > keep
        elif len(ids) == keep:
            text = tokenizer.decode(ids)  # an echo shows what the model read
    elif not isinstance(given, str):
        ids = given
    else:
        _check_text(given, model, param)
        if cache and isinstance(prompt, Chat) and len(given) >= LEAST_CHARS:
            found, hashes = cache.encode(given, tokenizer, context, task.key_name, salt)
        else:
            found = tokenizer.encode_within(given, special=special, limit=context)
        if found is None:
            raise _far_too_long(given, context, param)
        ids = found
    if placed and keep is not None and 0 < keep < len(ids):
        detail = (
            f"A prompt with images is never cut, and this one has {len(ids)} tokens. Shorten it to {keep}."
        )
        raise context_exceeded(context, detail, "messages")
    if len(ids) > prompt_limit:
        raise _too_long(len(ids), task.max_tokens if reply_tokens > 1 else None, context, param)
    # Looking at every id would cost a long prompt as much as all the rest.
    if not ids or not isinstance(given, str) or (tokenizer.size > vocab_size and max(ids) >= vocab_size):
        check_prompt_ids(ids, model, param)

    max_tokens = context - len(ids) if task.max_tokens is None else min(task.max_tokens, context - len(ids))
    if task.sampling.min_tokens > max_tokens:
        raise InvalidRequest(
            f"min_tokens ({task.sampling.min_tokens}) is above the {max_tokens} tokens left for the reply.",
            "min_tokens",
        )
    return EncodedPrompt(
        ids, text, max_tokens, locate(placed, ids, model) if placed else (), truncated, hashes
    )


def _check_images_fit(placed: Placed, context: int) -> None:
    if (features := sum(count for _, count in placed.pictures)) > context:
        detail = f"The images alone take at least {features} tokens. Send fewer or smaller ones."
        raise context_exceeded(context, detail, "messages")


def _check_text(text: str, model: ServedModel, param: str) -> None:
    if len(text) > model.context_tokens * model.text.tokenizer.longest_token_chars:
        raise _far_too_long(text, model.context_tokens, param)
    check_unicode(text, param)


def _far_too_long(text: str, context: int, param: str) -> ContextExceeded:
    """For a text of which no more was tokenized than it took to know."""
    return context_exceeded(
        context, f"The {len(text)} characters of '{param}' are far more than that holds. Shorten it.", param
    )


def context_exceeded(context: int, detail: str, param: str) -> ContextExceeded:
    # Agents look for these very words, and then shorten their history.
    return ContextExceeded(f"This model's maximum context length is {context} tokens. {detail}", param)


def check_prompt_ids(ids: list[int], model: ServedModel, param: str) -> None:
    if not ids:
        raise InvalidRequest(f"'{param}' is empty. The model needs at least one token.", param)
    # Text can fail too: a tokenizer may know tokens that the model has no row for.
    check_token_ids(ids, model.text.vocab_size, param)


def chat_text(chat: Chat, model: ServedModel) -> tuple[str, Placed | None]:
    if not isinstance(chat, IllustratedChat):
        return render(chat, model), None
    placed = place(chat, partial(render, model=model))
    return placed.text, placed


def render(chat: Chat, model: ServedModel) -> str:
    """Text for the model's tokenizer, in which a control token that a client spelt is escaped."""
    if (template := model.family.template_for(chat)) is None:
        raise InvalidRequest(
            f"The model '{model.settings.name}' has no chat template. Send a plain prompt, "
            "or give the model a 'chat_template' in the server's config.",
            "messages",
        )
    return template.prompt(chat, model.family.tool_format, model.text.tokenizer.controls)


def _cut(
    given: str | list[int], keep: int, model: ServedModel, *, special: bool, start: bool, param: str
) -> list[int]:
    """The first or the last `keep` ids. A BOS that the tokenizer added stays."""
    tokenizer = model.text.tokenizer
    if not isinstance(given, str):
        return given[:keep] if start else given[-keep:]
    check_unicode(given, param)
    if start:
        return tokenizer.encode_start(given, keep, special=special)
    ids = tokenizer.encode_end(given, special=special, limit=keep)
    bos = ids[:1] if special and ids[:1] == [tokenizer.bos_id] else []
    return ids if len(ids) <= keep else bos + ids[len(ids) - keep + len(bos) :]


def _too_long(tokens: int, max_tokens: int | None, context: int, param: str) -> ContextExceeded:
    if max_tokens is None:
        excess = tokens - context + 1
        detail = f"The prompt ({tokens} tokens) leaves no room for a reply. Cut at least {excess} tokens."
        return context_exceeded(context, detail, param)
    detail = (
        f"The prompt ({tokens} tokens) and max_tokens ({max_tokens}) exceed the {context}-token context. "
        f"Cut {tokens + max_tokens - context} tokens between them."
    )
    if tokens < context:
        detail += f" With this prompt, {context - tokens} fit. Or set limits.clamp_max_tokens on the server."
    return context_exceeded(context, detail, "max_tokens" if max_tokens >= context else param)


def _is_small(material: Any) -> bool:
    budget, pending = _INLINE_CHARS, [material]
    while pending:
        value = pending.pop()
        if isinstance(value, Chat):
            if isinstance(value, IllustratedChat):
                return False
            pending += (value.messages, value.tools, value.template_kwargs)
        elif isinstance(value, BaseModel):
            pending.append(list(vars(value).values()))
        elif isinstance(value, str | list | tuple | Mapping):
            if (budget := budget - len(value) - 4) < 0:
                return False
            if not isinstance(value, str):
                pending += value.items() if isinstance(value, Mapping) else value
    return True
