from itertools import pairwise
from statistics import mean, stdev

import pytest
from typer.testing import CliRunner

from load.scaling.servegen import app
from load.trace import read_trace


def run(folder, rows, *options):
    (folder / "chunk-0-trace.csv").write_text(rows)
    return CliRunner().invoke(app, [str(folder), *options])


@pytest.mark.parametrize(("gaps", "variation"), [("Gamma,0.25", 2), ("Weibull,2", 0.52)])
def test_a_trace_keeps_the_services_shape_at_the_rate_asked_for(tmp_path, gaps, variation):
    rows = f"0,99,1,Gamma,1,1\r\n3600,10,1,{gaps},1\r\n4200,30,1,{gaps},1\r\n4800,0,0,,0,0\r\n"

    result = run(tmp_path, "\ufeff" + rows, "--from-hour", "1", "--hours", "1", "--rate", "1")

    (path := tmp_path / "made.csv").write_text(result.stdout)
    times_s = [arrival.at_s for arrival in read_trace(path)]
    busy_gaps_s = [later - at_s for at_s, later in pairwise(times_s) if at_s > 600]
    assert len(times_s) == pytest.approx(3600, abs=2)
    assert len(busy_gaps_s) == pytest.approx(2700, rel=0.02)
    assert stdev(busy_gaps_s) / mean(busy_gaps_s) == pytest.approx(variation, rel=0.15)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "has no *-trace.csv with requests"),
        ("0,1,1,Pareto,1,1", "is not one of ServeGen's traces"),
        ("0,1", "is not one of ServeGen's traces"),
        ("360000,1,1,Gamma,1,1", "Its last hour is 100"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, rows, cause):
    result = run(tmp_path, rows)

    assert result.exit_code == 1
    assert cause in result.output
