import os
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import torch

from engine.devices.cpu import MOST_CACHE_BYTES, CpuDevice
from engine.errors import DegasError
from engine.kernels.cpu import machine
from engine.kernels.operands import ints

GIB = 1 << 30


@pytest.fixture
def device():
    with closing(CpuDevice(reference=True)) as device:
        yield device


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files of a machine with 64 GiB free and 8 cores of 2 threads."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.delenv("DEGAS_CPU_THREADS", raising=False)
    write({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)})
    return write


def test_queueing_does_not_wait_and_work_keeps_its_order(device):
    gate, source, target = threading.Event(), torch.zeros(3), torch.zeros(3)
    began, ended = device.event(timed=True), device.event(timed=True)
    device.compute.record(began)
    device.run(lambda _: (gate.wait(), source.fill_(5)))
    device.compute.record(ended)
    device.transfer.wait(ended)
    device.transfer.copy(target, source)
    began.synchronize()
    time.sleep(0.01)
    assert not target.any()
    gate.set()
    device.synchronize()
    assert target.tolist() == [5, 5, 5] and ended.seconds_since(began) >= 0.01


def test_an_event_waits_for_its_latest_record(device):
    event, done = device.event(timed=False), []
    device.compute.record(event)
    device.run(lambda _: (time.sleep(0.02), done.append(1)))
    device.compute.record(event)
    event.synchronize()
    assert done


def test_an_error_stops_later_work_and_is_raised_by_every_wait(device):
    done = []
    device.run(lambda _: 1 / 0)
    device.run(done.append)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            device.synchronize()
    assert not done


def test_a_copy_between_unlike_tensors_is_refused(device):
    for target in torch.zeros(2, 1), torch.zeros(2, 2).int(), torch.zeros(2, 2).T:
        with pytest.raises(ValueError, match="one shape and one dtype"):
            device.compute.copy(target, torch.zeros(2, 2))


def test_a_graph_runs_no_python_and_reads_its_sizes_at_each_replay():
    source, out, live, calls = torch.rand(3, 4), torch.zeros(3, 4), ints([0]), []
    with closing(CpuDevice(reference=False)) as device:
        (graph,) = device.capture([lambda kernels: calls.append(kernels.gather(source, ints([2, 1, 0]), out, live))])
        for lines in 1, 3:
            live[0] = lines
            graph.replay()
            device.synchronize()
            assert torch.equal(out[:lines], source.flip(0)[:lines]) and not out[lines:].any()
    assert len(calls) == 1


def test_closing_ends_every_thread_and_a_later_wait_raises(monkeypatch):
    monkeypatch.setenv("DEGAS_CPU_THREADS", "4")
    before = set(threading.enumerate())
    device = CpuDevice(reference=False)
    assert len(set(threading.enumerate()) - before) == 4
    device.close()
    device.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        device.synchronize()


def test_threads_are_the_physical_cores_in_the_affinity(system, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert machine.thread_count() == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 8})
    assert machine.thread_count() == 3


@pytest.mark.parametrize(("quota", "threads"), [("max", 8), ("350000", 3), ("20000", 1), ("9900000", 8)])
def test_threads_keep_within_the_quota_of_a_cgroup_above(system, quota, threads):
    system({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/box/cpu.max": "max 100000"})
    system({"sys/fs/cgroup/pod/cpu.max": f"{quota} 100000"})
    assert machine.thread_count() == threads


def test_the_limits_of_version_1_cgroups_count(system):
    system({"proc/self/cgroup": "4:cpu,cpuacct:/outside\n3:memory:/outside"})
    system({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 200_000, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000})
    system({"sys/fs/cgroup/memory/memory.limit_in_bytes": 3 * GIB, "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB})
    assert (machine.thread_count(), machine.available_memory()) == (2, 2 * GIB)


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "5000"])
def test_a_bad_thread_count_is_named(monkeypatch, text):
    monkeypatch.setenv("DEGAS_CPU_THREADS", text)
    with pytest.raises(DegasError, match=r"DEGAS_CPU_THREADS .* from 1 to 1,024"):
        CpuDevice(reference=False)


def test_the_cache_is_capped_and_takes_a_share_of_what_the_cgroup_leaves(system, device):
    assert device.cache_bytes() == MOST_CACHE_BYTES
    system({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 6 * GIB, "sys/fs/cgroup/memory.current": 5 * GIB})
    system({"sys/fs/cgroup/memory.stat": f"anon {2 * GIB}\ninactive_file {GIB}\nactive_file {2 * GIB}"})
    assert device.cache_bytes() == GIB
