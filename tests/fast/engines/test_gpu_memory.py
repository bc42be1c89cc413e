"""Simulated engines on a logical GPU, whose memory behaves as a real one's."""

import asyncio
import subprocess
import sys

import pytest

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.core.gpus import Gpu, Grant
from serve_app.engines import create_engine
from serve_app.engines.gpus import changing_memory, gpu_memory

HOLDER = """
import sys
from serve_app.core.gpus import Gpu
from serve_app.engines.gpus import SimulatedMemory
(memory := SimulatedMemory()).take([Gpu(*sys.argv[1:])], 0.75)
print(flush=True)
input()
"""


@pytest.fixture
def gpu(tmp_path):
    return Gpu("logical", str(tmp_path))


def engine_on(gpu, **simulated):
    return create_engine(ModelSettings(model="sim", engine="simulated", simulated=simulated), Grant((gpu,)))


def free_share(gpu):
    return (memory := gpu_memory(gpu)).free_bytes / memory.total_bytes


async def test_a_model_holds_its_memory_from_the_start_of_a_wake_to_the_end_of_a_sleep(gpu):
    first, second = engine_on(gpu, sleep_s=2, wake_s=4), engine_on(gpu, gpu_share=0.5)
    await first.start()

    sleeping = asyncio.create_task(first.sleep(keep_weights=True))
    await asyncio.sleep(1)
    with pytest.raises(StartFailed, match="Out of memory on GPU logical"):
        await second.start()
    await sleeping
    await second.start()
    with pytest.raises(StartFailed, match="needs 100% of it, and 50% is free"):
        await first.wake()

    await second.close()
    waking = asyncio.create_task(first.wake())
    await asyncio.sleep(3)
    assert free_share(gpu) == 0 and not waking.done()
    await waking
    await first.close()


async def test_a_failed_wake_gives_its_memory_back(gpu):
    await (engine := engine_on(gpu, wake_error="No luck.")).start()
    await engine.sleep(keep_weights=False)

    with pytest.raises(StartFailed, match="No luck"):
        await engine.wake()

    assert free_share(gpu) == 1


def test_a_killed_processes_memory_comes_back(gpu):
    command = [sys.executable, "-c", HOLDER, gpu.id, gpu.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        held = free_share(gpu)
        holder.kill()

    assert (held, free_share(gpu)) == (0.25, 1)


async def test_nobody_changes_a_gpus_memory_while_an_engine_measures_it(gpu):
    seen = []

    async def change(name, alone):
        async with changing_memory([gpu], alone=alone):
            seen.append(f"{name} in")
            await asyncio.sleep(1)
            seen.append(f"{name} out")

    await asyncio.gather(change("measure", True), change("wake", False), change("wake", False))

    assert seen == ["measure in", "measure out", "wake in", "wake in", "wake out", "wake out"]
