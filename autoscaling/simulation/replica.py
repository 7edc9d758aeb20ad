"""An engine reduced to its schedule: the scheduler's order of work, at a profile's step times.

Decode steps between two events are taken as one stretch, so the cost is by the request and not by the token.
"""

import heapq
import math
from bisect import bisect
from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import islice

from autoscaling.hint import Hint
from autoscaling.load import Load
from autoscaling.tracker import Tracker
from engine.devices.profiles import Profile
from engine.protocol.layout import PAGE_TOKENS, pages_for
from engine.scheduler.fair_queue import MOST_PASSED, OVERTAKING, SHORT

ROWS, STEP_TOKENS = 256, 2048  # the engine's defaults on a GPU


@dataclass(slots=True, eq=False)
class _Request:
    id: int
    tokens: int  # in the KV cache, when it was last admitted
    uncomputed: int
    to_make: int
    answered: bool = False
    first_step: int = 0
    overtook: "_Request | None" = None  # which lacked pages
    preempted_at: int | None = None  # the replica's `_taken` then

    @property
    def phase(self) -> int:
        """While it decodes, it takes a page in each step whose number leaves this remainder."""
        return (self.first_step - self.tokens) % PAGE_TOKENS


@cache
def _step_seconds(profile: Profile) -> list[float]:
    return [profile.forward_seconds(rows, rows) + profile.sampling_seconds(rows) for rows in range(ROWS + 1)]


