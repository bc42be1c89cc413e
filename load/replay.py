"""Replays sessions as chats, with made-up text of their sizes that repeats where theirs did."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, groupby, takewhile
from math import inf
from operator import itemgetter
from typing import Any

from load import prompts
from load.arrivals import closed_loop
from load.client import Client, LoadError
from load.sessions import BLOCK_TOKENS, Session, Turn

_PROBE_WORDS = 20, 120


@dataclass(frozen=True, kw_only=True)
class Replay:
    model: str
    scale: float = 1  # of every input and output
    words_per_token: float = 1
    speed: float = 1  # divides the pauses
    context_tokens: int | None = None  # a session ends before its first turn that needs more
    ignore_eos: bool = True

    async def run(
        self,
        client: Client,
        sessions: Sequence[Session],
        chance: random.Random,
        *,
        clients: int,
        duration_s: float = inf,
        turns: float = inf,
    ) -> None:
        """Keep `clients` sessions going, in the file's order. A refused or failed turn is not sent again."""
        over, sent = asyncio.Event(), count(1)

        async def play(session: Session) -> None:
            for turn, body in self.requests(session, random.Random(chance.getrandbits(64))):
                with suppress(TimeoutError):  # a pause can last hours, and must not outlast the run
                    await asyncio.wait_for(over.wait(), turn.think_s / self.speed)
                if over.is_set():
                    return
                if next(sent) >= turns:
                    over.set()
                await client.stream(body)

        if duration_s < inf:
            asyncio.get_running_loop().call_later(duration_s, over.set)
        await closed_loop(play, takewhile(lambda _: not over.is_set(), sessions), clients)

    def requests(self, session: Session, chance: random.Random) -> Iterator[tuple[Turn, dict[str, Any]]]:
        """A block keeps the role and the text that it first had, so equal blocks make equal prompts."""
        known: dict[int, tuple[str, str]] = {}
        system_blocks, reply_blocks = session.common_tokens // BLOCK_TOKENS, 0
        for turn in session.turns:
            max_tokens = max(round(turn.output_tokens * self.scale), 1)
            if turn.input_tokens * self.scale + max_tokens > (self.context_tokens or inf):
                return
            # The generator shares its cores with the server, so it does not loop over what is repeated.
            blocks = turn.block_ids
            parts = list(map(known.__getitem__, takewhile(known.__contains__, blocks)))
            for place, block in enumerate(blocks[len(parts) :], len(parts)):
                if block not in known:
                    role = "system" if place < system_blocks else "user"
                    # What is new begins with the last reply, which cannot come before a user's turn.
                    if reply_blocks and parts and parts[-1][0] != "system":
                        role, reply_blocks = "assistant", reply_blocks - 1
                    else:
                        reply_blocks = 0
                    known[block] = role, self._text(chance, place * BLOCK_TOKENS, (place + 1) * BLOCK_TOKENS)
                parts.append(known[block])
            parts.append(("user", self._text(chance, len(parts) * BLOCK_TOKENS, turn.input_tokens) or " go"))
            messages = [
                {"role": role, "content": "".join(map(itemgetter(1), run))}
                for role, run in groupby(parts, itemgetter(0))
            ]
            body = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
            yield turn, body | ({"ignore_eos": True} if self.ignore_eos else {})
            reply_blocks = turn.output_tokens // BLOCK_TOKENS + 1

    def _text(self, chance: random.Random, start: int, end: int) -> str:
        """For those tokens of an input. Rounding its ends, and not its length, keeps the sum right."""
        ratio = self.scale * self.words_per_token
        return prompts.prose(chance, round(end * ratio) - round(start * ratio))


async def words_per_token(client: Client, model: str) -> float:
    """By the server's own count of two short chats, or 1 if it gives none. They leave no reply behind."""
    counts = []
    for words in _PROBE_WORDS:
        messages = [{"role": "user", "content": prompts.prose(random.Random(0), words)}]
        reply = await client.stream({"model": model, "messages": messages, "max_tokens": 1})
        client.replies.remove(reply)
        if reply.outcome != "ok":
            raise LoadError(f"A short chat with '{model}' ended as {reply.outcome}. {reply.error}")
        counts.append(reply.prompt_tokens or 0)
    return (_PROBE_WORDS[1] - _PROBE_WORDS[0]) / (counts[1] - counts[0]) if counts[1] > counts[0] else 1
