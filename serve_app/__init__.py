"""Forebay: an LLM server on Ray Serve. Serve configs name it as `serve_app:build`."""

from importlib import import_module
from typing import Any

__all__ = ["GatewayScaling", "build", "limit_connections"]

# The names that Ray is told to import, and the modules that hold them.
_HOMES = {
    "build": "cluster.application",
    "limit_connections": "cluster.hooks.python_proxy",
    "GatewayScaling": "cluster.gateway_scaling",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the package does not import Ray.
    if name in _HOMES:
        return getattr(import_module(f"serve_app.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
