"""Two deployments that only start or fail, so that `serve status` tells how the models have."""

import asyncio

from ray import serve

from serve_app.cluster.controller_actor import ControllerClient
from serve_app.controller.release import Build
from serve_app.core.errors import StartFailed

_ASK_EVERY_S = 0.25


class AwaitedRollout:
    """Hands the controller a build, and has started once that serves."""

    async def __init__(self, build: Build) -> None:  # type: ignore[misc]
        controller = ControllerClient(serve.get_replica_context().app_name, build.release.code)
        while (verdict := await controller.call("verdict", build.time_s)) is not True:
            if verdict is None:
                await controller.call("post_build", build)
            elif verdict:
                raise StartFailed(verdict)
            await asyncio.sleep(_ASK_EVERY_S)


class StoppedRollout:
    """Fails to start, which puts the cause in `serve status` and keeps a script from seeing RUNNING."""

    def __init__(self, cause: str) -> None:
        raise StartFailed(f"The last working config serves again. {cause}")
