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
    def __init__(self, model: str, fingerprint: str, context_tokens: int | None, code: str) -> None:
        self._question = {"model": model, "fingerprint": fingerprint, "context_tokens": context_tokens}
        self._code = code
        self._controller: Any = None
        self._answer: Any = None
        self._target: int | None = None
        self._looked_s = 0.0

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        if self._answer is not None:
            self._collect()
        elif abs((now_s := context.current_time or 0) - self._looked_s) >= _LOOK_EVERY_S:
            self._looked_s = now_s
            with suppress(ValueError):  # there is no controller yet
                name = f"controller-{context.app_name}@{self._code}"
                self._controller = self._controller or ray.get_actor(name, "forebay")
                ask = self._controller.target.remote
                self._answer = ask(**self._question, current=context.target_num_replicas).future()
        return context.target_num_replicas if self._target is None else self._target, {}

    def _collect(self) -> None:
        if self._answer.done():
            answer, self._answer = self._answer, None
            try:
                self._target = answer.result()
            except ray.exceptions.RayError:
                self._controller = None
