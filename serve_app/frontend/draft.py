"""Letting a model choose between a call and a constrained answer.

Under one grammar for both, a model that wants to answer in prose finds every first word forbidden, and the
tag of a call is often its next best token: it then calls the same tool for ever. So it first writes a short
draft with no grammar, which is thrown away, and the reply is held to what the draft began to do.
"""

import dataclasses
import sys

from msgspec.structs import replace

from serve_app.core.backend import Generate, Take
from serve_app.core.events import Event
from serve_app.core.request import Request
from serve_app.frontend.output_processor import OutputProcessor
from serve_app.frontend.parsing import ParsingProcessor
from serve_app.frontend.served_model import ServedModel
from serve_app.frontend.task import Task
from serve_app.text.parsers.parts import Call, Content
from serve_app.text.parsers.reply import Reading

_DRAFT_TOKENS = 64  # enough for a sentence before a call, and the name of its tool


@dataclasses.dataclass(frozen=True)
class Branches:
    """The engine's grammars for each choice."""

    calls: str
    answer: str


def draft_reader(reading: Reading, task: Task, model: ServedModel) -> ParsingProcessor:
    """It reads a reply that nothing constrains, and holds no call back."""
    free = dataclasses.replace(
        reading, constrained=False, split=True, place="start", reasoning_format=model.family.reasoning_format
    )
    processor = OutputProcessor(0, task, model.text.tokenizer, opens_text=True)
    return ParsingProcessor(processor, free, task, model, max_tokens=sys.maxsize)


async def after_draft(
    generate: Generate, branches: Branches, reader: ParsingProcessor, request: Request, take: Take
) -> None:
    if not request.delivered_ids:  # or the choice is made, and the grammar for both holds it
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
                # Reasoning comes to its own decision, which one grammar for both does not bend.
                grammar = branches.calls if isinstance(part, Call) else request.grammar
                return True
            if said := (said + part.text).lstrip():
                grammar = branches.answer
            if said.startswith("{"):
                return True
        return delta.finish is not None

    await generate(draft, take)
    return grammar
