"""Jobs in Redis, which gateways on several machines may share."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Self

import msgspec
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from serve_app.core.errors import StartFailed
from serve_app.jobs.job import Job
from serve_app.jobs.store import FORMAT_VERSION, StoreUnavailable, check_format

_PREFIX = "forebay:jobs:"
_TIMEOUT_S = 5

# Both scripts take the same first arguments. An empty record deletes the job.
_SHARED = f"""
local prefix = '{_PREFIX}'
local id, record, version, size, queued_at, expires_at, labels = unpack(ARGV, 1, 7)
local job, steps = prefix .. 'job:' .. id, prefix .. 'steps:' .. id

local function save()
  redis.call('HSET', job, 'record', record, 'version', version, 'size_bytes', size, 'labels', labels)
  redis.call('INCRBY', prefix .. 'bytes', size)
  redis.call('ZADD', prefix .. 'expiry', expires_at, id)
  for label in string.gmatch(labels, '%S+') do
    redis.call('ZADD', prefix .. 'label:' .. label, queued_at, id)
    redis.call('ZADD', prefix .. 'labels', 0, label)
  end
end
"""
_ADD = f"""{_SHARED}
local input, max_jobs, max_bytes = unpack(ARGV, 8, 10)
if redis.call('ZCARD', prefix .. 'expiry') >= tonumber(max_jobs)
  or (redis.call('GET', prefix .. 'bytes') or 0) + size > tonumber(max_bytes) then
  return 0
end
redis.call('HSET', job, 'input', input)
redis.call('SETNX', prefix .. 'format', {FORMAT_VERSION})
save()
return 1
"""
_SWAP = f"""{_SHARED}
local old_version, step, step_count = unpack(ARGV, 8, 10)
local old = redis.call('HMGET', job, 'version', 'size_bytes', 'labels')
if old[1] ~= old_version then return 0 end
if step ~= '' then redis.call('RPUSH', steps, step) end
if step_count == '0' then redis.call('DEL', steps) end
for label in string.gmatch(old[3], '%S+') do
  local index = prefix .. 'label:' .. label
  redis.call('ZREM', index, id)
  if redis.call('EXISTS', index) == 0 then redis.call('ZREM', prefix .. 'labels', label) end
end
redis.call('DECRBY', prefix .. 'bytes', old[2])
if record == '' then
  redis.call('DEL', job)
  redis.call('ZREM', prefix .. 'expiry', id)
else
  save()
end
return 1
"""


class RedisStore:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._add = redis.register_script(_ADD)
        self._swap = redis.register_script(_SWAP)

    @classmethod
    async def open(cls, url: str) -> Self:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=16,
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
        store = cls(Redis.from_pool(pool))
        try:
            await store._check()
        except BaseException:
            await store.close()
            raise
        return store

    async def _check(self) -> None:
        try:
            await self._redis.set(f"{_PREFIX}format", FORMAT_VERSION, nx=True)
            version = int(await self._redis.get(f"{_PREFIX}format") or FORMAT_VERSION)
            memory = await self._redis.info("memory")
        except (RedisError, OSError, ValueError) as error:
            raise StartFailed(f"The Redis at FOREBAY_REDIS_URL cannot be used: {error}") from error
        check_format(version, "The Redis at FOREBAY_REDIS_URL")
        if memory.get("maxmemory") and (policy := memory.get("maxmemory_policy", "")).startswith("allkeys"):
            raise StartFailed(
                f"The Redis at FOREBAY_REDIS_URL has maxmemory-policy {policy}, so it could drop "
                "accepted jobs. Set it to noeviction."
            )

    async def add(self, job: Job, job_input: bytes, *, max_jobs: int, max_bytes: int) -> bool:
        return bool(await _answer(self._add(args=[*_fields(job), job_input, max_jobs, max_bytes])))

    async def swap(self, old: Job, new: Job | None, step: bytes | None = None) -> bool:
        fields = _fields(new) if new else [old.id, "", 0, 0, 0, 0, ""]
        steps = new.steps if new else 0
        return bool(await _answer(self._swap(args=[*fields, old.version, step or b"", steps])))

    async def get(self, job_id: str) -> Job | None:
        record = await _answer(self._redis.hget(f"{_PREFIX}job:{job_id}", "record"))
        return msgspec.json.decode(record, type=Job) if record else None

    async def input(self, job_id: str) -> bytes | None:
        found: bytes | None = await _answer(self._redis.hget(f"{_PREFIX}job:{job_id}", "input"))
        return found

    async def steps(self, job_id: str, start: int, stop: int) -> list[bytes]:
        if stop <= start:
            return []
        return list(await _answer(self._redis.lrange(f"{_PREFIX}steps:{job_id}", start, stop - 1)))

    async def labels(self, kind: str) -> list[str]:
        # "0" is the character after "/".
        return await _names(self._redis.zrangebylex(f"{_PREFIX}labels", f"[{kind}/", f"({kind}0"))

    async def ids(self, label: str, limit: int | None = None) -> list[str]:
        if limit == 0:
            return []
        return await _names(self._redis.zrange(f"{_PREFIX}label:{label}", 0, (limit or 0) - 1))

    async def count(self, label: str) -> int:
        return int(await _answer(self._redis.zcard(f"{_PREFIX}label:{label}")))

    async def expired(self, now: float, limit: int) -> list[str]:
        return await _names(self._redis.zrangebyscore(f"{_PREFIX}expiry", "-inf", now, 0, limit))

    async def renew(self, runner: str, lease_s: float) -> None:
        key, lease_ms = f"{_PREFIX}lease:{runner}", round(lease_s * 1000)
        await _answer(self._redis.set(key, 1, px=lease_ms) if lease_ms else self._redis.delete(key))

    async def leased(self, runner: str) -> bool:
        return bool(await _answer(self._redis.exists(f"{_PREFIX}lease:{runner}")))

    async def close(self) -> None:
        await self._redis.aclose()


def _fields(job: Job) -> list[Any]:
    record = msgspec.json.encode(job)
    return [job.id, record, job.version, job.size_bytes, job.queued_at, job.expires_at, " ".join(job.labels)]


async def _answer(command: Awaitable[Any]) -> Any:
    try:
        # The client waits with `wait_for`, which on Python 3.11 can swallow a cancellation.
        return await asyncio.shield(command)
    except (RedisError, OSError) as error:
        # Clients see this message, so it leaves out Redis's address.
        raise StoreUnavailable(f"The job store failed ({type(error).__name__}). Try again.") from error


async def _names(command: Awaitable[Any]) -> list[str]:
    return [name.decode() for name in await _answer(command)]
