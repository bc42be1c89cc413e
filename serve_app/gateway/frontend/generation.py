"""A checked task, ready to generate."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from serve_app.core.adapters import Adapter
from serve_app.core.backend import Backend, Generate, Take, Ticket
from serve_app.core.events import Finish, one_by_one
from serve_app.core.prompt import Chat
from serve_app.core.request import NO_SEED, Request
from serve_app.gateway.accounts.counts import NOTHING, Counts
from serve_app.gateway.accounts.tab import current_tab, on_tab
from serve_app.gateway.frontend.beams import beam_search
from serve_app.gateway.frontend.choice import ChoiceRun, Decoder, Put
from serve_app.gateway.frontend.decoding import OutputProcessor, ParsingProcessor
from serve_app.gateway.frontend.images.limits import ImageLimits
from serve_app.gateway.frontend.merging import Deltas, Unread, WholeChoices, together
from serve_app.gateway.frontend.names import Named
from serve_app.gateway.frontend.plan import ReplyPlan
from serve_app.gateway.frontend.prompts import EncodedPrompt
from serve_app.gateway.frontend.reply import ReplyReader
from serve_app.gateway.frontend.served_model import ServedModel
from serve_app.gateway.frontend.stages import after_draft, closings, draft_reader, with_cap
from serve_app.gateway.frontend.task import CheckedTask, Delta
from serve_app.gateway.frontend.usage import Series, UsageMeter
from serve_app.gateway.text.constraints.compiler import Grammar
from serve_app.gateway.text.parsers.parts import Call, Content, joined


@dataclass(kw_only=True)
class Generation:
    """A request's prompts and the plan for their replies. It takes no resource until it runs."""

    task: CheckedTask
    served: ServedModel
    prompts: Sequence[EncodedPrompt]
    plan: ReplyPlan
    backend: Backend
    image_limits: ImageLimits
    series: Series
    arrived: float
    cache_salt: str | None = None
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        self.named = Named(self.served.settings, self.adapter.name if self.adapter else None)
        self.model = self.named.name
        self.prompt_ids = [prompt.ids for prompt in self.prompts]
        self.prompt_tokens = sum(map(len, self.prompt_ids))
        self.choices = len(self.prompts) * self.task.n
        self._meter: UsageMeter | None = None

    @property
    def cached_tokens(self) -> int:
        """Of `prompt_tokens`. Each prompt's are known from its first delta on."""
        return sum(self._meter.cached_tokens[:: self.task.n]) if self._meter else 0

    def used(self) -> Counts:
        """The reply's usage so far, with what an earlier run of the task delivered."""
        tokens = self._meter.total_tokens if self._meter else 0
        if replayed := sum(map(len, self.task.delivered_ids)):
            tokens += self.prompt_tokens + replayed
        return (
            Counts(1, self.prompt_tokens, self.cached_tokens, tokens - self.prompt_tokens)
            if tokens
            else NOTHING
        )

    def prompt_text(self, index: int) -> str:
        """The prompt as the client wrote it, or as its template or its ids spell it."""
        prompt = self.prompts[index]
        return self.served.text.tokenizer.decode(prompt.ids) if prompt.text is None else prompt.text

    async def run(self, put: Put, *, token_by_token: bool = False) -> None:
        """Give `put` the deltas of all choices. A refusal comes before any, and cancelling stops the work.

        An engine merges steps when it is busy. With `token_by_token`, the deltas depend on the tokens alone.
        """
        async with _admitted([self]) as ticket:
            ticket.used_tokens = await self._run(ticket, put, token_by_token=token_by_token)

    def stream(self, *, token_by_token: bool = False) -> Deltas:
        """`run` for a reader that waits between deltas. Closing the stream cancels the work."""
        unread = Unread()
        return unread.during(partial(self.run, unread.put, token_by_token=token_by_token))

    async def collect(self) -> list[Delta]:
        """One merged delta for each choice, in the order of their indices."""
        return (await collect_together([self]))[0]

    def reply_reader(self) -> ReplyReader:
        """What turns one choice's deltas into reply events."""
        short_ids = self.served.family.tool_format.call_ids == "nine_characters"
        return ReplyReader(self.prompt_tokens, parallel_calls=self.task.parallel_calls, short_ids=short_ids)

    async def _run(self, ticket: Ticket, put: Put, *, token_by_token: bool = False) -> int:
        """Return the total of the reply's usage."""
        request_id, backend = secrets.token_hex(12), self.backend
        requests = [self._request(index, request_id) for index in range(self.choices)]
        replayed = [len(request.delivered_ids) for request in requests]
        meter = self._meter = UsageMeter(self.series, ticket, self.arrived, self.prompt_tokens, replayed)
        if tab := current_tab.get():
            tab.meters.append(self.used)

        def generate(request: Request, take: Take) -> Awaitable[None]:
            return backend.run(request, ticket, _token_by_token(take) if token_by_token else take)

        choices, steps, tokenizer = [], [], self.served.text.tokenizer
        judge = partial(self._judge, self.plan.grammar) if self.plan.grammar else None
        for index, request in enumerate(requests):
            decoder = self._decoder(index, request)
            choices.append(choice := ChoiceRun(index, request, decoder, tokenizer, meter, put, judge))
            steps.append(self._with_stages(generate, decoder))
            if request.delivered_ids:
                await choice.replay()
        if ticket.stepwise:
            width = self.task.n
            firsts = range(0, self.choices, width)
            await together(self._search(generate, requests[at], choices[at : at + width]) for at in firsts)
        elif self.choices == 1:
            await choices[0].run(steps[0])
        else:
            # A choice that an earlier run finished needs no replica. It waits until the others are queued,
            # so that the client gets no delta before a refusal.
            pairs = sorted(zip(choices, steps, strict=True), key=lambda pair: pair[0].is_over)
            await together(_in_turn(choice, step) for choice, step in pairs)
        return meter.total_tokens

    def _request(self, index: int, request_id: str) -> Request:
        task = self.task
        prompt, sampling = self.prompts[index // task.n], task.sampling
        if sampling.seed is not None and (choice := index % task.n):
            # Each choice gets the next seed. They skip NO_SEED, and wrap around within 64 bits.
            seed = sampling.seed + choice + (sampling.seed < NO_SEED <= sampling.seed + choice)
            sampling = replace(sampling, seed=(seed + 2**63) % 2**64 - 2**63)
        return Request(
            model=self.served.settings.name,
            adapter=self.adapter,
            id=request_id,
            prompt_ids=prompt.ids,
            block_hashes=prompt.block_hashes,
            images=prompt.images,
            cache_salt=self.cache_salt,
            max_tokens=prompt.max_tokens,
            sampling=sampling,
            grammar=self.plan.grammar.for_engine if self.plan.grammar else None,
            delivered_ids=list(task.delivered_ids[index]) if index < len(task.delivered_ids) else [],
        )

    async def _search(self, generate: Generate, request: Request, choices: list[ChoiceRun]) -> None:
        best = await beam_search(
            generate,
            request,
            width=len(choices),
            length_penalty=self.task.beam_length_penalty or 0,
            eos_ids=self.served.text.tokenizer.eos_ids,
        )
        for choice, event in zip(choices, best, strict=False):
            choice.take(event)
            await choice.run(generate)

    def _decoder(self, index: int, request: Request) -> Decoder:
        prompt = self.task.prompts[index // self.task.n]
        constrained = self.plan.reading.constrained if self.plan.reading else self.plan.grammar is not None
        # A completion continues its prompt and keeps its first space. A chat reply is a new text.
        opens_text = isinstance(prompt, Chat) and not prompt.continue_final_message and not constrained
        tokenizer = self.served.text.tokenizer
        processor = OutputProcessor(
            index, self.task, tokenizer, opens_text=opens_text, constrained=constrained
        )
        if self.plan.reading is None:
            return processor
        return ParsingProcessor(processor, self.plan.reading, self.task, self.served, request.max_tokens)

    def _with_stages(self, generate: Generate, decoder: Decoder) -> Generate:
        form = self.served.family.reasoning_format
        if self.plan.branches and self.plan.reading:
            reader = draft_reader(self.plan.reading, self.task, self.served)
            generate = partial(after_draft, generate, self.plan.branches, reader)
        if self.task.thinking.max_tokens is not None and form and isinstance(decoder, ParsingProcessor):
            generate = partial(
                with_cap, generate, decoder.is_at_cap, closings(form, self.served.text.tokenizer)
            )
        return generate

    async def _judge(self, grammar: Grammar, reply: list[Delta]) -> Finish:
        """`stop` promises a reply that satisfies its constraint, so it is checked, not assumed."""
        tokenizer, ids = self.served.text.tokenizer, [each for delta in reply for each in delta.token_ids]
        parts = joined(part for delta in reply for part in delta.parts or ())
        calls = [(part.name or "", part.arguments) for part in parts if isinstance(part, Call)]
        if self.plan.reading is None:
            answer = b"".join(tokenizer.token_bytes[token_id] for token_id in ids[:-1])
        elif calls or self.plan.reading.constrained:
            answer = "".join(part.text for part in parts if isinstance(part, Content)).encode()
        else:
            return "stop"  # free text, beside strict tools
        ended = not reply[-1].stop_string and bool(ids) and ids[-1] in tokenizer.eos_ids
        return (
            "stop" if ended and await self.served.constraints.satisfied(grammar, answer, calls) else "length"
        )


async def collect_together(runs: Sequence[Generation]) -> list[list[Delta]]:
    """The whole choices of generations that are one request to their key's limits."""
    wholes = [WholeChoices(range(run.choices)) for run in runs]
    async with _admitted(runs) as ticket:
        totals = await together(run._run(ticket, whole.add) for run, whole in zip(runs, wholes, strict=True))
        ticket.used_tokens = sum(totals)
    return [whole.deltas() for whole in wholes]


@asynccontextmanager
async def _admitted(runs: Sequence[Generation]) -> AsyncIterator[Ticket]:
    first, task = runs[0], runs[0].task
    prompts = [prompt for run in runs for prompt in run.prompts]
    ticket = Ticket(
        task.key_name,
        prompt_tokens=sum(run.prompt_tokens for run in runs),
        reply_tokens=task.n * sum(prompt.max_tokens for prompt in prompts)
        - sum(map(len, task.delivered_ids)),
        stepwise=task.beam_length_penalty is not None and task.max_tokens != 0,
        fingerprint=first.served.settings.fingerprint,
    )
    image_bytes = sum(len(image.data) for prompt in prompts for image in prompt.images)
    with first.image_limits.holding(task.key_name, image_bytes) if image_bytes else nullcontext():
        async with on_tab(ticket, task.n * len(prompts)), first.backend.admit(ticket):
            yield ticket


async def _in_turn(choice: ChoiceRun, generate: Generate) -> None:
    if choice.is_over:
        await asyncio.sleep(0)
    await choice.run(generate)


def _token_by_token(take: Take) -> Take:
    return lambda event: any(map(take, one_by_one(event)))
