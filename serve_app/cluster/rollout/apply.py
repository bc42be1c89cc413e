"""A config that arrives over HTTP: the gateway checks it, and gives it to Serve as `serve deploy` would."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

import ray
from ray.serve.schema import ServeApplicationSchema

from serve_app.cluster.hooks import rollouts
from serve_app.cluster.launch.flags import FLAGS_VARIABLE, Flags
from serve_app.cluster.serve_schema import check_serve_keys
from serve_app.config.file import parse_config
from serve_app.config.keys import check_keys
from serve_app.controller.changes import changes, needing_a_login
from serve_app.controller.release import Release
from serve_app.controller.rollout import Deployed
from serve_app.core.changes import Applied, ConfigState
from serve_app.core.errors import ConfigError, Conflict, Unavailable
from serve_app.sizing.footprint import require_room

_AWAY = "Ray Serve does not answer, or is deleting this application."


@dataclass(frozen=True)
class ServeDeployer:
    app_name: str
    host: str | None

    def apply(self, document: dict[str, Any], /, *, dry_run: bool) -> Applied:
        config = parse_config(document)
        check_serve_keys(config.document)
        if encoded := os.environ.get(FLAGS_VARIABLE):  # under `forebay up`, which gains no GPU later
            config = (flags := Flags.decode(encoded)).given_to(config)
            require_room(
                config, int(ray.cluster_resources().get("GPU", 0)), flags.gpu_bytes, "the server has"
            )
        check_keys(config.live, self.host)
        if (name := config.application.get("name", "default")) != self.app_name:
            raise ConfigError(
                f"The config names the application '{name}', and this server is '{self.app_name}'."
            )
        deployed, now = self._ask_serve()
        if deployed.release is None:
            raise Conflict(
                "A program deployed this server, with no config, so only that program can change it."
            )
        # If Serve's config is still rolling out or has failed, the replicas run the last one that worked.
        old, new = _as_serve_keeps(deployed.release.config), _as_serve_keeps(config.application)
        # That one is stored a moment after it serves, so it may be out of date until then.
        working = None if now.state == "serving" else rollouts.stored_release(self.app_name)
        running = _as_serve_keeps(working.config) if working else old
        if refused := needing_a_login(running, new):
            raise ConfigError(
                f"These cannot change over HTTP, since they can run code or reach files on the server: "
                f"{', '.join(refused)}. Use `serve deploy`, or SIGHUP with `forebay up`."
            )
        found = changes(running, new)
        if dry_run:
            return Applied(found)
        if new.config == old.config and now.state != "failed":
            return Applied(found, deployed.applied_s)
        if (applied_s := asyncio.run(rollouts.redeploy(self.app_name, new))) is None:
            raise Unavailable(_AWAY)
        return Applied(found, applied_s)

    def state(self) -> ConfigState:
        return self._ask_serve()[1]

    def _ask_serve(self) -> tuple[Deployed, ConfigState]:
        state = rollouts.serve_state()
        if state is None or (deployed := state.deployed(self.app_name, "")) is None:
            raise Unavailable(_AWAY)
        if cause := (deployed.release and deployed.release.stopped) or state.failure(self.app_name):
            return deployed, ConfigState(deployed.applied_s, "failed", cause)
        serves = state.is_running(self.app_name)
        return deployed, ConfigState(deployed.applied_s, "serving" if serves else "rolling out")


def _as_serve_keeps(application: dict[str, Any]) -> Release:
    return Release(ServeApplicationSchema.model_validate(application).model_dump(exclude_unset=True))
