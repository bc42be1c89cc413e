"""The stages that a reply may need around `Generate`: a draft before it, and a cap on its reasoning."""

import dataclasses
import sys
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from serve_app.config.formats import ReasoningFormat
from serve_app.core.backend import Generate, Take
from serve_app.core.events import Event, Logprob, one_by_one
from serve_app.core.request import Request
from serve_app.gateway.frontend.decoding import OutputProcessor, ParsingProcessor
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.task import CheckedTask
from serve_app.gateway.text.parsers.parts import Call, Content
from serve_app.gateway.text.parsers.reply import Reading
from serve_app.gateway.text.tokenizer.tokenizer import Tokenizer

_DRAFT_TOKENS = 64  # enough for a sentence before a call, and the name of its tool


@dataclasses.dataclass(frozen=True)
class Branches:
    """The engine's grammars for a reply that only calls tools, and for one that only answers."""

    calls: str
    answer: str


def draft_reader(reading: Reading, task: CheckedTask, model: ServedModel) -> ParsingProcessor:
    """It reads a reply that nothing constrains, and holds no call back."""
    free = dataclasses.replace(
        reading, constrained=False, split=True, place="start", reasoning_format=model.family.reasoning_format
    )
    processor = OutputProcessor(0, task, model.text.tokenizer, opens_text=True)
    return ParsingProcessor(processor, free, task, model, max_tokens=sys.maxsize)


async def after_draft(
    generate: Generate, branches: Branches, reader: ParsingProcessor, request: Request, take: Take
) -> None:
    """Lets a model choose between a call and a constrained answer.

    Under one grammar for both, a model that wants to answer in prose finds every first word forbidden, and
    the tag of a call is often its next best token: it then calls the same tool for ever. So it first writes a
    short draft with no grammar, which is thrown away, and the reply is held to what the draft began to do.
    """
    if not request.delivered_ids:  # a reply that has begun has already chosen
        request = replace(request, grammar=await _chosen(generate, branches, reader, request))
    await generate(request, take)


async def _chosen(
    generate: Generate, branches: Branches, reader: ParsingProcessor, request: Request
) -> str | None:
    sampling = replace(request.sampling, logprobs=None, prompt_logprobs=None, logprob_token_ids=())
    draft = replace(
        request, grammar=None, sampling=sampling, max_tokens=min(_DRAFT_TOKENS, request.max_tokens)
    )
    grammar, said = request.grammar, ""

    def take(event: Event) -> bool:
        nonlocal grammar, said
        delta = reader.decode(event)
        for part in delta.parts or ():
            if not isinstance(part, Content):
                # A model that reasons first decides there, so the grammar for both does no harm.
                grammar = branches.calls if isinstance(part, Call) else request.grammar
                return True
            if said := (said + part.text).lstrip():
                grammar = branches.answer
            if said.startswith("{"):
                return True
        return delta.finish is not None

    await generate(draft, take)
    return grammar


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
    """Ends a reply's reasoning at its cap, on any engine.

    The gateway writes the closing tag itself, and the request goes on from there as it does when it migrates.
    `is_due` is asked after each token has been taken. A model that reasons again gets the next closing.
    """
    made, unused, due = list(request.delivered_ids), list(closings), is_due()
    closing: Event | None = None

    def take_until_due(event: Event) -> bool:
        nonlocal closing, due
        # The closing is sent only with the engine's next event, so that no delta precedes a refusal.
        waited, closing = closing, None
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
