"""Shows the controller what Serve and the nodes do, and keeps what a later controller will need."""

import asyncio
from copy import copy

import ray

from serve_app.cluster.hooks import rollouts
from serve_app.cluster.hooks.ray_start import is_own_ray
from serve_app.cluster.rollout.code import find_controllers
from serve_app.controller.controller import Controller
from serve_app.controller.nodes import Growth
from serve_app.controller.release import Release
from serve_app.controller.rollout import History

WATCH_EVERY_S = 1
NOTICES_EVERY_S = 0.25  # a node may be given only a few seconds
_ROUTES_SETTLE_LOOKS = 10  # proxies still send to a gateway for some seconds after Serve has replaced it


class ClusterWatch:
    def __init__(self, app_name: str, code: str, controller: Controller) -> None:
        self._app_name, self._code, self._controller = app_name, code, controller
        self._newest_code, self._alone, self._changed_looks = code, False, 0
        controller.recover(rollouts.stored_history(app_name, code), rollouts.stored_release(app_name))
        self._stored = copy(controller.rollout.history), controller.rollout.working

    @property
    def has_changed_over(self) -> bool:
        """Whether the gateways of the newest code take all requests."""
        return self._changed_looks > _ROUTES_SETTLE_LOOKS

    async def look_for_notices(self) -> None:
        self._controller.give_notice(await asyncio.to_thread(rollouts.draining_nodes))

    async def look(self) -> None:
        controller, rollout = self._controller, self._controller.rollout
        nodes, growth = await asyncio.to_thread(lambda: (rollouts.node_resources(), _growth()))
        controller.nodes.observe(nodes, [host.beat.place for host in controller.fleet.hosts.values()], growth)
        if (state := await asyncio.to_thread(rollouts.serve_state)) is None:
            return
        deployed = state.deployed(self._app_name, self._code)
        controller.superseded = await asyncio.to_thread(self._is_superseded, state)
        self._changed_looks += bool(deployed and deployed.gateways and deployed.gateways.current)
        if controller.superseded and deployed is not None:
            if self.has_changed_over:
                controller.release_hosts()
            return
        if deployed is None:
            controller.release_hosts()
        elif deployed.gateways is None and (target := rollout.history.target):
            await self._scale_during_build([group.name for group in target.environments])
        restored = rollout.observe(deployed)
        await asyncio.to_thread(self._store, copy(rollout.history), rollout.working)
        if deployed and restored:
            await rollouts.redeploy(self._app_name, restored, in_place_of_s=deployed.applied_s)
        await asyncio.to_thread(state.end_unplaced_replicas, self._app_name)

    async def _scale_during_build(self, groups: list[str]) -> None:
        controller = self._controller
        wanted = {
            group: count for group in groups if (count := controller.pool.hosts_wanted(group)) is not None
        }
        for group, running in (await rollouts.scale_during_build(self._app_name, wanted)).items():
            controller.fleet.list_hosts(group, running)

    def _store(self, history: History, working: Release | None) -> None:
        if history != self._stored[0]:
            rollouts.store_history(self._app_name, self._code, history)
        if working != self._stored[1]:
            rollouts.store_release(self._app_name, working)
        self._stored = history, working

    def _is_superseded(self, state: rollouts.ServeState) -> bool:
        """Whether newer code has built the application. The newest controller ends the others in time."""
        if (built_from := state.code_of(self._app_name)) not in (None, self._newest_code):
            self._newest_code, self._changed_looks = built_from or "", 0
        if built_from == self._code and self.has_changed_over and not self._alone:
            others = find_controllers(self._app_name)
            others.pop(self._code, None)
            self._alone = not others
            for code, other in others.items():
                # Its processes would make it anew, so they get some time to go first.
                if state.is_settled(self._app_name) and self._changed_looks > 2 * _ROUTES_SETTLE_LOOKS:
                    ray.kill(other)
                    rollouts.store_history(self._app_name, code, None)
                elif not code:  # one from before hosts, whose gateways then refuse what still waits there
                    other.target.remote(model="", fingerprint="")
        return self._newest_code != self._code


def _growth() -> Growth:
    """Ray's autoscalers and KubeRay put each node in a group."""
    if is_own_ray():
        return "never"
    return "on demand" if any("ray.io/node-group" in node["Labels"] for node in ray.nodes()) else "by hand"
