"""`python -m load.scaling.servegen`: makes a trace from what ServeGen records of a production service.

ServeGen has no single requests. For each client and each ten minutes it has a rate, and the distribution
that fitted the gaps between requests.
"""

import csv
import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer
from msgspec import Meta, convert
from typer import Argument, Option

from load.running import exit_on_error
from load.scaling.traces import chat_request
from load.trace import COLUMNS, TraceError

WINDOW_S = 600


class Window(NamedTuple):
    """Ten minutes of one client."""

    start_s: int
    per_second: Annotated[float, Meta(ge=0, le=1e9)]
    variation: float
    gaps: Literal["Gamma", "Weibull"]
    shape: Annotated[float, Meta(gt=0, le=1e9)]
    scale: float


def read_windows(folder: Path, from_s: float, until_s: float) -> list[Window]:
    return [window for windows in read_clients(folder, from_s, until_s).values() for window in windows]


def read_clients(folder: Path, from_s: float, until_s: float) -> dict[str, list[Window]]:
    """The windows of each client that sent requests in those hours."""
    clients = {}
    for path in sorted(folder.glob("*-trace.csv")):
        try:
            rows = csv.reader(path.read_text("utf-8-sig").splitlines())
            # A window with too few requests to fit names no distribution.
            windows = [convert(row, Window, strict=False) for row in rows if row and row[3:4] != [""]]
        except (OSError, ValueError) as error:
            raise TraceError(f"{path} is not one of ServeGen's traces: {error}.") from None
        clients[f"{folder.name}/{path.name.removesuffix('-trace.csv')}"] = windows
    if not any(clients.values()):
        raise TraceError(f"{folder} has no *-trace.csv with requests. Try ServeGen's data/language/m-mid.")
    chosen = {
        name: within
        for name, windows in clients.items()
        if (within := [each for each in windows if from_s <= each.start_s < until_s and each.per_second])
    }
    if not chosen:
        last_hour = max(each.start_s for windows in clients.values() for each in windows) // 3600
        raise TraceError(f"{folder} has no request in those hours. Its last hour is {last_hour}.")
    return chosen


def arrivals_s(window: Window, thinning: float, rng: random.Random) -> Iterator[float]:
    count = int(window.per_second * thinning * WINDOW_S + rng.random())
    draw = rng.gammavariate if window.gaps == "Gamma" else lambda k, scale: rng.weibullvariate(scale, k)
    ends = list(itertools.accumulate(draw(window.shape, 1) + 1e-12 for _ in range(count)))
    phase = rng.random()  # or every client would send as the window ends
    return (window.start_s + (end / ends[-1] + phase) % 1 * WINDOW_S for end in ends)


def main(
    folders: Annotated[list[Path], Argument(help="Services' folders under ServeGen's data.")],
    from_hour: Annotated[int, Option(min=0)] = 0,
    hours: Annotated[int, Option(min=1, max=48)] = 24,
    rate: Annotated[float, Option(min=0.001, max=50, help="The mean of requests a second.")] = 3,
    models: Annotated[
        int | None, Option(min=1, help="Make a model of each of this many clients, the busiest first.")
    ] = None,
    seed: int = 0,
) -> None:
    """Print a CSV trace with the service's rises, falls and bursts, and the request sizes of a chat."""
    from_s, rng = from_hour * 3600, random.Random(seed)
    with exit_on_error():
        services = [read_clients(folder, from_s, from_s + hours * 3600) for folder in folders]
    clients = {name: windows for service in services for name, windows in service.items()}
    if models:
        busiest = sorted(clients, key=lambda name: -sum(window.per_second for window in clients[name]))
        clients = {name: clients[name] for name in busiest[:models]}
    windows = [(name, window) for name in clients for window in clients[name]]
    thinning = rate * hours * 3600 / sum(window.per_second * WINDOW_S for _, window in windows)
    times_s = sorted((at_s, name) for name, window in windows for at_s in arrivals_s(window, thinning, rng))
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow([*COLUMNS, *["Model"] * bool(models)])
    for at_s, name in times_s:
        _, prompt, output = chat_request(rng, at_s)
        table.writerow([f"{at_s - from_s:.3f}", prompt, output, *[name] * bool(models)])


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(main)

if __name__ == "__main__":
    app(prog_name="python -m load.scaling.servegen")
