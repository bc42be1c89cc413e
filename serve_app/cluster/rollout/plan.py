"""What the builder does about the version that is serving: check the new one, and find it a place."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import ray

from serve_app.cluster.hooks import rollouts
from serve_app.cluster.rollout.watch import working_release
from serve_app.config.file import GATEWAY
from serve_app.config.gpus import GPU_TYPES
from serve_app.config.model import ModelSettings
from serve_app.controller.release import Release, deployment_name, parse_args, replica_settings
from serve_app.core.errors import ConfigError, ForebayError
from serve_app.engines import check_settings
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.models.versions import Versions, pinned, version_keys
from serve_app.sizing.fit import check_fit


@dataclass
class RolloutPlan:
    models: list[ModelSettings] = field(default_factory=list)  # the config's, each at one version
    replicas: dict[str, int] = field(default_factory=dict)  # running now, by deployment name
    new_first: set[str] = field(default_factory=set)  # models whose replica starts before an old one stops
    tried: set[str] | None = None  # models that start a replica though they have none; None is all new ones
    leaving: list[ModelSettings] = field(default_factory=list)  # removed, but kept for the old gateways


def plan_rollout(args: dict[str, Any], code: str) -> RolloutPlan:
    """Raises `ConfigError` for a new config that cannot work. Nothing has stopped by then."""
    if not ray.is_initialized() or (found := rollouts.being_built(args, code)) is None:
        return RolloutPlan([pinned(model, {}) for model in parse_args(args).models])
    app_name, release = found
    plan = RolloutPlan(replicas=rollouts.replica_counts(app_name))
    if (working := working_release(app_name, release)) is None:
        rollouts.store_release(app_name, release, "first")
    versions = rollouts.StoredVersions(app_name)
    if working is not None:
        # Only what the working config names stays. A branch whose rollout failed may be mended by now.
        for key in _version_keys(release) - _version_keys(working):
            versions.pop(key, None)
    elif not any(plan.replicas.values()):
        versions.clear()
    plan.models = [_pinned(model, release, versions) for model in release.settings.models]
    if working is None or GATEWAY not in plan.replicas or release.stopped is not None:
        return plan
    live = release.live
    for model in plan.models:
        if model.as_configured != working.models.get(model.name):
            _check(model)
    nodes, plan.tried, crowded = rollouts.node_resources(), set(), False
    # Added models come first: they keep their place, while a changed one hands its old place on.
    for name in sorted(release.restarted_models(working), key=working.models.__contains__):
        model, old = release.models[name], working.models.get(name)
        free = next((free for _, free in nodes if _fits(model, free)), None)
        if free is not None or live.scaling_of(name).min_replicas:
            plan.tried.add(name)
        if old is None and free is not None:
            free.update({key: free[key] - amount for key, amount in resources_of(model).items()})
        crowded |= old is None and free is None
        if free is not None or old is None or not _can_take_place(model, old, [total for total, _ in nodes]):
            plan.new_first.add(name)
    if not crowded and release.shares_environment(working):
        plan.leaving = [
            _pinned(model, working, versions)
            for name, model in working.models.items()
            if name not in release.models
        ]
    failed = rollouts.stored_release(app_name, "failed")
    if failed and not release.needs_rollout_from(failed) and _puts_at_risk(plan, release, working):
        # KubeRay's operator submits its config again whenever it restarts.
        raise ConfigError(
            f"{failed.stopped} This config has failed before, and another try could stop a working model. "
            "Change it, or apply the last working config first."
        )
    return plan


def _pinned(model: ModelSettings, release: Release, versions: Versions) -> ModelSettings:
    return pinned(model, versions, _replicas_of(model, release))


def _version_keys(release: Release) -> set[str]:
    models = release.settings.models
    return {key for model in models for key in version_keys(model, _replicas_of(model, release)).values()}


def _replicas_of(model: ModelSettings, release: Release) -> str:
    """Changes when all the model's replicas restart, which is when they can take a folder's new files."""
    cause = [replica_settings(model), release.config.get("runtime_env") or {}, release.code]
    return hashlib.sha256(json.dumps(cause, sort_keys=True).encode()).hexdigest()


def _puts_at_risk(plan: RolloutPlan, release: Release, working: Release) -> bool:
    """Whether a model would change untried, or lose a replica, running or starting, before a new one runs."""
    changed = set(release.restarted_models(working))
    kept = {model.name for model in plan.leaving} | plan.new_first
    return not changed <= (plan.tried or set()) or any(
        name not in kept
        if plan.replicas.get(deployment_name(name))
        else working.live.scaling_of(name).min_replicas
        for name in working.models
        if name in changed or name not in release.models
    )


def resources_of(model: ModelSettings) -> dict[str, float]:
    """What one replica takes from its node."""
    wanted = {"GPU": model.gpus, "CPU": int(model.spec.loads_weights and not model.gpus)}
    return {key: amount for key, amount in wanted.items() if amount}


def _fits(model: ModelSettings, resources: dict[str, float]) -> bool:
    right_type = model.gpu is None or f"accelerator_type:{model.gpu}" in resources
    return right_type and all(resources.get(key, 0) >= amount for key, amount in resources_of(model).items())


def _can_take_place(model: ModelSettings, old: ModelSettings, nodes: list[dict[str, float]]) -> bool:
    """Whether stopping an old replica can make a place for a new one."""
    same_kind = resources_of(model).keys() == resources_of(old).keys()
    return same_kind and any(_fits(model, total) and _fits(old, total) for total in nodes)


def _check(model: ModelSettings) -> None:
    try:
        load_served_model(model)
        check_fit(model, download=True)
        check_settings(model, GPU_TYPES.get(model.gpu or ""))
    except ForebayError as error:
        raise ConfigError(f"The model '{model.name}' cannot be served. {error}") from None
