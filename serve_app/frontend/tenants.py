"""What a key may use: its models, and its part of the prefix cache."""

import hashlib

from serve_app.config.live import LiveSettings
from serve_app.core.adapters import Adapter
from serve_app.core.errors import Forbidden
from serve_app.core.request import ANONYMOUS
from serve_app.frontend.names import Named


def may_use(live: LiveSettings, key_name: str, named: Named) -> bool:
    """The right to a model gives none to its adapters, which may be other tenants'."""
    allowed = live.share_of(key_name).models
    if allowed is None:
        return True
    return named.adapter in allowed if named.adapter else any(name in allowed for name in named.model.names)


def check_access(live: LiveSettings, key_name: str, named: Named) -> None:
    if not may_use(live, key_name, named):
        # Its name stays out: the request may have reached it by an alias, or as the default.
        allowed = ", ".join(live.share_of(key_name).models or ["none"])
        raise Forbidden(f"The key '{key_name}' may not use that model. Its models: {allowed}.")


def cache_salt(
    live: LiveSettings, key_name: str, client_salt: str | None, adapter: Adapter | None = None
) -> str | None:
    """Hashed with its owner, so that no salt a client sends can lead into another key's cache."""
    share = live.share_of(key_name)
    owner: tuple[str, str] | None = None
    if share.cache_group or not share.own_prefix_cache:
        owner = "group", share.cache_group or ""
    elif key_name != ANONYMOUS:
        owner = "key", key_name
    if owner is None and client_salt is None:
        return adapter.digest if adapter else None
    return hashlib.sha256(repr((owner, client_salt, adapter and adapter.digest)).encode()).hexdigest()[:32]
