"""How a gateway starts, and takes live settings, in an application that is already running."""

import asyncio
from collections.abc import Sequence

from serve_app.cluster.controller_actor import ControllerClient
from serve_app.cluster.hooks.rollouts import own_deployment_config, serve_state, stored_release
from serve_app.config.file import parse_live
from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import ConfigError

_ASK_EVERY_S = 0.25
_MAX_UNANSWERED = 6


def first_live_settings(app_name: str, settings: Settings) -> LiveSettings:
    """Those of the config, or the last good ones if they are invalid. `reconfigure` then reports that."""
    try:
        return parse_live(own_deployment_config().user_config, settings)
    except ConfigError:
        working = stored_release(app_name)
        if working is None or working.settings.models != _as_configured(settings.models):
            raise
        return working.live


def is_configured(app_name: str, models: Sequence[ModelSettings]) -> bool:
    """Whether these are the models of Serve's config, and so those that its live settings are for. Blocks."""
    deployed = (state := serve_state()) and state.deployed(app_name, "")
    try:
        return not (deployed and deployed.release) or deployed.release.settings.models == _as_configured(
            models
        )
    except ConfigError:
        return False


async def wait_for_turn(app_name: str, controller: ControllerClient) -> None:
    """During a rollout, wait while the old gateways serve. A controller that is away holds nobody up."""
    if await asyncio.to_thread(stored_release, app_name) is None:
        return
    unanswered = 0
    while unanswered < _MAX_UNANSWERED and not (answer := await controller.call("gateway_may_start")):
        unanswered = unanswered + 1 if answer is None else 0
        await asyncio.sleep(_ASK_EVERY_S)


def _as_configured(models: Sequence[ModelSettings]) -> list[ModelSettings]:
    return [model.as_configured for model in models]
