"""The environment for a Ray that stays on this machine. Importing this does not import Ray."""

import secrets
import site
import sys
from pathlib import Path

from serve_app.cluster.launch.connections import ConnectionLimits, haproxy_balance
from serve_app.cluster.launch.ports import reserve_port


def ray_environment(folder: Path) -> dict[str, str]:
    """Variables for Ray's own processes: loopback only, a fresh token, and no reports to anyone."""
    # Unless its home holds this file, Ray asks cloud metadata addresses where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),  # or a `pip install --user` would be lost with the home
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # A busy laptop can take longer to start Ray's agents than Ray allows by default.
        "RAY_agent_register_timeout_ms": "120000",
        "RAY_raylet_start_wait_time_s": "120",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # or Serve kills a proxy that takes 15 s to start
        "RAY_process_group_cleanup_enabled": "true",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def fast_mode_environment(folder: Path, limits: ConnectionLimits, *, haproxy: bool) -> dict[str, str]:
    """Ray Serve's fast mode, with files and ports that a second Forebay on this machine will not share."""
    if not haproxy:
        return {
            "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
            "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
            "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.limit_connections",
        }
    haproxy_settings = {
        "CONFIG_FILE_LOC": folder / "haproxy.cfg",
        "SOCKET_PATH": folder / "admin.sock",
        "SERVER_STATE_BASE": folder,
        "SERVER_STATE_FILE": folder / "server-state",
        "METRICS_SOCKET_PATH": folder / "metrics.sock",
        "EXPORTER_SOCKET_PATH": folder / "exporter.sock",
        "METRICS_ENABLED": 0,
        "METRICS_PORT": reserve_port(),
        "STATS_PORT": reserve_port(),
        "NBTHREAD": 1,
        "MAXCONN": limits.max_connections,
        "BALANCE_ALGORITHM": haproxy_balance(limits.header_timeout_s),
        # A gateway that takes in thousands of requests at once is slow to answer checks. Marking it
        # down would send them to Ray's fallback proxy, which costs it far more and never lets it recover.
        "HEALTH_CHECK_FALL": 24,
        "TIMEOUT_CONNECT_S": 60,
        "HARD_STOP_AFTER_S": 3600,  # a reload would otherwise cut streams after two minutes
    }
    return {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(reserve_port()),
        # A gateway that goes must answer until HAProxy has reloaded, which takes seconds on a busy machine.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "8",
        **{f"RAY_SERVE_HAPROXY_{name}": str(value) for name, value in haproxy_settings.items()},
    }
