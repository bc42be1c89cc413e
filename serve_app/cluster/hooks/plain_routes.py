"""A shorter way to the routes that take only the request and make their own response.

FastAPI would solve their dependencies, of which they have none, at a tenth of a short request's cost.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import get_annotations, iscoroutinefunction

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.cluster.hooks.fit import misfit
from serve_app.core.hooks import use_speed_hook

NEEDS = tuple(f"fastapi.routing:APIRoute.{name}" for name in ("app", "dependencies", "endpoint"))
_PLAIN = {"request": Request, "return": Response}


def shorten_plain_routes(app: FastAPI) -> None:
    if not use_speed_hook("plain_routes", "FastAPI solves each request's dependencies.", misfit(*NEEDS)):
        return
    for route in app.routes:
        if (
            isinstance(route, APIRoute)
            and not route.dependencies
            and iscoroutinefunction(route.endpoint)
            and get_annotations(route.endpoint) == _PLAIN
        ):
            route.app = partial(_answer, route.endpoint)


async def _answer(
    endpoint: Callable[[Request], Awaitable[Response]], scope: Scope, receive: Receive, send: Send
) -> None:
    response = await endpoint(Request(scope, receive, send))
    await response(scope, receive, send)
