"""Starts a server as a child process, and leaves none of it behind."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import psutil

from load.client import Client, LoadError

ROOT = Path(__file__).resolve().parents[2]
_STOP_S = 30
_PROGRESS_S = 30


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    async def until(self, what: str, check: Callable[[], Awaitable[object]], timeout_s: float = 180) -> None:
        """Wait for `check` to hold. One that raises `LoadError` does not hold yet."""
        deadline, last_error = perf_counter() + timeout_s, ""
        told_at = perf_counter()
        while self.process.poll() is None and perf_counter() < deadline:
            try:
                if await check():
                    return
            except LoadError as error:
                last_error = f" {error}"
            if perf_counter() - told_at > _PROGRESS_S:
                told_at, last_line = perf_counter(), self.output.rstrip().rpartition("\n")[2]
                progress(f"waiting for {self.name} to {what}: {last_line[:160]}")
            await asyncio.sleep(0.25)
        code = self.process.poll()
        cause = f"{timeout_s:g} s passed" if code is None else f"it exited with status {code}"
        tail = "\n".join(self.output.splitlines()[-30:])
        raise LoadError(f"While waiting for {self.name} to {what}, {cause}.{last_error} It printed:\n{tail}")

    async def until_serving(self, url: str, timeout_s: float = 180) -> None:
        await self.until("serve", lambda: Client(url).get("/v1/models"), timeout_s)


@asynccontextmanager
async def child(
    name: str, command: Sequence[object], env: Mapping[str, str] | None = None, checkout: Path = ROOT
) -> AsyncIterator[Child]:
    progress(f"starting {name}")
    with tempfile.NamedTemporaryFile(prefix="forebay-bench-", suffix=".log") as log:
        try:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=checkout,
                env=environment({"PYTHONPATH": str(checkout), **(env or {})}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise LoadError(f"Cannot run {command[0]} for {name}: {error.strerror}.") from None
        try:
            yield Child(name, process, Path(log.name))
        finally:
            _stop(process)


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's, less the user's own Forebay keys and Ray settings, which would change a side."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("FOREBAY_", "RAY_"))}
    return {**kept, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **(extra or {})}


def progress(text: str) -> None:
    print(f"  {text}", file=sys.stderr, flush=True)


def _stop(process: subprocess.Popen[bytes]) -> None:
    # It blocks, so that a second Ctrl-C cannot cancel it half way.
    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    try:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_S)
    finally:
        process.kill()
        process.wait()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
