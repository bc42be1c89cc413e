"""The FastAPI app. It needs no lifespan events, which Ray Serve's ingress may not send."""

from difflib import get_close_matches
from functools import cache, partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import Response

from serve_app.core.changes import Deployer
from serve_app.core.errors import ForebayError, InvalidRequest, NotFound
from serve_app.gateway.api import config, monitoring, sagemaker, ui
from serve_app.gateway.api.http.errors import ErrorForm, MethodNotAllowed, openai_form
from serve_app.gateway.api.http.gate import Gate, route_path
from serve_app.gateway.api.http.handover import Successor
from serve_app.gateway.api.http.openapi import build_document
from serve_app.gateway.api.http.records import Records
from serve_app.gateway.frontend.service import Service
from serve_app.gateway.jobs.stored import Stored

# Modules of this package with `router(service)`. Errors take OpenAI's form, unless the module's
# `ERROR_FORMS` gives another for the path.
_API_FORMATS = (
    "openai.audio",
    "openai.chat",
    "openai.completions",
    "openai.embeddings",
    "openai.models",
    "openai.tokenize",
    "anthropic.routes",
    "rerank",
    "legacy.sse",
    "legacy.fastchat",
    "legacy.outlines",
    "legacy.predict",
)
# Likewise, with `router(service, stored)`.
_STORED_API_FORMATS = (
    "openai.responses.routes",
    "runpod.routes",
    "openai.files.routes",
    "openai.batches.routes",
    "work",
    "keys",
    "usage",
)


def create_app(
    service: Service,
    stored: Stored | None = None,
    successor: Successor | None = None,
    deployer: Deployer | None = None,
) -> FastAPI:
    app = FastAPI(
        title="Forebay",
        version=_version(),
        summary="Bodies are read as JSON under any Content-Type, and null means a field's default.",
        # FastAPI's pages for the document load their scripts from other sites.
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: _raise_as_ours, RequestValidationError: _raise_as_ours},
    )
    error_forms: dict[str, ErrorForm] = {}
    for name in (*_API_FORMATS, *_STORED_API_FORMATS):
        module = import_module(f"{__package__}.{name}")
        routes = module.router(service, *((stored or Stored(),) if name in _STORED_API_FORMATS else ()))
        app.router.routes += routes.routes  # include_router would build each route a second time
        error_forms |= {route.path: openai_form for route in routes.routes if "{" not in route.path}
        error_forms |= getattr(module, "ERROR_FORMS", {})
    endpoints = {route.path: route.endpoint for route in app.routes if isinstance(route, APIRoute)}
    app.router.routes += sagemaker.router(service, endpoints).routes
    error_forms[sagemaker.PATH] = openai_form
    app.include_router(monitoring.router(service, app.version))
    app.include_router(config.router(service, deployer))
    app.include_router(ui.router())
    app.state.records = records = Records(service.live, service.recorder)
    paths = [*(route.path for route in app.routes if isinstance(route, APIRoute)), "/ui/"]
    app.add_middleware(
        Gate, service=service, records=records, error_forms=error_forms, routes=paths, successor=successor
    )
    app.openapi = cache(partial(build_document, app))  # type: ignore[method-assign]
    return app


async def _raise_as_ours(request: Request, error: Exception) -> Response:
    """Hand the router's own refusals to the gate, which answers in the API format's form."""
    path = route_path(request.scope)[:200]
    match error:
        case HTTPException(status_code=404):
            # A base URL with a slash or a /v1 too many or too few is the commonest mistake.
            nearest = get_close_matches(path, request.app.openapi()["paths"], n=1, cutoff=0.75)
            advice = f"Did you mean {nearest[0]}? " if nearest else ""
            raise NotFound(f"Nothing is served at {path}. {advice}/openapi.json lists the routes.")
        case HTTPException(status_code=405, headers=headers):
            raise MethodNotAllowed(
                f"{path} does not take {request.method}.", (headers or {}).get("Allow", "")
            )
        case HTTPException():
            raise (InvalidRequest if error.status_code < 500 else ForebayError)(error.detail)
        case RequestValidationError():
            first = error.errors()[0]
            raise InvalidRequest(f"'{first['loc'][-1]}' is not valid. {first['msg']}.", str(first["loc"][-1]))
    raise error


def _version() -> str:
    try:
        return version("forebay")
    except PackageNotFoundError:  # Ray can ship the code to a node without installing it.
        return "unknown"
