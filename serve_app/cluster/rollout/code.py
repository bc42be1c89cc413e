"""Which of Forebay's code an application was built from.

Each version of the code has a controller of its own, so that during an upgrade old and new processes
never exchange a message. The old controller serves the old processes, and goes with the last of them.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from serve_app.core.errors import StartFailed
from serve_app.protocol.version import VERSION

NAMESPACE = "forebay"


def code_version(package: Path = Path(__file__).parents[2]) -> str:
    """The protocol's version, and a hash of every shipped file."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if "__pycache__" not in (name := path.relative_to(package)).parts and path.is_file():
            digest.update(f"{name}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return f"{VERSION}-{digest.hexdigest()[:12]}"


def require_protocol(code: str) -> None:
    """A process that starts between an upgrade in place and the next build could talk to nobody."""
    if not code.startswith(VERSION):
        raise StartFailed(
            "The Forebay on this node speaks another protocol than the one that built the application. "
            "Install one version on every node, and apply the config with a change to args or runtime_env."
        )


def controller_name(app_name: str, code: str) -> str:
    """An application that was built before the code had a version has an empty `code`."""
    return f"controller-{app_name}@{code}" if code else f"controller-{app_name}"


def find_controllers(app_name: str) -> dict[str, Any]:
    """The application's controllers, by the version of their code."""
    found = {}
    for actor in ray.util.list_named_actors(all_namespaces=True):
        name = actor["name"]
        code = name.rpartition("@")[2] if name != controller_name(app_name, "") else ""
        if actor["namespace"] == NAMESPACE and name == controller_name(app_name, code):
            with suppress(ValueError):  # it has just gone
                found[code] = ray.get_actor(name, NAMESPACE)
    return found
