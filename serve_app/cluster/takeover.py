"""How a new cluster gets to the size of the one that it replaces, before it takes the traffic.

KubeRay moves all traffic as soon as the new cluster's application is running, and it is not until its
gateways have started. So a starting gateway reads `/status` at the address that clients use. If another
cluster answers, it raises each model's `min_replicas` to what runs there, and waits for those replicas.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import aiohttp
import msgspec
from msgspec import Struct

from serve_app.config.keys import operator_secrets
from serve_app.config.live import LiveSettings
from serve_app.core.status import Status

logger = logging.getLogger("forebay")

URL_VARIABLE = "FOREBAY_SERVICE_URL"
LOOK_EVERY_S = 2
HOLD_S = 120  # after the traffic has moved, for the autoscaler to measure it
_TRIES = 3
_TIMEOUT_S = 5

Sizes = dict[str, int]  # running replicas, by model


# The other cluster runs another version, so only these fields of its status are read.
class _Replica(Struct):
    state: str
    node: str | None = None


class _Model(Struct):
    name: str
    replicas: list[_Replica] = []


class _Fleet(Struct):
    models: list[_Model]


async def read_sizes(url: str, live: LiveSettings, own_nodes: Callable[[], set[str]]) -> Sizes:
    """What the cluster at `url` runs. Nothing if it is this one, or if none answers."""
    for tries_left in reversed(range(_TRIES)):
        try:
            fleet = await _read_fleet(url, live)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            if not tries_left:
                logger.info("No other cluster answers at %s: %s", url, type(error).__name__)
            await asyncio.sleep(LOOK_EVERY_S / 2 if tries_left else 0)
            continue
        nodes = {replica.node for model in fleet.models for replica in model.replicas}
        return {} if nodes & await asyncio.to_thread(own_nodes) else _running(fleet)
    return {}


async def _read_fleet(url: str, live: LiveSettings) -> _Fleet:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
        for secret in operator_secrets(live) or [""]:
            headers = {"Authorization": f"Bearer {secret}"} if secret else {}
            async with session.get(f"{url}/status", headers=headers, allow_redirects=False) as reply:
                if reply.status not in (401, 403):
                    reply.raise_for_status()
                    return msgspec.json.decode(await reply.read(), type=_Fleet)
    logger.warning(
        "%s/status refuses this gateway's keys, so a new cluster starts at min_replicas. "
        "Add a key named 'operator' to the keys file.",
        url,
    )
    return _Fleet([])


def _running(fleet: _Fleet | Status) -> Sizes:
    counts = {model.name: sum(each.state == "running" for each in model.replicas) for model in fleet.models}
    return {name: count for name, count in counts.items() if count}


class Takeover:
    """Stands between the configured live settings and `apply`, which gets them with their floors raised."""

    def __init__(self, live: LiveSettings, models: set[str], apply: Callable[[LiveSettings], None]) -> None:
        self._live, self._models, self._apply = live, models, apply
        self._sizes: Sizes = {}

    def configure(self, live: LiveSettings) -> None:
        self._live = live
        raised = {
            name: live.scaling_of(name).model_copy(update={"min_replicas": floor})
            for name, floor in self._floors().items()
            if floor > live.scaling_of(name).min_replicas
        }
        self._apply(live.model_copy(update={"scaling": live.scaling | raised}) if raised else live)

    async def catch_up(
        self, read: Callable[[], Awaitable[Sizes]], status: Callable[[], Status], timeout_s: float
    ) -> None:
        """Return once this cluster is as large, or has had no new replica for `timeout_s`."""
        self._set_sizes(first := await read())
        most, stalled_s = 0, 0.0
        while self._sizes:
            running = _running(status())
            # What the other cluster has gained since is ordered but not awaited, or this might never end.
            wanted = {name: min(floor, first.get(name, 0)) for name, floor in self._floors().items()}
            had = sum(min(running.get(name, 0), count) for name, count in wanted.items())
            if had == (total := sum(wanted.values())):
                return
            if stalled_s >= timeout_s:
                logger.warning(
                    "Taking the traffic with %d of the old cluster's %d replicas, since no more started "
                    "within rollout_timeout_s.",
                    had,
                    total,
                )
                return
            if had > most:
                most, stalled_s = had, 0.0
            if not stalled_s:
                logger.info("The old cluster keeps the traffic: %d of its %d replicas run here.", had, total)
            await asyncio.sleep(LOOK_EVERY_S)
            stalled_s += LOOK_EVERY_S
            self._set_sizes(await read())

    async def follow(self, read: Callable[[], Awaitable[Sizes]]) -> None:
        """Keep the other cluster's size until the traffic has moved, and for a while after."""
        while self._sizes and (sizes := await read()):
            self._set_sizes(sizes)
            await asyncio.sleep(LOOK_EVERY_S)
        await asyncio.sleep(HOLD_S)
        self._set_sizes({})

    def _floors(self) -> Sizes:
        sizes = {name: size for name, size in self._sizes.items() if name in self._models}
        return {name: min(size, self._live.scaling_of(name).max_replicas) for name, size in sizes.items()}

    def _set_sizes(self, sizes: Sizes) -> None:
        if sizes != self._sizes:
            self._sizes = sizes
            self.configure(self._live)
