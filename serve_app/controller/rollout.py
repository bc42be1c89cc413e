"""Follows a change of config: when the new gateways may take over, and when to go back.

Serve replaces a changed model's replicas one at a time. The old gateways serve meanwhile, so clients do not
notice a rollout that fails. Going back is one more deploy, of the last config that worked.
"""

import math
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field

from serve_app.controller.release import Release
from serve_app.core.fleet_events import record_event

GATEWAYS = ""
"""In place of a model's name, for the gateways."""
_PLACE_WAIT_S = 120
_CLOCK_SLACK_S = 1  # the controller's clock moves in ticks


@dataclass(frozen=True, kw_only=True)
class ReplicaCounts:
    """One deployment's replicas."""

    target: int = 1
    current: int = 0  # running, of the version that the config asks for
    outdated: int = 0  # running, of another version
    placed: int = 0  # on a node, whether starting, running or stopping
    failure: str | None = None  # why the last one did not start

    @property
    def done(self) -> bool:
        return not self.outdated and self.current >= min(self.target, 1)


@dataclass(frozen=True)
class Deployed:
    """The application as Serve has it."""

    release: Release
    progress: Mapping[str, ReplicaCounts] = field(default_factory=dict)  # by model; empty until it is built
    build_failure: str | None = None
    applied_s: float = 0.0  # Unix time


