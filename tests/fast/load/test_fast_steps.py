from contextlib import asynccontextmanager

import pytest

from load.bench import fast_steps
from load.bench.cpu_time import ENGINE_CORE
from load.bench.vllm_sides import OURS, SERVE_LLM, VLLM_SERVE


def test_the_engine_core_is_listed_and_left_out_of_the_sum():
    figures = fast_steps._cpu_figures("CPU", {ENGINE_CORE: 8.0, "gateway": 1.0, "worker": 0.5}, 100_000)

    assert figures == {"CPU": 15, f"CPU: {ENGINE_CORE}": 80, "CPU: gateway": 10, "CPU: worker": 5}


def test_a_speed_must_be_higher_and_a_cost_lower_than_the_other_sides():
    values = {OURS: [9, 90, 9], VLLM_SERVE: [10, 10, 10], SERVE_LLM: [3, 3, 3]}
    runs = {name: {fast_steps._SPEED: each, fast_steps._TOKEN_CPU: each} for name, each in values.items()}

    ratios = [figure for figure in fast_steps._figures(runs) if figure.target]

    assert [(ratio.value, ratio.target, ratio.met) for ratio in ratios] == [
        (0.9, "at least 1", False),
        (3, "at least 1", True),
        (0.9, "at most 0.7", False),
        (3, "at most 1", False),
    ]


@pytest.mark.parametrize("alone", [False, True])
async def test_sides_take_turns_and_alone_means_alone(alone):
    up, seen = set(), []

    def side(name):
        @asynccontextmanager
        async def start():
            up.add(name)
            yield name
            up.remove(name)

        return start

    async def warm_up(name):
        assert name in up

    async def measure(name):
        seen.append((name, len(up)))
        return {}

    starts = {name: side(name) for name in "ab"}
    runs = await fast_steps._take_rounds(starts, warm_up, measure, 3, alone=alone, time_starts=True)

    assert seen == [(name, 1 if alone else 2) for name in "abbaab"]
    assert len(runs["a"][fast_steps._READY]) == (3 if alone else 1)
    assert not up
