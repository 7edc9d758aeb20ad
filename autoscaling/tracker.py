"""Follows a replica's requests and its engine's statistics, and sums them up as a Load.

It has no clock: every `now` is the caller's `time.time()`. It is told nothing for each token, since a running reply
gains one token a step, and its share of the drafts that are accepted.
"""

import math
from dataclasses import dataclass

from autoscaling.hint import Hint
from autoscaling.load import USUAL_REPLY_TOKENS, Load
from autoscaling.prefixes import Prefixes
from engine.protocol.layout import PAGE_TOKENS
from engine.protocol.results import Stats

RECENT_SECONDS = 5.0  # rates and latencies fade by 1/e in this time
_MOST_GATEWAYS = 64


@dataclass(slots=True)
class _Reply:
    opened_at: float
    prompt: int
    uncached: float
    most: int
    gateway: int | None
    started: bool = False
    in_stats: bool = False  # the last Stats count its pages
    made_before: float = 0.0  # the tracker's count at its first token


class Tracker:
    def __init__(self, rows: int, kv_tokens: int, now: float, prefix_caching: bool = True) -> None:
        self._rows, self._kv_tokens = rows, kv_tokens
        self._prefixes = Prefixes(kv_tokens if prefix_caching else 0)
        self._pending: dict[int, _Reply] = {}  # without a token yet, oldest first
        self._decoding: dict[int, _Reply] = {}
        self._gateways: dict[int, tuple[int, int]] = {}
        self._faded_at = self._active_at = self._first_token_at = now
        self._arrived = self._prefilled = self._firsts = self._first_seconds = self._queue_seconds = 0.0  # fading sums
        self._reply_tokens = float(USUAL_REPLY_TOKENS)
        self._held = self._steps = self._accepted = 0
        self._made = 0.0  # the tokens of a reply that had run since the start
        self._busy = self._step_seconds = self._least_step_seconds = 0.0
        self._prefill_seconds = self._prefill_tokens = self._token_seconds = 0.0
        self._new_tokens, self._only_decoded = 0.0, True  # since the last Stats

    def opened(self, id: int, prompt_tokens: int, max_tokens: int, hint: Hint | None, now: float) -> None:
        """A request went to the engine. Each of a call's replies is one, and all pass the call's hint."""
        uncached, gateway = float(prompt_tokens), None
        if hint:
            if hint.marks and (known := self._prefixes.add(hint.marks)):
                uncached *= 1 - known / max(hint.prompt_tokens, known)
            gateway, number = hint.ticket
            last, replies = self._gateways.pop(gateway, (0, 0))
            self._gateways[gateway] = max(last, number), replies + 1
            if len(self._gateways) > _MOST_GATEWAYS:
                del self._gateways[next(iter(self._gateways))]
        self._pending[id] = _Reply(now, prompt_tokens, uncached, max_tokens, gateway)
        self._fade(now)
        self._arrived += uncached

    def started(self, id: int, cached_tokens: int) -> None:
        """The engine's Start: the request has a row, and this much of its prompt was cached."""
        if reply := self._pending.get(id):
            self._arrived = max(0.0, self._arrived + reply.prompt - cached_tokens - reply.uncached)
            reply.uncached, reply.started, self._only_decoded = reply.prompt - cached_tokens, True, False

    def first_token(self, id: int, now: float) -> None:
        if reply := self._pending.pop(id, None):
            self._decoding[id] = reply
            reply.started, reply.made_before = True, self._made
            self._first_token_at, self._only_decoded = now, False
            self._new_tokens += reply.uncached
            self._fade(now)
            self._prefilled += reply.uncached
            self._firsts += 1
            self._first_seconds += now - reply.opened_at
            self._queue_seconds += self._queued(reply, now)

    def closed(self, id: int, now: float) -> None:
        """It finished, failed or was aborted. An id that is not open is ignored."""
        if reply := self._decoding.pop(id, None):
            self._reply_tokens += (min(reply.most, self._made - reply.made_before + 1) - self._reply_tokens) / 32
        elif not (reply := self._pending.pop(id, None)):
            return
        self._active_at = now
        if reply.gateway is not None and (entry := self._gateways.get(reply.gateway)):
            self._gateways[reply.gateway] = entry[0], max(0, entry[1] - 1)

    def stats(self, stats: Stats) -> None:
        """Each Stats of the engine, as it arrives."""
        self._made += (stats.accepted_tokens - self._accepted) / max(1, stats.running, len(self._decoding))
        self._accepted = stats.accepted_tokens
        self.measured(stats.device_seconds["busy"], stats.steps, stats.running, stats.kv_pages["held"] * PAGE_TOKENS)

    def measured(self, busy_seconds: float, steps: int, running: int, held_tokens: int) -> None:
        """The part of Stats that counts. Stretches without prompts time a step; the rest is laid to prompt tokens."""
        seconds, count = busy_seconds - self._busy, steps - self._steps
        prefilling = running > len(self._decoding)
        if count > 0:
            if not self._step_seconds or seconds / count < self._step_seconds / 2:
                self._step_seconds = seconds / count
            elif (self._only_decoded and not prefilling) or seconds / count < self._step_seconds:
                self._step_seconds += (seconds / count - self._step_seconds) / 4
            self._least_step_seconds = min(self._least_step_seconds or math.inf, self._step_seconds)
            if prefilling or not self._only_decoded:
                self._prefill_seconds += seconds - count * self._step_seconds
            if self._new_tokens:
                self._prefill_tokens += self._new_tokens
                self._token_seconds = max(0.0, self._prefill_seconds) / self._prefill_tokens
                self._prefill_seconds *= 0.97
                self._prefill_tokens *= 0.97
            self._new_tokens, self._only_decoded = 0.0, not prefilling
        self._made += count
        self._busy, self._steps, self._held = busy_seconds, steps, held_tokens
        for reply in self._pending.values():
            if not reply.started:
                break
            reply.in_stats = True
        for reply in reversed(self._decoding.values()):
            if reply.in_stats:
                break
            reply.in_stats = True

    def load(self, now: float, alive: bool = True) -> Load:
        """The present report."""
        self._fade(now)
        pending, usual, count = self._pending, self._reply_tokens, len(self._pending) + len(self._decoding)
        backlog = waited = queued = 0.0
        claimed, started = float(self._held if count else 0), 0
        for reply in pending.values():
            backlog += reply.uncached
            claimed += min(reply.most, usual) + (0 if reply.in_stats else reply.uncached)
            waited += now - reply.opened_at
            started += reply.started
        if pending:
            head = next(iter(pending.values()))
            queued = max(0.0, waited - len(pending) * self._step_seconds - backlog * self._token_seconds)
            if head.started and self._token_seconds:
                under_way = now - max(head.opened_at, self._first_token_at)
                backlog -= min(head.uncached, max(0.0, under_way) / self._token_seconds)
        for reply in self._decoding.values():
            # A reply that has outlived the usual length is expected to go on for half as long again.
            made = self._made - reply.made_before
            ahead = usual - made if 3 * made < 2 * usual else made / 2
            left = reply.most - made
            claimed += (ahead if ahead < left else max(0, left)) + (0 if reply.in_stats else reply.uncached)
        running = min(self._rows, len(self._decoding) + started)
        firsts = max(1.0, self._firsts + len(pending))
        return Load(
            taken_at=now,
            alive=alive,
            running=running,
            waiting=count - running,
            rows=self._rows,
            backlog_tokens=backlog,
            kv_tokens=self._kv_tokens,
            kv_held_tokens=self._held if count else 0,
            kv_free_tokens=self._kv_tokens - claimed,
            arriving_tokens=self._arrived / RECENT_SECONDS,
            prefilled_tokens=self._prefilled / RECENT_SECONDS,
            token_seconds=self._token_seconds,
            step_seconds=self._step_seconds,
            least_step_seconds=self._least_step_seconds,
            reply_tokens=usual,
            first_token_seconds=(self._first_seconds + waited) / firsts,
            queue_seconds=(self._queue_seconds + queued) / firsts,
            idle_seconds=0.0 if count else max(0.0, now - self._active_at),
            gateways=dict(self._gateways),
            prefixes=self._prefixes.bitmap(),
        )

    def _fade(self, now: float) -> None:
        fade, self._faded_at = math.exp(min(0.0, self._faded_at - now) / RECENT_SECONDS), now
        self._arrived *= fade
        self._prefilled *= fade
        self._firsts *= fade
        self._first_seconds *= fade
        self._queue_seconds *= fade

    def _queued(self, reply: _Reply, now: float) -> float:
        return max(0.0, now - reply.opened_at - self._step_seconds - reply.uncached * self._token_seconds)
