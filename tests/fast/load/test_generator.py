"""The load generator against the real API and scheduler, with the simulated engine."""

from contextlib import asynccontextmanager

import pytest
from typer.testing import CliRunner

from load.__main__ import app
from load.bench.baselines import bare_fastapi
from load.bench.streams import fresh_request
from load.client import Client, LoadError
from load.generator import Workload, generate
from load.prompts import Form
from load.report import Slo
from serve_app.gateway.api.app import create_app
from tests.support.local import serve_http, simulated_service

SLO = Slo(first_token_s=60, token_s=60)


@asynccontextmanager
async def forebay_client():
    async with simulated_service() as service, serve_http(create_app(service)) as url:
        with Client(url) as client:
            yield client


@pytest.mark.parametrize(
    "choice", [{"clients": 2}, {"rate_per_s": 500, "form": Form.CHAT}, {"clients": 9, "form": Form.TEXT}]
)
async def test_every_request_and_token_is_counted(choice):
    async with forebay_client() as client:
        report = await generate(client, Workload(requests=5, max_tokens=4, seed=0, **choice), SLO)

    assert (report["outcomes"], report["tokens"], report["within_slo"]) == ({"ok": 5}, 20, 1)
    assert report["replica_seconds"] == pytest.approx(report["duration_s"])


async def test_a_trace_sets_sizes_and_is_cut_at_the_duration(tmp_path):
    rows = "TIMESTAMP,ContextTokens,GeneratedTokens\n0,10,3\n1,9000,4\n5000,10,50\n"
    (trace := tmp_path / "trace.csv").write_text(rows)
    workload = {"trace": trace, "speed": 100, "duration_s": 1}
    async with forebay_client() as client:
        whole = await generate(client, Workload(**workload), SLO)
        client.replies.clear()
        cut = await generate(client, Workload(**workload, context_tokens=4096), SLO)

    assert whole["outcomes"] == {"ok": 1, "failed": 1}
    assert "4096" in str(whole["commonest_errors"]).replace(",", "")
    assert (cut["outcomes"], cut["tokens"]) == ({"ok": 2}, 7)


async def test_an_unknown_model_lists_the_known_ones():
    async with forebay_client() as client:
        with pytest.raises(LoadError, match="It has: sim"):
            await generate(client, Workload(model="other", requests=1), SLO)


async def test_the_bare_baseline_has_no_status_and_streams_every_token():
    async with serve_http(bare_fastapi.app) as url:
        with Client(url) as client:
            report = await generate(client, Workload(requests=3, max_tokens=3), SLO)
            reply = await client.stream(fresh_request(2))

    assert (report["tokens"], report["replica_seconds"]) == (9, None)
    assert reply.text == " basin brook"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--rate 1 --clients 2", "only one"), ("--trace t --max-tokens 2", "own sizes"), ("--speed 2", "needs")],
)
def test_options_that_cannot_be_honoured_are_refused(flags, cause):
    result = CliRunner().invoke(app, flags)

    assert result.exit_code == 2
    assert cause in result.output
