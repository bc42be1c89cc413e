"""The parts that replicas play in a rollout."""

import asyncio

from serve_app.cluster.worker import Worker
from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed

_HANDOVER_TRIES = 60
_ROUTES_SETTLE_S = 2  # proxies still send to a gateway for a moment after Serve has replaced it


class RollingWorker(Worker):
    """Not ready in Serve's eyes until gateways that can use it take the requests."""

    async def __init__(self, model: ModelSettings, code: str = "") -> None:  # type: ignore[misc]
        await super().__init__(model, code)
        waited = False
        for _ in range(_HANDOVER_TRIES):
            # None is no answer: after an upgrade, the new controller starts beside the first replica.
            if answer := await self._controller.call("replica_may_serve", model.name):
                await asyncio.sleep(_ROUTES_SETTLE_S if waited else 0)
                return
            waited |= answer is False
            await asyncio.sleep(1)


class StoppedRollout:
    """Fails to start, which puts the cause in `serve status` and keeps a script from seeing RUNNING."""

    def __init__(self, cause: str) -> None:
        raise StartFailed(f"The last working config serves again. {cause}")
