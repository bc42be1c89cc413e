"""One application's entry in a Serve config, and what its builder made of it."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from serve_app.config.file import GATEWAY, parse_live, validate
from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import ConfigError
from serve_app.policy.scaling import Bounds
from serve_app.protocol.hosts import Group

DRAIN_TIMEOUT_S = 600
STOPPED = "stopped_rollout"
"""The key in `args` under which a restored config carries the cause."""

# Replicas never read these. A setting that is missing here only costs a needless restart.
_OF_THE_GATEWAY = {
    "aliases",
    "chat_template",
    "chat_template_kwargs",
    "generation_config",
    "sampling_defaults",
    "tool_format",
    "reasoning_format",
    "split_reasoning",
    "reason_before_constraint",
    "strict_tools",
    "hold_call_tokens",
    "matryoshka",
}


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def replica_settings(model: ModelSettings) -> dict[str, Any]:
    return model.model_dump(exclude=_OF_THE_GATEWAY)


def parse_args(args: dict[str, Any]) -> Settings:
    return validate(Settings, {key: value for key, value in args.items() if key != STOPPED}, "args")


@dataclass(frozen=True)
class Release:
    config: dict[str, Any]
    code: str = ""  # the version of Forebay that builds it

    @cached_property
    def settings(self) -> Settings:
        """Raises `ConfigError`."""
        return parse_args(self._args)

    @cached_property
    def live(self) -> LiveSettings:
        """Raises `ConfigError`."""
        return parse_live(self.gateway.get("user_config"), self.settings)

    @property
    def is_valid(self) -> bool:
        try:
            return self.live is not None
        except ConfigError:
            return False

    @property
    def stopped(self) -> str | None:
        """Why this config was brought back, if it was."""
        return self._args.get(STOPPED)

    def restored(self, cause: str) -> "Release":
        return Release(self.config | {"args": self._args | {STOPPED: cause}}, self.code)

    def needs_rollout_from(self, earlier: "Release") -> bool:
        return self._processes != earlier._processes

    @property
    def _args(self) -> dict[str, Any]:
        return self.config.get("args") or {}

    @property
    def gateway(self) -> dict[str, Any]:
        return next((each for each in self.config.get("deployments", []) if each["name"] == GATEWAY), {})

    @property
    def _processes(self) -> tuple[Any, ...]:
        """All but the live settings and the number of gateways."""
        args = {key: value for key, value in self._args.items() if key != STOPPED}
        return args, self.config.get("runtime_env") or {}, self.code, self.gateway.get("ray_actor_options")


@dataclass(frozen=True)
class ModelVersion:
    """A model with its files pinned."""

    name: str
    fingerprint: str
    version: str  # of all that a worker reads
    digest: str  # of all that a gateway reads
    groups: tuple[Group, ...]  # whose hosts can run it, in order of preference
    settings: ModelSettings = field(compare=False)

    @cached_property
    def variants(self) -> dict[str | None, ModelSettings]:
        """By GPU type, the preferred first."""
        return {each.gpu_type: each for each in self.settings.variants}

    def precisions(self, gpus: Collection[str | None]) -> tuple[str, ...]:
        """That its replicas may have. If it names no GPU type, that depends on the `gpus` that it is on."""
        found = {each.precision(gpu) for each in self.variants.values() for gpu in gpus or [None]}
        return tuple(sorted(found))

    def settings_on(self, group: Group) -> ModelSettings:
        return self.variants.get(group.gpu, self.settings)


@dataclass(frozen=True)
class Build:
    release: Release
    models: dict[str, ModelVersion]
    environments: dict[Group, dict[str, Any]]  # each group that has a deployment, with its `runtime_env`
    bounds: dict[str, Bounds]  # as configured when it was built
    timeout_s: float  # `rollout_timeout_s`
    time_s: float  # Unix time, which also names it
    is_valid: bool  # its release, which is slow to parse again

    @classmethod
    def of(
        cls,
        release: Release,
        pinned: Sequence[ModelSettings],
        environment: dict[str, Any],
        served: "Build | None",
        time_s: float,
    ) -> "Build":
        """It keeps the groups of the build that serves, so that going back restarts nothing."""
        stamp = digest_of(environment, release.code)
        has_spot = any(model.spot for model in pinned)
        groups = {model.name: _groups_of(model, stamp, has_spot) for model in pinned}
        environments = {group: environment for own in groups.values() for group in own}
        models = {}
        for model in pinned:
            own = groups[model.name]
            # A model that takes any GPU can use the hosts that others have asked for by type.
            usable = (
                each
                for group in own
                for each in (group, *environments)
                if each == group or replace(each, gpu=None) == group
            )
            models[model.name] = ModelVersion(
                model.name,
                model.fingerprint,
                digest_of(replica_settings(model), model.folder_stamps, stamp),
                digest_of(model.model_dump(), model.folder_stamps),
                tuple(dict.fromkeys(usable)),
                model,
            )
        if served is not None:
            kinds = {it.kind for each in served.models.values() for it in each.groups}
            environments |= {it: own for it, own in served.environments.items() if it.kind in kinds}
        live = release.live if release.is_valid else LiveSettings()
        bounds = {name: Bounds(**live.scaling_of(name).model_dump()) for name in models}
        # A copy, so that what `release` has parsed does not travel with it.
        plain = Release(release.config, release.code)
        return cls(
            plain, models, environments, bounds, release.settings.rollout_timeout_s, time_s, release.is_valid
        )


def _groups_of(model: ModelSettings, stamp: str, has_spot: bool) -> list[Group]:
    """Once a model has `spot`, the others keep off such nodes. Until then, a node's label does not count."""
    markets = (True, False) if model.spot else (False if has_spot else None,)
    cpus = int(model.spec.loads_weights and not model.gpus)
    return [
        Group(each.gpus, each.gpu_type, cpus, stamp, spot, each.nodes)
        for spot in markets
        for each in model.variants
    ]
