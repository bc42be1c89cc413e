"""Who is calling, in what role, and what they may use. The keys file may change while the server runs."""

import hashlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any, Literal

from cachetools import LRUCache

from serve_app.config.keys import Keys, Sources, digest, parse_keys, read_sources, share_mismatches
from serve_app.config.live import DEFAULT_SHARE, LiveSettings
from serve_app.core.adapters import Adapter
from serve_app.core.errors import Forbidden, ModelNotFound, Unauthorized, Unavailable
from serve_app.core.request import ANONYMOUS
from serve_app.gateway.accounts.keys import SECRET_PREFIX, StoredKeys
from serve_app.gateway.accounts.periods import spelt
from serve_app.gateway.frontend.names import Named

OPERATOR = "operator"
REREAD_S = 1.0
# A file that is being rewritten lacks keys for a moment.
REVOKED_AFTER_S = 2.0
# Kubernetes can take this long to bring a new key to every gateway.
UNSEEN_REVOKED_AFTER_S = 150.0

Source = Literal["environment", "file", "store"]

logger = logging.getLogger("forebay")


class Keyring:
    """A name in the variable or the file belongs to that source, and shadows a stored key of that name."""

    def __init__(self, live: Callable[[], LiveSettings], clock: Callable[[], float] = time.monotonic) -> None:
        self.exposed = False  # whether the server listens beyond loopback
        self._live, self._clock = live, clock
        self._keys = Keys(Sources("", None))
        self.stored = StoredKeys()
        self._sources: dict[str, Source] = {}  # of the names in the variable and the file
        self._limits: dict[str, dict[str, Any]] = {}
        self._names: set[str] = set()
        self._merged_from: object = None
        self._seen: LRUCache[str, None] = LRUCache(2**16)
        self._missing_since: LRUCache[str, tuple[float, float]] = LRUCache(2**16)
        self._read_from: object = None
        self._read_at = -math.inf
        self._read_under: LiveSettings | None = None

    @property
    def required(self) -> bool:
        self._refresh()
        return self._keys.sources.required

    @property
    def names(self) -> set[str]:
        self._refresh()
        return self._names

    @property
    def configured(self) -> dict[str, Source]:
        self._refresh()
        return self._sources

    @property
    def stored_limits(self) -> dict[str, dict[str, Any]]:
        """Of the stored keys that are neither revoked nor shadowed. One object until they change."""
        self._refresh()
        return self._limits

    def is_stored(self, name: str) -> bool:
        """Of a key that has just been identified."""
        return name in self._limits

    def identify(self, authorization: bytes | None, api_key: bytes | None = None) -> str:
        """The name of the key in an Authorization header (`Bearer KEY` or bare), or else in `x-api-key`."""
        live = self._refresh()
        if self._keys.sources.required:
            name = self._name_in(authorization, api_key)
        elif self.exposed and not live.http.allow_anonymous:
            raise Forbidden("This server has no API keys, and http.allow_anonymous is not set.")
        else:
            name = ANONYMOUS
        if not live.has_share(name):
            raise Forbidden(
                f"The key '{name}' has no share of this server. Its operator must add '{name}', or an "
                f"entry named '{DEFAULT_SHARE}', under 'shares' in the Gateway's user_config."
            )
        return name

    def is_operator(self, name: str) -> bool:
        live = self._refresh()
        role = live.share_of(name).role
        if name == OPERATOR and name not in live.shares:
            role = "operator"
        if role or not self._keys.sources.required:
            return role != "client"
        # A customer's key does not become the operator's because the others cannot be read, or are gone.
        if self._sources.keys() != {name} or self._in_doubt():
            return False
        return all(share.role != "operator" or one in self._limits for one, share in live.shares.items())

    def require_operator(self, name: str, action: str) -> None:
        if not self.is_operator(name):
            raise Forbidden(
                f"The key '{name}' is a client's, and only an operator's key may {action}. Use a key that "
                f"is named '{OPERATOR}', or give this one 'role: operator' under 'shares'."
            )

    def standing(self, name: str) -> Literal["valid", "paused", "revoked"]:
        """For stored work. While a key is paused, its work should neither run nor be given up."""
        live = self._refresh()
        if not self._keys.sources.required:
            return "valid"
        if name in self._sources:
            return "valid" if live.has_share(name) else "paused"
        key = self.stored.by_name.get(name)
        if key and key.revoked_at is None:
            return "valid" if key.status(self.stored.clock()) == "active" else "paused"
        if self._in_doubt():
            return "paused"
        since_s, reads = self._missing_since.setdefault(name, (self._read_at, self.stored.reads))
        # Another gateway may just have created it. The second read from now on is sure to show that.
        if self.stored.reads < reads + 2:
            return "paused"
        if not self._keys.sources.path or (key and name not in self._seen):
            return "revoked"
        missing_s = self._read_at - since_s
        patience_s = REVOKED_AFTER_S if name in self._seen else UNSEEN_REVOKED_AFTER_S
        return "revoked" if missing_s >= patience_s else "paused"

    def _in_doubt(self) -> bool:
        """An empty file is like one that cannot be read: it may be about to be written."""
        sources = self._keys.sources
        return bool(self._keys.problems or (sources.path and not sources.file_text))

    def _name_in(self, *headers: bytes | None) -> str:
        if not any(headers):
            raise Unauthorized("This server needs an API key. Send it as 'Authorization: Bearer KEY'.")
        fault, is_unread = "is not valid", False
        for header in filter(None, headers):
            scheme, _, rest = header.strip().partition(b" ")
            secret = (rest if scheme.lower() == b"bearer" else header).strip()
            # The look-up's time depends only on digests, which tell nothing about any key.
            if name := self._keys.names.get(hashed := digest(secret)):
                return name
            if (key := self.stored.by_digest.get(hashed)) and key.name not in self._sources:
                if (status := key.status(self.stored.clock())) == "active":
                    return key.name
                when = spelt(key.revoked_at or key.expires_at or 0)
                fault = f"was revoked at {when}" if status == "revoked" else f"expired at {when}"
            is_unread |= not self.stored.reads and secret.startswith(SECRET_PREFIX.encode())
        if is_unread:
            raise Unavailable("This gateway has not been able to read the stored keys yet. Try again.")
        raise Unauthorized(f"The API key {fault}.")

    def _refresh(self) -> LiveSettings:
        live, now = self._live(), self._clock()
        if live is not self._read_under or now - self._read_at >= REREAD_S:
            sources = read_sources(live)
            if (sources, self.exposed, live) != self._read_from:
                self._read_from = sources, self.exposed, live
                self._take(parse_keys(sources, exposed=self.exposed), live)
            self._read_under, self._read_at = live, now
        if self._merged_from is not self.stored.by_name:
            self._merge()
        return live

    def _merge(self) -> None:
        self._merged_from = stored = self.stored.by_name
        limits = {
            name: key.limits
            for name, key in stored.items()
            if key.revoked_at is None and name not in self._sources and self._keys.sources.required
        }
        if limits != self._limits:
            self._limits = limits
            self._missing_since.clear()
        self._names = {*self._sources, *limits}

    def _take(self, keys: Keys, live: LiveSettings) -> None:
        if keys.problems:
            # A key that was removed stops at once, and the others' users see no outage.
            keys.names = dict(keys.names.items() & self._keys.names.items())
            logger.error("%s Until that is mended, every new key is refused.", keys.problems[0])
        elif keys.sources.unreadable:
            logger.error("%s Its keys are refused until it can be.", keys.sources.unreadable)
        elif keys.sources.required and not keys.names:
            logger.error("API keys are on and none is listed, so every request is refused.")
        elif mismatches := share_mismatches(self._without_stored(live), keys):
            logger.warning("\n".join(mismatches[:10]))
        in_variable = parse_keys(Sources(keys.sources.variable, None), exposed=False).names.values()
        self._keys, self._merged_from = keys, None
        self._sources = dict.fromkeys(keys.names.values(), "file")
        self._sources.update(dict.fromkeys(self._sources.keys() & in_variable, "environment"))
        self._seen.update(dict.fromkeys(self._sources))
        self._missing_since.clear()

    def _without_stored(self, live: LiveSettings) -> LiveSettings:
        shares = {name: share for name, share in live.shares.items() if name not in self.stored.by_name}
        return live.model_copy(update={"shares": shares})


def may_use(live: LiveSettings, key_name: str, named: Named) -> bool:
    allowed = live.share_of(key_name).models
    return allowed is None or any(name in allowed for name in named.access_names)


def check_access(live: LiveSettings, key_name: str, named: Named | None) -> None:
    """A key with a list of models gets one answer for all else, so it cannot find out what else is served."""
    allowed = live.share_of(key_name).models
    if allowed is not None and not (named and may_use(live, key_name, named)):
        listed = ", ".join(allowed) or "none"
        raise ModelNotFound(f"The key '{key_name}' has no such model. Its models: {listed}.")


def cache_salt(
    live: LiveSettings, key_name: str, client_salt: str | None, adapter: Adapter | None = None
) -> str | None:
    """Hashed with its owner, so that no salt a client sends can lead into another key's cache."""
    share = live.share_of(key_name)
    owner: tuple[str, str] | None = None
    if share.cache_group:
        owner = "group", share.cache_group
    elif key_name != ANONYMOUS:
        owner = "key", key_name
    if owner is None and client_salt is None:
        return adapter.digest if adapter else None
    return hashlib.sha256(repr((owner, client_salt, adapter and adapter.digest)).encode()).hexdigest()[:32]
