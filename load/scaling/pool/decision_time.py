"""`python -m load.scaling.pool.decision_time`: the CPU time of the pool's decisions, in a simulated run."""

import gc
import random
import time
from typing import Annotated

import typer
from typer import Option

from load.scaling.comparison import Setting
from load.scaling.pool.cluster import Machines
from load.scaling.pool.simulation import Simulation
from load.scaling.replica import Hardware
from load.scaling.traces import chat_request
from load.trace import Arrival
from serve_app.policy.pool import Decision, Snapshot
from serve_app.policy.pool.decide import decide
from serve_app.policy.scaling import Bounds

_SPAN_S = 300


def main(
    models: Annotated[int, Option(min=1, max=10_000)] = 200,
    gpus: Annotated[int, Option(min=1, max=10_000)] = 100,
) -> None:
    """Time every decision of five minutes: in light use, overloaded, and overloaded from a cold start."""
    for name, per_gpu_s, is_warm in (("light", 0.1, True), ("overloaded", 0.6, True), ("cold", 0.6, False)):
        times_ms = sorted(_times_ms(_traffic(models, per_gpu_s * gpus), gpus, is_warm))
        median, p99 = (times_ms[int(share * len(times_ms))] for share in (0.5, 0.99))
        typer.echo(f"{name:10}  median {median:5.2f} ms  p99 {p99:5.2f} ms  longest {times_ms[-1]:5.2f} ms")


def _traffic(models: int, per_s: float) -> dict[str, list[Arrival]]:
    """The nth model has an nth of the first one's requests."""
    rng, whole = random.Random(0), sum(1 / rank for rank in range(1, models + 1))
    counts = {f"model-{rank}": 1 + int(per_s * _SPAN_S / rank / whole) for rank in range(1, models + 1)}
    return {
        name: sorted(chat_request(rng, rng.uniform(0, _SPAN_S)) for _ in range(count))
        for name, count in counts.items()
    }


def _times_ms(traces: dict[str, list[Arrival]], gpus: int, is_warm: bool) -> list[float]:
    times_ms = []

    def timed(snapshot: Snapshot) -> Decision:
        gc.freeze()  # or a decision would be charged with collecting the simulator's history
        began_s = time.thread_time()
        decision = decide(snapshot)
        times_ms.append(1000 * (time.thread_time() - began_s))
        return decision

    setting = Setting(Hardware(startup_s=60), Bounds(0, 16, None, True, 300, 5), 5)
    Simulation(traces, setting, Machines(gpus)).deploy(trials=is_warm).play(timed)
    return times_ms


if __name__ == "__main__":
    typer.run(main)
