"""Shows the controller's `Rollout` what Serve does, and carries out its answer."""

import asyncio
import time

import ray

from serve_app.cluster.hooks.rollouts import (
    ServeState,
    replica_counts,
    serve_state,
    store_release,
    stored_release,
)
from serve_app.cluster.rollout.code import find_controllers
from serve_app.controller.release import Release
from serve_app.controller.rollout import Deployed, Rollout

WATCH_EVERY_S = 1


def working_release(app_name: str, release: Release) -> Release | None:
    """What to go back to from `release`.

    The first config can serve, and be replaced, between two looks of the controller's. So its builder
    notes it, and whoever then finds it serving takes it for the working one.
    """
    if (working := stored_release(app_name)) is not None:
        return working
    first = stored_release(app_name, "first")
    if first is None or not release.needs_rollout_from(first) or not first.serves(replica_counts(app_name)):
        return None
    store_release(app_name, first)
    return first


class RolloutWatch:
    def __init__(self, app_name: str, code: str, rollout: Rollout) -> None:
        self._app_name, self._code, self._rollout = app_name, code, rollout
        self._newest_code, self._alone = code, False
        rollout.adopt(stored_release(app_name))

    async def look(self) -> None:
        if (state := await asyncio.to_thread(serve_state)) is None:
            return
        app_name, rollout = self._app_name, self._rollout
        if await asyncio.to_thread(self._is_superseded, state):
            rollout.adopt(None)
            return
        deployed = state.deployed(app_name, self._code)
        if (
            deployed is not None
            and rollout.working is None
            and (working := await asyncio.to_thread(working_release, app_name, deployed.release))
        ):
            rollout.adopt(working)
        had_working = rollout.working is not None
        restored = rollout.observe(deployed, time.monotonic())
        if had_working or rollout.working is not None:
            await asyncio.to_thread(self._store, deployed, restored)
        if restored is not None:
            await state.redeploy(app_name, restored)
        if rollout.under_way or rollout.stopped:
            await asyncio.to_thread(state.end_unplaced_replicas, app_name)

    def _store(self, deployed: Deployed | None, restored: Release | None) -> None:
        store_release(self._app_name, working := self._rollout.working)
        if deployed is None or deployed.release == working:
            store_release(self._app_name, None, "failed")
        elif restored is not None and not deployed.build_failure:  # a failed build has stopped nothing
            store_release(self._app_name, deployed.release.restored(restored.stopped or ""), "failed")

    def _is_superseded(self, state: ServeState) -> bool:
        """Whether newer code's controller watches. It also ends the controllers that nobody needs."""
        if (built_from := state.code_of(self._app_name)) is not None:
            self._newest_code = built_from
        if self._alone and self._newest_code == self._code:
            return False
        controllers = find_controllers(self._app_name)
        self._alone = controllers.keys() == {self._newest_code} == {self._code}
        for code in controllers.keys() - {self._newest_code}:
            if state.is_settled(self._app_name):
                ray.kill(controllers[code])
            else:  # as Serve's policy would, for a model that replaces all others: its gateways are outdated
                controllers[code].target.remote(model="", fingerprint="")
        return self._newest_code != self._code and self._newest_code in controllers
