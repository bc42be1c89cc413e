"""Real workers, engines and gateways in one process, with links that a test can cut."""

import asyncio
import itertools
from collections import defaultdict, deque
from contextlib import aclosing
from functools import partial

from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.backend import Ticket
from serve_app.core.request import Request
from serve_app.engines.simulated import SimulatedEngine
from serve_app.gateway.frontend.merging import Unread
from serve_app.gateway.scheduler.scheduler import Scheduler
from serve_app.protocol.heartbeats import POST_EVERY_S, Contact, ModelSummary, Summary
from serve_app.protocol.messages import HEARTBEAT_S
from serve_app.worker.engine_runner import EngineRunner
from tests.support.metrics import own_sample

_ids = itertools.count()
_senders = {}  # what each request's ticket says, by its id


def make_request(prompt=(1, 2, 3), max_tokens=20, key="anonymous", *, urgency="live", trail=None, **more):
    request_id = str(next(_ids))
    _senders[request_id] = {"key_name": key, "urgency": urgency, "trail": trail}
    return Request(model="sim", id=request_id, prompt_ids=list(prompt), max_tokens=max_tokens, **more)


def ticket_for(work):
    sender = _senders.get(work.id, {"key_name": "anonymous"})
    return Ticket(prompt_tokens=len(work.prompt_ids), reply_tokens=getattr(work, "max_tokens", 0), **sender)


class Gateway(Scheduler):
    """Takes each piece of work as a client request of its own."""

    def generate(self, work):
        async def run():
            async with self.admit(ticket := ticket_for(work)):
                await self.run(work, ticket, unread.put)

        return (unread := Unread()).during(run)

    async def embed(self, work):
        (vector,) = [result async for result in self.generate(work)]
        return vector.values


async def collect(events, into=None):
    ids = [] if into is None else into
    async with aclosing(events):
        async for event in events:
            ids += event.token_ids
    return ids


class Bench:
    """Time passes only through `pass_time`."""

    def __init__(self, live=None, gateways=1, step_ms=1, kv_tokens=100_000, controller=None, **model):
        simulated = {"step_ms": step_ms, "kv_tokens": kv_tokens}
        model = {"context_tokens": 100_000, **model}
        settings = Settings(models=[{"model": "sim", "engine": "simulated", "simulated": simulated, **model}])
        self.model, self.now_s = settings.models[0], 0.0
        self.gateways = [
            Gateway(
                settings,
                LiveSettings(**live or {}),
                Contact(str(n)),
                partial(self._send, str(n)),
                lambda: self.now_s,
                self._ask if controller else None,
            )
            for n in range(gateways)
        ]
        self.gateway = self.gateways[0]
        self.runners, self.engines, self.listed, self.muted = {}, {}, set(), set()
        self._paused, self._held_reports, self.controller = False, defaultdict(deque), controller

    async def add(self, *names, engine_class=SimulatedEngine):
        for name in names:
            engine = self.engines[name] = engine_class(self.model)
            runner = self.runners[name] = EngineRunner(name, self.model, engine, await engine.start())
            for number, gateway in enumerate(self.gateways):
                runner.connect(str(number), partial(self._report, gateway))
            self.listed.add(name)
        return self

    def list(self, names):
        """Only these take new work. The others drain."""
        for name in self.listed ^ set(names):
            self.runners[name].set_state("running" if name in names else "draining")
        self.listed = set(names)

    def kill(self, name):
        self.muted.add(name)
        for gateway in self.gateways:
            gateway.lose(name)
        self.listed.discard(name)

    def pause(self):
        """Hold back every replica's reports, as a hiccup of the network does."""
        self._paused = True

    def resume(self):
        self._paused = False
        for name in self._held_reports:
            self._deliver(name)

    async def pass_time(self, seconds):
        for _ in range(round(seconds / HEARTBEAT_S)):
            self.now_s += HEARTBEAT_S
            for runner in self.runners.values():
                runner.beat(self.now_s)
            for gateway in self.gateways:
                gateway.tick()
            if self.controller and not self.now_s % POST_EVERY_S:
                for gateway in self.gateways:
                    gateway.take_summary(self.controller.post_gateway(gateway.heartbeat()))
                self.controller.tick(self.now_s)
            await asyncio.sleep(0)

    def start(self, request, gateway=0):
        """A task for the generation, and the list that its tokens arrive in."""
        ids = []
        return asyncio.create_task(collect(self.gateways[gateway].generate(request), ids)), ids

    def share_fleet(self):
        """Tell each gateway, as the controller would, that the others have work too."""
        for gateway in self.gateways:
            gateway.take_summary(Summary({"sim": ModelSummary(queued_elsewhere=1)}))

    def pool(self, gateway=0):
        return self.gateways[gateway]._pools["sim"]

    def running(self, name):
        return self.pool().replicas[name].running

    def demand(self, gateway=0):
        return self.pool(gateway).dispatcher.demand()

    def resumes(self, cause):
        labels = {"model": "sim", "cause": cause}
        return own_sample(self.gateway.recorder, "forebay_resumes_total", labels) or 0

    async def undisturbed(self, request):
        return await collect(SimulatedEngine(self.model).generate(request))

    def _report(self, gateway, report):
        self._held_reports[report.replica_id].append((gateway, report))
        self._deliver(report.replica_id)

    def _deliver(self, name):
        """A link loses nothing: a muted replica's reports are only late."""
        while self._held_reports[name] and not self._paused and name not in self.muted:
            gateway, report = self._held_reports[name].popleft()
            gateway.hear(report)

    async def _ask(self, gateway_id, entries):
        return self.controller and self.controller.post_key_entries(gateway_id, entries)

    def _send(self, gateway_id, name, message):
        asyncio.get_running_loop().call_soon(self.runners[name].receive, gateway_id, message)
