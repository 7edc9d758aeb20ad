import pytest

from tests.counts import usually
from tests.engine.core.harness import check, expected
from tests.engine.scenarios import scenario

SEEDS = range(usually(20, full=60))


def test_depth_two_with_the_cache_and_preemption_equals_depth_one_without():
    stats = []
    for seed in SEEDS:
        print("seed", seed)
        stats.append(check(seed))
    assert sum(each.preemptions for each in stats) > len(SEEDS) / 2
    assert sum(each.zombie_rows for each in stats) > len(SEEDS) / 2
    assert sum(each.kv_pages["cached"] for each in stats) > len(SEEDS) / 2


def test_the_scenarios_cover_every_way_to_end():
    replies = [reply for seed in SEEDS for reply in expected(seed).values()]
    params = [arrival.request.params for seed in SEEDS for arrival in scenario(seed).arrivals]
    assert {reply.reason for reply in replies} == {"stop", "length"}
    assert any(each.grammar and reply.reason == "stop" for each, reply in zip(params, replies, strict=True))
    assert any(reply.prompt_logprobs for reply in replies)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("settings", [{"pipeline_depth": 1}, {"enforce_eager": True}], ids=str)
def test_tight_limits_change_no_token_when_blocking_or_eager(seed, settings):
    stats = check(seed, **settings)
    assert stats.eager_steps == (stats.steps if "enforce_eager" in settings else 0)
