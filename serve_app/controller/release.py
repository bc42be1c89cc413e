"""One application's entry in a Serve config, and what differs between two of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from serve_app.config.file import GATEWAY, parse_live, validate
from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.errors import ConfigError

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


def deployment_name(model: str) -> str:
    return "Worker-" + re.sub(r"[^\w.-]", "--", model)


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
        return parse_live(self._gateway.get("user_config"), self.settings)

    @property
    def is_valid(self) -> bool:
        try:
            return self.live is not None
        except ConfigError:
            return False

    @property
    def models(self) -> dict[str, ModelSettings]:
        return {model.name: model for model in self.settings.models}

    @property
    def stopped(self) -> str | None:
        """Why this config was brought back, if it was."""
        return self._args.get(STOPPED)

    def restored(self, cause: str) -> "Release":
        return Release(self.config | {"args": self._args | {STOPPED: cause}}, self.code)

    def serves(self, running: Mapping[str, int]) -> bool:
        """Whether a client can use any of its models, given each deployment's running replicas."""
        return bool(running.get(GATEWAY)) and any(
            running.get(deployment_name(name)) or not self.live.scaling_of(name).min_replicas
            for name in self.models
        )

    def needs_rollout_from(self, earlier: "Release") -> bool:
        return self._processes != earlier._processes

    def restarted_models(self, earlier: "Release") -> list[str]:
        """The models that need new replicas, added ones included."""
        kept = earlier.models if self.shares_environment(earlier) else {}
        return [
            name
            for name, model in self.models.items()
            if name not in kept or replica_settings(model) != replica_settings(kept[name])
        ]

    def shares_environment(self, other: "Release") -> bool:
        return self._environment == other._environment

    @property
    def _environment(self) -> tuple[dict[str, Any], str]:
        return self.config.get("runtime_env") or {}, self.code

    @property
    def _args(self) -> dict[str, Any]:
        return self.config.get("args") or {}

    @property
    def _gateway(self) -> dict[str, Any]:
        return next((each for each in self.config.get("deployments", []) if each["name"] == GATEWAY), {})

    @property
    def _processes(self) -> tuple[Any, ...]:
        """All that cannot change in a running process."""
        args = {key: value for key, value in self._args.items() if key != STOPPED}
        return args, self._environment, self._gateway.get("ray_actor_options")
