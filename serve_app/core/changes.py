"""Changing a running server's config over HTTP."""

from typing import Any, Literal, Protocol

from msgspec import Struct

Effect = Literal["added", "removed", "restarts", "in place"]


class Change(Struct):
    what: str  # "model NAME", "gateways" or "live settings"
    effect: Effect
    settings: list[str] = []  # the names of those that differ


class Applied(Struct):
    changes: list[Change]
    applied_s: float | None = None  # Unix time, which names the rollout; None if none began


class ConfigState(Struct):
    """How the newest config fares."""

    applied_s: float
    state: Literal["rolling out", "serving", "failed"]
    cause: str | None = None


class Deployer(Protocol):
    """Both block."""

    def apply(self, document: dict[str, Any], /, *, dry_run: bool) -> Applied:
        """Takes a Serve config. Raises `ConfigError`."""

    def state(self) -> ConfigState: ...
