"""The store in Redis, which gateways on several machines may share."""

import asyncio
import copy
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import msgspec
from redis import RedisError, exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from serve_app.core.background import every
from serve_app.core.errors import StartFailed
from serve_app.gateway.jobs.job import Job, Kind
from serve_app.gateway.jobs.redis_scripts import ADD, DEPLOYMENTS_KEY, FORMAT_KEY, SWAP, SWAP_DEPLOYMENTS
from serve_app.gateway.jobs.store import Batcher, Holding, StoreUnavailable, check_format
from serve_app.gateway.jobs.tables import RedisTables

logger = logging.getLogger("forebay")

_PREFIXES: dict[Kind, str] = {
    "job": "forebay:jobs:",
    "response": "forebay:responses:",
    "batch": "forebay:batches:",
    "file": "forebay:files:",
}
_CHANNELS = "forebay:running:"
_TIMEOUT_S = 5
ATTEND_EVERY_S = 0.5
BACK_WITHIN_S = _TIMEOUT_S + 4 * ATTEND_EVERY_S  # to notice that a subscription has gone, and make another
# Exactly these types. A refused password is a kind of ConnectionError that waiting will not mend.
_PASSING = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.BusyLoadingError,
    exceptions.MasterDownError,
)
_CAUSES: dict[type[Exception], str] = {
    exceptions.OutOfMemoryError: "Redis is full",
    exceptions.ReadOnlyError: "Redis is read-only",
}
_NAME = "The Redis at FOREBAY_REDIS_URL"


