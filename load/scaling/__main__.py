"""`python -m load.scaling`: the simulator's command line."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from typer import Argument, Option

from load.client import LoadError
from load.running import make_folder, write_json
from load.scaling.comparison import Setting, grid_scores
from load.scaling.fleet import Hardware
from load.scaling.ray_policy import RaySettings
from load.scaling.report import Comparison, table
from load.scaling.traces import SHAPES, make_trace
from load.trace import Arrival, TraceError, read_trace
from serve_app.policy.scaling import Bounds

_TINY = 0.001
_MOST_DAYS = 14


def main(
    context: typer.Context,
    traffic: Annotated[
        list[str] | None,
        Argument(help="CSV traces (TIMESTAMP,ContextTokens,GeneratedTokens), or wave, bursts or spikes."),
    ] = None,
    sizes: Annotated[
        Path | None, Option(help="Draw the made-up traces' request sizes from this trace.")
    ] = None,
    runs: Annotated[int, Option(min=1, help="Draws of each made-up trace.")] = 1,
    seed: Annotated[int, Option(help="The seed of the first draw.")] = 0,
    slots: Annotated[int, Option(min=1, help="Requests that a replica runs at once.")] = 16,
    step_ms: Annotated[float, Option(min=0, max=10_000, help="The time of one token.")] = 60,
    prefill_ms_per_token: Annotated[float, Option(min=0, max=100, help="What a prompt token adds.")] = 0,
    kv_tokens: Annotated[int, Option(min=1, help="A replica's KV cache.")] = 10**9,
    startup_s: Annotated[float, Option(min=0, max=86400, help="From order to ready.")] = 90,
    slo_s: Annotated[float, Option(min=_TINY, help="A later first token is a miss.")] = 3,
    min_replicas: Annotated[int, Option(min=0, help="Ready when the trace begins.")] = 1,
    max_replicas: Annotated[int, Option(min=1, max=10_000)] = 16,
    target_queue_depth: Annotated[float | None, Option(min=_TINY, help="Forebay's setting.")] = None,
    reserve: Annotated[bool, Option(help="Forebay's setting.")] = True,
    idle_s: Annotated[float, Option(min=0, help="Forebay's setting.")] = 300,
    ray_target: Annotated[float, Option(min=_TINY, help="target_ongoing_requests over slots.")] = 0.75,
    ray_upscale_delay_s: Annotated[float, Option(min=0)] = 30,
    ray_downscale_delay_s: Annotated[float, Option(min=0)] = 600,
    ray_look_back_s: Annotated[float, Option(min=_TINY)] = 30,
    grid: Annotated[bool, Option(help="Also run 48 settings of Ray's policy.")] = False,
    decisions: Annotated[bool, Option(help="Print each of Forebay's decisions.")] = False,
    out: Annotated[Path, Option(help="The folder for scaling.json and scaling.png.")] = Path("reports"),
    plots: Annotated[bool, Option(help="Draw scaling.png.")] = True,
) -> None:
    """Run Forebay's autoscaler and Ray Serve's over the same traffic, in virtual time."""
    for name, value in context.params.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise typer.BadParameter(f"--{name.replace('_', '-')} must be a finite number, not {value}.")
    if min_replicas > max_replicas:
        raise typer.BadParameter(f"--min-replicas ({min_replicas}) is above --max-replicas ({max_replicas}).")
    traffic = list(dict.fromkeys(traffic or SHAPES))
    if (sizes or runs > 1 or seed) and not any(name in SHAPES for name in traffic):
        raise typer.BadParameter(f"--sizes, --runs and --seed need one of {', '.join(SHAPES)}.")
    setting = Setting(
        Hardware(slots, step_ms, prefill_ms_per_token, kv_tokens, startup_s),
        Bounds(min_replicas, max_replicas, target_queue_depth, reserve, idle_s),
        slo_s,
    )
    ray = RaySettings(ray_target, ray_upscale_delay_s, ray_downscale_delay_s, ray_look_back_s)
    try:
        traces = list(_traces(traffic, sizes, range(seed, seed + runs)))
        make_folder(out)
    except (TraceError, LoadError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None

    comparisons = []
    for name, drawn_with, trace in track(traces, "Simulating", console=Console(stderr=True), transient=True):
        scores = grid_scores(trace, setting, out / "ray-grid") if grid else {}
        outcomes = setting.run_forebay(trace), setting.run_ray(trace, ray)
        comparisons.append(Comparison(name, drawn_with, setting, *outcomes, scores))
        for at_s, decision in outcomes[0].changes if decisions else ():
            typer.echo(f"{name} {at_s:7.1f} s  {decision.replicas:3}  {decision.reason}")
    typer.echo(f"{table(comparisons)}\nRay: {ray}. A miss is a first token after {slo_s:g} s.")
    report = {**asdict(setting), "ray": asdict(ray), "runs": [run.as_json() for run in comparisons]}
    write_json(out / "scaling.json", report)
    if plots:
        from load.scaling.plot import plot  # matplotlib takes a second to import

        plot([run for run in comparisons if run.seed in (None, seed)], out / "scaling.png")
    typer.echo(f"Wrote {out / 'scaling.json'}" + (f" and {out / 'scaling.png'}" if plots else ""))


def _traces(
    traffic: list[str], sizes: Path | None, seeds: range
) -> Iterator[tuple[str, int | None, list[Arrival]]]:
    drawn_from = read_trace(sizes) if sizes else None
    for name in traffic:
        if name in SHAPES:
            yield from ((name, seed, make_trace(name, seed, drawn_from)) for seed in seeds)
            continue
        if not Path(name).exists():
            raise TraceError(f"'{name}' is neither a file nor one of {', '.join(SHAPES)}.")
        trace = read_trace(name)
        if (days := trace[-1].at_s / 86400) > _MOST_DAYS:
            raise TraceError(
                f"{name} spans {days:,.0f} days, and the limit is {_MOST_DAYS}. "
                "Cut it, or check that its timestamps are dates or seconds."
            )
        yield Path(name).name, None, trace


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)

if __name__ == "__main__":
    app(prog_name="python -m load.scaling")
