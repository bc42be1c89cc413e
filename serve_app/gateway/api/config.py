"""`/config`: an operator changes the running server, and follows the rollout."""

import asyncio

from fastapi import APIRouter, Request
from starlette.responses import Response

from serve_app.core.changes import Applied, ConfigState, Deployer
from serve_app.core.errors import ConfigError, Conflict, Forbidden, InvalidRequest, StartFailed
from serve_app.gateway.api.http.body import read_body
from serve_app.gateway.api.http.exchange import json_reply
from serve_app.gateway.api.http.openapi import describe
from serve_app.gateway.frontend.service import Service


def router(service: Service, deployer: Deployer | None) -> APIRouter:
    routes = APIRouter(tags=["Config"], default_response_class=Response)

    def for_operator(request: Request) -> Deployer:
        if service.keys.exposed and not service.keys.required:
            raise Forbidden(
                "Anyone may call this server, so its config cannot change over HTTP. Give it keys."
            )
        service.keys.require_operator(request.state.key_name, "change the config")
        if deployer is None:
            raise Conflict("This server runs without Ray, so its config cannot change.")
        return deployer

    @routes.put("/config", openapi_extra=describe(reply=Applied))
    async def apply_config(request: Request, dry_run: bool = False) -> Response:
        """Takes a Serve config as JSON, and says what it changes. It does not wait for the rollout."""
        if unknown := request.query_params.keys() - {"dry_run"}:  # a misspelt dry run must not be a real one
            raise InvalidRequest(f"There is no parameter '{min(unknown)[:64]}' here. Did you mean 'dry_run'?")
        apply = for_operator(request).apply
        document = await read_body(request, service.live().limits, dict)
        try:
            applied = await asyncio.to_thread(apply, document, dry_run=dry_run)
        except (ConfigError, StartFailed) as error:
            raise InvalidRequest(str(error)) from None
        if applied.changes and not dry_run:
            changed = ", ".join(change.what for change in applied.changes)
            message = f"The key '{request.state.key_name}' changed: {changed}."
            service.recorder.events.record("config_applied", message)
        return json_reply(applied)

    @routes.get("/config", openapi_extra=describe(reply=ConfigState))
    async def config_state(request: Request) -> Response:
        """Whether the newest config is rolling out, serves, or has failed. The config itself is not shown."""
        return json_reply(await asyncio.to_thread(for_operator(request).state))

    return routes