class RedisStore:
    spans_machines = True

    def __init__(self, redis: Redis, *, may_forget: bool) -> None:
        self._may_forget = may_forget
        self._redis = redis
        self._prefix = _PREFIXES["job"]
        self._channel, self._attending_since = _CHANNELS, math.inf
        self._commands: Batcher[tuple[Any, ...]] = Batcher(self._send)
        self._memory: dict[str, Any] = {}  # from INFO once it has passed the check; shared by all kinds

    @classmethod
    async def open(cls, url: str, *, may_forget: bool) -> Self:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=3,  # `attend` keeps one
                timeout=_TIMEOUT_S,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                # A write that was sent again after a lost reply would store its step twice.
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:
            # The parser's own message can quote the password.
            raise StartFailed(
                "FOREBAY_REDIS_URL is not a Redis address. Write it as redis://:PASSWORD@HOST:6379/0."
            ) from None
        store = cls(Redis.from_pool(pool), may_forget=may_forget)
        try:
            await store._check()
        except StartFailed:
            await store.close()
            raise
        except (RedisError, OSError, ValueError) as error:
            if type(error) not in _PASSING:
                await store.close()
                raise StartFailed(f"{_NAME} cannot be used: {error}") from error
            logger.warning("%s is down. Routes that need it answer 503 until it is back: %s", _NAME, error)
        return store

    def of(self, kind: Kind) -> Self:
        part = copy.copy(self)
        part._prefix = _PREFIXES[kind]
        return part

    def tables(self) -> RedisTables:
        return RedisTables(self._commands)

    def memory_bytes(self) -> float:
        return self._memory.get("maxmemory") or math.inf

    async def add(
        self, job: Job, job_input: bytes, steps: Sequence[bytes] = (), *, max_jobs: int, max_bytes: int
    ) -> bool:
        return await self._script(ADD, job, *_fields(job), job_input, max_jobs, max_bytes, *steps)

    async def swap(self, old: Job, new: Job | None, steps: Sequence[bytes] = ()) -> bool:
        fields = _fields(new) if new else ["", 0, 0, 0, 0, ""]
        return await self._script(SWAP, old, *fields, old.version, new.steps if new else 0, *steps)

    async def get(self, job_id: str) -> Job | None:
        record = await self._ask("HGET", f"job:{job_id}", "record")
        return msgspec.json.decode(record, type=Job) if record else None

    async def input(self, job_id: str) -> bytes | None:
        found: bytes | None = await self._ask("HGET", f"job:{job_id}", "input")
        return found

    async def steps(self, job_id: str, start: int, stop: int) -> list[bytes]:
        return await self._ask("LRANGE", f"steps:{job_id}", start, stop - 1) if start < stop else []

    async def labels(self, start: str) -> list[str]:
        # "0" is the character after "/".
        return _names(await self._ask("ZRANGEBYLEX", "labels", f"[{start}/", f"({start}0"))

    async def ids(self, label: str, limit: int | None = None) -> list[str]:
        return _names(await self._ask("ZRANGE", f"label:{label}", 0, (limit or 0) - 1)) if limit != 0 else []

    async def count(self, label: str) -> int:
        return int(await self._ask("ZCARD", f"label:{label}"))

    async def usage(self) -> dict[str, Holding]:
        sizes, counts = await asyncio.gather(self._ask("HGETALL", "usage"), self._ask("HGETALL", "counts"))
        owners = sizes | counts
        return {one.decode(): Holding(int(counts.get(one, 0)), int(sizes.get(one, 0))) for one in owners}

    async def expired(self, now: float, limit: int) -> list[str]:
        return _names(await self._ask("ZRANGEBYSCORE", "expiry", "-inf", now, "LIMIT", 0, limit))

    async def renew(self, runner: str, lease_s: float) -> None:
        key, lease_ms = f"lease:{runner}", round(lease_s * 1000)
        await (self._ask("SET", key, 1, "PX", lease_ms) if lease_ms else self._ask("DEL", key))

    async def leased(self, runner: str) -> bool:
        return bool(await self._ask("EXISTS", f"lease:{runner}"))

    async def deployments(self) -> bytes:
        return await self._commands(("GET", DEPLOYMENTS_KEY)) or b""

    async def swap_deployments(self, old: bytes, new: bytes) -> bool:
        return bool(await self._commands(("EVAL", SWAP_DEPLOYMENTS, 0, old, new)))

    async def attend(self, cluster: str) -> Callable[[], None]:
        """A subscription ends with its process, where a lease would outlast a quick restart."""
        await self._commands(("PING",))  # while Redis is down, the caller must try again
        tried, self._channel = asyncio.Event(), _CHANNELS + cluster
        clock = asyncio.get_running_loop().time

        async def subscribe() -> None:
            with suppress(RedisError, OSError):
                async with self._redis.pubsub() as subscription:
                    await subscription.subscribe(self._channel)
                    while await subscription.get_message(timeout=_TIMEOUT_S):
                        self._attending_since = min(self._attending_since, clock())
                        tried.set()
                        await asyncio.sleep(ATTEND_EVERY_S)
                        await subscription.ping()  # a machine that was reset closes no connection
            self._attending_since = math.inf
            tried.set()

        def leave() -> None:
            staying.cancel()

        staying = asyncio.create_task(every(ATTEND_EVERY_S, subscribe))
        try:
            await tried.wait()
        except asyncio.CancelledError:
            leave()
            raise
        return leave

    async def attended(self, cluster: str) -> bool:
        """A restart of Redis ends every subscription, so this waits until the others could be back too."""
        while True:
            try:
                (_, own), (_, theirs) = await self._redis.pubsub_numsub(self._channel, _CHANNELS + cluster)
            except exceptions.ResponseError:
                return True
            except (RedisError, OSError) as error:
                raise _unavailable(error) from error
            if theirs or not own:  # a Redis that does not count this gateway says nothing of another
                return True
            if asyncio.get_running_loop().time() - self._attending_since > BACK_WITHIN_S:
                return False
            await asyncio.sleep(ATTEND_EVERY_S)

    async def close(self) -> None:
        await self._commands.idle()
        await self._redis.aclose()

    async def _ask(self, command: str, key: str, *arguments: object) -> Any:
        return await self._commands((command, self._prefix + key, *arguments))

    async def _script(self, script: str, job: Job, *arguments: object) -> bool:
        # Sent whole, since a Redis that has restarted has forgotten its scripts.
        return bool(await self._commands(("EVAL", script, 0, self._prefix, job.id, job.owner, *arguments)))

    async def _send(self, commands: list[tuple[Any, ...]]) -> list[Any]:
        try:
            if not self._memory:
                await self._check()
            pipeline = self._redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            replies = await pipeline.execute(raise_on_error=False)
        except StartFailed as error:
            raise StoreUnavailable(str(error), retry_after_s=60) from None
        except (RedisError, OSError) as error:
            raise _unavailable(error) from error
        return [_unavailable(reply) if isinstance(reply, Exception) else reply for reply in replies]

    async def _check(self) -> None:
        """It only reads, so that a gateway starts on a Redis that is full or read-only."""
        check_format(int(await self._redis.get(FORMAT_KEY) or 0), _NAME)
        memory = await self._redis.info("memory")
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy", "")).startswith("allkeys"):
            raise StartFailed(
                f"{_NAME} has maxmemory-policy {policy}, so it could drop accepted jobs. "
                "Set it to noeviction."
            )
        if not self._may_forget and not (await self._redis.info("persistence")).get("aof_enabled"):
            await self._check_snapshots()
        self._memory.update({"maxmemory": memory.get("maxmemory")})

    async def _check_snapshots(self) -> None:
        try:
            schedule = (await self._redis.config_get("save")).get("save")
        except exceptions.ResponseError:  # a hosted Redis may hide its settings
            schedule = None
        if schedule == "":
            raise StartFailed(
                f"{_NAME} keeps nothing on disk, so its restart would lose all that is stored. Start it with "
                "'--appendonly yes', or accept the loss with 'jobs.redis_may_forget: true'."
            )
        logger.warning("%s has appendonly off. If it crashes, all since its last snapshot is lost.", _NAME)


def _fields(job: Job) -> list[Any]:
    record = msgspec.json.encode(job)
    return [record, job.version, job.size_bytes, job.queued_at, job.expires_at, " ".join(job.labels)]


def _unavailable(error: Exception) -> StoreUnavailable:
    # Clients see this message, so it leaves out Redis's address and the command.
    cause = _CAUSES.get(type(error), type(error).__name__)
    return StoreUnavailable(f"The job store failed ({cause}). Try again.")


def _names(found: list[bytes]) -> list[str]:
    return [name.decode() for name in found]
