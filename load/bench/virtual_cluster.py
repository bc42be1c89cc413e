"""The server's own schedulers and workers, around simulated engines, on a virtual clock."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from load.bench.trace_engine import Gpu, TraceEngine
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.backend import Ticket
from serve_app.core.request import ANONYMOUS, Request
from serve_app.gateway.scheduler.scheduler import Scheduler
from serve_app.protocol.heartbeats import Contact, ModelSummary, Summary
from serve_app.protocol.messages import HEARTBEAT_S, Assignment, Cancellation
from serve_app.worker.engine_runner import EngineRunner

_HOP_S = 0.001  # between a gateway and a replica


class VirtualCluster:
    """Make it on a running `VirtualLoop`. Its model is called `sim`."""

    def __init__(self, live: LiveSettings, gpu: Gpu, replicas: int, gateways: int) -> None:
        settings = Settings.model_validate({"models": [{"model": "sim", "engine": "simulated"}]})
        self._runners: dict[str, EngineRunner] = {}
        self._in_flight: deque[Callable[[], None]] = deque()
        self._random = Random(0)
        self.gateways = [
            Scheduler(settings, live, Contact(str(number)), partial(self._send, str(number)), now_s)
            for number in range(gateways)
        ]
        for name in map(str, range(replicas)):
            engine: Any = TraceEngine(gpu)
            runner = self._runners[name] = EngineRunner(name, settings.models[0], engine, gpu.capacity, now_s)
            for number, gateway in enumerate(self.gateways):
                runner.connect(str(number), partial(self._later, gateway.hear))
        for gateway in self.gateways:
            gateway.take_summary(Summary({"sim": ModelSummary(running_elsewhere=gateways - 1)}))
        self._beat()

    async def ask(self, request: Request, key_name: str = ANONYMOUS) -> tuple[float, int]:
        """Returns after the reply, with the time to its first token and its cached tokens."""
        gateway = self._random.choice(self.gateways)  # the load balancer knows nothing of conversations
        sent_s, events = now_s(), list[tuple[float, int]]()
        ticket = Ticket(key_name, len(request.prompt_ids))
        await gateway.run(
            request, ticket, lambda event: events.append((now_s() - sent_s, event.cached_tokens))
        )
        return events[0]

    def _beat(self) -> None:
        for runner in self._runners.values():
            runner.beat(now_s())
        for gateway in self.gateways:
            gateway.tick()
        asyncio.get_running_loop().call_later(HEARTBEAT_S, self._beat)

    def _send(self, gateway_id: str, replica_id: str, message: Assignment | Cancellation) -> None:
        self._later(partial(self._runners[replica_id].receive, gateway_id), message)

    def _later(self, deliver: Callable[[Any], None], message: object) -> None:
        # Timers of one moment fire in any order, and a link keeps its messages in theirs.
        self._in_flight.append(partial(deliver, message))
        asyncio.get_running_loop().call_later(_HOP_S, lambda: self._in_flight.popleft()())


def now_s() -> float:
    return asyncio.get_running_loop().time()
