"""`python -m load.scaling.ablation`: takes out each of the autoscaler's rules, and moves each constant."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import typer
from typer import Argument, Option

from load.running import exit_on_error
from load.scaling.comparison import Score, Setting
from load.scaling.replica import Hardware
from load.scaling.simulation import COARSE_TICK_S
from load.scaling.traces import SHAPES, make_trace
from load.trace import Arrival, read_trace
from serve_app.policy.scaling import Bounds, autoscaler, budget, forecast, workload
from serve_app.policy.scaling.autoscaler import Autoscaler

_MODULES = (autoscaler, budget, forecast, workload)
_BOUNDS = Bounds(1, 16, None, reserve=True, idle_s=300)
CONSTANTS: dict[str, float] = {
    name: value
    for each in _MODULES
    for name, value in vars(each).items()
    if name.isupper() and name[0] != "_"
}

_headroom = forecast.Forecast.headroom

Change = tuple[Any, str, Any]  # an object, its attribute, and what to put there


def _without_reason(words: str) -> Change:
    needs = Autoscaler._needs
    return Autoscaler, "_needs", lambda *given: (each for each in needs(*given) if words not in each[1])


def _always(owner: type, attribute: str, value: Any) -> Change:
    return owner, attribute, property(value, lambda _, __: None)


RULES: dict[str, Change] = {
    "the error budget": (budget.ErrorBudget, "pressure", lambda *_: 1.0),
    "a longer memory under pressure": (autoscaler, "STRETCH", 0.0),
    "excusing unavoidable misses": (budget.ErrorBudget, "_unavoidable", lambda _: 0),
    "learning the spread": (
        forecast.Forecast,
        "headroom",
        lambda *given, reserve: _headroom(*given, reserve=False),
    ),
    "the ramp": (forecast.Forecast, "rise", lambda *_: 0),
    "the peak as a limit": (forecast.Forecast, "most_headroom", lambda _: math.inf),
    "orders for a backlog": (Autoscaler, "_for_backlog", lambda *_: 0),
    "more haste while the target is missed": (autoscaler, "GAIN", 1.0),
    "waiting for arrivals to last": _always(workload.Workload, "sustained_load", lambda work: work.load),
    "counting starts that are under way": _always(Autoscaler, "_head_start_s", lambda _: 0),
    "keeping replicas for a while": _without_reason("has needed no more"),
    "keeping room for what runs and waits": _without_reason("waiting, with"),
}


class Result(NamedTuple):
    replica_seconds: float
    spent: float  # misses after the first start, over the target
    changes: int


def _moved(values: dict[str, float]) -> tuple[str, list[Change]]:
    changes = [(each, name, values[name]) for name in values for each in _MODULES if hasattr(each, name)]
    return ", ".join(f"{name} = {value:g}" for name, value in values.items()), changes


def variants() -> Iterator[tuple[str, list[Change]]]:
    yield from ((f"without {name}", [change]) for name, change in RULES.items())
    yield from (_moved({name: value * by}) for name, value in CONSTANTS.items() for by in (0.5, 2))


def _read_values(text: str) -> dict[str, float]:
    try:
        values = {name.strip(): float(value) for name, value in (pair.split("=") for pair in text.split(","))}
    except ValueError:
        raise typer.BadParameter(f"--set takes NAME=NUMBER, or several with commas, not '{text}'.") from None
    for name, value in values.items():
        if name not in CONSTANTS or not 0 < value < math.inf:
            raise typer.BadParameter(f"--set takes a number above 0 for one of {', '.join(CONSTANTS)}.")
    return values


def _play(trace: list[Arrival], setting: Setting) -> Result:
    outcome = setting.run_forebay(trace, COARSE_TICK_S)
    spent = setting.misses_after_start(trace, outcome) / setting.bounds.miss_share
    return Result(max(outcome.replica_seconds, 1), spent, len(outcome.changes))


def _row(name: str, results: list[Result], whole: list[Result], fixed_s: list[float]) -> str:
    bill = geometric_mean(a.replica_seconds / b.replica_seconds for a, b in zip(results, whole, strict=True))
    of_fixed = median(a.replica_seconds / max(b, 1) for a, b in zip(results, fixed_s, strict=True))
    spent = [each.spent for each in results]
    changes = sum(each.changes for each in results) / max(sum(each.changes for each in whole), 1)
    misses = (
        f"{f'{sum(each <= 1 for each in spent)} of {len(spent)}':>10}{fmean(spent):8.2f}{max(spent):8.2f}"
    )
    return f"{name:46}{bill - 1:+7.1%}{of_fixed:10.3f}{misses}{changes - 1:+9.0%}"


def main(
    traffic: Annotated[list[str], Argument(help="Traces or made-up shapes, as for `load.scaling`.")],
    miss_share: Annotated[
        list[float] | None, Option(min=0.0001, max=0.999, help="Each target. By default 0.01 and 0.05.")
    ] = None,
    startup_s: Annotated[float, Option(min=0, max=86400, help="From order to ready.")] = 90,
    only: Annotated[str, Option(help="Run only the rows whose name holds this.")] = "",
    values: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=NUMBER,...", help="A row with these constants, in place of the usual."),
    ] = None,
) -> None:
    """Print what each change does to the bill, the misses over their target, and the fleet's changes."""
    rows = [_moved(_read_values(each)) for each in values] if values else variants()
    if not (chosen := [(name, changes) for name, changes in rows if only in name]):
        raise typer.BadParameter(f"No row's name holds '{only}'. Try 'without', or a constant's name.")
    with exit_on_error():
        traces = [make_trace(name, 0, None) if name in SHAPES else read_trace(Path(name)) for name in traffic]
    hardware = Hardware(startup_s=startup_s)
    runs = [
        (trace, Setting(hardware, replace(_BOUNDS, miss_share=share), _BOUNDS.first_token_s, quick=True))
        for trace in traces
        for share in miss_share or (0.01, 0.05)
    ]
    whole = [_play(*run) for run in runs]
    fixed_s = [
        setting.best_fixed(trace, Score(result.replica_seconds, 0)).replica_seconds
        for (trace, setting), result in zip(runs, whole, strict=True)
    ]
    typer.echo(f"{'':46}{'bill':>7}{'of fixed':>10}{'met':>10}{'misses':>8}{'worst':>8}{'changes':>9}")
    typer.echo(_row("the whole policy", whole, whole, fixed_s))
    for name, changes in chosen:
        with ExitStack() as stack:
            for owner, attribute, value in changes:
                stack.enter_context(patch.object(owner, attribute, value, create=True))
            typer.echo(_row(name, [_play(*run) for run in runs], whole, fixed_s))


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)

if __name__ == "__main__":
    app(prog_name="python -m load.scaling.ablation")
