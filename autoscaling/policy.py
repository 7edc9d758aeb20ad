"""How many replicas a model needs: a pure function of the replicas' reports and of its own last answer.

It never looks at how busy a device is, since an engine without bubbles is always busy with a single request.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from autoscaling.load import Load
from engine.errors import DegasError

Reason = Literal["wake", "backlog", "kv", "latency", "surplus", "idle", "bounds"]
REASONS: tuple[Reason, ...] = get_args(Reason)

DECISION_SECONDS = 1.0  # how often it should be asked
TARGET_SECONDS = 1.0
SCALE_DOWN_SECONDS = 60.0

_SMOOTHING_SECONDS = 10.0
_SPARE = 0.5
_DRAIN_SECONDS = 120.0
_SETTLE_SECONDS = 15.0
_MOST_EXCESS = 4.0


@dataclass(frozen=True)
class Goals:
    min_replicas: int
    max_replicas: int
    target_seconds: float = TARGET_SECONDS  # for the time to first token
    scale_down_seconds: float = SCALE_DOWN_SECONDS  # how long a replica must have been needless before it goes

    def __post_init__(self) -> None:
        if not 0 <= self.min_replicas <= self.max_replicas or self.max_replicas < 1:
            raise DegasError(
                f"min_replicas is {self.min_replicas} and max_replicas is {self.max_replicas}; "
                "the first must be from 0 to the second, and the second at least 1"
            )
        if not 0 < self.target_seconds < math.inf:
            raise DegasError(f"the target for time to first token is {self.target_seconds} s but must be above 0")
        if not 0 <= self.scale_down_seconds < math.inf:
            raise DegasError(f"the scale-down delay is {self.scale_down_seconds} s but must be 0 or more")


class Situation(NamedTuple):
    now: float
    replicas: int  # asked for: those that are up and those that are starting
    loads: Sequence[Load]  # fresh reports; a replica without one counts as starting
    queued: float = 0.0  # requests that wait in gateways for any replica at all


class Memory(NamedTuple):
    at: float
    replicas: int
    demand: float  # smoothed
    needs: tuple[tuple[float, int], ...]  # (when, replicas) within the scale-down delay, falling
    unsettled_at: float  # when a replica was last starting


class Decision(NamedTuple):
    replicas: int
    reason: Reason | None  # None if nothing changes
    memory: Memory  # for the next call


def decide(goals: Goals, situation: Situation, memory: Memory | None = None) -> Decision:
    """Up at once, to what the load calls for; down to the most that was needed during the scale-down delay."""
    now, current = situation.now, situation.replicas
    loads = [load for load in situation.loads if load.alive]
    memory = memory or Memory(now, current, 0.0, ((now, current),), now)
    needs = memory.needs if current == memory.replicas else ((now, current),)  # Serve or an operator changed it
    starting = len(loads) < current
    unsettled_at = now if starting else memory.unsettled_at

    present, reason = _demand(loads)
    demand = present + (memory.demand - present) * math.exp(min(0.0, memory.at - now) / _SMOOTHING_SECONDS)
    requests = math.ceil(situation.queued) + sum(load.running + load.waiting for load in loads)
    need = math.ceil(demand + _SPARE * math.sqrt(demand))
    if need <= current and now - unsettled_at > _SETTLE_SECONDS and _late(loads, goals.target_seconds):
        need, reason = current + 1, "latency"
    # A request cannot be split, so more replicas than requests help nobody.
    need = min(need, max(current, requests))
    if requests or any(load.idle_seconds < 2 * DECISION_SECONDS for load in loads):
        need = max(need, 1)
    elif need == 1:
        need = 0
    if not loads:
        need, reason = max(need, current), "wake"  # without a report nothing shows that a replica is needless
    need = min(need, goals.max_replicas)

    needs = (*((at, most) for at, most in needs if most > need and now - at < goals.scale_down_seconds), (now, need))
    wanted = needs[0][1] if need > current else min(current, needs[0][1])
    if wanted < current:
        wanted = max(wanted, int(current > 1))  # Serve goes to zero only from one
        reason = "surplus" if wanted else "idle"
    bounded = min(max(wanted, goals.min_replicas), goals.max_replicas)
    if not goals.min_replicas <= current <= goals.max_replicas:
        reason = "bounds"
    memory = Memory(now, bounded, demand, needs, unsettled_at)
    return Decision(bounded, None if bounded == current else reason, memory)


def _demand(loads: Sequence[Load]) -> tuple[float, Reason]:
    """The replicas that the load would fill to the brim, and what it fills them with.

    Prompts take a share of a replica's time. In the rest it decodes, and is full when its KV or its rows are. So
    each replica's part is `prefill + (1 - prefill) * fill`, and the sum hardly depends on how many there are.
    """
    served = backlog = by_kv = arriving = prefilled = 0.0
    for load in loads:
        prefill = min(1.0, load.prefilled_tokens * load.token_seconds)
        kv, rows = load.kv_held_tokens / load.kv_tokens, load.running / load.rows
        served += prefill + (1 - prefill) * max(kv, rows)
        by_kv += (1 - prefill) * kv * (kv >= rows)
        backlog += load.backlog_tokens
        arriving += load.arriving_tokens
        prefilled += load.prefilled_tokens
    excess = min(_MOST_EXCESS, (arriving + backlog / _DRAIN_SECONDS) / prefilled) if prefilled > 0 else 1.0
    return served * max(1.0, excess), "kv" if by_kv > served / 2 else "backlog"


def _late(loads: Sequence[Load], target: float) -> bool:
    """Whether first tokens miss the target for a cause that another replica would remove: waiting behind others."""
    late = sum(load.first_token_seconds > target and load.queue_seconds > target / 2 for load in loads)
    return 2 * late >= len(loads) > 0
