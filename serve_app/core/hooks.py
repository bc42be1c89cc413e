"""Which hooks into other projects' internals this process does without, and why. `/status` lists them."""

import logging
import os

from msgspec import Struct

from serve_app.core.errors import ConfigError

logger = logging.getLogger("forebay")

SWITCH = "FOREBAY_DISABLE_SPEED_HOOKS"
SPEED_HOOKS = (
    "direct_ingress",
    "chunk_writer",
    "plain_routes",
    "gateway_sockets",
    "lean_ray",
    "vllm_steps",
    "vllm_head_start",
    "vllm_prefill_limit",
)
"""The hooks that change no answer, and only make Forebay faster."""


class LostHook(Struct, frozen=True):
    name: str
    effect: str  # what is slower, or refused, without it
    reason: str


_lost: dict[str, LostHook] = {}


def lost_hooks() -> list[LostHook]:
    return list(_lost.values())


def note_lost_hook(name: str, effect: str, reason: str) -> None:
    if name not in _lost:
        logger.warning("The hook %s is off. %s %s", name, reason, effect)
    _lost[name] = LostHook(name, effect, reason)


def use_speed_hook(name: str, effect: str, misfit: str | None = None) -> bool:
    """Whether to install a hook for speed. `misfit` says why it does not fit, if it does not."""
    if name in disabled_speed_hooks():
        _lost[name] = LostHook(name, effect, f"{SWITCH} turns it off.")
        return False
    if misfit:
        note_lost_hook(name, effect, misfit)
    return not misfit


def disabled_speed_hooks() -> set[str]:
    names = set(os.environ.get(SWITCH, "").lower().replace(",", " ").split())
    if unknown := names - {"all", *SPEED_HOOKS}:
        raise ConfigError(
            f"{SWITCH} names '{min(unknown)}', which is no hook. "
            f"Set it to 'all', or to some of: {', '.join(SPEED_HOOKS)}."
        )
    return set(SPEED_HOOKS) if "all" in names else names
