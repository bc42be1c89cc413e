"""`python -m load.bench NAME`: runs a benchmark, prints its table and writes its JSON."""

import inspect
import os
import platform
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from load.bench.adapters import adapters
from load.bench.agents import agents
from load.bench.background import background
from load.bench.batch import batch
from load.bench.burst import burst
from load.bench.chaos import chaos
from load.bench.cold_start import cold_start
from load.bench.failover import failover
from load.bench.fast_steps import fast_steps
from load.bench.fleet_size import fleet_size
from load.bench.follow_up import follow_up
from load.bench.gateway import gateway, long_prompt
from load.bench.heartbeats import heartbeats
from load.bench.hooks import hooks
from load.bench.ledger import ledger, ledger_writes
from load.bench.node_loss import node_loss
from load.bench.overload import fair_shares, overload
from load.bench.prefix import prefix
from load.bench.prefix_trace import prefix_trace
from load.bench.real_engines import transformers, vllm
from load.bench.records import records
from load.bench.repeated_faults import repeated_faults
from load.bench.result import Result
from load.bench.session_trace import session_trace
from load.bench.speech import speech
from load.bench.stores import store_writes
from load.bench.sustained import sustained
from load.bench.swaps import swaps
from load.bench.throughput import throughput
from load.bench.token_path import parsing, token_path
from load.client import LoadError
from load.running import make_folder, run, write_json

Benchmark = Callable[..., Awaitable[Result]]
Out = Annotated[Path, typer.Option(help="The folder for the JSON.")]
REPORTS = Path("reports")
SHORT: list[Benchmark] = [
    *(
        throughput,
        sustained,
        gateway,
        long_prompt,
        hooks,
        token_path,
        parsing,
        records,
        ledger,
        ledger_writes,
        prefix,
        fleet_size,
        adapters,
        burst,
        failover,
        repeated_faults,
        overload,
        fair_shares,
    ),
    transformers,  # last, because it leaves torch in this process
]

app = typer.Typer(
    help="Each benchmark starts its own servers on loopback. Run them on an idle machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


async def measure(benchmark: Benchmark, out: Path, options: dict[str, Any]) -> bool:
    """Return whether the server kept its promises. A missed speed target is only shown."""
    name = benchmark.__name__.replace("_", "-")
    make_folder(out)
    typer.echo(f"{name}: {benchmark.__doc__}")
    settings = inspect.signature(benchmark).bind(**options)
    settings.apply_defaults()
    start, load_before = perf_counter(), os.getloadavg()[0]
    result = await benchmark(**options)
    took_s = perf_counter() - start
    report = {
        "benchmark": name,
        "options": {key: str(v) if isinstance(v, Path) else v for key, v in settings.arguments.items()},
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "took_s": round(took_s),
        "machine": {"cpu": _processor(), "cores": os.cpu_count(), "load_average_before": load_before},
        "figures": [{**asdict(figure), "met": figure.met} for figure in result.figures],
        "runs": result.runs,
    }
    write_json(path := out / f"{name}.json", report)
    typer.echo(f"{result.table()}\nTook {took_s:.0f} s. Wrote {path}\n")
    return all(figure.met for figure in result.figures if figure.promise)


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _register(benchmark: Benchmark) -> None:
    """Make a command whose options are the benchmark's parameters and `--out`."""

    def command(out: Path, **options: Any) -> None:
        raise typer.Exit(0 if run(measure(benchmark, out, options)) else 1)

    out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=REPORTS, annotation=Out)
    parameters = [*inspect.signature(benchmark).parameters.values(), out]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(benchmark.__name__.replace("_", "-"), help=benchmark.__doc__)(command)


for each in (
    *SHORT,
    follow_up,
    agents,
    vllm,
    cold_start,
    fast_steps,
    prefix_trace,
    session_trace,
    heartbeats,
    swaps,
    speech,
    node_loss,
    chaos,
    background,
    batch,
    store_writes,
):
    _register(each)


@app.command("all")
def run_all(out: Out = REPORTS) -> None:
    """The benchmarks that are short and need neither vLLM nor outside data."""

    async def one_by_one() -> bool:
        kept = []
        for benchmark in SHORT:
            try:
                kept.append(await measure(benchmark, out, {}))
            except LoadError as error:
                typer.echo(f"Error: {error}\n", err=True)
                kept.append(False)
        return all(kept)

    raise typer.Exit(0 if run(one_by_one()) else 1)


if __name__ == "__main__":
    app(prog_name="python -m load.bench")
