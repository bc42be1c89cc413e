"""Beyond its limit of frames, a gateway lets tokens share them."""

import asyncio
from itertools import pairwise
from statistics import median

import pytest

from load.bench.virtual_time import VirtualLoop
from tests.support.fleet import Bench, collect, make_request


async def test_tokens_share_frames_beyond_the_limit_and_the_end_does_not_wait():
    # After its first turn the pacer has used its allowance for 40 s, so only an end can wake a stream.
    bench = await Bench({"http": {"frames_per_second": 1}}, slots=40).add("a")
    request = make_request(max_tokens=60)

    async def frames():
        return [event.token_ids async for event in bench.gateway.generate(request)]

    streams = await asyncio.gather(*(frames() for _ in range(40)))

    whole = await collect((await Bench().add("a")).gateway.generate(request))
    assert all([token for frame in stream for token in frame] == whole for stream in streams)
    assert sum(map(len, streams)) <= 40 * 4


@pytest.mark.parametrize(("streams", "step_ms", "gap_ms"), [(4, 5, 5), (128, 5, 25), (128, 30, 30)])
def test_only_many_fast_streams_have_their_frames_spaced(streams, step_ms, gap_ms):
    async def gaps_s():
        bench = await Bench(step_ms=step_ms, slots=streams).add("a")

        async def times_s():
            events = bench.gateway.generate(make_request(max_tokens=300 // step_ms))
            return [asyncio.get_running_loop().time() async for _ in events]

        first, *_ = await asyncio.gather(*(times_s() for _ in range(streams)))
        return [later - earlier for earlier, later in pairwise(first)]

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert median(runner.run(gaps_s())) == pytest.approx(gap_ms / 1000)
