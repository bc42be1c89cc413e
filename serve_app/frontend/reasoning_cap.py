"""Ending a reply's reasoning at its cap, on any engine.

The gateway writes the closing tag itself, and the request goes on from there as it does when it migrates.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from serve_app.config.formats import ReasoningFormat
from serve_app.core.backend import Generate, Take
from serve_app.core.events import Event, Logprob, one_by_one
from serve_app.core.request import Request
from serve_app.text.tokenizer.tokenizer import Tokenizer


def closings(form: ReasoningFormat, tokenizer: Tokenizer) -> list[list[int]]:
    """The first leaves the model free to call a tool. The second also opens its answer."""
    texts = (form.close + form.header, form.close + form.header + form.answer_open)
    return [tokenizer.backend.encode(text, add_special_tokens=False).ids for text in texts]


async def with_cap(
    generate: Generate,
    is_due: Callable[[], bool],
    closings: Sequence[list[int]],
    request: Request,
    take: Take,
) -> None:
    """`is_due` is asked after each token has been taken. A model that reasons again gets the next closing."""
    made, unused, due = list(request.delivered_ids), list(closings), is_due()
    closing: Event | None = None

    def take_until_due(event: Event) -> bool:
        nonlocal closing, due
        waited, closing = closing, None  # so that a refusal would come first
        if waited and take(waited):
            return True
        for single in one_by_one(event):
            made.extend(single.token_ids)
            if take(single):
                return True
            if due := bool(unused) and is_due():
                return True
        return False

    while True:
        if due:
            due, ids = False, unused.pop(0)[: request.max_tokens - len(made)]
            made.extend(ids)
            logprobs = None if request.sampling.logprobs is None else [Logprob(0.0) for _ in ids]
            closing = Event(ids, "length" if len(made) == request.max_tokens else None, logprobs)
            if closing.finish:
                take(closing)
                return
        await generate(replace(request, delivered_ids=made.copy()), take_until_due)
        if not due:
            return
