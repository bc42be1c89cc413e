"""`/keys`: operators create, limit, expire and revoke API keys. A client sees only its own."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Query, Request
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace
from pydantic import Field
from starlette.responses import Response

from serve_app.config.base import suggest
from serve_app.config.file import validate
from serve_app.config.keys import KEYS_VARIABLE
from serve_app.config.live import DEFAULT_SHARE, Share
from serve_app.core.errors import ConfigError, Conflict, Forbidden, InvalidRequest, NotFound
from serve_app.core.request import ANONYMOUS
from serve_app.gateway.accounts.keys import KEPT_CHANGES, Action, KeyChange, StoredKey, new_secret
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.errors import plain_form
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.keys import Source
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.stored import Stored

ERROR_FORMS = dict.fromkeys(("/keys", "/key-changes"), plain_form)

_OFF = "Keys cannot be managed over HTTP here."
_PLACES = {"environment": KEYS_VARIABLE, "file": "the keys file"}


class KeySettings(Share):
    """What is left out stays as it is. Null removes a setting, so that `shares` decides it again."""

    expires_at: int | None = Field(None, gt=0, lt=2**33)
    """Unix seconds."""


class NewKey(KeySettings):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")
    inherit: bool = False
    """Allow a name that an earlier key had. The new key gets that one's stored items and usage."""


Settings = TypeVar("Settings", bound=KeySettings)


class Key(Struct, kw_only=True):
    name: str
    source: Source
    status: Literal["active", "expired", "revoked", "shadowed"] = "active"
    role: Literal["operator", "client"]
    limits: dict[str, Any]  # those in force
    own_limits: dict[str, Any] = {}  # those that were set over HTTP
    spent: dict[str, float] | None  # under the names of the four budgets; only from GET, with a store
    hint: str | None = None
    expires_at: int | None = None
    created_at: int | None = None
    created_by: str | None = None
    revoked_at: int | None = None
    secret: str | UnsetType = UNSET  # only in the reply that makes it


class KeyList(Struct):
    data: list[Key]
    currency: str


class KeyChanges(Struct):
    data: list[KeyChange]
    has_more: bool


class _Keys:
    def __init__(self, service: Service, stored: Stored) -> None:
        self._service, self._stored = service, stored
        self._ring, self._store = service.keys, service.keys.stored

    async def listed(self, caller: str, name: str | None = None) -> list[Key]:
        """A stored key comes after the key of the environment or the file that shadows it."""
        if self._stored.on:
            await self._store.read()
        sources = self._ring.configured if self._ring.required else {}
        keys = [self._shown(one, source) for one, source in sources.items() if name in (None, one)]
        keys += (self.shown(key) for key in self._store.by_name.values() if name in (None, key.name))
        if not self._ring.is_operator(caller):
            keys = [key for key in keys if key.name == caller][:1]
            for key in keys:
                key.created_by = None  # a client never learns another key's name
        if self._stored.on:
            await self._service.ledger.sync([key.name for key in keys])
            for key in keys:
                key.spent = self._service.ledger.budgets.spent(key.name)
        return sorted(keys, key=lambda key: key.name)

    def shown(self, key: StoredKey) -> Key:
        shown = self._shown(key.name, "store")
        shown.status = key.status(self._store.clock())
        if shown.status != "revoked" and key.name in self._ring.configured:
            shown.status = "shadowed"
        if shown.status in ("revoked", "shadowed"):
            shown.limits = {name: value for name, value in key.limits.items() if name != "role"}
        shown.role, shown.own_limits = key.limits.get("role", "client"), key.limits
        for field in ("hint", "expires_at", "created_at", "created_by", "revoked_at"):
            setattr(shown, field, getattr(key, field))
        return shown

    def operator(self, request: Request) -> str:
        """Keys are on or off by the config alone, so no state of the store can open or lock a server."""
        if not self._ring.required:
            raise Forbidden(
                "This server has no API keys, so nobody can be told from its operator. Start it with "
                f"{KEYS_VARIABLE}=operator:SECRET, and manage the other keys with that one."
            )
        self._ring.require_operator(name := str(request.state.key_name), "manage keys")
        self._stored.require(_OFF)
        return name

    async def read(self, request: Request, kind: type[Settings]) -> tuple[Settings, dict[str, Any]]:
        """The body, and the settings that it gives, with None for those that it removes."""
        document = await read_body(request, self._service.live().limits, dict)
        try:
            body = validate(kind, document, "")
        except ConfigError as error:
            raise InvalidRequest(str(error).removeprefix(": ")) from None
        for model in body.models or ():
            if self._service.names.find(model) is None:
                known = [name for each in self._service.settings.models for name in each.names]
                raise InvalidRequest(f"models: no model is named '{model[:200]}'. {suggest(model, known)}")
        if len(body.cache_group or "") > 64:
            raise InvalidRequest("cache_group: a group's name has at most 64 characters.")
        given = {name: getattr(body, name) for name in document if name in KeySettings.model_fields}
        if body.models:
            given["models"] = list(dict.fromkeys(body.models))
        return body, {name: None if document[name] is None else value for name, value in given.items()}

    async def create(self, by: str, body: NewKey, settings: dict[str, Any]) -> Key:
        name, secret, now = body.name, new_secret(), self._store.clock()
        if name in (ANONYMOUS, DEFAULT_SHARE):
            raise InvalidRequest(f"The name '{name}' is reserved. Choose another.")
        if body.expires_at is not None and body.expires_at <= now:
            raise InvalidRequest("expires_at: that time has passed. Give a later one, in Unix seconds.")
        self._check_not_configured(name)
        has_past = await (await self._service.ledger.settled()).knows(name) or await self._stored.holds(name)

        def created(old: StoredKey | None) -> StoredKey:
            if old and old.revoked_at is None:
                raise Conflict(
                    f"A key named '{name}' exists. POST /keys/{name}/rotate gives it a new secret."
                )
            if (old or has_past) and not body.inherit:
                raise Conflict(
                    f"An earlier key was named '{name}', and a new one would get its stored items and its "
                    'usage. Choose another name, or send "inherit": true if that is what you want.'
                )
            return _with(StoredKey(name=name, created_at=int(now), created_by=by), settings).with_secret(
                secret
            )

        recorded = settings | ({"inherit": True} if body.inherit else {})
        return replace(
            self.shown(await self._store.change(name, created, by, "create", recorded)), secret=secret
        )

    async def change(
        self, by: str, name: str, action: Action, rule: Callable[[StoredKey], StoredKey], **settings: Any
    ) -> Key:
        def changed(old: StoredKey | None) -> StoredKey:
            if old is None or old.revoked_at is not None or action != "revoke":
                self._check_not_configured(name)
            if old is None:
                raise _not_found()
            if old.revoked_at is not None and action != "revoke":
                raise Conflict(f"The key '{name}' is revoked, and that cannot be undone. Create a new one.")
            return old if old.revoked_at is not None else rule(old)

        return self.shown(await self._store.change(name, changed, by, action, settings))

    def _check_not_configured(self, name: str) -> None:
        if source := self._ring.configured.get(name):
            raise Conflict(
                f"The key '{name}' belongs to {_PLACES[source]}. Change or remove it there, and set its "
                "limits under 'shares'."
            )

    def _shown(self, name: str, source: Source) -> Key:
        share = self._service.live().share_of(name)
        limits = share.model_dump(exclude_defaults=True, exclude={"role"})
        role: Literal["operator", "client"] = "operator" if self._ring.is_operator(name) else "client"
        return Key(name=name, source=source, role=role, limits=limits, spent=None)


