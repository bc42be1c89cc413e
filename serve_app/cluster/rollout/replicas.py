"""The parts that replicas play in a rollout."""

import asyncio

from serve_app.cluster.worker import Worker
from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed

_HANDOVER_TIMEOUT_S = 60
_ROUTES_SETTLE_S = 2  # proxies still send to a gateway for a moment after Serve has replaced it


class RollingWorker(Worker):
    """Not ready in Serve's eyes until gateways that can use it take the requests."""

    async def __init__(self, model: ModelSettings, code: str = "") -> None:  # type: ignore[misc]
        await super().__init__(model, code)
        for tries in range(_HANDOVER_TIMEOUT_S):
            if await self._controller.call("replica_may_serve", model.name) is not False:
                await asyncio.sleep(_ROUTES_SETTLE_S if tries else 0)
                return
            await asyncio.sleep(1)


class StoppedRollout:
    """Fails to start, which puts the cause in `serve status` and keeps a script from seeing RUNNING."""

    def __init__(self, cause: str) -> None:
        raise StartFailed(f"The last working config serves again. {cause}")
