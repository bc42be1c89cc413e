"""What every request passes through: the checks of host, origin and key, error replies and the record."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.core.errors import ModelReplaced
from serve_app.core.status import Quota
from serve_app.core.trail import current_trail
from serve_app.gateway.accounts.tab import Tab, current_tab
from serve_app.gateway.api.http.errors import ClientLeft, ErrorForm, openai_form, plain_form, presentable
from serve_app.gateway.api.http.handover import BODY, Successor, hand_over
from serve_app.gateway.api.http.origins import RawHeaders, check_host, cors_headers, preflight_response
from serve_app.gateway.api.http.records import Records
from serve_app.gateway.api.http.streaming import OPEN_WRITER, SERVER_SEND
from serve_app.gateway.frontend.service import Service

PUBLIC_PATHS = frozenset({"/", "/health", "/ping", "/ui"})
ANTHROPIC_HEADER = b"anthropic-version"  # tells Anthropic's clients from OpenAI's on a path that both use
_PUBLIC_FOLDER = "/ui/"
_OPERATOR_PATHS = frozenset({"/load", "/metrics", "/status"})
# Counting probes and scrapes would make the share of failed requests look smaller than it is.
_UNCOUNTED_PATHS = _OPERATOR_PATHS | {"/favicon.ico"}


def is_public(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in PUBLIC_PATHS or path.startswith(_PUBLIC_FOLDER))


def route_path(scope: Scope) -> str:
    """The path as the router sees it, without the prefix that the app is mounted at."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return (path[len(root) :] or "/") if f"{path}/".startswith(f"{root}/") else path


def _drop_second_root(scope: Scope, routes: Sequence[str]) -> None:
    """uvicorn prepends `root_path`, so it comes twice behind a proxy that does not strip it."""
    root, path = scope["root_path"], route_path(scope)
    # With a root such as /v1, the second /v1 belongs to the route and must stay.
    if path.startswith(f"{root}/") and not any(route.startswith(f"{root}/") for route in routes):
        scope["path"] = path


def _rate_limit_headers(quota: Quota) -> RawHeaders:
    """OpenAI's `x-ratelimit-*` headers, for a key that has limits a minute."""
    return [
        (f"x-ratelimit-{figure}-{unit}".encode(), str(value).encode())
        for unit, budget in (("requests", quota.requests), ("tokens", quota.tokens))
        if budget is not None
        for figure, value in (
            ("limit", budget.limit),
            ("remaining", budget.remaining),
            ("reset", f"{round(budget.reset_s, 3):g}s"),
        )
    ]


class Gate:
    """Runs before the router, so a new route needs a key without any code of its own.

    A route finds `key_name` in `request.state`, and may leave `model` and `outcome` there for the record.
    """

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        records: Records,
        error_forms: Mapping[str, ErrorForm],
        routes: Sequence[str] = (),
        successor: Successor | None = None,
    ) -> None:
        self._app = app
        self._live, self._quota = service.live, service.backend.quota
        self._records = records
        self._error_forms = error_forms
        self._routes = routes
        self._successor = successor
        self._keyring, self._ledger = service.keys, service.ledger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await self._serve(scope, receive, send)
        else:
            await send({"type": "websocket.close", "code": 1008})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("root_path"):
            _drop_second_root(scope, self._routes)
        path, headers = route_path(scope), dict(scope["headers"])
        public = is_public(scope["method"], path)
        counted = not public and path not in _UNCOUNTED_PATHS
        state = scope["state"] = dict(scope.get("state") or ())
        record = self._records.begin(scope["method"], headers) if counted else None
        extra_headers: RawHeaders = [(b"x-forebay-request-id", record.id.encode())] if record else []
        outer_trail = current_trail.set(record.trail if record else None)
        outer_tab = current_tab.set(tab := Tab(self._ledger))
        scope.setdefault(SERVER_SEND, send)
        status = 0

        def reply(message: Message) -> Any:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    *extra_headers,
                    *self._headers_about(state),
                ]
            return send(message)

        try:
            http = self._live().http
            if not self._keyring.required and not http.allow_anonymous:
                check_host(headers.get(b"host", b""), (scope.get("server") or [""])[0], http.allowed_hosts)
            extra_headers += (cors := cors_headers(headers, http.allowed_origins))
            if cors and scope["method"] == "OPTIONS":
                counted = False
                await preflight_response(headers)(scope, receive, reply)
                return
            if not public:
                state["key_name"] = tab.key_name = self._identify(headers, path)
                tab.revocable = self._keyring.is_stored(tab.key_name)
            try:
                await self._app(scope, receive, reply)
            except ModelReplaced as error:
                if BODY not in scope or (self._successor is None and error.patience_s is not None):
                    raise
                tab.close()  # or what it has reserved could hold up the same request's next try
                counted = not await hand_over(
                    self._successor, error, scope, receive, send, started=bool(status)
                )
                if counted:
                    raise
        except asyncio.CancelledError:
            # This is how Ray Serve says that the client left.
            state["outcome"] = ClientLeft.code
            raise
        except Exception as error:
            # Python unbinds `error` after this block. Another name would form a cycle with the traceback.
            error = presentable(error)
            state["outcome"] = error.code
            if not status:
                await self._error_form(path, headers)(error)(scope, receive, reply)
        finally:
            # The server's `send` leads back to the scope, and that cycle would wait for a collection.
            scope[SERVER_SEND] = scope[OPEN_WRITER] = None
            current_trail.reset(outer_trail)
            current_tab.reset(outer_tab)
            tab.close(failed=counted and state.get("outcome", "ok") not in ("ok", ClientLeft.code))
            if counted:
                self._records.end(scope, self._route(scope, path), status, record)

    def _error_form(self, path: str, headers: Mapping[bytes, bytes]) -> ErrorForm:
        if ANTHROPIC_HEADER in headers and path.startswith(("/v1/models", "/v1/messages")):
            path = "/v1/messages"
        return self._error_forms.get(path) or (openai_form if path.startswith("/v1/") else plain_form)

    def _identify(self, headers: Mapping[bytes, bytes], path: str) -> str:
        name = self._keyring.identify(headers.get(b"authorization"), headers.get(b"x-api-key"))
        if path.rstrip("/") in _OPERATOR_PATHS:
            self._keyring.require_operator(name, f"read {path}")
        return name

    def _headers_about(self, state: Mapping[str, Any]) -> RawHeaders:
        headers = _rate_limit_headers(self._quota(state["key_name"])) if "key_name" in state else []
        if ignored := state.get("ignored"):
            headers.append((b"x-forebay-ignored", ", ".join(ignored).encode()))
        return headers

    def _route(self, scope: Scope, path: str) -> str:
        # Only a route's pattern may become a label: a path is the client's to choose.
        return getattr(scope.get("route"), "path", path if path in self._error_forms else "other")
