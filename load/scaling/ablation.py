"""`python -m load.scaling.ablation`: takes out each of the autoscaler's rules, and moves each constant."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import typer
from typer import Argument, Option

from load.running import exit_on_error
from load.scaling.comparison import Setting
from load.scaling.replica import Hardware
from load.scaling.simulation import COARSE_TICK_S
from load.scaling.traces import SHAPES, make_trace
from load.trace import Arrival, read_trace
from serve_app.policy.scaling import Bounds, autoscaler, budget, forecast, workload
from serve_app.policy.scaling.autoscaler import Autoscaler

_MODULES = (autoscaler, budget, forecast, workload)
_BOUNDS = Bounds(1, 16, None, reserve=True, idle_s=300)

Change = tuple[Any, str, Any]  # an object, its attribute, and what to put there


def _without_reason(words: str) -> Change:
    needs = Autoscaler._needs
    return Autoscaler, "_needs", lambda *given: (each for each in needs(*given) if words not in each[1])


def _fixed(value: float) -> property:
    return property(lambda _: value, lambda _, __: None)


RULES: dict[str, Change] = {
    "the error budget": (budget.ErrorBudget, "pressure", lambda *_: 1.0),
    "paying slowly for unavoidable misses": (budget.ErrorBudget, "_unavoidable", lambda _: 0),
    "learning the bursts": (forecast.Bursts, "observe", lambda *_: None),
    "the ramp": (forecast.Forecast, "rise", _fixed(0)),
    "the peak as a limit": (forecast.Forecast, "most_headroom", _fixed(float("inf"))),
    "orders for a backlog": (Autoscaler, "_for_backlog", lambda *_: 0),
    "waiting for arrivals to last": (workload.Workload, "sustained_load", property(lambda work: work.load)),
    "keeping the recent peak": _without_reason("has needed no more"),
    "keeping room for what runs and waits": _without_reason("waiting, with"),
}


class Result(NamedTuple):
    replica_seconds: float
    spent: float  # misses after the first start, over the target
    changes: int


def variants() -> Iterator[tuple[str, list[Change]]]:
    yield from ((f"without {name}", [change]) for name, change in RULES.items())
    constants = {
        name: value
        for module in _MODULES
        for name, value in vars(module).items()
        if name.isupper() and name[0] != "_"
    }
    for name, value in constants.items():
        for moved in type(value)(value / 2), (1 + value) / 2 if name == "AIM" else value * 2:
            yield (
                f"{name} = {moved:g}",
                [(module, name, moved) for module in _MODULES if hasattr(module, name)],
            )


def _play(trace: list[Arrival], setting: Setting) -> Result:
    outcome = setting.run_forebay(trace, COARSE_TICK_S)
    spent = setting.misses_after_start(trace, outcome) / setting.bounds.miss_share
    return Result(max(outcome.replica_seconds, 1), spent, len(outcome.changes))


def _row(name: str, results: list[Result], whole: list[Result]) -> str:
    bill = geometric_mean(a.replica_seconds / b.replica_seconds for a, b in zip(results, whole, strict=True))
    spent = [each.spent for each in results]
    changes = sum(each.changes for each in results) / max(sum(each.changes for each in whole), 1)
    met = f"{sum(each <= 1 for each in spent)} of {len(spent)}"
    return f"{name:46}{bill - 1:+7.1%}{met:>10}{fmean(spent):8.2f}{max(spent):8.2f}{changes - 1:+9.0%}"


def main(
    traffic: Annotated[list[str], Argument(help="Traces or made-up shapes, as for `load.scaling`.")],
    miss_share: Annotated[
        list[float] | None, Option(min=0.0001, max=0.999, help="Each target. By default 0.01 and 0.05.")
    ] = None,
    startup_s: Annotated[float, Option(min=0, max=86400, help="From order to ready.")] = 90,
    only: Annotated[str, Option(help="Run only the rows whose name holds this.")] = "",
) -> None:
    """Print what each change does to the bill, the misses over their target, and the fleet's changes."""
    if not (chosen := [(name, changes) for name, changes in variants() if only in name]):
        raise typer.BadParameter(f"No row's name holds '{only}'. Try 'without', or a constant's name.")
    with exit_on_error():
        traces = [make_trace(name, 0, None) if name in SHAPES else read_trace(Path(name)) for name in traffic]
    hardware = Hardware(startup_s=startup_s)
    settings = [
        Setting(hardware, replace(_BOUNDS, miss_share=share), _BOUNDS.first_token_s, quick=True)
        for share in miss_share or (0.01, 0.05)
    ]
    runs: list[Callable[[], Result]] = [partial(_play, trace, each) for trace in traces for each in settings]
    whole = [run() for run in runs]
    typer.echo(f"{'':46}{'bill':>7}{'met':>10}{'misses':>8}{'worst':>8}{'changes':>9}")
    typer.echo(_row("the whole policy", whole, whole))
    for name, changes in chosen:
        with ExitStack() as stack:
            for owner, attribute, value in changes:
                stack.enter_context(patch.object(owner, attribute, value, create=True))
            typer.echo(_row(name, [run() for run in runs], whole))


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)

if __name__ == "__main__":
    app(prog_name="python -m load.scaling.ablation")
