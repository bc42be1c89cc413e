"""The deployments that releases before hosts had, one for each model.

Serve would delete them the moment that an upgrade is built, while their gateways still take requests. So the
builder declares them again, just as they are, and the controller scales them to zero once it has taken over.
"""

from typing import Any

import ray
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE

PREFIX = "Worker-"


def earlier_workers(app_name: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """The version and Ray options of each that has a replica, by its name."""
    serve_controller = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
    running = ray.get(serve_controller._all_running_replicas.remote())
    ids = [
        id
        for id, found in running.items()
        if found and id.app_name == app_name and id.name.startswith(PREFIX)
    ]
    infos = ray.get(serve_controller.list_deployments_internal.remote()) if ids else {}
    return {id.name: (infos[id][0].version, infos[id][0].replica_config.ray_actor_options) for id in ids}
