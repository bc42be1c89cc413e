"""All that rollouts need of Ray's private parts. Check this file first when Ray's version changes."""

import contextlib
import json
import pickle
import re
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray._private import state as ray_state
from ray._private.state import available_resources_per_node, total_resources_per_node
from ray.experimental import internal_kv
from ray.serve._private import replica as replica_module
from ray.serve._private.common import DeploymentID
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.schema import ServeDeploySchema

from serve_app.config.file import GATEWAY
from serve_app.controller.nodes import NodeResources
from serve_app.controller.release import Release
from serve_app.controller.rollout import Deployed, GatewayCounts, History
from serve_app.protocol.hosts import SPOT, SPOT_LABEL

_KV_NAMESPACE = "forebay"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _OwnVersion(DeploymentConfig):
    """Serve gives every deployment one version, a hash of the whole config, just before it calls this."""

    _own_version: str = ""

    def to_proto(self) -> Any:
        self.version = self._own_version
        return super().to_proto()  # type: ignore[no-untyped-call, unused-ignore]


def with_version(deployment: serve.Deployment, version: str) -> serve.Deployment:
    """Make the deployment's replicas restart only when `version` or their Ray options change."""
    config = _OwnVersion.model_construct(**dict(deployment._deployment_config))
    config._own_version = version
    # After a build, Serve stops autoscaling every deployment whose config has not changed. So each build
    # changes, by too little to matter, a setting that no replica reads.
    config.rolling_update_percentage += time.time() * 1e-15
    deployment._deployment_config = config
    return deployment


@dataclass(frozen=True)
class ServeState:
    """Serve's account of all its applications."""

    details: dict[str, Any]

    def deployed(self, app_name: str, code: str) -> Deployed | None:
        """None for an application that is gone, or is no longer Forebay."""
        application = self.details["applications"].get(app_name)
        if not application or application["status"] == "DELETING":
            return None
        config, deployments = application.get("deployed_app_config"), application["deployments"]
        if deployments and GATEWAY not in deployments:
            return None  # until it is built, a path that is not Forebay's may only be mistyped
        gateways = _gateway_counts(deployments[GATEWAY]) if deployments else None
        failed = not deployments and application["status"] == "DEPLOY_FAILED"
        failure = _cause_in(application["message"]) if failed else None
        release = Release(config, code) if config else None
        of_hosts = (_start_failure(each) for each in deployments.values() if "group" in _policy_of(each))
        host_failure = next(filter(None, of_hosts), None)
        return Deployed(release, gateways, failure, application["last_deployed_time_s"], host_failure)

    def is_running(self, app_name: str) -> bool:
        return bool(self.details["applications"][app_name]["status"] == "RUNNING")

    def failure(self, app_name: str) -> str | None:
        application = self.details["applications"][app_name]
        if application["status"] != "DEPLOY_FAILED":
            return None
        failed = (each for each in self._deployments(app_name) if each["status"] == "DEPLOY_FAILED")
        return _cause_in(next(failed, application)["message"])

    def code_of(self, app_name: str) -> str | None:
        """The version of the code that built the application. None during a build."""
        policies = (_policy_of(deployment) for deployment in self._deployments(app_name))
        return next((policy["code"] for policy in policies if "code" in policy), None)

    def is_settled(self, app_name: str) -> bool:
        """Whether it is built, and has no process left of an earlier version."""
        deployments = self._deployments(app_name)
        return bool(deployments) and all(
            replica.get("version") == each["target_version"]
            for each in deployments
            for replica in each["replicas"]
        )

    def end_unplaced_replicas(self, app_name: str) -> None:
        """Serve waits out the drain time for one that it no longer wants, and is not RUNNING meanwhile."""
        for deployment in self._deployments(app_name):
            for replica in deployment["replicas"]:
                if replica["state"] == "STOPPING" and not replica.get("pid"):
                    with contextlib.suppress(ValueError):  # already gone
                        ray.kill(ray.get_actor(replica["actor_name"], SERVE_NAMESPACE))

    def _deployments(self, app_name: str) -> list[dict[str, Any]]:
        return list(self.details["applications"].get(app_name, {}).get("deployments", {}).values())


def own_deployment_config() -> Any:
    """Of the replica that this process is, with the config file's changes."""
    return serve.get_replica_context()._deployment_config


def http_address() -> tuple[str | None, int]:
    client: Any = serve.context._get_global_client()
    return client.http_config.host, client.http_config.port


def leave_without_notice() -> None:
    """Have this gateway stop as soon as it is told to. When the whole server stops, none takes its place."""
    vars(replica_module)["RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S"] = 1.0


def serve_state() -> ServeState | None:
    """None while Serve is not running."""
    try:
        return ServeState(ray.get(_serve_controller().get_serve_instance_details.remote()))
    except (ValueError, ray.exceptions.RayActorError):
        return None


def being_built(args: dict[str, Any], code: str) -> tuple[str, Release] | None:
    """The application's name and config. Serve tells a builder nothing but its `args`."""
    if (state := serve_state()) is None:
        return None
    for name in state.details["applications"]:
        deployed = state.deployed(name, code)
        if (
            deployed
            and not deployed.gateways
            and deployed.release
            and deployed.release.config.get("args") == args
        ):
            return name, deployed.release
    return None


def node_resources() -> dict[str, NodeResources]:
    free = available_resources_per_node()  # type: ignore[no-untyped-call, unused-ignore]
    totals = total_resources_per_node()  # type: ignore[no-untyped-call, unused-ignore]
    spot = {node["NodeID"] for node in ray.nodes() if node["Labels"].get(SPOT_LABEL) == SPOT}
    return {node: NodeResources(total, free.get(node, {}), node in spot) for node, total in totals.items()}


