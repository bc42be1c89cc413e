"""Follows a change of config: which models are wanted, which the gateways serve, and when to go back.

The pool replaces a changed model's workers. The gateways keep the old settings meanwhile, so clients do not
notice a rollout that fails. Serve is then given the last config that worked.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, field

from serve_app.controller.fleet import Fleet
from serve_app.controller.release import Build, ModelVersion, Release

_FIRST_TRIES = 3  # of a model that has nothing to go back to, before Serve is told that it has failed
_PLACE_WAIT_S = 20  # with nothing starting, before a model that has no place is taken to get none
_RESUME_WAIT_S = 120  # for a paused stream, which the pool owes a GPU after half of that
_FAILED_BEFORE = (
    " This config has failed before, and another try could stop a working model. "
    "Change it, or apply the last working config first."
)


@dataclass(frozen=True, kw_only=True)
class GatewayCounts:
    """The gateways that Serve runs."""

    current: int = 0  # of the version that the config asks for
    outdated: int = 0
    failure: str | None = None  # why the last one did not start


@dataclass(frozen=True)
class Deployed:
    """The application as Serve has it."""

    release: Release | None  # None if a program deployed it, with no config
    gateways: GatewayCounts | None = None  # None until it is built
    build_failure: str | None = None
    applied_s: float = 0.0  # Unix time
    host_failure: str | None = None  # why the last one did not start


@dataclass
class History:
    """What a new controller takes over. Its values never change in place, so a shallow copy will do."""

    target: Build | None = None  # the newest
    served: Build | None = None  # the last that worked
    finished: bool = False
    cause: str | None = None  # why the target was given up
    owes_undo: bool = False  # Serve may still have the target's config
    failed: Release | None = None  # the last config that was given up, with the cause
    catalog: dict[str, ModelVersion] = field(default_factory=dict)  # what the gateways serve
    retiring: dict[str, ModelVersion] = field(default_factory=dict)  # removed, with streams left


class Rollout:
    def __init__(self, fleet: Fleet, has_room: Callable[[ModelVersion], bool]) -> None:
        self._fleet, self._has_room = fleet, has_room
        self.history = History()
        self.working: Release | None = None  # the config to go back to, which earlier code may have stored
        self.untried: set[str] = set()  # models that start one worker, to show that they can
        self.changed: set[str] = set()  # models whose workers are being replaced
        self.gateway_failure: str | None = None  # in its own words
        self.has_heard_gateway = False  # Serve says so later, and not at all once it has another config
        self._deployed: Deployed | None = None
        self._refusal: str | None = None
        self._waiting: list[str] | None = None  # for these models' workers; None until it has looked
        self._held: dict[str, ModelVersion] = {}  # replaced or removed, but with streams yet to resume
        self._progress: object = None
        self._began_s = self._moved_s = self._started_s = 0.0

    @property
    def build(self) -> Build | None:
        """What the fleet should run."""
        history = self.history
        return history.served if history.cause and history.served else history.target

    @property
    def models(self) -> dict[str, ModelVersion]:
        """The version of each model that workers should have now."""
        return (self.build.models if self.build else {}) | self._held

    @property
    def stopped(self) -> str | None:
        """Why the last config is not the one that serves."""
        release = self._deployed.release if self._deployed else None
        failure = self._deployed.build_failure if self._deployed and self.working else None
        return self._refusal or failure or self.history.cause or (release.stopped if release else None)

    def needs_trial(self, model: ModelVersion) -> bool:
        failure = self._fleet.failures.get(model.version)
        return model.name in self.untried and (failure is None or failure.count < _FIRST_TRIES)

    def adopt(self, history: History | None, working: Release | None) -> None:
        self.history, self.working = history or History(), working
        if not self.history.finished and not self.history.cause:
            self._begin()

    def refuse(self, cause: str) -> None:
        """A config was turned down before it reached Serve."""
        self._refusal = cause
        self._fleet.events.record("rollout_stopped", cause)

    def propose(self, build: Build) -> None:
        history, was_guarded = self.history, self._is_guarded
        if history.target is not None and build.time_s <= history.target.time_s:
            return
        history.target, history.finished, history.cause, history.owes_undo = build, False, None, False
        self._begin()
        if self._is_guarded:
            self._fleet.events.record("rollout_started", "A new config was applied.")
        elif was_guarded and build.release.stopped is None:
            self._fleet.events.record("rollout_stopped", "The last working config was applied again.")

    def verdict(self, time_s: float) -> bool | str | None:
        """On the build of that time: whether it serves, or why it never will. None if it is unknown."""
        history = self.history
        if history.target is None or history.target.time_s < time_s:
            return None
        if history.target.time_s > time_s or history.finished:
            return True
        return history.cause or self._start_failure(_FIRST_TRIES) or False

    def observe(self, deployed: Deployed | None) -> Release | None:
        """Returns the config to deploy in place of this one, for as long as one is needed."""
        earlier, self._deployed, history = self._deployed, deployed, self.history
        if deployed is None:  # a later application of this name must not go back to this one's config
            self.adopt(None, None)
            return None
        if is_new := earlier is not None and earlier.applied_s != deployed.applied_s:
            self._refusal = None
        if (release := deployed.release) is None or (working := self.working) is None:
            return None
        if release.stopped is None and (cause := deployed.build_failure):
            if is_new or earlier is None or earlier.build_failure != cause:
                self._fleet.events.record("rollout_stopped", cause)
            return working.restored(cause)
        history.owes_undo &= self._is_deployed
        if history.owes_undo and history.cause:
            return working.restored(history.cause)
        if history.served is history.target and deployed.gateways and self._is_deployed:
            self._keep_working(release, release == working or release.is_valid)
        return None

    def step(self, gateways_follow: bool, refusal: str | None, paused: Set[str], now_s: float) -> None:
        """`gateways_follow` is whether all serve the catalog, and `refusal` why one cannot.

        `paused` are the models with streams that wait to continue.
        """
        history = self.history
        if (build := self.build) is None or history.finished:
            return
        if self._waiting is None:
            self._began_s = self._moved_s = self._started_s = now_s
            self._refuse_a_risky_retry()
            self._held = {name: old for name, old in history.catalog.items() if self._is_last_of(old, build)}
        may_hold = paused if now_s - self._began_s < _RESUME_WAIT_S else ()
        self._held = {name: old for name, old in self._held.items() if name in may_hold}
        self._waiting = waiting = [*self._held, *self._models_not_done(build, now_s)]
        catalog = self._next_catalog(build, waiting) | self._held
        if list(catalog.items()) != list(history.catalog.items()):  # the order counts too
            gone = {name: model for name, model in history.catalog.items() if name not in catalog}
            history.catalog, history.retiring, gateways_follow = catalog, history.retiring | gone, False
        if history.cause is not None:
            return
        counts = self._deployed.gateways if self._deployed and self._is_deployed else None
        has_gateways = counts is not None and counts.current > 0
        if self._is_guarded and (cause := self._failure(refusal, counts, now_s)):
            self._give_up(cause)
        elif not waiting and gateways_follow and has_gateways and counts and not counts.outdated:
            if self._is_guarded:
                self._fleet.events.record("rollout_finished", "The new config serves.")
            history.served, history.finished, self.changed = build, True, set()
            self._keep_working(build.release, build.is_valid)
        elif self.working is None and self.has_heard_gateway and any(map(self._answers, build.models)):
            history.served = build  # clients can use it already, so it is what a bad config must not cost
            self._keep_working(build.release, build.is_valid)

    def gateway_may_start(self, now_s: float) -> bool:
        """A new gateway waits for the new workers, while old gateways can serve."""
        deployed, history = self._deployed, self.history
        if self.working is None:
            return True
        if deployed is None or deployed.gateways is None:
            # If even the restored config cannot be built, no other gateway is coming.
            return bool(deployed and deployed.build_failure and deployed.release and deployed.release.stopped)
        if not deployed.gateways.outdated:
            return True
        if history.cause or not self._is_deployed or self._waiting is None:
            return False
        # In an upgrade, the old workers keep their GPUs until the new gateways have taken over.
        return not self._waiting or (history.served is None and now_s - self._started_s > _PLACE_WAIT_S)

    @property
    def _is_guarded(self) -> bool:
        """Whether a rollout is under way that can be taken back."""
        history, working = self.history, self.working
        if history.target is None or history.finished or history.cause or working is None:
            return False
        return history.target.release.stopped is None and history.target.release.needs_rollout_from(working)

    @property
    def _is_deployed(self) -> bool:
        """Whether the config that Serve has is the target's, apart from its live settings."""
        if self._deployed is None or (target := self.history.target) is None:
            return False
        release = self._deployed.release or target.release
        return release.stopped == target.release.stopped and not release.needs_rollout_from(target.release)

    def _begin(self) -> None:
        target, served = self.history.target, self.history.served
        old = {model.version for model in served.models.values()} if served else set()
        models = target.models.values() if target else ()
        self.changed = {model.name for model in models if model.version not in old}
        self.untried, self._waiting, self.gateway_failure = set(self.changed), None, None
        self._fleet.failures.clear()

    def _keep_working(self, release: Release, is_valid: bool) -> None:
        if release.stopped is None and is_valid:
            self.working = self.working if release == self.working else release
            if self.history.finished:
                self.history.failed = None
        elif self.working is not None:  # an upgrade holds, even if the config that came with it did not
            self.working = Release(self.working.config, release.code)

    def _give_up(self, cause: str) -> None:
        history = self.history
        assert history.target is not None
        if not cause.endswith(_FAILED_BEFORE):
            history.failed = history.target.release.restored(cause)
        history.cause, history.owes_undo, self.untried, self.changed = cause, True, set(), set()
        self._fleet.events.record("rollout_stopped", cause)

    def _refuse_a_risky_retry(self) -> None:
        """KubeRay's operator submits its config again whenever it restarts."""
        target, failed = self.history.target, self.history.failed
        is_retry = self._is_guarded and target and failed and not target.release.needs_rollout_from(failed)
        if (
            is_retry
            and target
            and failed
            and not all(self._has_room(target.models[it]) for it in self.changed)
        ):
            self._give_up(f"{failed.stopped}{_FAILED_BEFORE}")

    def _is_last_of(self, old: ModelVersion, build: Build) -> bool:
        """Whether its streams can continue only on the workers that it has, which are about to go."""
        new, workers = build.models.get(old.name), self._fleet.workers[old.name].values()
        is_going = new is None or new.fingerprint != old.fingerprint
        return is_going and {each.version for each in workers} == {old.version}

    def _models_not_done(self, build: Build, now_s: float) -> list[str]:
        if any(record.state in ("starting", "waking") for _, record in self._fleet.each()):
            self._started_s = now_s
        # A model at zero is tried if there is room. In a new fleet, the others make room for it in turn.
        is_new = self.history.served is None or self.history.served is self.history.target
        makes_room = is_new and (not self._fleet.hosts or now_s - self._started_s <= _PLACE_WAIT_S)
        waiting = []
        for name, model in build.models.items():
            workers = self._fleet.workers[name].values()
            new = {each.state for each in workers if each.version == model.version}
            old = {each.state for each in workers if each.version != model.version}
            if name in self.untried and name not in self._held:
                must_try = new or old - {"asleep"} or build.bounds[name].min_replicas or makes_room
                if new - {"starting", "stopping"} or not (must_try or self._has_room(model)):
                    self.untried.remove(name)
            if name in self.untried or old & {"starting", "waking", "awake"}:
                waiting.append(name)
        return waiting

    def _next_catalog(self, build: Build, waiting: list[str]) -> dict[str, ModelVersion]:
        """Streams cannot migrate between two fingerprints, so such a name changes hands early."""
        catalog = self.history.catalog
        if not waiting or not catalog or self.history.served is None:
            return build.models
        added = [build.models[name] for name in waiting if name not in catalog]
        needs_gpus = any(not (self._fleet.workers[each.name] or self._has_room(each)) for each in added)
        following = {}
        for name, old in catalog.items():
            if (new := build.models.get(name)) is not None:
                awake = {
                    each.fingerprint for each in self._fleet.workers[name].values() if each.state == "awake"
                }
                changes_hands = new.fingerprint in awake or old.fingerprint not in awake
                following[name] = new if new.fingerprint != old.fingerprint and changes_hands else old
            elif not needs_gpus:
                following[name] = old
        return following or build.models

    def _answers(self, name: str) -> bool:
        awake = any(each.state == "awake" for each in self._fleet.workers[name].values())
        return awake or not (self.build and self.build.bounds[name].min_replicas)

    def _start_failure(self, tries: int) -> str | None:
        models = self.history.target.models if self.history.target else {}
        for name in sorted(self.changed):
            if (failure := self._fleet.failures.get(models[name].version)) and failure.count >= tries:
                return f"A new replica of '{name}' did not start. {failure.cause}"
        return None

    def _failure(self, refusal: str | None, counts: GatewayCounts | None, now_s: float) -> str | None:
        assert self.history.target is not None
        if cause := self._start_failure(1):
            return cause
        if counts and self._deployed and self._deployed.host_failure:
            return f"A new host did not start. {self._deployed.host_failure}"
        if counts and counts.failure:
            return f"A new gateway did not start. {self.gateway_failure or counts.failure}"
        if refusal:
            return f"A gateway cannot serve the new models. {refusal}"
        workers = (each for name in self.changed for each in self._fleet.workers[name].values())
        if (progress := ({each.id for each in workers if each.state == "awake"}, counts)) != self._progress:
            self._progress, self._moved_s = progress, now_s
        if self._held:
            self._moved_s = now_s
        if now_s - self._moved_s > (timeout_s := self.history.target.timeout_s):
            who = f"replica of '{self._waiting[0]}'" if self._waiting else "gateway"
            return (
                f"A new {who} was not ready after {timeout_s:g} s. Check that the cluster has a place "
                "for it, or raise rollout_timeout_s."
            )
        return None
