"""An engine that costs nothing, and the frames of its stream, shared by the serving baselines."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

STEP_S = 0.020
_WORDS = (" basin", " brook", " current", " dam", " flume", " river", " sluice", " weir")


class FakeEngine:
    """One timer steps all streams together, as a batching engine does. An idle engine starts at once."""

    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []
        self._steps = 0
        self._stepping: asyncio.Task[None] | None = None

    async def generate(self, max_tokens: int) -> AsyncIterator[str]:
        loop = asyncio.get_running_loop()
        first_step = 0
        for position in range(max_tokens):
            # A stream that fell behind catches up, because a real engine does not wait for its readers.
            while not first_step or self._steps < first_step + position:
                self._waiting.append(stepped := loop.create_future())
                if self._stepping is None:
                    self._stepping = loop.create_task(self._step())
                await stepped
                first_step = first_step or self._steps
            yield _WORDS[position % len(_WORDS)]

    async def _step(self) -> None:
        due = time.monotonic()
        while self._waiting:
            due = max(due + STEP_S, time.monotonic())
            await asyncio.sleep(max(due - time.monotonic(), 0))
            self._steps += 1
            woken, self._waiting = self._waiting, []
            for stepped in woken:
                if not stepped.done():
                    stepped.set_result(None)
            await asyncio.sleep(0)
        self._stepping = None


async def frames(body: dict[str, Any], words: AsyncIterator[str]) -> AsyncIterator[str]:
    """OpenAI's completion chunks: one for each token, then the usage."""
    head = {
        "id": f"cmpl-{uuid.uuid4().hex[:24]}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": body["model"],
    }
    # Encoding only the text makes this baseline as cheap as a careful author would.
    opening = f'data: {json.dumps(head, separators=(",", ":"))[:-1]},"choices":['
    count = 0
    async for word in words:
        count += 1
        reason = '"length"' if count == body["max_tokens"] else "null"
        choice = f'{{"index":0,"text":{json.dumps(word)},"logprobs":null,"finish_reason":{reason}}}'
        yield f'{opening}{choice}],"usage":null}}\n\n'
    prompt = len(body["prompt"])
    usage = {"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}
    yield f'{opening}],"usage":{json.dumps(usage)}}}\n\ndata: [DONE]\n\n'