class SimulatedReplica:
    def __init__(self, name: str, profile: Profile, kv_tokens: int, now: float) -> None:
        self.name = name
        self.due = math.inf  # when the present stretch ends, and `advance` must be called
        self.requests = 0
        self._tracker = Tracker(ROWS, kv_tokens, now)
        self._times, self._token_seconds = _step_seconds(profile), profile.prompt_token_ms / 1000
        self._kv_tokens, self._held = kv_tokens, 0
        self._pages = self._free = kv_tokens // PAGE_TOKENS
        self._taken = 0  # pages, ever
        self._growing = [0] * PAGE_TOKENS  # decoding requests, by their phase
        self._waiting: deque[_Request] = deque()
        self._prefilling: deque[_Request] = deque()
        self._decoding: dict[int, _Request] = {}  # oldest first
        self._ends: list[tuple[int, int]] = []  # a heap of (last step, id)
        self._steps, self._busy = 0, 0.0
        self._room = self._chunks = 0  # of the step being planned
        self._passed_at = -2
        self._since, self._count, self._each = now, 0, 1.0  # the stretch: its start, its steps, and their length

    def add(self, id: int, prompt_tokens: int, output_tokens: int, hint: Hint, now: float) -> None:
        # The tracker is not told the reply's length, which a server does not know.
        self._tracker.opened(id, prompt_tokens, self._kv_tokens, hint, now)
        self._waiting.append(_Request(id, prompt_tokens, prompt_tokens, output_tokens))
        self.requests += 1
        if self.due == math.inf:
            self._plan(now)
        elif self._count > 1 and len(self._waiting) <= MOST_PASSED:
            self._count = min(self._count, int((now - self._since) / self._each) + 1)
            self.due = self._since + self._count * self._each

    def advance(self) -> tuple[list[int], list[int]]:
        """End the stretch and start the next. Returns the requests that got their first token, and their last."""
        now, firsts, lasts, decoding, ends = self.due, [], [], self._decoding, self._ends
        if self._count > 1:
            self._take(self._growth(self._count - 1))
        self._steps += self._count
        self._busy += self._count * self._each
        self._held += self._count * len(decoding)
        for request in [request for request in self._prefilling if not request.uncomputed]:
            self._prefilling.remove(request)
            decoding[request.id], request.first_step = request, self._steps
            self._growing[request.phase] += 1
            heapq.heappush(ends, (self._steps + request.to_make - 1, request.id))
            if not request.answered:
                request.answered = True
                firsts.append(request.id)
                self._tracker.first_token(request.id, now)
        while ends and ends[0][0] <= self._steps:
            request = decoding.pop(heapq.heappop(ends)[1])
            self._release(request)
            self.requests -= 1
            lasts.append(request.id)
            self._tracker.closed(request.id, now)
        self._plan(now)
        return firsts, lasts

    def load(self, now: float) -> Load:
        done, rows = min(self._count, int((now - self._since) / self._each)), len(self._decoding)
        busy, held = self._busy + done * self._each, self._held + done * rows
        self._tracker.measured(busy, self._steps + done, rows + len(self._prefilling), held)
        return self._tracker.load(now)

    def _plan(self, now: float) -> None:
        decoding, prefilling, waiting = self._decoding, self._prefilling, self._waiting
        phase = self._steps % PAGE_TOKENS
        # Nobody is preempted for pages that come back with this step.
        while self._growing[phase] > self._free and len(decoding) > 1 and self._ends[0][0] > self._steps + 1:
            self._preempt()
        self._take(self._growing[phase])
        self._room = room = STEP_TOKENS - len(decoding)
        self._chunks, under_way = 0, list(prefilling)
        passes = self._passed_at != self._steps - 1 and sum(request.uncomputed for request in under_way) >= room
        if passes:  # short prompts go before the oldest, in every other step
            self._admit(max(STEP_TOKENS // SHORT, min(request.uncomputed for request in under_way) // 2))
            for request in sorted(under_way[1:], key=lambda request: request.uncomputed):
                self._prefill(request)
            if self._chunks:
                self._passed_at = self._steps
        for request in under_way[:1] if passes else under_way:
            self._prefill(request)
        if waiting:
            self._admit(math.inf)
        rows, tokens = len(decoding) + self._chunks, room - self._room
        self._since, self._each = now, self._times[rows] + (tokens - self._chunks) * self._token_seconds
        if prefilling or not rows:
            self._count = min(1, len(prefilling))
        else:
            self._count = max(1, self._ends[0][0] - self._steps)
            if self._growth(self._count - 1) > self._free:
                self._count = max(1, bisect(range(self._count), self._free, key=self._growth))
        self.due = now + self._count * self._each if rows else math.inf

    def _growth(self, steps: int) -> int:
        """The pages that decoding takes in so many steps after this one."""
        rounds, rest = divmod(steps, PAGE_TOKENS)
        first = self._steps % PAGE_TOKENS + 1
        return rounds * len(self._decoding) + sum((2 * self._growing)[first : first + rest])

    def _take(self, pages: int) -> None:
        self._free, self._taken = self._free - pages, self._taken + pages

    def _length(self, request: _Request) -> int:
        return request.tokens + self._steps - request.first_step

    def _release(self, request: _Request) -> None:
        self._held -= self._length(request)
        self._free += pages_for(self._length(request))
        self._growing[request.phase] -= 1

    def _prefill(self, request: _Request) -> None:
        if size := min(self._room, request.uncomputed):
            request.uncomputed -= size
            self._room, self._chunks = self._room - size, self._chunks + 1

    def _admit(self, longest: float) -> None:
        """In order, but a few short ones go past the first that lacks room."""
        refused, allowed, passed = None, math.inf, 0
        rows = len(self._decoding) + len(self._prefilling)
        for request in list(islice(self._waiting, MOST_PASSED + ROWS - rows)):
            if not self._room or rows == ROWS or passed == MOST_PASSED:
                return
            pages = pages_for(request.tokens)
            if request.preempted_at is not None:
                cached = max(0, pages - max(1, self._taken - request.preempted_at))
                request.uncomputed = request.tokens - cached * PAGE_TOKENS
            if request.uncomputed > longest or pages > allowed:
                passed += 1
            elif pages + rows <= self._free or not rows:
                del self._waiting[passed]
                self._prefilling.append(request)
                self._tracker.started(request.id, 0)
                self._held, allowed, request.overtook = self._held + request.tokens, allowed - pages, refused
                self._take(pages)
                self._prefill(request)
                rows += 1
            else:
                passed += 1
                if not refused:
                    refused, ahead = request, [each.tokens for each in self._prefilling if each.overtook is request]
                    ahead += [self._length(each) + 1 for each in self._decoding.values() if each.overtook is request]
                    allowed = self._pages // OVERTAKING - sum(map(pages_for, ahead)) if len(ahead) < rows else 0

    def _preempt(self) -> None:
        """The youngest gives way. No other pages are to be had, so those that it leaves cached are taken next."""
        _, request = self._decoding.popitem()
        self._ends.remove((request.first_step + request.to_make - 1, request.id))
        heapq.heapify(self._ends)
        made = self._steps - request.first_step
        self._release(request)
        request.tokens += made + 1
        request.to_make -= made + 1
        request.preempted_at = self._taken
        for other in self._decoding.values():
            if other.overtook is request:
                other.overtook = None
        self._waiting.appendleft(request)
