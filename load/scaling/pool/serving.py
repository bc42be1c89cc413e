"""One model's queue and the replies on its awake workers. Nothing here happens for each token."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from load.scaling.replica import Hardware
from load.trace import Arrival
from serve_app.core.status import Demand
from serve_app.policy.pool import Worker

Schedule = Callable[[float, Callable[[float], None]], None]
"""Has a function called at a time, with that time."""


@dataclass(slots=True, eq=False)
class Reply:
    arrived_s: float
    prompt_tokens: int  # with those delivered so far, which a migration computes again
    output_tokens: int  # still to come
    first_token_s: float = math.inf  # a time, which lies ahead during the prompt
    paused_since_s: float | None = None
    paused_s: float = 0.0  # in all, after its first token
    prefilled_s: float = 0.0  # in its present attempt
    cut_short: int = 0


class Engine:
    """It computes one prompt at a time, and meanwhile no reply."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.ends_s: dict[Reply, float] = {}  # on a clock that is behind by `stalled_s`
        self.prefilled_s = self.stalled_s = 0.0
        self.kv_tokens = 0


class Serving:
    def __init__(self, hardware: Hardware, target_s: float, schedule: Schedule, changed: Callable[[], None]):
        self.replies: list[Reply] = []
        self.engines: dict[str, Engine] = {}  # of the workers that are awake or draining
        self.used_s = -math.inf
        self._hardware, self._target_s, self._schedule, self._changed = hardware, target_s, schedule, changed
        self._step_s, self._prefill_s = hardware.step_ms / 1000, hardware.prefill_ms_per_token / 1000
        self._resuming: deque[Reply] = deque()
        self._queue: deque[Reply] = deque()
        self._running = self._kv_tokens = self._finished = self._timed = self._missed = 0

    @property
    def queued(self) -> int:
        return len(self._resuming) + len(self._queue)

    def demand(self, now_s: float) -> Demand:
        return Demand(
            queued=self.queued,
            running=self._running,
            paused=len(self._resuming),
            oldest_wait_s=now_s - self._queue[0].arrived_s if self._queue else 0.0,
            kv_tokens=self._kv_tokens,
            cut_short=max((it.cut_short for each in self.engines.values() for it in each.ends_s), default=0),
            arrived=len(self.replies),
            finished=self._finished,
            timed=self._timed,
            missed=self._missed,
        )

    def arrive(self, arrival: Arrival, now_s: float) -> None:
        self.replies.append(reply := Reply(now_s, arrival.prompt_tokens, max(arrival.output_tokens, 1)))
        self._queue.append(reply)
        self._kv_tokens += _size(reply)
        self.used_s = now_s
        self.admit(now_s)

    def admit(self, now_s: float) -> None:
        self._changed()
        while waiting := self._resuming or self._queue:
            free = [engine for engine in self.engines.values() if self._has_room(engine, waiting[0])]
            if not free:
                return
            self._run(min(free, key=lambda engine: engine.worker.running), waiting.popleft(), now_s)

    def evacuate(self, worker: Worker, now_s: float) -> None:
        """Its replies go back to the head of the queue, with the tokens that they have."""
        if (engine := self.engines.pop(worker.id, None)) is None:
            return
        clock_s = max(now_s, engine.prefilled_s) - engine.stalled_s
        for reply, end_s in reversed(engine.ends_s.items()):
            reply.cut_short = reply.cut_short + 1 if reply.prefilled_s > now_s else 0
            if reply.first_token_s > now_s:
                reply.first_token_s = math.inf
                self._queue.appendleft(reply)
                continue
            left = math.ceil((end_s - clock_s) / self._step_s) if self._step_s else 1
            made = reply.output_tokens - min(max(left, 1), reply.output_tokens)
            reply.prompt_tokens, reply.output_tokens = reply.prompt_tokens + made, reply.output_tokens - made
            reply.paused_since_s = now_s
            self._resuming.appendleft(reply)
        self._running -= worker.running
        worker.running = 0
        engine.ends_s.clear()
        self.admit(now_s)

    def _has_room(self, engine: Engine, reply: Reply) -> bool:
        worker, hardware = engine.worker, self._hardware
        fits = not worker.running or engine.kv_tokens + _size(reply) <= hardware.kv_tokens
        return worker.state == "awake" and worker.running < hardware.slots and fits

    def _run(self, engine: Engine, reply: Reply, now_s: float) -> None:
        prefill_s = reply.prompt_tokens * self._prefill_s
        reply.prefilled_s = engine.prefilled_s = max(engine.prefilled_s, now_s) + prefill_s
        engine.stalled_s += prefill_s
        end_s = engine.prefilled_s + reply.output_tokens * self._step_s
        engine.ends_s[reply] = end_s - engine.stalled_s
        engine.kv_tokens += _size(reply)
        engine.worker.running += 1
        self._running += 1
        if reply.paused_since_s is None:
            reply.first_token_s = engine.prefilled_s + self._step_s
            self._timed += 1
            self._missed += reply.first_token_s - reply.arrived_s > self._target_s
        else:
            reply.paused_s += engine.prefilled_s - reply.paused_since_s
        self._schedule(end_s, partial(self._end, engine, reply))

    def _end(self, engine: Engine, reply: Reply, now_s: float) -> None:
        if reply not in engine.ends_s:
            return
        if (end_s := engine.ends_s[reply] + engine.stalled_s) > now_s + 1e-6:
            self._schedule(end_s, partial(self._end, engine, reply))
            return
        del engine.ends_s[reply]
        engine.kv_tokens -= _size(reply)
        engine.worker.running -= 1
        self._kv_tokens -= _size(reply)
        self._running -= 1
        self._finished += 1
        self.admit(now_s)


def _size(reply: Reply) -> int:
    return reply.prompt_tokens + reply.output_tokens
