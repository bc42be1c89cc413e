import numpy as np

from serve_app.policy.scaling.replay import MARGINS, Margin, with_margins

NONE = np.zeros(len(MARGINS))
SURGES = np.where(np.arange(len(MARGINS)) < 5, 30.0, 0)  # a tenth of a minute's requests, below the sixth


def chosen_after(minutes, misses, margin, miss_share=0.05):
    for _ in range(minutes):
        margin.choose(300, misses, miss_share, 60)
    return margin.chosen


def test_a_margin_is_bought_once_the_hours_would_miss_the_target_and_goes_when_they_no_longer_do():
    margin = Margin()

    assert chosen_after(30, SURGES, margin) == 0
    assert chosen_after(120, SURGES, margin) == 5
    assert chosen_after(30, NONE, margin) == 5
    assert chosen_after(120, NONE, margin) == 0


def test_a_strict_target_buys_it_sooner():
    assert chosen_after(30, SURGES, Margin(), miss_share=0.01) == 5


def test_misses_that_no_margin_prevents_buy_none():
    assert chosen_after(600, NONE + 100, Margin()) == 0


def test_no_load_has_no_margin():
    assert not with_margins(0).any()
