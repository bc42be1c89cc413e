"""Carries Serve's list of running replicas from a handle's router to the gateway that owns it.

It is apart from the router because Serve copies the router's module, globals included.
"""

import asyncio
from collections.abc import Callable

Listener = Callable[[set[str]], None]

_listeners: dict[str, tuple[asyncio.AbstractEventLoop, Listener]] = {}


def subscribe(deployment: str, listener: Listener) -> None:
    _listeners[deployment] = (asyncio.get_running_loop(), listener)


def publish(deployment: str, replica_ids: set[str]) -> None:
    if deployment in _listeners:
        loop, listener = _listeners[deployment]
        loop.call_soon_threadsafe(listener, replica_ids)  # the router may have a thread of its own
