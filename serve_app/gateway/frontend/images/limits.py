"""How much of a gateway one key's images may take, so that no key can shut the others out.

A key's batches count apart from its live requests.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from serve_app.config.live import Limits, LiveSettings
from serve_app.core.backend import current_urgency
from serve_app.core.errors import QueueFull, TooManyImages

DECODERS = 2


class ByteBudget:
    """What is left of `limits.image_bytes` for one request."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self._used_bytes = limit_bytes, 0

    def check(self, size_bytes: int, where: str) -> None:
        if (total := self._used_bytes + size_bytes) > self._limit_bytes:
            raise TooManyImages(
                f"With '{where}' the images have at least {total} bytes, and the limit is "
                f"{self._limit_bytes}. Send smaller files, or raise limits.image_bytes.",
                where,
            )

    def take(self, size_bytes: int, where: str) -> None:
        self.check(size_bytes, where)
        self._used_bytes += size_bytes


class Turns:
    """One key's turns. It may use every decoder but not queue for one, so others wait one image at most."""

    def __init__(self, limits: Limits) -> None:
        self.to_read = asyncio.Semaphore(max(limits.open_image_bytes // limits.image_bytes, DECODERS))
        self.to_decode = asyncio.Semaphore(DECODERS)


class ImageLimits:
    def __init__(self, live: Callable[[], LiveSettings]) -> None:
        self._live = live
        self._turns: WeakValueDictionary[tuple[str, bool], Turns] = WeakValueDictionary()
        self._held_bytes: Counter[tuple[str, bool]] = Counter()

    def turns(self, key_name: str) -> Turns:
        """For reading and decoding, before the request is queued."""
        owner = _owner(key_name)
        return self._turns.get(owner) or self._turns.setdefault(owner, Turns(self._live().limits))

    @contextmanager
    def holding(self, key_name: str, size: int) -> Iterator[None]:
        """For the files of a request that waits or runs. The queue counts only tokens."""
        owner, limit = _owner(key_name), self._live().limits.open_image_bytes
        if (held := self._held_bytes[owner]) and held + size > limit:
            raise QueueFull(
                f"This key's open requests hold {held} bytes of images, {size} more have "
                f"come, and the limit is {limit} (limits.open_image_bytes). Retry shortly."
            )
        self._held_bytes[owner] += size
        try:
            yield
        finally:
            self._held_bytes[owner] -= size


def _owner(key_name: str) -> tuple[str, bool]:
    return key_name, current_urgency.get() == "live"
