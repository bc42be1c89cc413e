import asyncio

import pytest
from starlette.requests import Request

from serve_app.config.live import Limits
from serve_app.gateway.api.http.body import peek_json
from serve_app.gateway.api.http.errors import BodyTimeout, status_of


def arriving(chunks, pause_s):
    pending = list(chunks)

    async def receive():
        await asyncio.sleep(pause_s if pending else 3600)
        return {"type": "http.request", "body": (chunk := pending.pop(0)), "more_body": chunk != b"}"}

    return Request({"type": "http", "headers": [], "state": {}}, receive)


@pytest.mark.parametrize(
    "chunks", [[], [b"{" + b" " * 2**20], [b" "] * 10_000], ids=["nothing", "much, then nothing", "a trickle"]
)
async def test_a_body_that_stalls_or_trickles_gets_a_408(chunks):
    with pytest.raises(BodyTimeout, match=r"limits\.body_timeout_s") as refusal:
        await peek_json(arriving(chunks, 0.01), Limits(body_timeout_s=0.03))
    assert status_of(refusal.value) == 408


async def test_a_body_in_pieces_arrives_whole():
    assert await peek_json(arriving([b'{"a"', b"", b": 1", b"}"], 0), Limits()) == {"a": 1}
