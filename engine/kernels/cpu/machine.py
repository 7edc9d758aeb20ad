"""What this process may use of the machine: cores and memory, within its container's limits."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from engine.errors import DegasError

ROOT = Path("/")


def processor_name() -> str:
    for line in _read(ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def thread_count() -> int:
    """DEGAS_CPU_THREADS, or one thread for each physical core that the affinity and the CPU quota allow."""
    if text := os.environ.get("DEGAS_CPU_THREADS"):
        if not text.isdecimal() or not 1 <= int(text) <= 1024:
            raise DegasError(f"DEGAS_CPU_THREADS is {text!r} but must be a whole number from 1 to 1,024")
        return int(text)
    limits = [_physical_cores()]
    for group in _cgroups("cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
        if quota[0].isdecimal():
            # Rounded down: threads that outrun the quota are all stopped for the rest of its period.
            limits.append(math.floor(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def available_memory() -> int:
    """Bytes that can be taken without swapping or meeting a cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            files = [counts.get(f"total_{kind}_file") or counts.get(f"{kind}_file") for kind in ("active", "inactive")]
            reclaimable = sum(int(size or 0) for size in files)
            limits.append(int(limit) - int(used) + reclaimable)
    return max(0, min(limits))


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    folder = ROOT / "sys/devices/system/cpu"
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2. Any of them may set a limit."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield ROOT / "sys/fs/cgroup" / (controllers and controller) / each


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
