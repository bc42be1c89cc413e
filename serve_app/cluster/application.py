"""The Serve application: gateways in front of one deployment of hosts for each kind of GPU group."""

import logging
import os
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
from ray.serve.exceptions import RayServeException

from serve_app.cluster.controller_actor import ON_HEAD
from serve_app.cluster.environment import inherited_environment, variables_left_out
from serve_app.cluster.followers import placement_of
from serve_app.cluster.gateway import Gateway
from serve_app.cluster.hooks.earlier_workers import earlier_workers
from serve_app.cluster.hooks.fit import REQUIRED, require_fit
from serve_app.cluster.hooks.rollouts import with_version
from serve_app.cluster.host import HostReplica
from serve_app.cluster.rollout.code import code_version
from serve_app.cluster.rollout.plan import plan_build
from serve_app.cluster.rollout.replicas import AwaitedRollout, StoppedRollout
from serve_app.cluster.scaling import FollowController, until_running
from serve_app.config.file import GATEWAY
from serve_app.controller.release import DRAIN_TIMEOUT_S, Build, digest_of, parse_args
from serve_app.core.errors import ForebayError
from serve_app.core.hooks import disabled_speed_hooks
from serve_app.core.logs import start_logging
from serve_app.models.failures import SourceUnavailable
from serve_app.protocol.hosts import SPOT, SPOT_LABEL, Group

logger = logging.getLogger("forebay")

_SHARED: dict[str, Any] = {
    # Forebay does its own admission. Whatever waited in Serve would be invisible to it.
    "max_ongoing_requests": 1_000_000,
    "graceful_shutdown_wait_loop_s": 0.25,
    "logging_config": {"enable_access_log": False},
}
_AT_ONCE: dict[str, Any] = {"upscale_delay_s": 0, "downscale_delay_s": 0, "downscale_to_zero_delay_s": 0}


def build(args: dict[str, Any]) -> serve.Application:
    start_logging()
    code = code_version()
    try:
        require_fit(REQUIRED)
        disabled_speed_hooks()
        settings, (built, app_name, is_first) = parse_args(args), plan_build(args, code)
    except SourceUnavailable:
        raise  # for Serve to try again
    except ForebayError as error:
        # Serve would try any other exception three more times, and bury the message in a traceback.
        raise RayServeException(str(error)) from None
    settings = settings.model_copy(update={"models": [model.settings for model in built.models.values()]})
    for name in variables_left_out():
        logger.warning("runtime_env.env_vars.%s does not reach replicas. Set it before Ray starts.", name)
    others = [_rollout_deployment(built).bind(built)]
    for group in built.environments:
        engines = sorted({model.settings.engine for model in built.models.values() if group in model.groups})
        is_preferred = any(model.groups[0] == group for model in built.models.values())
        others.append(host_deployment(group, built, is_first and is_preferred).bind(group, engines, code))
    for name, (version, options) in earlier_workers(app_name).items() if app_name else ():
        scaling = _following_controller(group=name, code=code, chooses=False)
        kept: serve.Deployment = serve.deployment(
            StoppedRollout,
            name=name,
            ray_actor_options=options,
            autoscaling_config=scaling,
            graceful_shutdown_timeout_s=DRAIN_TIMEOUT_S,
            **_SHARED,
        )
        others.append(with_version(kept, version).bind("A replica of the earlier release was lost."))
    if cause := built.release.stopped:
        others.append(_notice(StoppedRollout).bind(cause))
    gateway: serve.Deployment = serve.deployment(
        serve.ingress()(Gateway),
        name=GATEWAY,
        user_config={},
        **_gateway_placement(),
        health_check_period_s=2,
        max_surge_percent=100,
        graceful_shutdown_timeout_s=DRAIN_TIMEOUT_S,
        **_SHARED,
    )
    # A gateway takes changes of its models from the controller.
    return with_version(gateway, digest_of(settings.jobs.model_dump(), code)).bind(settings, others, code)


def host_deployment(group: Group, built: Build, is_first: bool = False) -> serve.Deployment:
    """Its name holds all that its hosts depend on, so Serve never replaces them."""
    options: dict[str, Any] = {"num_gpus": group.node_gpus, "num_cpus": group.cpus}
    options["runtime_env"] = built.environments[group]
    if group.gpu:
        options["accelerator_type"] = group.gpu
    if group.spot is not None:
        options["label_selector"] = {SPOT_LABEL: SPOT if group.spot else f"!{SPOT}"}
    placement = placement_of(group, options.pop("label_selector", None)) if group.nodes > 1 else {}
    deployment: serve.Deployment = serve.deployment(
        HostReplica,
        name=group.name,
        ray_actor_options=options,
        # Only a first deploy names a number. A fleet that runs keeps its size.
        autoscaling_config=_following_controller(
            1 if is_first else None, group=group.name, code=built.release.code
        ),
        health_check_period_s=1,
        # A host that must go waits for its workers' replacements, and then for their streams.
        graceful_shutdown_timeout_s=built.timeout_s + DRAIN_TIMEOUT_S,
        **placement,
        **_SHARED,
    )
    return with_version(deployment, group.environment)


def _following_controller(initial: int | None = None, **question: Any) -> AutoscalingConfig:
    """The bounds and delays are the controller's, so that they can change without touching this."""
    policy = AutoscalingPolicy(policy_function=FollowController, policy_kwargs=question)
    return AutoscalingConfig(
        min_replicas=0, max_replicas=100_000, initial_replicas=initial, policy=policy, **_AT_ONCE
    )


def _rollout_deployment(built: Build) -> serve.Deployment:
    """Its one replica goes once it has started."""
    policy = AutoscalingPolicy(policy_function=until_running)
    scaling = AutoscalingConfig(min_replicas=0, initial_replicas=1, policy=policy, **_AT_ONCE)
    name = f"Rollout-{digest_of(built.time_s)[:6]}"
    return _notice(AwaitedRollout, name=name, autoscaling_config=scaling)


def _notice(replica: type, **options: Any) -> serve.Deployment:
    deployment: serve.Deployment = serve.deployment(
        replica,
        ray_actor_options=_options(num_cpus=0, resources=ON_HEAD),
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=1,
        **_SHARED,
        **options,
    )
    return deployment


def _gateway_placement() -> dict[str, Any]:
    """For a config that leaves it open. The chart's Service reaches only pods that run a gateway."""
    if os.environ.get("FOREBAY_GATEWAY_PODS") == "1":
        return {"num_replicas": 2, "ray_actor_options": _options(num_cpus=0, resources={"gateway": 1})}
    # A gateway's streams die with it, and the head is the one node that is never scaled away.
    return {"ray_actor_options": _options(num_cpus=0, resources=ON_HEAD)}


def _options(**resources: Any) -> dict[str, Any]:
    return {**resources, "runtime_env": inherited_environment()}
