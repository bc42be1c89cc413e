"""The worker deployment: one engine, on its own GPU."""

import asyncio
import contextlib
import logging
import os
import sys

import psutil
import ray
from ray import serve

from serve_app.cluster.controller_actor import ControllerClient, process_age_s
from serve_app.cluster.hooks.rollouts import own_deployment_config
from serve_app.cluster.logs import start_logging
from serve_app.cluster.precedence import give_way_to_engines, stop_giving_way
from serve_app.cluster.rollout.code import require_protocol
from serve_app.config.model import ModelSettings
from serve_app.core.background import every
from serve_app.core.errors import ConfigError, ForebayError, StartFailed
from serve_app.core.status import ReplicaStatus
from serve_app.engines import create_engine
from serve_app.models.versions import check_files
from serve_app.protocol.heartbeats import POST_EVERY_S, ReplicaHeartbeat
from serve_app.protocol.link import WorkerLinks
from serve_app.sizing.fit import check_fit
from serve_app.worker.engine_runner import EngineRunner

logger = logging.getLogger("forebay")


class Worker:
    async def __init__(self, model: ModelSettings, code: str) -> None:  # type: ignore[misc]
        start_logging()
        require_protocol(code)
        stop_giving_way()
        context = serve.get_replica_context()
        self._model, self._controller = model, ControllerClient(context.app_name, code)
        self._status = ReplicaStatus(
            id=context.replica_id.unique_id,
            state="starting",
            node=ray.get_runtime_context().get_node_id(),
            pid=os.getpid(),
            gpu_ids=[str(id) for id in ray.get_gpu_ids()],
        )
        self._runner: EngineRunner | None = None
        self._startup_s = 0.0
        self._tasks = [asyncio.create_task(every(POST_EVERY_S, self._post))]
        try:
            _refuse_foreign_scaling(context)
            await asyncio.to_thread(check_files, model)
            await asyncio.to_thread(check_fit, model, download=True, gpu=model.gpu or _card_here())
            self._engine = create_engine(model)
            self._runner = EngineRunner(self._status.id, model, self._engine, await self._engine.start())
        except Exception as error:
            self._tasks[0].cancel()
            cause = str(error) if isinstance(error, ForebayError) else f"{type(error).__name__}: {error}"
            note = ReplicaHeartbeat(model.name, self._status, cause, process_age_s())
            await self._controller.call("post_replica", note)
            raise StartFailed(cause) from error
        if model.spec.own_process:
            give_way_to_engines()
        self._links = WorkerLinks(self._runner)
        self._status.state, self._startup_s = "running", process_age_s()
        self._tasks.append(asyncio.create_task(self._exit_with_engine(self._runner)))
        await self._post()

    async def __del__(self) -> None:
        """Serve sees no request here and calls this at once. It allows the drain time for it."""
        if self._runner is not None:
            await self._runner.drain()
        for task in self._tasks:
            task.cancel()
        if self._runner is not None:
            await self._links.close()
            await self._engine.close()

    async def _post(self) -> None:
        if (runner := self._runner) is not None:
            runner.describe(self._status)
        heartbeat = ReplicaHeartbeat(self._model.name, self._status, startup_s=self._startup_s)
        contacts = await self._controller.call("post_replica", heartbeat)
        if runner is not None and contacts is not None:
            self._links.follow(contacts)

    async def _exit_with_engine(self, runner: EngineRunner) -> None:
        """Serve replaces a dead process at once, but an unhealthy one only after three checks."""
        await runner.beat_until_dead()
        logger.error("Replica %s exits because its engine is dead.", self._status.id)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        sys.stderr.flush()
        os._exit(1)


def _refuse_foreign_scaling(context: serve.context.ReplicaContext) -> None:
    scaling = own_deployment_config().autoscaling_config
    if scaling is None or "fingerprint" not in scaling.policy.policy_kwargs:
        raise ConfigError(
            f"The config overrides the scaling of the deployment '{context.deployment}', which turns off "
            "Forebay's autoscaler. Remove that entry, and set bounds in the Gateway's user_config.scaling."
        )


def _card_here() -> str | None:
    node_id = ray.get_runtime_context().get_node_id()
    labels = next(node["Labels"] for node in ray.nodes() if node["NodeID"] == node_id)
    return labels.get("ray.io/accelerator-type") or None
