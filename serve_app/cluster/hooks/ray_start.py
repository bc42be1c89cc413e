"""Starting Ray and Serve for `forebay up`, in ways for which they have no options."""

import logging
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any

from serve_app.cluster.hooks.fit import misfit
from serve_app.cluster.launch.ports import reserve_port
from serve_app.core.errors import StartFailed
from serve_app.core.hooks import use_speed_hook

_LAUNCHED = "_FOREBAY_OWN_RAY"
# They forward logs to drivers, add machines and, with the dashboard off, only report usage.
_UNUSED_PROCESSES = ("start_log_monitor", "start_monitor", "start_api_server")
_AGENT_PORTS = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
REQUIRED = {
    "forebay up": (
        "ray._private.node:Node._ray_params",
        "ray._private.node:Node.start_raylet",
        "ray._private.services:ConsolePopen",
        "ray._private.worker:_worker_logs_enabled",
        "ray._raylet:persist_port",
        "ray._raylet:setproctitle",
        "ray.serve._private.client:ServeControllerClient.deploy_apps",
        "ray.serve._private.client:ServeControllerClient.get_serve_details",
        "ray.serve.context:_get_global_client",
    )
}
LEAN_NEEDS = (
    *(f"ray._private.node:Node.{name}" for name in (*_UNUSED_PROCESSES, "_webui_url")),
    "ray.serve._private.api:_create_controller_and_proxy_refs",
    "ray.serve._private.constants:HTTP_PROXY_TIMEOUT",
    "ray.serve.context:_set_global_client",
)


def prepare_ray(watch: Callable[[int], None], title: str | None) -> None:
    """Call before `ray.init`. `watch` is told the pid of each process that Ray starts."""
    import ray
    from ray._private import services
    from ray._private.node import Node

    def start(*args: Any, **options: Any) -> subprocess.Popen[Any]:
        # A signal to this process's group must not reach Ray's, or nothing would be left to drain.
        process = subprocess.Popen(*args, **options, start_new_session=True)
        watch(process.pid)
        return process

    services.ConsolePopen = start  # type: ignore[assignment, misc]
    allow_slow_agents()
    if title:
        ray._raylet.setproctitle(title)  # type: ignore[attr-defined]
    # Ray would print a long paragraph for each process that dies, which Forebay reports in a line.
    ray._private.worker._worker_logs_enabled = False
    os.environ[_LAUNCHED] = "1"
    if is_lean():
        for name in _UNUSED_PROCESSES:
            setattr(Node, name, lambda node, **options: None)
        Node._webui_url = ""


def allow_slow_agents() -> None:
    """A raylet aborts if its agents have not named their ports within 15 s. So name them beforehand."""
    from ray._private.node import Node

    theirs, persist_port = Node.start_raylet, resolve_name("ray._raylet:persist_port")

    def start_raylet(node: Any, *args: Any, **options: Any) -> None:
        for name in (f"{each}_port" for each in _AGENT_PORTS):
            setattr(node._ray_params, name, port := getattr(node._ray_params, name) or reserve_port())
            persist_port(node.get_session_dir_path(), node.node_id, name, port)
        theirs(node, *args, **options)

    Node.start_raylet = start_raylet  # type: ignore[assignment, method-assign]


def is_own_ray() -> bool:
    return _LAUNCHED in os.environ


def is_lean() -> bool:
    """A gateway asks too, so that `/status` can name the hook."""
    effect = "Ray runs three more processes, and `forebay up` takes longer to start."
    return is_own_ray() and use_speed_hook("lean_ray", effect, misfit(*LEAN_NEEDS))


def start_serve(http_options: dict[str, Any]) -> Callable[[], None]:
    """`serve.start`, but the wait for the proxies is returned, so that replicas can start meanwhile."""
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    logging_config = {"enable_access_log": False}
    with _naming_cause(http_options):
        if not is_lean():
            serve.start("HeadOnly", http_options, logging_config=logging_config)
            return lambda: None
        from ray.serve._private.api import _create_controller_and_proxy_refs
        from ray.serve._private.client import ServeControllerClient
        from ray.serve.config import ControllerOptions
        from ray.serve.context import _set_global_client

        controller, proxies = _create_controller_and_proxy_refs(
            http_options, None, logging_config, None, ControllerOptions(), "HeadOnly"
        )
    _set_global_client(ServeControllerClient(controller))
    return partial(_wait_for, proxies, http_options)


def serve_client() -> Any:
    """What `serve deploy` and `serve status` reach through the dashboard, which is off."""
    from ray.serve.context import _get_global_client

    return _get_global_client()


def _wait_for(proxies: list[Any], http_options: dict[str, Any]) -> None:
    import ray
    from ray.serve._private.constants import HTTP_PROXY_TIMEOUT

    with _naming_cause(http_options):
        ray.get(proxies, timeout=HTTP_PROXY_TIMEOUT)


@contextmanager
def _naming_cause(http_options: dict[str, Any]) -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        # The text holds the remote traceback. HAProxy marks its cause, and Python puts it last.
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = next((line.split(" : ", 1)[-1] for line in lines if "[ALERT]" in line), lines[-1])
        address = f"{http_options['host']} port {http_options['port']}"
        raise StartFailed(f"Ray Serve could not start on {address}: {cause}") from None