def draining_nodes() -> dict[str, float | None]:
    """Each with its deadline in Unix time, if it has one."""
    return {node: at_ms / 1000 or None for node, at_ms in ray_state.state.get_draining_nodes().items()}


async def redeploy(app_name: str, release: Release, *, in_place_of_s: float | None = None) -> float | None:
    """Returns its `applied_s`. None if the application is gone, or no longer has the config of that time."""
    config = release.config

    def in_serves_controller(controller: Any) -> float | None:
        """There, no other config can arrive between reading and writing, and so be lost."""
        details = controller.get_serve_instance_details()
        kept = {name: each for name, each in details["applications"].items() if each["status"] != "DELETING"}
        if app_name not in kept or in_place_of_s not in (None, kept[app_name]["last_deployed_time_s"]):
            return None
        # Serve deletes the applications that a config omits, so this lists all.
        configs = {name: each.get("deployed_app_config") for name, each in kept.items()} | {app_name: config}
        document = {
            "applications": list(filter(None, configs.values())),
            "target_capacity": details.get("target_capacity"),
        }
        controller.apply_config(ServeDeploySchema.model_validate(document), applied_s := time.time())
        return applied_s

    applied_s: float | None = await _serve_controller().__ray_call__.remote(in_serves_controller)
    return applied_s


async def scale_during_build(app_name: str, wanted: dict[str, int]) -> dict[str, list[str]]:
    """Serve asks no policy while it builds an application. Returns each deployment's running replicas."""

    def in_serves_controller(controller: Any) -> dict[str, list[str]]:
        """It travels by value, since that process may have another version of Forebay, or none."""
        manager, running = controller.deployment_state_manager, {}
        for name in wanted.keys() & manager.get_deployments_in_application(app_name):
            details = manager.get_deployment_details(deployment := DeploymentID(name, app_name))
            running[name] = [each.replica_id for each in details.replicas if each.state == "RUNNING"]
            # As in `FollowController`.
            kept = min(details.target_num_replicas, len(running[name]))
            manager.autoscale(deployment, max(wanted[name], kept))
        return running

    running: dict[str, list[str]] = await _serve_controller().__ray_call__.remote(in_serves_controller)
    return running


def stored_release(app_name: str) -> Release | None:
    """The last config that worked. It is kept in Ray's own store, so that it outlives the controller.

    One that this version of Forebay cannot read counts as none: nothing could be built from it.
    """
    config = json.loads(internal_kv._internal_kv_get(app_name, namespace=_KV_NAMESPACE) or "null")
    release = config and Release(config, config.pop("code", ""))
    return release if release and release.is_valid else None


def store_release(app_name: str, release: Release | None) -> None:
    text = json.dumps(release and release.config | {"code": release.code})
    internal_kv._internal_kv_put(app_name, text, namespace=_KV_NAMESPACE)


def stored_history(app_name: str, code: str) -> History | None:
    """Only the code that wrote it reads it."""
    pickled = internal_kv._internal_kv_get(f"history:{app_name}@{code}", namespace=_KV_NAMESPACE)
    return pickle.loads(pickled) if pickled else None


def store_history(app_name: str, code: str, history: History | None) -> None:
    internal_kv._internal_kv_put(f"history:{app_name}@{code}", pickle.dumps(history), namespace=_KV_NAMESPACE)


class StoredVersions:
    """The `Versions` of an application's models and adapters. They too are kept in Ray's own store."""

    def __init__(self, app_name: str) -> None:
        self._prefix = f"versions:{app_name}:"

    def get(self, key: str) -> str | None:
        version = internal_kv._internal_kv_get(self._prefix + key, namespace=_KV_NAMESPACE)
        return version.decode() if version else None

    def setdefault(self, key: str, version: str) -> str:
        internal_kv._internal_kv_put(self._prefix + key, version, overwrite=False, namespace=_KV_NAMESPACE)
        return self.get(key) or version

    def pop(self, key: str, default: None) -> None:
        internal_kv._internal_kv_del(self._prefix + key, namespace=_KV_NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_KV_NAMESPACE)


def _serve_controller() -> Any:
    return ray.get_actor(SERVE_CONTROLLER_NAME, SERVE_NAMESPACE)


def _policy_of(deployment: dict[str, Any]) -> dict[str, Any]:
    scaling = deployment["deployment_config"].get("autoscaling_config") or {}
    return dict((scaling.get("policy") or {}).get("policy_kwargs") or {})


def _gateway_counts(deployment: dict[str, Any]) -> GatewayCounts:
    serving = ("RUNNING", "UPDATING", "PENDING_MIGRATION")
    versions = [replica.get("version") for replica in deployment["replicas"] if replica["state"] in serving]
    current = versions.count(deployment["target_version"])
    return GatewayCounts(
        current=current, outdated=len(versions) - current, failure=_start_failure(deployment)
    )


def _start_failure(deployment: dict[str, Any]) -> str | None:
    return _cause_in(deployment["message"]) if "failed to start" in deployment["message"] else None


def _cause_in(message: str) -> str:
    """Serve's messages end with a traceback, or with the builder's own words."""
    text = _COLOUR.sub("", message).split("failed with exception:\n", 1)[-1].split("Error:\n", 1)[-1]
    after_traceback = re.split(r'^  File ".*\n(?:    .*\n)*', text, flags=re.MULTILINE)[-1]
    return " ".join(after_traceback.split())[:2000]
