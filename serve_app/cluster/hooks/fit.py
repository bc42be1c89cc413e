"""Whether the installed Ray, uvicorn and FastAPI have the private names that a hook uses."""

from dis import get_instructions
from importlib.metadata import version
from inspect import isfunction
from pkgutil import resolve_name

from serve_app.core.errors import StartFailed

REQUIRED: dict[str, tuple[str, ...]] = {
    "rollouts": (
        "ray._private.state:available_resources_per_node",
        "ray._private.state:GlobalState.get_draining_nodes",
        "ray._private.state:total_resources_per_node",
        "ray.experimental.internal_kv:_internal_kv_del",
        "ray.experimental.internal_kv:_internal_kv_put",
        "ray.serve._private.config:DeploymentConfig.to_proto",
        "ray.serve._private.controller:ServeController._all_running_replicas",
        "ray.serve._private.controller:ServeController.apply_config",
        "ray.serve._private.controller:ServeController.get_deployment_info",
        "ray.serve._private.controller:ServeController.get_serve_instance_details",
        "ray.serve._private.controller:ServeController.deployment_state_manager",
        "ray.serve._private.deployment_state:DeploymentStateManager.autoscale",
        "ray.serve._private.deployment_state:DeploymentStateManager.get_deployment_details",
        "ray.serve._private.deployment_state:DeploymentStateManager.get_deployments_in_application",
        "ray.serve._private.replica:RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S",
        "ray.serve.context:ReplicaContext._deployment_config",
        "ray.serve.context:_get_global_client",
        "ray.serve.deployment:Deployment._deployment_config",
    ),
}
"""What no Forebay runs without, by the feature that needs it."""


def misfit(*names: str) -> str | None:
    """A sentence about the first of these that is missing. Each is written `module:Class.attribute`."""
    for name in names:
        if not _exists(name):
            package = name.replace(":", ".").partition(".")[0]
            return f"{package} {version(package)} has no {name.replace(':', '.')}."
    return None


def require_fit(features: dict[str, tuple[str, ...]]) -> None:
    for feature, names in features.items():
        if why := misfit(*names):
            raise StartFailed(f"Forebay needs Ray's internals for {feature}, and {why} Install its own Ray.")


def _exists(name: str) -> bool:
    """An instance's attribute counts if a method of its class sets it."""
    path, _, attribute = name.replace(":", ".").rpartition(".")
    try:
        owner = resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, attribute) or attribute in getattr(owner, "__annotations__", ()):
        return True
    members = (member for kind in getattr(owner, "__mro__", ()) for member in vars(kind).values())
    return any(
        (step.opname, step.argval) == ("STORE_ATTR", attribute)
        for member in members
        if isfunction(member) and attribute in member.__code__.co_names
        for step in get_instructions(member)
    )
