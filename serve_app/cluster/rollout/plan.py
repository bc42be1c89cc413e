"""What the builder does with a config: pin its models' files, and check those that have changed."""

import time
from typing import Any, NamedTuple

import ray

from serve_app.cluster.controller_actor import open_controller
from serve_app.cluster.environment import inherited_environment
from serve_app.cluster.hooks import rollouts
from serve_app.config.gpus import GPU_TYPES
from serve_app.config.model import ModelSettings
from serve_app.controller.release import Build, Release, digest_of, replica_settings
from serve_app.core.errors import ConfigError, ForebayError
from serve_app.engines import check_settings
from serve_app.gateway.frontend.served_model import load_served_model
from serve_app.models.versions import pinned, version_keys
from serve_app.sizing.fit import check_fit


class Plan(NamedTuple):
    build: Build
    app_name: str | None = None  # None if a program deploys it, with no config
    is_first: bool = False


def plan_build(args: dict[str, Any], code: str) -> Plan:
    """Raises `ConfigError` for a new config that cannot work. Nothing has stopped by then."""
    if not ray.is_initialized() or (found := rollouts.being_built(args, code)) is None:
        release = Release({"args": args}, code)
        models = [pinned(model, {}) for model in release.settings.models]
        return Plan(Build.of(release, models, inherited_environment(), None, time.time()))
    app_name, release = found
    versions, working = rollouts.StoredVersions(app_name), rollouts.stored_release(app_name)
    if working is None:
        versions.clear()
    else:
        # Only what the working config names stays. A branch whose rollout failed may be mended by now.
        for key in _version_keys(release) - _version_keys(working):
            versions.pop(key, None)
    models = [pinned(model, versions, _replicas_of(model, release)) for model in release.settings.models]
    if working is None:
        open_controller(app_name, code)  # so that it starts beside the first hosts, and not after them
    elif release.stopped is None:
        _ = release.live  # raises if they are invalid
        for model in models:
            if model.as_configured not in working.settings.models:
                _check(model)
    history = rollouts.stored_history(app_name, code)
    build = Build.of(
        release, models, inherited_environment(), history.served if history else None, time.time()
    )
    return Plan(build, app_name, is_first=working is None and not (history and history.target))


def _version_keys(release: Release) -> set[str]:
    models = release.settings.models
    return {key for model in models for key in version_keys(model, _replicas_of(model, release)).values()}


def _replicas_of(model: ModelSettings, release: Release) -> str:
    """Changes when all the model's replicas restart, which is when they can take a folder's new files."""
    return digest_of(replica_settings(model), release.config.get("runtime_env") or {}, release.code)


def _check(model: ModelSettings) -> None:
    try:
        load_served_model(model)
        for each in model.variants:
            check_fit(each, download=True)
            check_settings(each, GPU_TYPES.get(each.gpu_type or ""))
    except ForebayError as error:
        raise ConfigError(f"The model '{model.name}' cannot be served. {error}") from None