def _with(key: StoredKey, settings: dict[str, Any]) -> StoredKey:
    merged = key.limits | {"expires_at": key.expires_at} | settings
    expires_at = merged.pop("expires_at")
    return replace(key, expires_at=expires_at, limits={k: v for k, v in merged.items() if v is not None})


def _not_found() -> NotFound:
    return NotFound("No key has that name. GET /keys lists them.")


def router(service: Service, stored: Stored) -> APIRouter:
    routes, keys = APIRouter(tags=["Keys"], default_response_class=Response), _Keys(service, stored)

    @routes.get("/keys", openapi_extra=describe(reply=KeyList))
    async def list_keys(request: Request) -> Response:
        """Every key, with its source, limits and spending. A client gets only its own."""
        return json_reply(KeyList(await keys.listed(request.state.key_name), service.live().currency))

    @routes.post("/keys", openapi_extra=describe(NewKey, Key))
    async def create_key(request: Request) -> Response:
        """Only this reply has the secret."""
        return _once(await keys.create(keys.operator(request), *await keys.read(request, NewKey)))

    @routes.get("/keys/{name}", openapi_extra=describe(reply=Key))
    async def get_key(request: Request, name: str) -> Response:
        if not (found := await keys.listed(request.state.key_name, name)):
            raise _not_found()
        return json_reply(found[0])

    @routes.patch("/keys/{name}", openapi_extra=describe(KeySettings, Key))
    async def update_key(request: Request, name: str) -> Response:
        """Change a key's limits, role or expiry."""
        by, (_, settings) = keys.operator(request), await keys.read(request, KeySettings)
        return json_reply(await keys.change(by, name, "update", lambda key: _with(key, settings), **settings))

    @routes.post("/keys/{name}/rotate", openapi_extra=describe(reply=Key))
    async def rotate_key(request: Request, name: str) -> Response:
        """Replace the secret. The key keeps its limits, usage and stored items."""
        by, secret = keys.operator(request), new_secret()
        key = await keys.change(by, name, "rotate", lambda key: key.with_secret(secret))
        return _once(replace(key, secret=secret))

    @routes.delete("/keys/{name}", openapi_extra=describe(reply=Key))
    async def revoke_key(request: Request, name: str) -> Response:
        """Refuse the key for good, end its open requests and cancel its stored work."""
        by, now = keys.operator(request), int(service.keys.stored.clock())
        return json_reply(await keys.change(by, name, "revoke", lambda key: replace(key, revoked_at=now)))

    @routes.get("/key-changes", openapi_extra=describe(reply=KeyChanges))
    async def list_key_changes(
        request: Request, name: str | None = None, limit: Annotated[int, Query(ge=1, le=KEPT_CHANGES)] = 100
    ) -> Response:
        """Who changed which key, and how, newest first."""
        keys.operator(request)
        found = [change for change in await service.keys.stored.changes() if name in (None, change.name)]
        return json_reply(KeyChanges(found[:limit], len(found) > limit))

    return routes


def _once(key: Key) -> Response:
    reply = json_reply(key)
    reply.headers["cache-control"] = "no-store"
    return reply
