"""How HAProxy reaches the gateways under `forebay up`.

It dials 127.0.0.1, while Ray has each gateway listen on the server's own host. So with another host it
would find nobody, and with 0.0.0.0 a client could go around its limits. They listen on loopback instead.

For speed, each also has a Unix socket, on which a frame costs less than half as much. But where TCP would
try again, one with a full backlog refuses, so the port takes all the connections beyond a backlog's worth.
"""

import asyncio
import os
import socket
from pathlib import Path
from typing import Any

from serve_app.cluster.hooks.fit import misfit
from serve_app.core.hooks import disabled_speed_hooks, use_speed_hook

_BACKLOG = 2048  # uvicorn's
_CHECKS = 16  # room in the backlog for HAProxy's health checks
_SERVERS = "    # Servers in this backend\n"
_SOCKET_SERVERS = """\
    {%- for server in backend.servers %}
    server {{ server.name }}-socket unix@PATH weight 256 maxconn MOST check \
observe layer4 error-limit {{ config.observe_error_limit }} on-error mark-down
    {%- endfor %}
"""
REQUIRED = {
    "HAProxy": (
        "ray._private.ray_constants:WORKER_PROCESS_SETUP_HOOK_ENV_VAR",
        "ray.serve._private.proxy:start_asgi_http_server",
        "ray.serve._private.replica:start_asgi_http_server",
    )
}
SOCKET_NEEDS = (
    "ray.serve._private.haproxy:HAPROXY_CONFIG_TEMPLATE",
    "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol.client",
    "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol.server",
    "uvicorn:Server.startup",
)
ENVIRONMENT = {
    "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.hook_haproxy",
    # A dead gateway is left out after three errors on its socket and three on its port.
    "RAY_SERVE_HAPROXY_RETRIES": "6",
}


def hook_haproxy() -> None:
    """Ray calls this first in each process, before it knows which will run HAProxy or a gateway."""
    from ray.serve._private import haproxy, http_util, proxy, replica

    folder, why = Path(os.environ["RAY_SERVE_HAPROXY_SOCKET_PATH"]).parent, sockets_misfit()

    async def start_on_loopback(app: Any, options: Any, **rest: Any) -> Any:
        options = options.model_copy(update={"host": "127.0.0.1"})
        return await http_util.start_asgi_http_server(app, options, **rest)

    async def start_gateway(app: Any, options: Any, **rest: Any) -> Any:
        task, server = await start_on_loopback(app, options, **rest)
        if use_speed_hook("gateway_sockets", "HAProxy reaches the gateway over TCP.", why):
            add_socket(server, _path(folder, options.port))
        return task, server

    vars(proxy)["start_asgi_http_server"] = start_on_loopback  # HAProxy's fallback
    vars(replica)["start_asgi_http_server"] = start_gateway
    if not why and "gateway_sockets" not in disabled_speed_hooks():
        vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"] = _with_sockets(_template(), folder)


def sockets_misfit() -> str | None:
    if why := misfit(*SOCKET_NEEDS):
        return why
    return None if _SERVERS in _template() else "Ray's config for HAProxy lists its servers in another way."


def add_socket(server: Any, path: str) -> None:
    """Have a uvicorn server that has yet to start listen at `path` too."""
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

    class LoopbackProtocol(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            # uvicorn believes `X-Forwarded-Proto` only from loopback, and a Unix socket has no address.
            if self.client is None:
                self.client, self.server = ("127.0.0.1", 0), (self.config.host, self.config.port)

    Path(path).unlink(missing_ok=True)  # of the last gateway that had this port
    listener, start = socket.socket(socket.AF_UNIX), server.startup
    listener.bind(path)
    listener.listen(_BACKLOG)

    async def start_both(sockets: list[socket.socket] | None = None) -> None:
        await start([*(sockets or ()), listener])

    server.startup, server.config.http = start_both, LoopbackProtocol


def _template() -> str:
    from ray.serve._private import haproxy

    return str(vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"])


def _with_sockets(template: str, folder: Path) -> str:
    """Ray's template of HAProxy's config, with a second server line for each gateway."""
    backlog = min(int(Path("/proc/sys/net/core/somaxconn").read_text()), _BACKLOG)
    lines = _SOCKET_SERVERS.replace("MOST", str(max(backlog - _CHECKS, 1)))
    return template.replace(_SERVERS, _SERVERS + lines.replace("PATH", _path(folder, "{{ server.port }}")), 1)


def _path(folder: Path, port: int | str) -> str:
    return f"{folder}/gateway-{port}.sock"
