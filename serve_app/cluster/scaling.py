"""Serve's autoscaling hook. It only fetches the controller's decision, and never waits for it.

Serve's own controller runs it, and outlives an upgrade. It gets this module anew with each build, but
would keep the first version of any other, so this one imports nothing of Forebay's. Nor may it be able to
load a newer controller's class, and Ray then takes only keyword arguments for that actor's methods.
"""

from contextlib import suppress
from typing import Any

import ray
from ray.serve.config import AutoscalingContext

_LOOK_EVERY_S = 0.25


class FollowController:
    def __init__(self, group: str, code: str, chooses: bool = True) -> None:
        """`chooses` is whether the controller chooses which replicas stop."""
        self._group, self._code, self._chooses = group, code, chooses
        self._controller: Any = None
        self._answer: Any = None
        self._wanted: int | None = None
        self._looked_s = 0.0

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        running, target = context.running_replicas, context.target_num_replicas
        if self._answer is not None:
            self._collect()
        elif abs((now_s := context.current_time or 0) - self._looked_s) >= _LOOK_EVERY_S:
            self._looked_s = now_s
            with suppress(ValueError):  # there is no controller yet
                name = f"controller-{context.app_name}@{self._code}"
                self._controller = self._controller or ray.get_actor(name, "forebay")
                # After a deploy, Serve says DEPLOYING until it has its hosts or their number changes. So the
                # first answer leaves out those that wait for a node, which may never come.
                self._answer = self._controller.hosts_wanted.remote(
                    group=self._group,
                    running=[each.unique_id for each in running],
                    at_hand=self._wanted is None,
                ).future()
        # Serve would choose which host to stop. So the target falls only once the chosen one has exited.
        floor = min(target, len(running)) if self._chooses else 0
        return target if self._wanted is None else max(self._wanted, floor), {}

    def _collect(self) -> None:
        if self._answer.done():
            answer, self._answer = self._answer, None
            try:
                self._wanted = answer.result()
            except ray.exceptions.RayError:
                self._controller = None


def until_running(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """For a replica whose work is done once it has started."""
    return 0 if context.running_replicas else context.target_num_replicas, {}
