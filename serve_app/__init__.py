"""Forebay: an LLM server on Ray Serve. Serve configs name it as `serve_app:build`."""

from importlib import import_module
from typing import Any

__all__ = ["build"]


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the package does not import Ray.
    if name == "build":
        return import_module("serve_app.cluster.application").build
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
