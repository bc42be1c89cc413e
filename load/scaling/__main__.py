"""`python -m load.scaling`: the simulator's command line."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from typer import Argument, Option

from load.running import exit_on_error, make_folder, write_json
from load.scaling.comparison import Setting, grid_scores
from load.scaling.fleet import Hardware
from load.scaling.market import command as market
from load.scaling.pool.cluster import Machines
from load.scaling.pool.command import rehearse
from load.scaling.ray_policy import RaySettings
from load.scaling.report import Comparison, table
from load.scaling.traces import DEFAULT_SHAPES, SHAPES, make_day, make_trace
from load.trace import Arrival, TraceError, read_models, read_trace
from serve_app.config.live import Scaling
from serve_app.policy.scaling import Bounds

_TINY = 0.001
_MOST_DAYS = 14
_MISS_SHARE = Scaling().miss_share
_FOR_A_POOL = ("wake_s", "sleep_s", "reload_s", "gpu_gb", "host_gb", "weights_gb", "model_gb")
_NOT_FOR_A_POOL = ("sizes", "model", "day_hours", "runs", "seed", "grid", "tune_ray", "quick")
_FOR_SPOT = ("spot_price", "notice_s", "min_on_demand")
_RAY = ("ray_target", "ray_upscale_delay_s", "ray_downscale_delay_s", "ray_look_back_s")
_NOT_FOR_A_MARKET = ("gpus", "grid", "tune_ray", "quick", *_RAY)


def main(
    context: typer.Context,
    traffic: Annotated[
        list[str] | None,
        Argument(
            help="CSV traces (TIMESTAMP,ContextTokens,GeneratedTokens), Mooncake's JSON lines, "
            "access logs, or wave, bursts, spikes or step."
        ),
    ] = None,
    sizes: Annotated[
        Path | None, Option(help="Draw the made-up traces' request sizes from this trace.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The model to take from an access log, or by a Model column.")
    ] = None,
    from_s: Annotated[float, Option(min=0, help="Leave out the start of each file.")] = 0,
    day_hours: Annotated[
        float | None,
        Option(min=0.1, max=48, help="Repeat each file over a day this long, with a fivefold swing."),
    ] = None,
    runs: Annotated[int, Option(min=1, help="Draws of each made-up trace or day.")] = 1,
    seed: Annotated[int, Option(help="The seed of the first draw.")] = 0,
    slots: Annotated[int, Option(min=1, help="Requests that a replica runs at once.")] = 16,
    step_ms: Annotated[float, Option(min=0, max=10_000, help="The time of one token.")] = 60,
    prefill_ms_per_token: Annotated[
        float | None, Option(min=0, max=100, help="What a prompt token adds: 0, or 0.05 with --gpus.")
    ] = None,
    kv_tokens: Annotated[int, Option(min=1, help="A replica's KV cache.")] = 10**9,
    startup_s: Annotated[float, Option(min=0, max=86400, help="From order to ready.")] = 90,
    slo_s: Annotated[float, Option(min=_TINY, help="Forebay's first_token_s: a later one is a miss.")] = 3,
    miss_share: Annotated[float, Option(min=0, max=0.999, help="Forebay's setting.")] = _MISS_SHARE,
    min_replicas: Annotated[
        int | None, Option(min=0, help="Ready when the trace begins: 1, or 0 with --gpus.")
    ] = None,
    max_replicas: Annotated[int, Option(min=1, max=10_000)] = 16,
    target_queue_depth: Annotated[float | None, Option(min=_TINY, help="Forebay's setting.")] = None,
    reserve: Annotated[bool, Option(help="Forebay's setting.")] = True,
    idle_s: Annotated[float, Option(min=0, help="Forebay's setting.")] = 300,
    ray_target: Annotated[float, Option(min=_TINY, help="target_ongoing_requests over slots.")] = 0.75,
    ray_upscale_delay_s: Annotated[float, Option(min=0)] = 30,
    ray_downscale_delay_s: Annotated[float, Option(min=0)] = 600,
    ray_look_back_s: Annotated[float, Option(min=_TINY)] = 30,
    gpus: Annotated[
        int | None, Option(min=1, max=10_000, help="Play all of a file's models to a pool of this many GPUs.")
    ] = None,
    wake_s: Annotated[float, Option(min=0, max=3600, help="With the weights in host memory.")] = 2,
    sleep_s: Annotated[float | None, Option(min=0, max=3600, help="By default, --wake-s.")] = None,
    reload_s: Annotated[
        float | None, Option(min=0, max=3600, help="A wake from the disk. By default, five times --wake-s.")
    ] = None,
    gpu_gb: Annotated[float, Option(min=2, max=10_000, help="The memory of a GPU.")] = Machines.gpu_gb,
    host_gb: Annotated[float, Option(min=0, max=10**6, help="Host memory for each GPU.")] = Machines.host_gb,
    weights_gb: Annotated[
        float, Option(min=0, max=10_000, help="The weights of a model that has no size.")
    ] = Machines.weights_gb,
    model_gb: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]GB", help="The GPU memory that a model takes awake. By default, a whole GPU."),
    ] = None,
    gpu_type: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[:KEY=NUMBER,...]",
            help="A GPU type, in order of preference. Its keys: price, most (that can be had), "
            "slots, step_ms, prefill_ms_per_token, kv_tokens and startup_s.",
        ),
    ] = None,
    spot: Annotated[
        list[str] | None,
        Option(metavar="[TYPE=]FILE", help="A trace of spot machines: milliseconds, add or remove, a name."),
    ] = None,
    price: Annotated[float, Option(min=0, help="An hour of an on-demand machine.")] = 1,
    spot_price: Annotated[float, Option(min=0, max=1, help="As a share of the on-demand price.")] = 0.35,
    notice_s: Annotated[float, Option(min=0, max=3600, help="Before a spot machine goes.")] = 30,
    min_on_demand: Annotated[int, Option(min=0, help="Forebay's setting.")] = 0,
    grid: Annotated[bool, Option(help="Also run 48 settings of Ray's policy.")] = False,
    tune_ray: Annotated[bool, Option(help="Also find Ray's cheapest setting that meets the target.")] = False,
    quick: Annotated[bool, Option(help="Play to one queue in place of Forebay's scheduler.")] = False,
    decisions: Annotated[bool, Option(help="Print each of Forebay's decisions.")] = False,
    out: Annotated[Path, Option(help="The folder for scaling.json and scaling.png.")] = Path("reports"),
    plots: Annotated[bool, Option(help="Draw scaling.png.")] = True,
) -> None:
    """Run Forebay's autoscaler, Ray Serve's and fixed fleets over the same traffic, in virtual time."""
    for name, value in context.params.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise typer.BadParameter(f"--{name.replace('_', '-')} must be a finite number, not {value}.")
    rents = bool(gpu_type or spot)
    for mode, is_on, needs, clashes in (
        ("--spot or --gpu-type", rents, ("price",), _NOT_FOR_A_MARKET),
        ("--spot", spot, _FOR_SPOT, ()),
        ("--gpus", gpus, _FOR_A_POOL, _NOT_FOR_A_POOL),
    ):
        for name in clashes if is_on else needs:
            if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
                clash = "does not go with" if is_on else "needs"
                raise typer.BadParameter(f"--{name.replace('_', '-')} {clash} {mode}.")
    if min_replicas is None:
        min_replicas = 0 if gpus else max(min_on_demand, 1)
    if min_on_demand > min_replicas:
        raise typer.BadParameter(
            f"--min-on-demand ({min_on_demand}) is above --min-replicas ({min_replicas})."
        )
    if prefill_ms_per_token is None:  # in a pool, a migration must cost what it does
        prefill_ms_per_token = 0.05 if gpus else 0
    if min_replicas > max_replicas:
        raise typer.BadParameter(f"--min-replicas ({min_replicas}) is above --max-replicas ({max_replicas}).")
    traffic = list(dict.fromkeys(traffic or DEFAULT_SHAPES))
    files = [name for name in traffic if name not in SHAPES]
    if files == traffic and (sizes or ((runs > 1 or seed) and not day_hours)):
        raise typer.BadParameter(f"--sizes, --runs and --seed need one of {', '.join(SHAPES)}.")
    if (day_hours and not files) or ((model or from_s) and not (files or sizes)):
        raise typer.BadParameter("--day-hours, --from-s and --model need a file.")
    if quick and (prefill_ms_per_token or kv_tokens != Hardware.kv_tokens):
        raise typer.BadParameter(
            "--quick knows only slots. Leave it out to use --prefill-ms-per-token or --kv-tokens."
        )
    setting = Setting(
        Hardware(slots, step_ms, prefill_ms_per_token, kv_tokens, startup_s),
        Bounds(
            min_replicas, max_replicas, target_queue_depth, reserve, idle_s, slo_s, miss_share, min_on_demand
        ),
        slo_s,
        quick,
    )
    ray = RaySettings(ray_target, ray_upscale_delay_s, ray_downscale_delay_s, ray_look_back_s)
    if gpus:
        if files != traffic:
            raise typer.BadParameter("--gpus needs a CSV file with a Model column, or an access log.")
        sleep_s = wake_s if sleep_s is None else sleep_s
        reload_s = max(min(5 * wake_s, startup_s), wake_s) if reload_s is None else reload_s
        machines = Machines(gpus, wake_s, sleep_s, reload_s, gpu_gb, host_gb, weights_gb)
        with exit_on_error():
            rehearse(
                list(map(Path, files)), from_s, setting, machines, model_gb or [], ray, decisions, out, plots
            )
        return
    read = partial(_read, model=model, from_s=from_s)
    with exit_on_error():
        traces = list(_traces(traffic, sizes, range(seed, seed + runs), read, day_hours))
        if rents:
            terms = market.Terms(gpu_type or [], spot or [], price, spot_price, notice_s)
            market.rehearse(
                [(name, trace) for name, _, trace in traces], setting, terms, decisions, out, plots
            )
            return
        make_folder(out)

    comparisons = []
    for name, drawn_with, trace in track(traces, "Simulating", console=Console(stderr=True), transient=True):
        scores = grid_scores(trace, setting, out / "ray-grid") if grid else {}
        outcomes = setting.run_forebay(trace), setting.run_ray(trace, ray)
        fixed = setting.best_fixed(trace, setting.score(outcomes[0]))
        after_start = setting.misses_after_start(trace, outcomes[0])
        tuned = setting.tuned_ray(trace) if tune_ray else None
        comparisons.append(
            Comparison(name, drawn_with, setting, *outcomes, fixed, scores, after_start, tuned)
        )
        for at_s, decision in outcomes[0].changes if decisions else ():
            typer.echo(f"{name} {at_s:7.1f} s  {decision.replicas:3}  {decision.reason}")
    typer.echo(f"{table(comparisons)}\nRay: {ray}. A miss is a first token after {slo_s:g} s.")
    typer.echo("The fixed fleet is the smallest that meets the target, or else max-replicas.")
    for run in comparisons if tune_ray else ():
        typer.echo(run.against_tuned_ray)
    report = {**asdict(setting), "ray": asdict(ray), "runs": [run.as_json() for run in comparisons]}
    write_json(out / "scaling.json", report)
    if plots:
        from load.scaling.plot import plot  # matplotlib takes a second to import

        plot([run for run in comparisons if run.seed in (None, seed)], out / "scaling.png")
    typer.echo(f"Wrote {out / 'scaling.json'}" + (f" and {out / 'scaling.png'}" if plots else ""))


def _traces(
    traffic: list[str],
    sizes: Path | None,
    seeds: range,
    read: Callable[[Path], list[Arrival]],
    day_hours: float | None,
) -> Iterator[tuple[str, int | None, list[Arrival]]]:
    drawn_from = read(sizes) if sizes else None
    for name in traffic:
        if name in SHAPES:
            yield from ((name, seed, make_trace(name, seed, drawn_from)) for seed in seeds)
            continue
        if not (path := Path(name)).exists():
            raise TraceError(f"'{name}' is neither a file nor one of {', '.join(SHAPES)}.")
        trace = read(path)
        if (days := trace[-1].at_s / 86400) > _MOST_DAYS:
            raise TraceError(
                f"{name} spans {days:,.0f} days, and the limit is {_MOST_DAYS}. "
                "Cut it, or check that its timestamps are dates or seconds."
            )
        if day_hours is None:
            yield path.name, None, trace
            continue
        for seed in seeds:
            if not (day := make_day(trace, day_hours, seed)):
                raise TraceError(f"{name} has too few requests to make a day of {day_hours:g} hours.")
            yield f"a day of {path.name}", seed, day


def _read(path: Path, model: str | None, from_s: float) -> list[Arrival]:
    trace = read_trace(path, model)
    if model is not None and model not in (names := read_models(path)):
        raise TraceError(f"{path} has requests for {', '.join(sorted(names))}. Name one with --model.")
    if not (rest := [arrival for arrival in trace if arrival.at_s >= from_s]):
        raise TraceError(f"{path} ends after {trace[-1].at_s:,.0f} s, before --from-s ({from_s:g}).")
    return [arrival._replace(at_s=arrival.at_s - rest[0].at_s) for arrival in rest]


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)

if __name__ == "__main__":
    app(prog_name="python -m load.scaling")
