"""A simulated engine whose `generate` or `embed` a test may replace or override."""

from serve_app.core.engine import listen, relay
from serve_app.core.events import Vector
from serve_app.core.request import Request
from serve_app.engines import create_engine
from serve_app.engines.simulated import SimulatedEngine


class Scriptable(SimulatedEngine):
    def generate(self, request):
        return listen(super().submit, request)

    def submit(self, work, listener):
        name = "generate" if isinstance(work, Request) else "embed"
        if getattr(getattr(self, name), "__func__", None) is getattr(Scriptable, name):
            return super().submit(work, listener)
        return relay(self.generate(work) if name == "generate" else self._vector(work), listener)

    async def _vector(self, request):
        yield Vector(await self.embed(request))


def create_scriptable(model):
    return Scriptable(model) if model.engine == "simulated" else create_engine(model)
