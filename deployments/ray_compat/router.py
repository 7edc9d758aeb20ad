"""Serve's request router for a model's replicas. The decision itself is autoscaling.routing.

A call is routed by its keyword argument `hint`, which the replica then passes to its Tracker. A call without one goes
to the least loaded replica. Replicas are named by `ReplicaID.unique_id`.
"""

import asyncio
import logging
import time
from functools import partial
from typing import Any

from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from autoscaling.hint import Hint
from autoscaling.load import Load, report_seconds
from autoscaling.routing import Fleet

_SINGLE_RANKS = 2
_ALONE_SECONDS = 5  # between the reports of an only replica: there is no choice to make, and each costs CPU


def router_config(max_replicas: int) -> RequestRouterConfig:
    """For a deployment whose `record_routing_stats` gives `Load.routing_stats()`."""
    period = report_seconds(max_replicas) if max_replicas > 1 else _ALONE_SECONDS
    settings: dict[str, Any] = {
        "request_router_class": f"{__name__}:Router",
        "request_router_kwargs": {"stale_seconds": 2 + 4 * period},
        "request_routing_stats_period_s": period,
        "request_routing_stats_timeout_s": 5 + period,
    }
    return RequestRouterConfig(**settings)


class Router(RequestRouter):
    def initialize_state(self, **settings: Any) -> None:
        self._fleet = Fleet(**settings)
        self._by_name: dict[str, RunningReplica] = {}

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        """Serve calls this for every new report too."""
        super().update_replicas(replicas)
        self._follow_replicas()
        now = time.time()
        for name, replica in self._by_name.items():
            stats = replica.routing_stats
            if (
                isinstance(stats, dict)
                and self._fleet.is_news(name, stats.get("taken_at"))
                and (load := Load.read(stats))
            ):
                self._fleet.observe(name, load, now)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._follow_replicas()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """The best two, then all: Serve goes down the ranks if a replica does not answer its probe."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve spins while no replica answers
        try:
            # It is counted here since a burst is chosen for before Serve reports that any of it was sent.
            request, hint = pending_request.metadata.internal_request_id, pending_request.kwargs.get("hint")
            names = self._fleet.choose(request, hint if isinstance(hint, Hint) else None, time.time())
            pending_request.future.add_done_callback(partial(self._assigned, request))
            return [*([self._by_name[name]] for name in names[:_SINGLE_RANKS]), candidate_replicas]
        except Exception:  # Serve would leave the request waiting for ever
            logging.getLogger("ray.serve").exception("Routing failed; taking the shortest queue.")
            return [candidate_replicas]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._fleet.finished(internal_request_id, replica_id.unique_id)

    def _assigned(self, request: str, future: "asyncio.Future[RunningReplica]") -> None:
        if future.cancelled() or future.exception():
            self._fleet.finished(request)
        else:
            self._fleet.moved(request, future.result().replica_id.unique_id)

    def _follow_replicas(self) -> None:
        self._by_name = {id.unique_id: replica for id, replica in self.curr_replicas.items()}
        self._fleet.set_replicas(self._by_name)
