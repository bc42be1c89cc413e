"""Files in the store. A file's events are its bytes, a piece each, so it is never whole in memory."""

import sys
from contextlib import suppress
from typing import Any

from msgspec.json import encode
from msgspec.structs import replace

from serve_app.gateway.jobs.job import Job
from serve_app.gateway.jobs.runner import Jobs
from serve_app.gateway.jobs.store import StoreUnavailable, change

_PIECE_BYTES = 2**18
_ABANDONED_S = 3600  # how long the pieces stay that a killed gateway had written


class FileWriter:
    """Nobody sees the file before `finish`. Unless `bounded`, it may take its key past its room."""

    def __init__(self, files: Jobs, file_id: str, key_name: str, deployment: str, *, bounded: bool) -> None:
        self.size_bytes = 0
        self._files, self._bounded = files, bounded
        self._unwritten = bytearray()
        now = files.now()
        self._file = Job(
            id=file_id,
            key_name=key_name,
            deployment=deployment,
            kind="file",
            input_bytes=0,
            ttl_s=_ABANDONED_S,
            queued_at=now,
            expires_at=now + _ABANDONED_S,
        )

    async def write(self, data: bytes) -> None:
        self.size_bytes += len(data)
        self._unwritten += data
        while len(self._unwritten) >= _PIECE_BYTES:
            await self._store_piece()

    async def finish(self, keep_s: float, **details: Any) -> Job:
        await self._store_piece()
        now = self._files.now()
        done = self._file.ended("COMPLETED", now, keep_s).detailed(**details, until=now + keep_s, holders={})
        return await self._swap(replace(done, input_bytes=len(encode(details))), [])

    async def discard(self) -> None:
        with suppress(StoreUnavailable):  # it then expires
            await change(self._files.store, self._file.id, lambda _: None)

    async def _store_piece(self) -> None:
        files, piece = self._files, bytes(self._unwritten[:_PIECE_BYTES])
        del self._unwritten[:_PIECE_BYTES]
        if self._bounded:
            await files.room.check(self._file.key_name, len(piece), self.size_bytes)
        if not self._file.version:
            await files.store.add(self._file, b"", max_jobs=sys.maxsize, max_bytes=sys.maxsize)
        longer = replace(self._file.advanced([piece]), expires_at=files.now() + _ABANDONED_S)
        await self._swap(longer, [piece])

    async def _swap(self, new: Job, pieces: list[bytes]) -> Job:
        new = replace(new, version=self._file.version + 1)
        if not await self._files.store.swap(self._file, new, pieces):
            raise self._files.not_found()
        self._file = new
        return new


def is_listed(file: Job, now: float) -> bool:
    """A batch can hold its input after the owner has deleted it, or after it has expired."""
    return file.finished and file.details["until"] > now


async def get_file(files: Jobs, file_id: str, key_name: str) -> Job:
    if not is_listed(file := await files.get(file_id, key_name), files.now()):
        raise files.not_found()
    return file


async def delete_file(files: Jobs, file_id: str, key_name: str) -> None:
    await get_file(files, file_id, key_name)
    await change(files.store, file_id, lambda file: _kept(file.detailed(until=0), files.now()))


async def hold_file(files: Jobs, file_id: str, holder: str, until: float) -> bool:
    """Keep a file for `holder` whatever its owner does. An `until` of 0 lets go. False if it is gone."""

    def held(file: Job) -> Job | None:
        return _kept(file.detailed(holders=file.details["holders"] | {holder: until}), files.now())

    return await change(files.store, file_id, held) is not None


def _kept(file: Job, now: float) -> Job | None:
    """A file stays until both its owner and every batch that reads it have let go."""
    holders = {holder: until for holder, until in file.details["holders"].items() if until > now}
    expires_at = max([file.details["until"], *holders.values()])
    return replace(file.detailed(holders=holders), expires_at=expires_at) if expires_at > now else None
