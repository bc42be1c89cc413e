"""What `python -m load.scaling FILE --gpus N` does."""

import math
from dataclasses import asdict, replace
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import track

from load.running import make_folder, write_json
from load.scaling.comparison import Setting
from load.scaling.pool.cluster import NODE_GPUS, Machines
from load.scaling.pool.report import PoolComparison, play_all
from load.scaling.pool.simulation import Traces
from load.scaling.ray_policy import RaySettings
from load.trace import TraceError, read_models

_MOST_DAYS = 366


def rehearse(
    paths: list[Path],
    from_s: float,
    setting: Setting,
    machines: Machines,
    model_gb: list[str],
    ray: RaySettings,
    decisions: bool,
    out: Path,
    plots: bool,
) -> None:
    files = [(path.name, _read(path, from_s)) for path in paths]
    machines = replace(machines, model_gb=_sizes(model_gb, {name for _, traces in files for name in traces}))
    for _, traces in files:
        _check_fit(traces, machines, setting.bounds.min_replicas)
    make_folder(out)
    runs = []
    for name, traces in files:
        played = play_all(traces, setting, machines, ray)
        outcomes = dict(track(played, "Simulating", total=5, console=Console(stderr=True), transient=True))
        runs.append(run := PoolComparison(name, setting.slo_s, outcomes))
        for at_s, action, _ in outcomes["forebay"].actions if decisions else ():
            typer.echo(f"{name} {at_s:7.1f} s  {action.host} {action.kind:5} {action.model}: {action.reason}")
        typer.echo("\n\n".join(run.tables()) + "\n")
    typer.echo(
        f"A miss is a first token after {setting.slo_s:g} s. A start takes {setting.hardware.startup_s:g} s, "
        f"a sleep {machines.sleep_s:g} s and a wake {machines.wake_s:g} s.\n"
        f"A GPU has {machines.gpu_gb:g} GB, and {machines.host_gb:g} GB of host memory. "
        f"A model with no size fills one, and has {machines.weights_gb:g} GB of weights."
    )
    report = {**asdict(setting), "ray": asdict(ray), "pool": asdict(machines)}
    write_json(out / "scaling.json", report | {"runs": [run.as_json() for run in runs]})
    if plots:
        from load.scaling.pool.plot import plot  # matplotlib takes a second to import

        plot(runs, out / "scaling.png")
    typer.echo(f"Wrote {out / 'scaling.json'}" + (f" and {out / 'scaling.png'}" if plots else ""))


def _read(path: Path, from_s: float) -> Traces:
    traces = read_models(path)
    if (last_s := max(trace[-1].at_s for trace in traces.values())) < from_s:
        raise TraceError(f"{path} ends after {last_s:,.0f} s, before --from-s ({from_s:g}).")
    if last_s > _MOST_DAYS * 86400:
        raise TraceError(
            f"{path} spans {last_s / 86400:,.0f} days, and the limit is {_MOST_DAYS}. "
            "Cut it, or check that its timestamps are dates or seconds."
        )
    return {
        name: [each._replace(at_s=each.at_s - from_s) for each in trace if each.at_s >= from_s]
        for name, trace in traces.items()
        if trace[-1].at_s >= from_s
    }


def _sizes(options: list[str], models: set[str]) -> dict[str, float]:
    """A size with no name is for each model that has none of its own."""
    sizes = {}
    for option in options:
        name, _, number = option.rpartition("=")
        try:
            sizes[name] = float(number)
        except ValueError:
            sizes[name] = math.nan
        if not 0 < sizes[name] < math.inf:
            raise TraceError(f"--model-gb takes GB or NAME=GB, with a number above 0, and not '{option}'.")
        if name and name not in models:
            raise TraceError(f"--model-gb names '{name}', and no request is for that model.")
    return dict.fromkeys(sorted(models), sizes.pop("")) | sizes if "" in sizes else sizes


def _check_fit(traces: Traces, machines: Machines, min_replicas: int) -> None:
    fits = {name: machines.fit_of(name, len(traces)) for name in traces}
    for name, fit in fits.items():
        if int(fit.group) > (most := min(machines.gpus, NODE_GPUS)):
            raise TraceError(
                f"{name} needs {fit.group} GPUs of {machines.gpu_gb:g} GB, and a node has {most}."
            )
    # Scale-to-zero gives each replica whole GPUs, and would never serve a model that was left over.
    if (pinned := min_replicas * sum(int(fit.group) for fit in fits.values())) > machines.gpus:
        raise TraceError(
            f"--min-replicas {min_replicas} keeps {pinned} GPUs for {len(fits)} models, "
            f"and --gpus is {machines.gpus}."
        )
