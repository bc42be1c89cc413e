"""Under `forebay up`, HAProxy reaches each gateway through a Unix socket as well as its port.

A frame costs less than half as much on one. But where TCP would try again, a Unix socket with a full
backlog refuses the connection, so the port takes all the connections beyond a backlog's worth.
"""

import asyncio
import os
import socket
from pathlib import Path
from typing import Any

from uvicorn import Server
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_BACKLOG = 2048  # uvicorn's
_CHECKS = 16  # room in the backlog for HAProxy's health checks
_SERVERS = "    # Servers in this backend\n"
_SOCKET_SERVERS = """\
    {%- for server in backend.servers %}
    server {{ server.name }}-socket unix@PATH weight 256 maxconn MOST check \
observe layer4 error-limit {{ config.observe_error_limit }} on-error mark-down
    {%- endfor %}
"""


def socket_environment() -> dict[str, str]:
    return {
        "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.{use_sockets.__name__}",
        # A dead gateway is left out after three errors on its socket and three on its port.
        "RAY_SERVE_HAPROXY_RETRIES": "6",
    }


def use_sockets() -> None:
    """Ray calls this first in each process, before it knows which will run HAProxy or a gateway."""
    from ray.serve._private import haproxy, http_util, replica

    folder = Path(os.environ["RAY_SERVE_HAPROXY_SOCKET_PATH"]).parent

    async def start_server(app: Any, options: Any, **rest: Any) -> tuple[asyncio.Task[None], Server]:
        task, server = await http_util.start_asgi_http_server(app, options, **rest)
        add_socket(server, _path(folder, options.port))
        return task, server

    vars(replica)["start_asgi_http_server"] = start_server
    vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"] = with_sockets(vars(haproxy)["HAPROXY_CONFIG_TEMPLATE"], folder)


def with_sockets(template: str, folder: Path) -> str:
    """Ray's template of HAProxy's config, with a second server line for each gateway."""
    backlog = min(int(Path("/proc/sys/net/core/somaxconn").read_text()), _BACKLOG)
    lines = _SOCKET_SERVERS.replace("MOST", str(max(backlog - _CHECKS, 1)))
    return template.replace(_SERVERS, _SERVERS + lines.replace("PATH", _path(folder, "{{ server.port }}")), 1)


def add_socket(server: Server, path: str) -> None:
    """Have a server that has yet to start listen at `path` too."""
    Path(path).unlink(missing_ok=True)  # of the last gateway that had this port
    listener, start = socket.socket(socket.AF_UNIX), server.startup
    listener.bind(path)
    listener.listen(_BACKLOG)

    async def start_both(sockets: list[socket.socket] | None = None) -> None:
        await start([*(sockets or ()), listener])

    server.startup = start_both  # type: ignore[method-assign]
    server.config.http = _LoopbackProtocol


class _LoopbackProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn believes `X-Forwarded-Proto` only from loopback, and a Unix socket has no address.
        if self.client is None:
            self.client, self.server = ("127.0.0.1", 0), (self.config.host, self.config.port)


def _path(folder: Path, port: int | str) -> str:
    return f"{folder}/gateway-{port}.sock"
