"""What a start is waiting for, and why it failed, from Ray Serve's description of the application."""

import re
from pathlib import Path
from typing import Any

from serve_app.config.file import GATEWAY

_TAIL_BYTES = 4096
_LINE_CHARS = 160
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_KILLED = re.compile(r"OutOfMemory|low on memory|OOM killer|actor ?died|died unexpectedly", re.IGNORECASE)


def waiting_for(application: dict[str, Any], models: dict[str, str | None], log_folder: Path) -> str:
    """`models` have yet to have a replica. Each comes with the host on which one is starting."""
    deployments = application.get("deployments") or {}
    pids = {it.get("replica_id"): it.get("pid") for each in deployments.values() for it in each["replicas"]}
    waits = []
    gateways = deployments.get(GATEWAY, {"replicas": [{"state": "RUNNING"}]})["replicas"]
    if not any(each["state"] == "RUNNING" for each in gateways):
        started = any(each.get("pid") for each in gateways)
        waits.append("the gateway to " + ("load its tokenizers" if started else "get a process"))
    for model, host in models.items():
        if host is not None:
            said = _last_line(log_folder, pids.get(host) or 0)
            waits.append(
                f"a replica of {model} to load and warm up" + (f" (its log says: {said})" if said else "")
            )
    if models and not any(models.values()):
        waits.append(f"a replica of {next(iter(models))} to get a process and any GPU that it needs")
    return "; ".join(waits) or ("the first health check" if deployments else "Ray to build the application")


def failure_of(application: dict[str, Any], log_folder: Path) -> str | None:
    """For failures that no process of Forebay's lived to report."""
    if application.get("status") != "DEPLOY_FAILED":
        return None
    failed = [each for each in application["deployments"].values() if each["status"] == "DEPLOY_FAILED"]
    what = _title(failed[0]["name"]) if failed else "the application"
    message = _COLOUR.sub("", (failed[0] if failed else application)["message"]).strip()
    if _KILLED.search(message):
        return (
            f"The process of {what} died while it started, most likely killed for lack of memory. "
            f"Free some memory, or choose a smaller model or context. Ray's logs are in {log_folder}"
        )
    cause = message.rpartition("\n")[2].strip()  # Python puts it after the traceback
    return f"Could not start {what}: {cause}\nRay's logs are in {log_folder}"


def _title(deployment: str) -> str:
    return "the gateway" if deployment == GATEWAY else f"a replica of the deployment {deployment}"


def _last_line(log_folder: Path, pid: int) -> str:
    """Engines tell of each stage of their start on either stream, which a worker shares with its host."""
    for path in sorted(log_folder.glob(f"worker-*-{pid}.*"), key=lambda each: -each.stat().st_mtime):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            lines = _COLOUR.sub("", file.read().decode(errors="replace")).splitlines()
        # Ray marks the files with lines that begin with a colon, and Serve logs its own bookkeeping.
        if said := [line for line in lines if line.strip() and line[0] != ":" and " -- " not in line]:
            return said[-1].strip()[:_LINE_CHARS]
    return ""
