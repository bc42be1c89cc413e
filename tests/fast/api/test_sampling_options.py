"""A field that is declared once in `Sampling` reaches every place that needs it."""

import pytest

from serve_app.config.model import SamplingDefaults
from serve_app.core.errors import InvalidRequest
from serve_app.core.request import OPTIONS, Sampling
from serve_app.engines.checks import check_options
from tests.support.api import CHAT, open_api, script

NUMBERS = {name: option for name, option in OPTIONS.items() if option.high and not option.most_tokens}


async def test_every_number_is_checked_and_reaches_the_engine():
    async with open_api() as api:
        requests = script(api, "Hi")
        for name, option in NUMBERS.items():
            taken, refused = [await CHAT.post(api, **{name: value}) for value in (1, option.high + 1)]

            assert (taken.status_code, taken.headers.get("x-forebay-ignored")) == (200, None)
            assert getattr(requests[-1].sampling, name) == 1
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, name)


def test_a_model_default_has_the_range_of_its_option():
    for name in (name for name, option in NUMBERS.items() if option.model_default):
        assert getattr(SamplingDefaults(**{name: 1}), name) == 1
        with pytest.raises(ValueError, match=name):
            SamplingDefaults(**{name: NUMBERS[name].high + 1})


def test_an_engine_refuses_an_option_that_it_does_not_apply():
    check_options(Sampling(top_k=5), {"top_k"}, "toy")
    with pytest.raises(InvalidRequest, match="The toy engine cannot apply 'min_p'"):
        check_options(Sampling(top_k=5, min_p=0.1), {"top_k"}, "toy")
