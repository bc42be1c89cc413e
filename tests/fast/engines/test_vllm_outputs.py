"""How vLLM's reports are read. `tests/vllm` checks that the real ones have this shape."""

import math
from types import SimpleNamespace

import pytest

from serve_app.core.errors import GenerationFailed, NotANumber, TransientFailure
from serve_app.core.request import Image, Request, Sampling
from serve_app.engines.vllm.outputs import Progress

CONTEXT_TOKENS = 100


def steps_counted(progress, kv_shares, *, running):
    """Of steps that gave no output."""
    before, cache = progress.steps, SimpleNamespace(queries=0, hits=0, preempted_requests=0)
    for share in kv_shares:
        stats = SimpleNamespace(num_running_reqs=running, kv_cache_usage=share, prefix_cache_stats=cache)
        stats.connector_prefix_cache_stats = stats.spec_decoding_stats = None
        progress.record(stats, has_output=False)
    return progress.steps - before


def request(**fields):
    return Request(model="model", prompt_ids=[1], max_tokens=1, **fields)


def test_steps_in_which_all_requests_wait_are_no_progress():
    assert steps_counted(Progress(CONTEXT_TOKENS), [0.5] * 10, running=0) == 0


def test_a_running_request_that_gets_nowhere_stops_counting_though_others_leave():
    progress = Progress(CONTEXT_TOKENS)
    steps_counted(progress, [0.5] * (CONTEXT_TOKENS + 1), running=3)

    assert steps_counted(progress, [0.5, 0.4, 0.4, 0.3], running=1) == 0


@pytest.mark.parametrize("growth", [0.001, 0], ids=["full attention", "sliding window"])
def test_every_step_of_the_longest_prefill_is_progress(growth):
    progress = Progress(CONTEXT_TOKENS)
    for _ in range(2):
        shares = [0.1 + growth * step for step in range(CONTEXT_TOKENS)]
        assert steps_counted(progress, shares, running=1) == CONTEXT_TOKENS
        progress.record(None, has_output=True)


def test_only_a_request_with_an_image_is_worth_sending_again_after_an_error():
    image = Image(data=b"", size=(1, 1), digest="0", marker_id=1, start=0, end=1)
    progress = Progress(CONTEXT_TOKENS)

    with pytest.raises(TransientFailure, match="image"):
        progress.finish_of("error", request(images=(image,)))
    with pytest.raises(GenerationFailed) as failed:
        progress.finish_of("error", request(grammar="start: 'a'"))

    assert not failed.value.should_retry
    assert not progress.stopped


@pytest.mark.parametrize("row", [(math.nan, -1.0), (-1.0, math.nan), (math.inf, -1.0)])
def test_a_logprob_that_is_no_number_fails_its_request(row):
    entries = {token_id: SimpleNamespace(logprob=value, rank=1) for token_id, value in enumerate(row)}
    output = SimpleNamespace(outputs=[SimpleNamespace(token_ids=[0], finish_reason=None, logprobs=[entries])])

    with pytest.raises(NotANumber):
        Progress(CONTEXT_TOKENS).result_of(output, request(sampling=Sampling(logprobs=1)), first=False)
