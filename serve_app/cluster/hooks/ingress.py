"""The way from a gateway's socket to its app, in Serve's fast mode.

Serve's own way matches the route twice, starts two tasks, builds a log record that nobody reads, and
reads a whole body ahead into memory. It costs more than all that Forebay does for a short request.
"""

import asyncio
import time
from functools import partial
from typing import Any

from serve_app.cluster.hooks.chunks import chunk_writer, writes_chunks
from serve_app.cluster.hooks.fit import misfit
from serve_app.core.hooks import note_lost_hook, use_speed_hook
from serve_app.gateway.api.http.streaming import OPEN_WRITER, SERVER_SEND

_CHUNKS_AHEAD = 16
_OUTER_SEND = "forebay.outer_send"
_SERVE = "ray.serve._private"
_THREAD_SWITCH = f"{_SERVE}.constants:RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD"
BODY_NEEDS = (
    _THREAD_SWITCH,
    f"{_SERVE}.direct_ingress_http_util:ASGIDIReceiveProxy.queue",
    f"{_SERVE}.direct_ingress_http_util:ASGIDIReceiveProxy._queue",
)
INGRESS_NEEDS = (
    _THREAD_SWITCH,
    f"{_SERVE}.common:RequestMetadata.is_direct_ingress",
    f"{_SERVE}.common:RequestMetadata._request_protocol",
    f"{_SERVE}.http_util:RequestIdMiddleware",
    f"{_SERVE}.replica:Replica._deployment_config",
    f"{_SERVE}.replica:Replica._direct_ingress_asgi",
    f"{_SERVE}.replica:Replica._http_options",
    f"{_SERVE}.replica:Replica._metrics_manager",
    f"{_SERVE}.replica:Replica._route_prefix",
    f"{_SERVE}.replica:Replica._user_callable_asgi_app",
    f"{_SERVE}.replica:ReplicaMetricsManager.dec_num_ongoing_requests",
    f"{_SERVE}.replica:ReplicaMetricsManager.inc_num_ongoing_requests",
    f"{_SERVE}.replica:ReplicaMetricsManager.record_request_metrics",
    f"{_SERVE}.tracing_utils:is_tracing_enabled",
)


def hook_ingress() -> None:
    """Call before Serve starts this replica's HTTP server."""
    if why := misfit(*BODY_NEEDS) or _on_another_thread():
        note_lost_hook("bounded_bodies", "Serve may read a whole body before Forebay checks its size.", why)
    else:
        from ray.serve._private.direct_ingress_http_util import ASGIDIReceiveProxy

        ASGIDIReceiveProxy.queue = property(_bounded_queue)  # type: ignore[assignment, method-assign, unused-ignore]
    why = misfit(*INGRESS_NEEDS) or _on_another_thread()
    direct = use_speed_hook("direct_ingress", "Each request takes Serve's longer way to the app.", why)
    with_writer = writes_chunks(has_uvicorns_send=direct)
    if direct:
        _shorten_ingress(with_writer)


def _on_another_thread() -> str | None:
    """From there Serve can neither call the app directly nor wait for space in a queue."""
    from ray.serve._private.constants import RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD as separate

    return "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD is set." if separate else None


def _bounded_queue(proxy: Any) -> Any:
    if proxy._queue is None:
        proxy._queue = asyncio.Queue(_CHUNKS_AHEAD)
    return proxy._queue


def _shorten_ingress(with_writer: bool) -> None:
    from ray.serve._private.common import RequestMetadata, RequestProtocol
    from ray.serve._private.http_util import RequestIdMiddleware
    from ray.serve._private.replica import Replica
    from ray.serve._private.tracing_utils import is_tracing_enabled

    over_http = RequestMetadata("", "", _request_protocol=RequestProtocol.HTTP, is_direct_ingress=True)
    through_serve, add_request_id = Replica._direct_ingress_asgi, RequestIdMiddleware.__call__

    async def note_send(middleware: Any, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """This innermost middleware of Serve's changes only the headers, so a token can go around it."""
        scope[_OUTER_SEND] = send
        await add_request_id(middleware, scope, receive, send)

    async def ingress(replica: Any, scope: dict[str, Any], receive: Any, send: Any) -> None:
        outer_send = scope.pop(_OUTER_SEND, send)
        prefix, root = replica._route_prefix or "/", scope.get("root_path", "")
        path = scope["path"][len(root) :]
        if (
            scope["type"] != "http"
            or path.startswith("/-/")
            or not path.startswith(prefix)
            or _has_request_options(replica)
            or is_tracing_enabled()
        ):
            await through_serve(replica, scope, receive, send)
            return
        scope["root_path"], scope[SERVER_SEND] = root + prefix.rstrip("/"), outer_send
        if with_writer:
            scope[OPEN_WRITER] = partial(chunk_writer, outer_send)
        # By these counts Serve drains a gateway, and scales the gateways.
        counts, start_s = replica._metrics_manager, time.monotonic()
        counts.inc_num_ongoing_requests(over_http)
        try:
            await replica._user_callable_asgi_app(scope, receive, send)
        finally:
            counts.dec_num_ongoing_requests(over_http)
            latency_ms = (time.monotonic() - start_s) * 1000
            route = getattr(scope.get("route"), "path", prefix)
            counts.record_request_metrics(route=route, latency_ms=latency_ms, is_error=False)

    Replica._direct_ingress_asgi = ingress  # type: ignore[assignment, method-assign, unused-ignore]
    RequestIdMiddleware.__call__ = note_send  # type: ignore[assignment, method-assign, unused-ignore]


def _has_request_options(replica: Any) -> bool:
    """Whether the config has one of Serve's own options for requests, which only its way honours."""
    config = replica._deployment_config
    return bool(
        replica._http_options.request_timeout_s
        or config.max_queued_requests != -1
        or (config.logging_config or {}).get("enable_access_log")
    )
