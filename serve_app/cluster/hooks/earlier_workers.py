"""The deployments that releases before hosts had, one for each model.

Serve would delete them the moment that an upgrade is built, while their gateways still take requests. So the
builder declares them again, just as they are, and the controller scales them to zero once it has taken over.
"""

import json
from typing import Any

import ray
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.generated import serve_pb2

PREFIX = "Worker-"


def earlier_workers(app_name: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """The version and Ray options of each that has a replica, by its name."""
    serve_controller = ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)
    running: Any = ray.get(serve_controller._all_running_replicas.remote())
    found = {}
    for id, replicas in running.items():
        if replicas and id.app_name == app_name and id.name.startswith(PREFIX):
            # As a protobuf, since the Python object refers to code that has gone.
            route = ray.get(serve_controller.get_deployment_info.remote(id.name, app_name))
            info = serve_pb2.DeploymentRoute.FromString(route).deployment_info
            found[id.name] = info.version, json.loads(info.replica_config.ray_actor_options)
    return found
