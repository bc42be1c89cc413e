"""A GPU's memory, read without starting CUDA, and the memory that engines only pretend to take of it.

A logical GPU is one that Ray counts and the driver does not know.
"""

import asyncio
import fcntl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple
from uuid import uuid4

import pynvml

from serve_app.core.errors import StartFailed
from serve_app.core.gpus import Gpu

_LOGICAL_BYTES = 24 * 2**30
_ROUNDING = 1e-6
_RETRY_S = 0.05


class GpuMemory(NamedTuple):
    free_bytes: int
    total_bytes: int
    logical: bool = False


def gpu_memory(gpu: Gpu) -> GpuMemory:
    """Blocks for a moment."""
    memory = _from_driver(gpu.id) or GpuMemory(_LOGICAL_BYTES, _LOGICAL_BYTES, logical=True)
    with _locked(gpu) as folder:
        simulated_bytes = round(_taken_share(folder) * memory.total_bytes)
    return memory._replace(free_bytes=max(0, memory.free_bytes - simulated_bytes))


class SimulatedMemory:
    """Each share is a locked file, so that it comes back when its process dies, as real memory does."""

    def __init__(self) -> None:
        self._files = ExitStack()

    def take(self, gpus: Sequence[Gpu], share: float) -> None:
        for gpu in gpus:
            with _locked(gpu) as folder:
                if share > (free := 1 - _taken_share(folder)) + _ROUNDING:
                    self.free()
                    raise StartFailed(
                        f"Out of memory on GPU {gpu.id}: the model needs {share:.0%} of it, "
                        f"and {free:.0%} is free."
                    )
                file = (folder / f"{share}_{uuid4().hex}.share").open("wb")
                fcntl.flock(self._files.enter_context(file), fcntl.LOCK_EX)

    def free(self) -> None:
        self._files.close()


@asynccontextmanager
async def changing_memory(gpus: Sequence[Gpu], *, alone: bool = False) -> AsyncIterator[None]:
    """An engine that sizes itself by the GPU's free memory starts `alone`, so that only it changes that."""
    with ExitStack() as files:
        for gpu in sorted(gpus, key=lambda gpu: gpu.id):
            file = files.enter_context((_folder_of(gpu) / "changing").open("wb"))
            while not _try_lock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH):
                await asyncio.sleep(_RETRY_S)
            files.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may keep the file open
        yield


def _folder_of(gpu: Gpu) -> Path:
    (folder := Path(gpu.folder, gpu.id)).mkdir(parents=True, exist_ok=True)
    return folder


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _locked(gpu: Gpu) -> Iterator[Path]:
    with ((folder := _folder_of(gpu)) / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def _taken_share(folder: Path) -> float:
    taken = 0.0
    for path in list(folder.glob("*.share")):
        with path.open("rb") as file:
            if _try_lock(file, fcntl.LOCK_EX):
                path.unlink()
            else:
                taken += float(path.name.partition("_")[0])
    return taken


def _from_driver(id: str) -> GpuMemory | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            find = pynvml.nvmlDeviceGetHandleByIndex if id.isdigit() else pynvml.nvmlDeviceGetHandleByUUID
            # The second version sets the driver's own memory apart, as CUDA's total does.
            memory = pynvml.nvmlDeviceGetMemoryInfo(
                find(int(id) if id.isdigit() else id), pynvml.nvmlMemory_v2
            )
            return GpuMemory(memory.free, memory.total - memory.reserved)
        finally:
            pynvml.nvmlShutdown()
    return None
