"""How a gateway starts in an application that is already running."""

import asyncio

from ray import serve

from serve_app.cluster.controller_actor import ControllerClient
from serve_app.cluster.hooks.rollouts import own_deployment_config, stored_release
from serve_app.config.file import parse_live
from serve_app.config.live import LiveSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import ConfigError

_ASK_EVERY_S = 0.25
_MAX_UNANSWERED = 6


def first_live_settings(context: serve.context.ReplicaContext, settings: Settings) -> LiveSettings:
    """Those of the config, or the last good ones if they are invalid. `reconfigure` then reports that."""
    try:
        return parse_live(own_deployment_config().user_config, settings)
    except ConfigError:
        working = stored_release(context.app_name)
        configured = settings.model_copy(
            update={"models": [model.as_configured for model in settings.models]}
        )
        if working is None or working.settings != configured:
            raise
        return working.live


async def wait_for_turn(app_name: str, controller: ControllerClient) -> None:
    """During a rollout, wait while the old gateways serve. A controller that is away holds nobody up."""
    if await asyncio.to_thread(stored_release, app_name) is None:
        return
    unanswered = 0
    while unanswered < _MAX_UNANSWERED and not (answer := await controller.call("gateway_may_start")):
        unanswered = unanswered + 1 if answer is None else 0
        await asyncio.sleep(_ASK_EVERY_S)
