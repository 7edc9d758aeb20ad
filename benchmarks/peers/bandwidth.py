"""How fast this machine's memory can be read, and how much of it a decode step reads."""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numba
import numpy as np

from engine.bench.shapes import decode_bytes
from engine.kernels.cpu.target import TARGET
from engine.protocol.spec import ModelSpec

_BUFFER_BYTES = 2**30  # far beyond the caches
_REPEATS = 4


@numba.njit(nogil=True)
def _read_one(words: np.ndarray) -> int:
    total = 0
    for at in range(len(words)):
        total ^= words[at]
    return total


@numba.njit(nogil=True)
def _read_eight(words: np.ndarray) -> int:
    """A core's prefetcher may keep more lines in flight for several streams than for one."""
    total, lanes = 0, words[: len(words) // 8 * 8].reshape(8, -1)
    for at in range(lanes.shape[1]):
        for lane in range(8):
            total ^= lanes[lane, at]
    return total


def bytes_per_second(threads: int) -> float:
    """The best of several plain reads of a large buffer, each thread taking its own part."""
    parts, seconds = np.array_split(np.ones(_BUFFER_BYTES // 8, np.int64), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for read in (_read_one, _read_eight) * (1 + _REPEATS):  # the first of each is compiled meanwhile
            began = perf_counter()
            list(pool.map(read, parts))
            seconds.append(perf_counter() - began)
    return _BUFFER_BYTES / min(seconds)


def step_bytes(spec: ModelSpec, dtype: str, context: int) -> int:
    """At one stream: every matrix once, in the 12 or 16 bits that it is held in, and the KV of the context."""
    return int(decode_bytes(spec, 1, context, 12 if dtype == "bfloat16" and TARGET.squeezes else 16))
