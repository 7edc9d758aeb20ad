"""On a clock that the test moves, so that every figure is exact."""

import pytest

from engine.core import phases, timeline
from engine.core.trace import spans
from engine.devices import simulated
from engine.devices.profiles import PROFILES
from engine.protocol.request import Request, SamplingParams
from engine.runner import runner
from tests.engine.scenarios import tiny_core

STEP = (2.45 + 0.14) / 1000  # the B200's forward and sampling, at one stream


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (simulated, runner, phases, timeline):
        monkeypatch.setattr(module, "perf_counter", clock)
    monkeypatch.setattr(simulated, "_COPY_SECONDS", 0)
    monkeypatch.setattr(simulated, "_BUS_BYTES_PER_SECOND", float("inf"))
    monkeypatch.setattr(
        simulated.SimulatedEvent, "synchronize", lambda event: setattr(clock, "now", max(clock.now, event.at))
    )
    return clock


def b200(depth):
    return tiny_core(device=simulated.SimulatedDevice(PROFILES["b200"]), pipeline_depth=depth)


def generate(core, clock, send_seconds, **settings):
    core.add(Request(core.stats().steps, [1], SamplingParams(max_tokens=10, **settings)))
    while core.has_work:
        if core.tick():
            clock.now += send_seconds


def test_blocking_lays_the_hosts_time_between_steps_to_its_phase(clock):
    generate(core := b200(depth=1), clock, send_seconds=0.001)
    stats = core.stats()
    assert stats.device_seconds == pytest.approx({"busy": 10 * STEP, "bubble": 0.009, "idle": 0.001})
    assert stats.bubble_seconds["send"] == pytest.approx(0.009)


def test_pipelining_hides_host_time_that_is_shorter_than_a_step(clock):
    generate(core := b200(depth=2), clock, send_seconds=0.002)
    assert core.stats().device_seconds == pytest.approx({"busy": 10 * STEP, "bubble": 0, "idle": 0.002}, abs=1e-9)


def test_a_host_slower_than_the_device_leaves_a_bubble_even_when_pipelined(clock):
    generate(core := b200(depth=2), clock, send_seconds=0.010)
    assert core.stats().bubble_seconds["send"] == pytest.approx(8 * (0.010 - STEP))


def test_the_wait_for_a_late_mask_is_a_bubble(clock):
    core = b200(depth=2)
    enqueue = core._enqueue

    def enqueue_slow(state):
        fill = state.constraint.fill
        state.constraint.fill = lambda mask: (setattr(clock, "now", clock.now + 0.003), fill(mask))[1]
        enqueue(state)

    core._enqueue = enqueue_slow
    generate(core, clock, send_seconds=0, allowed_token_ids=[5])
    stats = core.stats()
    assert stats.bubble_seconds["masks"] == stats.device_seconds["bubble"] == pytest.approx(10 * (0.003 - 0.00245))
    assert stats.device_seconds["busy"] == pytest.approx(10 * STEP)


@pytest.mark.parametrize("depth", [1, 2])
def test_device_seconds_and_host_seconds_each_add_up_to_the_clock_across_rests(clock, depth):
    core = b200(depth)
    began = clock.now
    for rest in (5, 0, 86_400):
        clock.now += rest
        assert sum(core.stats().device_seconds.values()) == pytest.approx(clock.now - began, abs=1e-6)
        generate(core, clock, send_seconds=0.004)
    stats = core.stats()
    assert sum(stats.device_seconds.values()) == pytest.approx(clock.now - began, abs=1e-6)
    assert sum(stats.host_seconds.values()) == pytest.approx(clock.now - began, abs=1e-6)
    assert stats.device_seconds["idle"] >= 86_405


def test_history_is_the_last_seconds_of_work_however_long_ago(clock):
    core = b200(depth=1)
    assert spans(*core.timeline.history(5)) == []
    generate(core, clock, send_seconds=0.001)
    clock.now += 1000
    history = core.timeline.history(2.5 * (STEP + 0.001))
    assert [span.name for span in spans(*history) if span.track == "device"] == ["bubble", "forward", "sample"] * 3
