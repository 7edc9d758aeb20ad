import socket
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

import pytest

from engine.config import EngineConfig
from engine.core.process import EngineProcess
from engine.errors import DegasError
from engine.protocol.request import Request, SamplingParams, Work
from engine.protocol.results import EngineInfo, Results, Stats, unpacked
from tests.engine.core.harness import strict_core


@pytest.fixture
def engine():
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "engine.core.process", str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    with Connection(ours.detach()) as connection:
        yield process, connection
    process.kill()
    process.wait()


def next_of(connection, kind):
    while not isinstance(message := unpacked(connection.recv()), kind):
        assert not isinstance(message, DegasError), message
    return message


def test_it_sends_one_message_a_step_reports_while_idle_and_ends_with_its_parent(engine):
    process, connection = engine
    connection.send(EngineConfig("HuggingFaceTB/SmolLM2-135M-Instruct", device="simulated"))
    assert next_of(connection, EngineInfo).device_name == "simulated RTX 3090"
    good = [Request(id, [1, 2, 3], SamplingParams(max_tokens=4)) for id in range(3)]
    connection.send(Work([Request(9, [], SamplingParams()), *good], aborts=[2]))
    assert next_of(connection, Results).finishes[0][:2] == (9, "error")
    assert [next_of(connection, Results).requests for _ in range(4)] == [[0, 1]] * 4
    first, second = (next_of(connection, Stats) for _ in range(2))
    assert second.device_seconds["idle"] > first.device_seconds["idle"] and second.steps == 4
    connection.close()
    assert process.wait() == 0


def test_its_last_word_is_why_it_could_not_start(engine, tmp_path):
    process, connection = engine
    connection.send(EngineConfig(str(tmp_path), device="simulated"))
    assert "config.json" in str(next_of(connection, DegasError))
    assert process.wait() == 1


def test_stats_show_new_work_before_the_wait_for_its_first_step(monkeypatch):
    monkeypatch.setattr("engine.core.process.perf_counter", lambda: 1.0)  # so no period ends
    ours, theirs = Pipe()
    server = EngineProcess(strict_core(), theirs)
    ours.send(Work([Request(0, [1, 2, 3], SamplingParams(max_tokens=9, ignore_eos=True))]))
    for _ in range(3):
        server.turn()
    messages = []
    while ours.poll():
        messages.append(unpacked(ours.recv()))
    assert [type(each) for each in messages] == [Stats, Stats, Results, Results]
    assert [(each.running, each.steps) for each in messages[:2]] == [(0, 0), (1, 0)]
