"""The `runtime_env` of gateways and replicas.

Ray gives an application's `runtime_env` to its builder, but not to a deployment that has one of its own.
"""

import json
import os
from typing import Any

import ray

# The parts of Ray's fast mode that an application can choose for itself.
_ONE_THREAD = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}
# Ray reads these on the node. Set in a replica alone, they would make it disagree with Ray.
_OF_THE_NODE = (
    "CUDA_VISIBLE_DEVICES",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED",
    "RAY_SERVE_ENABLE_HA_PROXY",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS",
)


def inherited_environment() -> dict[str, Any]:
    """The builder's own `runtime_env`, which is the application's, for its deployments."""
    environment = _own_environment()
    variables = environment.get("env_vars", {})
    passed_on = {name: value for name, value in variables.items() if name not in _OF_THE_NODE}
    # At Ray's default of 15, gateways and replicas would yield to everything else on their node.
    niceness = {"RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0")}  # noqa: SIM112
    return environment | {"env_vars": _ONE_THREAD | niceness | passed_on}


def variables_left_out() -> list[str]:
    return [name for name in _own_environment().get("env_vars", {}) if name in _OF_THE_NODE]


def _own_environment() -> dict[str, Any]:
    if not ray.is_initialized():
        return {}
    environment: dict[str, Any] = json.loads(ray.get_runtime_context().get_runtime_env_string() or "{}")
    return environment
