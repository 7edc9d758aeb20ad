from types import SimpleNamespace

import pytest

from autoscaling.hint import GATEWAY, estimate
from autoscaling.load import Load
from autoscaling.tracker import Tracker


def stats(busy, steps, running, pages, accepted=0):
    counts = {"steps": steps, "running": running, "accepted_tokens": accepted}
    return SimpleNamespace(device_seconds={"busy": busy}, kv_pages={"held": pages}, **counts)


def test_accepted_drafts_count_towards_a_replys_length():
    def load_after(steps, accepted):
        tracker = Tracker(8, 10_000, 0)
        for id in (1, 2):
            tracker.opened(id, 16, 500, None, 0)
            tracker.first_token(id, 0)
        tracker.stats(stats(1, steps, 2, 52, accepted))
        tracker.closed(1, 1)
        return tracker.load(1).reply_tokens, tracker.load(1).kv_free_tokens

    assert load_after(100, 600) == load_after(400, 0) != load_after(100, 0)


def test_a_request_is_backlog_then_kv_then_nothing():
    tracker, hint = Tracker(8, 10_000, 0), estimate([["x" * 6400]])
    tracker.opened(1, 1600, 100, hint, 0)
    load = tracker.load(0)
    assert (load.waiting, load.running, load.backlog_tokens, load.kv_free_tokens) == (1, 0, 1600, 8300)
    assert load.gateways == {GATEWAY: (hint.ticket[1], 1)}

    tracker.started(1, 0)
    tracker.first_token(1, 1)
    tracker.stats(stats(1, 32, 1, 102))
    load = tracker.load(1)
    assert (load.waiting, load.running, load.backlog_tokens, load.kv_free_tokens) == (0, 1, 0, 8300)

    tracker.closed(1, 2)
    tracker.closed(1, 3)
    load = tracker.load(5)
    assert (load.running, load.kv_free_tokens, load.idle_seconds, load.gateways[GATEWAY][1]) == (0, 10_000, 3, 0)


@pytest.mark.parametrize(("caching", "backlog"), [(True, 2000), (False, 4000)])
def test_a_repeated_prompt_adds_no_backlog_if_it_will_be_cached(caching, backlog):
    tracker = Tracker(8, 10_000, 0, caching)
    for id in (1, 2):
        tracker.opened(id, 2000, 1, estimate([["x" * 8192]]), 0)
    assert tracker.load(0).backlog_tokens == backlog


def test_it_tells_the_time_of_a_step_from_that_of_a_prompt():
    tracker = Tracker(8, 10_000, 0)
    tracker.opened(1, 1, 999, None, 0)
    tracker.first_token(1, 0)
    tracker.stats(stats(0.25, 25, 1, 1))
    tracker.opened(2, 4000, 999, None, 0.25)
    tracker.started(2, 1000)
    tracker.stats(stats(0.47, 27, 2, 1))
    tracker.first_token(2, 0.6)
    tracker.stats(stats(0.7, 40, 2, 1))
    load = tracker.load(0.7)
    assert (load.step_seconds, load.token_seconds) == pytest.approx((0.01, 1e-4), rel=0.01)


def test_a_request_that_is_still_waiting_shows_in_the_latency():
    tracker = Tracker(8, 10_000, 0)
    tracker.opened(1, 10, 10, None, 0)
    assert tracker.load(30).first_token_seconds == tracker.load(30).queue_seconds == 30


def test_a_load_survives_both_of_serves_channels():
    tracker = Tracker(8, 10_000, 0)
    tracker.opened(1, 500, 10, estimate([["x" * 2000]]), 0)
    load = tracker.load(1, alive=False)
    assert Load.read(load.routing_stats()) == load
    load.gateways, load.prefixes = {}, b""
    assert Load.read(load.autoscaling_stats()) == load


@pytest.mark.parametrize(
    "change", [{"rows": 0}, {"running": "many"}, {"backlog_tokens": float("nan")}, {"gateways": 3}, {"waiting": None}]
)
def test_a_report_that_makes_no_sense_is_no_report(change):
    assert Load.read(Load().routing_stats() | change) is None
    assert Load.read({}) is None
