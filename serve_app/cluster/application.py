"""The Serve application: a gateway in front of one worker deployment for each model."""

import hashlib
import json
import logging
import os
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
from ray.serve.exceptions import RayServeException

from serve_app.cluster.controller_actor import ON_HEAD
from serve_app.cluster.environment import inherited_environment, variables_left_out
from serve_app.cluster.gateway import Gateway
from serve_app.cluster.hooks.fit import REQUIRED, require_fit
from serve_app.cluster.hooks.rollouts import with_version
from serve_app.cluster.logs import start_logging
from serve_app.cluster.rollout.code import code_version
from serve_app.cluster.rollout.plan import RolloutPlan, plan_rollout, resources_of
from serve_app.cluster.rollout.replicas import RollingWorker, StoppedRollout
from serve_app.cluster.scaling import FollowController
from serve_app.config.file import GATEWAY
from serve_app.config.model import ModelSettings
from serve_app.controller.release import STOPPED, deployment_name, parse_args, replica_settings
from serve_app.core.errors import ForebayError
from serve_app.core.hooks import disabled_speed_hooks
from serve_app.models.failures import SourceUnavailable

logger = logging.getLogger("forebay")

DRAIN_TIMEOUT_S = 600

_SHARED: dict[str, Any] = {
    # Forebay does its own admission. Whatever waited in Serve would be invisible to it.
    "max_ongoing_requests": 1_000_000,
    "graceful_shutdown_wait_loop_s": 0.25,
    "graceful_shutdown_timeout_s": DRAIN_TIMEOUT_S,
    "logging_config": {"enable_access_log": False},
}
_ONE_AT_A_TIME = 1e-6  # a share of the replicas, which Serve rounds up to one


def build(args: dict[str, Any]) -> serve.Application:
    start_logging()
    code = code_version()
    try:
        require_fit(REQUIRED)
        disabled_speed_hooks()
        settings, plan = parse_args(args), plan_rollout(args, code)
    except SourceUnavailable:
        raise  # for Serve to try again
    except ForebayError as error:
        # Serve would try any other exception three more times, and bury the message in a traceback.
        raise RayServeException(str(error)) from None
    settings = settings.model_copy(update={"models": plan.models})
    for name in variables_left_out():
        logger.warning("runtime_env.env_vars.%s does not reach replicas. Set it before Ray starts.", name)
    workers = {
        model.name: worker_deployment(model, plan, code).bind(model, code) for model in settings.models
    }
    others = [worker_deployment(model, plan, code).bind(model, code) for model in plan.leaving]
    if cause := args.get(STOPPED):
        notice: serve.Deployment = serve.deployment(
            StoppedRollout, ray_actor_options=_options(num_cpus=0), max_constructor_retry_count=1
        )
        others.append(notice.bind(cause))
    gateway: serve.Deployment = serve.deployment(
        serve.ingress()(Gateway),
        name=GATEWAY,
        user_config={},
        **_gateway_placement(),
        health_check_period_s=2,
        max_surge_percent=100,
        **_SHARED,
    )
    return with_version(gateway, _version(settings.model_dump(), code)).bind(settings, workers, others, code)


def worker_deployment(
    model: ModelSettings, plan: RolloutPlan | None = None, code: str = ""
) -> serve.Deployment:
    plan = plan or RolloutPlan()
    name = deployment_name(model.name)
    options = _options(num_gpus=model.gpus, num_cpus=resources_of(model).get("CPU", 0))
    if model.gpu:
        options["accelerator_type"] = model.gpu
    tried = name not in plan.replicas if plan.tried is None else model.name in plan.tried
    deployment: serve.Deployment = serve.deployment(
        RollingWorker,
        name=name,
        ray_actor_options=options,
        # The bounds and delays are the controller's, so that they can change without touching this.
        autoscaling_config=AutoscalingConfig(
            min_replicas=0,
            max_replicas=100_000,
            # One replica shows that a new version works. A fleet that runs keeps its size.
            initial_replicas=1 if tried and not plan.replicas.get(name) else None,
            upscale_delay_s=0,
            downscale_delay_s=0,
            downscale_to_zero_delay_s=0,
            policy=AutoscalingPolicy(
                policy_function=FollowController,
                policy_kwargs={
                    "model": model.name,
                    "fingerprint": model.fingerprint,
                    "context_tokens": model.context_tokens,
                    "code": code,
                },
            ),
        ),
        health_check_period_s=1,
        rolling_update_percentage=_ONE_AT_A_TIME,
        max_surge_percent=int(model.name in plan.new_first),
        **_SHARED,
    )
    return with_version(deployment, _version(replica_settings(model), code))


def _gateway_placement() -> dict[str, Any]:
    """For a config that leaves it open. The chart's Service reaches only pods that run a gateway."""
    if os.environ.get("FOREBAY_GATEWAY_PODS") == "1":
        return {"num_replicas": 2, "ray_actor_options": _options(num_cpus=0, resources={"gateway": 1})}
    # A gateway's streams die with it, and the head is the one node that is never scaled away.
    return {"ray_actor_options": _options(num_cpus=0, resources=ON_HEAD)}


def _options(**resources: Any) -> dict[str, Any]:
    return {**resources, "runtime_env": inherited_environment()}


def _version(settings: dict[str, Any], code: str) -> str:
    return hashlib.sha256(json.dumps([code, settings], sort_keys=True).encode()).hexdigest()
