"""The gateway deployment: the HTTP app, wired to the replicas and the controller."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from serve_app.cluster.controller_actor import ON_HEAD, ControllerClient
from serve_app.cluster.gateway_scaling import LoopLoad
from serve_app.cluster.hooks.ingress import hook_ingress
from serve_app.cluster.hooks.plain_routes import shorten_plain_routes
from serve_app.cluster.hooks.ray_start import is_lean
from serve_app.cluster.hooks.rollouts import StoredVersions, http_address, leave_without_notice
from serve_app.cluster.rollout.apply import ServeDeployer
from serve_app.cluster.rollout.code import require_protocol
from serve_app.cluster.rollout.gateways import first_live_settings, is_configured, wait_for_turn
from serve_app.cluster.takeover import URL_VARIABLE, Takeover, read_sizes
from serve_app.config.file import GATEWAY, parse_live
from serve_app.config.keys import check_keys, is_loopback
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.background import every
from serve_app.core.cpu_priority import give_way_to_engines
from serve_app.core.errors import ConfigError, ForebayError
from serve_app.core.logs import start_logging
from serve_app.gateway.api.app import create_app
from serve_app.gateway.api.http import handover
from serve_app.gateway.api.stored import open_stored
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.deployment import Site
from serve_app.gateway.jobs.stored import Stored
from serve_app.gateway.scheduler.scheduler import Scheduler
from serve_app.models.versions import check_files
from serve_app.protocol.heartbeats import Summary
from serve_app.protocol.link import GatewayLinks
from serve_app.protocol.messages import HEARTBEAT_S

logger = logging.getLogger("forebay")


class Gateway:
    async def __init__(self, settings: Settings, others: object, code: str) -> None:  # type: ignore[misc]
        """`others` are deployments that it never calls. Serve deploys only what the gateway is given."""
        start_logging()
        require_protocol(code)
        give_way_to_engines()
        hook_ingress()
        is_lean()
        context = serve.get_replica_context()
        self._app_name, self._controller = context.app_name, ControllerClient(context.app_name, code)
        self._deferred: list[Any] = []  # the newest `user_config`, until its models are served
        self._exits, self._stored = AsyncExitStack(), Stored()
        self._gateways: Any = None
        self._changing = asyncio.Lock()
        try:
            await self._start(context, settings)
        except ForebayError as error:
            await self._controller.call("post_gateway_failure", context.replica_id.unique_id, str(error))
            raise
        # Start-up leaves many lasting objects. Out of the collector's sight, they cause no pauses.
        gc.freeze()
        # A step's tokens, or a burst of requests, are tens of thousands of short-lived objects. At the
        # default threshold each would start collections, and those scan every open stream.
        gc.set_threshold(100_000, 2, 2)
        self._load = LoopLoad()

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve asks for it only where the config has the gateways scale."""
        return self._load.read()

    async def reconfigure(self, user_config: Any) -> None:
        self._deferred = [user_config]
        await self._change()

    async def _change(self, models: Sequence[ModelSettings] = ()) -> None:
        """Take new models, if any. Live settings that came with a change of models apply with that."""
        async with self._changing:
            coming = models or self._service.settings.models
            is_due = bool(self._deferred) and await asyncio.to_thread(is_configured, self._app_name, coming)
            deferred = self._deferred
            if models:
                await self._service.set_models(models)
            if is_due and deferred:
                self._apply_live(deferred.pop())

    def _apply_live(self, user_config: Any) -> None:
        try:
            live = parse_live(user_config, self._service.settings)
            if live.http != self._scheduler.live().http:  # a slip in the keys file holds up no other change
                check_keys(live, self._host)
            self._takeover.configure(live)
            self._service.adapters.follow_settings()
        except ConfigError as error:
            # Raising would make Serve kill this gateway, and its streams with it.
            self._scheduler.reject_settings(str(error))

    async def answer(self, model: str, scope: dict[str, Any], body: bytes) -> AsyncGenerator[Any, None]:
        """Take over an older gateway's request. Only plain data crosses, since it may run older code."""
        if not self._scheduler.is_outdated(model):
            async with aclosing(handover.answer(self._app, scope, body)) as batches:
                async for messages in batches:
                    yield messages

    async def _ask_successor(self, *request: Any) -> AsyncGenerator[Any, None]:
        """Serve picks one of the gateways that take requests now."""
        if self._gateways is None:
            self._gateways = serve.get_deployment_handle(GATEWAY, self._app_name).options(stream=True)
        with suppress(ray.exceptions.RayError, RayServeException):  # that gateway has gone
            batches = self._gateways.answer.remote(*request)
            try:
                async for messages in batches:
                    yield messages
            finally:
                batches.cancel()

    async def __del__(self) -> None:
        await self._exits.aclose()

    async def _start(self, context: serve.context.ReplicaContext, settings: Settings) -> None:
        live = first_live_settings(context.app_name, settings)
        self._host, port = http_address()
        check_keys(live, self._host)
        links = GatewayLinks()
        contact = await links.open(context.replica_id.unique_id, ray.util.get_node_ip_address())
        ask_controller = partial(self._controller.call, "post_key_entries")
        self._scheduler = backend = Scheduler(
            settings, live, contact, links.send, ask_controller=ask_controller
        )
        self._takeover = Takeover(live, {model.name for model in settings.models}, backend.configure)
        links.listen(backend.hear, backend.lose)
        self._exits.callback(links.close)
        for model in settings.models:
            await asyncio.to_thread(check_files, model, weights=False)
        versions = StoredVersions(context.app_name)
        service = await Service.create(settings, backend.live, backend, backend.recorder, versions)
        service.keys.exposed = not is_loopback(self._host)
        self._service = service
        await wait_for_turn(context.app_name, self._controller)
        backend.follow_catalog(self._change)
        self._exits.push_async_callback(self._post, leaving=True)  # so that the last tokens are counted
        for loop in (every(HEARTBEAT_S, backend.tick), backend.keep_posting(self._post)):
            self._exits.callback(asyncio.create_task(loop).cancel)
        if url := os.environ.get(URL_VARIABLE):
            read = partial(read_sizes, url, live, lambda: {node["NodeID"] for node in ray.nodes()})
            await self._takeover.catch_up(read, backend.status, settings.rollout_timeout_s)
            self._exits.callback(asyncio.create_task(self._takeover.follow(read)).cancel)
        if reason := _why_no_jobs(settings):
            logger.info("Nothing is stored: no jobs, responses, files or batches. %s", reason)
            self._stored = Stored(reason)
        else:
            site = Site(
                context.app_name, ray.get_runtime_context().get_session_name(), f"{self._host}:{port}"
            )
            self._stored = await self._exits.enter_async_context(open_stored(service, site=site))
        deployer = ServeDeployer(context.app_name, self._host)
        self._app = create_app(service, self._stored, self._ask_successor, deployer)
        shorten_plain_routes(self._app)
        self._exits.push_async_callback(self._app.state.records.close)

    async def _post(self, *, leaving: bool = False) -> None:
        heartbeat = self._scheduler.heartbeat()
        heartbeat.leaving = leaving
        summary: Summary | None = await self._controller.call("post_gateway", heartbeat)
        if summary is None:
            return
        self._scheduler.take_summary(summary)
        if summary.closing:
            leave_without_notice()
            await self._stored.hand_back()


def _why_no_jobs(settings: Settings) -> str | None:
    if settings.jobs.store == "off":
        return "jobs.store is 'off'."
    on_head = ON_HEAD.keys() <= ray.get_runtime_context().get_assigned_resources().keys()
    if settings.jobs.store == "sqlite" and not on_head:
        return (
            f"Gateways may run on several machines, which cannot share a SQLite file on "
            f"{socket.gethostname()}. Set jobs.store to redis, or remove the Gateway's ray_actor_options."
        )
    return None