class Rollout:
    def __init__(self, start_failures: MutableMapping[str, str]) -> None:
        self.working: Release | None = None  # the last config under which every model had a replica
        self._start_failures = start_failures  # in the processes' own words, by model
        self._deployed: Deployed | None = None
        self._to: Release | None = None  # while a rollout is under way
        self._cause: str | None = None  # why the deployed config is being taken back
        self._refusal: str | None = None
        self._waiting: set[str] = set()  # models whose first new replica waits for the new gateways
        self._ceilings: dict[str, int] = {}
        self._moved_s = 0.0
        self._looked_s = self._unbuilt_s = -math.inf  # the last look, and the last before this build ended
        self._stale_failures: dict[str, str] = {}  # by model

    @property
    def under_way(self) -> bool:
        return self._to is not None

    @property
    def stopped(self) -> str | None:
        """Why the last config is not the one that serves."""
        return self._refusal or self._cause or (self._deployed.release.stopped if self._deployed else None)

    def adopt(self, working: Release | None) -> None:
        """Start afresh from a config that another process knows to have worked."""
        self.working, self._deployed, self._to = working, None, None

    def refuse(self, cause: str) -> None:
        """A config was turned down before it reached Serve."""
        self._refusal = cause
        record_event("rollout_stopped", cause)

    def note_start_failure(self, model: str, cause: str, began_s: float) -> None:
        """A process of an earlier config can fail after the next is built, and Serve then blames that one."""
        self._start_failures[model] = cause
        self._stale_failures.pop(model, None)
        is_built = self._deployed is not None and bool(self._deployed.progress)
        if began_s < (self._unbuilt_s if is_built else self._looked_s) - _CLOCK_SLACK_S:
            self._stale_failures[model] = " ".join(cause.split())[:200]

    def observe(self, deployed: Deployed | None, now_s: float) -> Release | None:
        """Returns the config to deploy in place of this one, for as long as one is needed."""
        earlier, self._deployed = self._deployed, deployed
        if deployed is None:  # a later application of this name must not go back to this one's config
            self.working = self._to = None
            return None
        release, working = deployed.release, self.working
        if earlier is not None and earlier.applied_s != deployed.applied_s:
            self._refusal = None
        if earlier is None or earlier.release != release or not earlier.progress:
            self._unbuilt_s = self._looked_s
        self._looked_s = now_s
        if earlier is None or earlier.release != release:
            self._begin(release)
        if earlier is None or _counts(earlier) != _counts(deployed):
            self._moved_s = now_s
        for name, each in deployed.progress.items():
            # Serve replaces no replica while another is missing, though that one may never find a GPU.
            if now_s - self._moved_s > _PLACE_WAIT_S and each.outdated and each.placed < each.target:
                self._ceilings[name] = max(each.placed, 1)
        if working is not None and release.stopped is None and (self._to or deployed.build_failure):
            if self._cause is None and (cause := self._failure(deployed, now_s)):
                self._cause = cause
                record_event("rollout_stopped", cause)
            if self._cause is not None:
                return working.restored(self._cause)
        if deployed.progress and all(self._progress(name).done for name in self._awaited(release)):
            if self._to is not None:
                record_event("rollout_finished", "The new config serves.")
            self._to = None
            if release.is_valid and release.stopped is None:
                self.working = release
            elif working is not None:  # an upgrade holds, even if the config that came with it did not
                self.working = Release(working.config, release.code)
        return None

    def gateway_may_start(self) -> bool:
        """A new gateway waits for the new replicas, unless the old gateways can no longer serve a model."""
        if self.working is None:
            return True
        if self._deployed is None or not self._deployed.progress:
            return self._gave_up
        if self._to is None or not self._progress(GATEWAYS).outdated:
            return True
        if self._cause is not None:
            return False
        for name in filter(self._is_replaced, self.working.models):
            progress = self._progress(name)
            if name in self._to.models:
                if name in self._waiting or progress.current or not progress.outdated:
                    return True
            elif name not in self._deployed.progress:
                return True
        return all(self._progress(name).done for name in self._to.restarted_models(self.working))

    def replica_may_serve(self, model: str) -> bool:
        """Once it does, Serve stops an old replica, and the old gateways cannot use another model's."""
        if self.working is not None and self._deployed is None:
            return False  # a new controller has yet to see whether a rollout is under way
        if self._is_replaced(model) and self._progress(model).outdated and self._progress(GATEWAYS).outdated:
            self._waiting.add(model)
            return False
        return True

    def bound(self, model: str, target: int, current: int) -> int:
        """A changing model keeps one replica, to try it, and the old gateways' bounds may be too high."""
        if self._to is None or self.working is None or not self._to.is_valid:
            return target
        if model not in self._to.restarted_models(self.working):
            return target
        most = self._to.live.scaling_of(model).max_replicas
        return min(max(target, min(current, 1)), most, self._ceilings.get(model, most))

    @property
    def _gave_up(self) -> bool:
        """Even the restored config cannot be built, so no other gateway is coming."""
        return bool(self._deployed and self._deployed.build_failure and self._deployed.release.stopped)

    def _begin(self, release: Release) -> None:
        was_running, self._cause = self._to is not None and self._cause is None, None
        if self.working is None or not release.needs_rollout_from(self.working):
            if was_running:
                record_event("rollout_stopped", "The last working config was applied again.")
            self._to = None
        elif self._to is None or release.needs_rollout_from(self._to):
            self._to, self._waiting, self._ceilings = release, set(), {}
            self._start_failures.clear()
            record_event("rollout_started", "A new config was applied.")
        else:
            self._to = release

    def _failure(self, deployed: Deployed, now_s: float) -> str | None:
        if deployed.build_failure or not deployed.progress:
            return deployed.build_failure
        timeout_s = deployed.release.settings.rollout_timeout_s
        for name in self._awaited(deployed.release):
            who, progress = f"replica of '{name}'" if name else "gateway", self._progress(name)
            stale = self._stale_failures.get(name)
            if progress.failure and not (stale and stale in progress.failure):
                return f"A new {who} did not start. {self._start_failures.get(name, progress.failure)}"
            if not progress.done and now_s - self._moved_s > timeout_s:
                return (
                    f"A new {who} was not ready after {timeout_s:g} s. Check that the cluster has a place "
                    "for it, or raise rollout_timeout_s."
                )
        return None

    def _awaited(self, release: Release) -> list[str]:
        if self.working is None:
            return list(self._deployed.progress if self._deployed else ())
        return [*(release.restarted_models(self.working) if self._to else ()), GATEWAYS]

    def _is_replaced(self, model: str) -> bool:
        """Whether the rollout removes the model, gives its name to another, or upgrades Forebay."""
        if self._to is None or self.working is None or not self._to.is_valid:
            return False
        old, new = self.working.models.get(model), self._to.models.get(model)
        upgraded = self._to.code != self.working.code
        return old is not None and (new is None or new.fingerprint != old.fingerprint or upgraded)

    def _progress(self, name: str) -> ReplicaCounts:
        return (self._deployed.progress if self._deployed else {}).get(name, ReplicaCounts())


def _counts(deployed: Deployed) -> tuple[Release, list[tuple[str, int, int]]]:
    return deployed.release, [(name, each.current, each.outdated) for name, each in deployed.progress.items()]
