"""Replaying agents' sessions."""

import json
import os
import random

import pytest

from load.client import Client
from load.generator import Workload, generate
from load.replay import Replay
from load.report import Slo
from load.sessions import read_sessions
from load.trace import TraceError
from serve_app.gateway.api.app import create_app
from tests.support.local import serve_http, simulated_service

TURNS = [
    {"think_s": 0, "input_tokens": 1300, "output_tokens": 70, "blocks": [[1, 20]]},
    {"think_s": 5, "input_tokens": 1920, "output_tokens": 8, "blocks": [[1, 30]]},
    {"think_s": 5, "input_tokens": 2000, "output_tokens": 0, "blocks": [[1, 25], [31, 6]]},
]


def shared(one, other):
    return next((at for at, word in enumerate(one) if word != other[at]), len(one))


@pytest.fixture
def path(tmp_path):
    (file := tmp_path / "sessions.jsonl").write_text(
        f"{json.dumps({'common_tokens': 640, 'turns': TURNS})}\n" * 2
    )
    return file


@pytest.mark.parametrize("scale", [1, 0.1])
def test_turns_have_their_sizes_and_share_what_the_file_says(path, scale):
    requests = Replay(model="sim", scale=scale).requests(read_sessions(path)[0], random.Random(0))
    chats = [body["messages"] for _, body in requests]
    words = ["".join(message["content"] for message in chat).split() for chat in chats]

    assert [len(each) for each in words] == pytest.approx(
        [scale * turn["input_tokens"] for turn in TURNS], abs=1
    )
    assert [message["role"] for message in chats[1]] == ["system", "user", "assistant", "user"]
    assert shared(*words[:2]) == pytest.approx(20 * 64 * scale, abs=3)
    assert shared(*words[1:]) == pytest.approx(25 * 64 * scale, abs=2)


async def test_the_report_counts_turns_in_the_servers_own_tokens(path):
    workload = Workload(sessions=path, scale=0.5, speed=1000, seed=0)
    model = {"simulated": {"step_ms": 0}}
    async with simulated_service(model) as service, serve_http(create_app(service)) as url:
        with Client(url) as client:
            report = await generate(client, workload, Slo(60, 60), os.getpid())

    assert report["outcomes"] == {"ok": 6}
    assert report["prompt_tokens"] == pytest.approx(1300 + 1920 + 2000, rel=0.15)
    assert report["computed_share"] == pytest.approx(1 - 45 * 64 / 5220, abs=0.06)
    assert report["server_cpu_ms_per_request"] > 0


@pytest.mark.parametrize("limit", [{"requests": 2}, {"duration_s": 0.1}])
async def test_a_run_ends_without_sitting_out_the_pauses(path, limit):
    workload = Workload(sessions=path, scale=0.1, speed=0.001, **limit)
    async with simulated_service() as service, serve_http(create_app(service)) as url:
        with Client(url) as client:
            report = await generate(client, workload, Slo(60, 60))

    assert report["outcomes"] == {"ok": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no turn"),
        ('\n{"turns": [{"think_s": 1}]}', "line 2, is not a session.*input_tokens"),
        (json.dumps({"turns": [TURNS[0] | {"input_tokens": 5}]}), "turn 1 has 20 blocks"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, cause):
    (file := tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(TraceError, match=cause):
        read_sessions(file)
