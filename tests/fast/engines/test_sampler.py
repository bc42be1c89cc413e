from collections import Counter

import numpy as np
import pytest

from serve_app.core.errors import GenerationFailed
from serve_app.core.request import Request, Sampling
from serve_app.engines.transformers.sampler import Sampler

PROBABILITIES = [0.5, 0.3, 0.15, 0.05]


def sampler(prompt_ids=(3,), delivered_ids=(), **sampling):
    request = Request(
        model="model",
        prompt_ids=list(prompt_ids),
        max_tokens=10_000,
        sampling=Sampling(**sampling),
        delivered_ids=list(delivered_ids),
    )
    return Sampler(request, eos_ids=frozenset())


def draw(sampler, logits):
    return sampler.next(np.array(logits, np.float32)).token_ids[0]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.7}, [0.5, 0.3, 0, 0]),
        ({"min_p": 0.2}, [0.5, 0.3, 0.15, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),  # top-p sees what top-k left
        ({"logit_bias": {3: float(np.log(10))}}, [0.5, 0.3, 0.15, 0.5]),
    ],
)
def test_tokens_come_as_often_as_the_settings_say(sampling, weights):
    seeded = sampler(seed=0, **sampling)

    counts = Counter(draw(seeded, np.log(PROBABILITIES)) for _ in range(1000))

    assert set(counts) == {token_id for token_id, weight in enumerate(weights) if weight}
    assert [counts[id] / 1000 for id in range(4)] == pytest.approx(np.array(weights) / sum(weights), abs=0.05)


@pytest.mark.parametrize(
    ("history", "penalty", "chosen"),
    [
        ({"prompt_ids": [0]}, {"repetition_penalty": 2.0}, 1),
        ({"prompt_ids": [0]}, {"presence_penalty": 2.0, "frequency_penalty": 2.0}, 0),
        ({"delivered_ids": [0, 0]}, {"presence_penalty": 0.6}, 0),
        ({"delivered_ids": [0, 0]}, {"frequency_penalty": 0.6}, 1),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(history, penalty, chosen):
    assert draw(sampler(temperature=0, **history, **penalty), [3, 2, 0, 0]) == chosen


def test_logits_that_are_not_numbers_fail_the_request():
    with pytest.raises(GenerationFailed, match="float32"):
        draw(sampler(), [np.nan, 1, 2, 3])
