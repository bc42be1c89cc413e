"""`python -m load.scaling` with prices, GPU types and a trace of machines."""

import json

import pytest
from typer.testing import CliRunner

from load.scaling.__main__ import app

TRAFFIC = "TIMESTAMP,ContextTokens,GeneratedTokens\n0,100,200\n10,100,200\n"
# Two machines, of which one is away from 120 s to 300 s.
MACHINES = (
    "\ufefftime,event,node\r\n0,add,a\r\n0,add,b\r\n120000,remove,a\r\n300000,add,a\r\n600000,add,c\r\n"
)


def rehearse(tmp_path, *options, machines=MACHINES):
    (tmp_path / "traffic").write_text(TRAFFIC)
    (tmp_path / "machines").write_text(machines, encoding="utf-8")
    arguments = [str(tmp_path / "traffic"), "--out", str(tmp_path), "--no-plots", "--min-replicas", "2"]
    arguments += [option.replace("FILE", str(tmp_path / "machines")) for option in options]
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "300"})
    return (
        result.output if result.exit_code else json.loads((tmp_path / "scaling.json").read_text())["runs"][0]
    )


def test_on_demand_is_paid_only_from_a_notice_until_spot_has_come_back(tmp_path):
    run = rehearse(tmp_path, "--spot", "FILE", "--price", "3600", "--spot-price", "0.5")

    ours, seconds = run["forebay"], {name: 3600 * it for name, it in run["forebay"]["machine_hours"].items()}
    assert seconds == pytest.approx({"GPU spot": 2 * 595 - 180, "GPU on demand": 390 - 90}, abs=6)
    assert ours["bill"] == pytest.approx(seconds["GPU spot"] / 2 + seconds["GPU on demand"])
    assert (run["on_demand"]["bill"], ours["lost_machines"], ours["miss_share"]) == pytest.approx(
        (2 * 595, 1, 0)
    )


def test_the_next_type_makes_up_for_one_that_is_scarce(tmp_path):
    run = rehearse(tmp_path, "--gpu-type", "L4:most=1,price=720", "--gpu-type", "T4:price=360,slots=8")

    assert (run["forebay"]["bill"], run["on_demand"]["bill"]) == pytest.approx((3, 4))


@pytest.mark.parametrize(
    ("options", "machines", "message"),
    [
        ("--spot FILE", "0,add,a\n5,remove,b\n", "line 2: b is not there"),
        ("--spot FILE", "soon,add,a\n", "line 1: expected milliseconds"),
        ("--spot FILE", "", "has no machines"),
        ("--spot T4=FILE", MACHINES, "for each of GPU"),
        ("--spot FILE --quick", MACHINES, "--quick does not go with --spot"),
        ("--notice-s 5", "", "--notice-s needs --spot"),
        ("--gpu-type L4:slots=0", "", "'slots=0' is not KEY=NUMBER"),
        ("--gpu-type L4:cost=1", "", "with a key of slots"),
    ],
)
def test_a_mistake_is_named(tmp_path, options, machines, message):
    assert message in rehearse(tmp_path, *options.split(), machines=machines)
