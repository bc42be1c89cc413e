"""Threads that work on long prompts take turns, and none can keep the others waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.gateway.text import threads


@pytest.mark.parametrize(("turn_s", "ends_turn"), [(0.001, False), (1000, True)], ids=["slow", "tokenizing"])
def test_the_next_thread_starts_while_the_first_is_still_at_work(monkeypatch, turn_s, ends_turn):
    monkeypatch.setattr(threads, "_TURN_S", turn_s)
    turn, started, second_ran = threads._Turn(), threading.Event(), threading.Event()

    def first():
        started.set()
        if ends_turn:
            turn.end()
        return second_ran.wait(30)

    with ThreadPoolExecutor(1) as pool:
        waited = pool.submit(turn.run, first)
        started.wait()
        turn.run(second_ran.set)
        assert waited.result()


def test_short_work_never_overlaps(monkeypatch):
    monkeypatch.setattr(threads, "_TURN_S", 1000)
    turn, order = threads._Turn(), []

    def work():
        order.append("start")
        threading.Event().wait(0.001)
        order.append("end")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(turn.run, [work] * 8))
    assert order == ["start", "end"] * 8
