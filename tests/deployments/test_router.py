"""The router inside Serve's own routing loop, with stand-ins for the replicas' actors."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from autoscaling.hint import Hint
from autoscaling.tracker import Tracker
from deployments.gateway.hints import hint_for
from deployments.ray_compat.router import router_config
from engine.frontend.call import Call, Conversation, Text
from engine.protocol.request import SamplingParams

DEPLOYMENT = DeploymentID("model-0", "app")


class Replica:
    max_ongoing_requests = 1000

    def __init__(self, name, stats=None, answers=True):
        self.replica_id, self._answers = ReplicaID(name, DEPLOYMENT), answers
        self.tracker = Tracker(64, 100_000, time.time())
        self.routing_stats = self.tracker.load(time.time()).routing_stats() if stats is None else stats

    async def get_queue_len(self, deadline_s):
        if not self._answers:
            await asyncio.Event().wait()
        return 0


def open_router(*replicas):
    config = router_config(len(replicas))
    router = config.get_request_router_class()(
        DEPLOYMENT, DeploymentHandleSource.REPLICA, use_replica_queue_len_cache=True
    )
    router.initialize_state(**config.request_router_kwargs)
    router.update_replicas(list(replicas))
    return router


async def route(router, request, **keywords):
    pending = PendingRequest([], keywords, RequestMetadata(str(request), str(request)))
    return (await asyncio.wait_for(router._choose_replica_for_request(pending), 30)).replica_id.unique_id


def test_a_burst_is_shared_and_finished_requests_make_room():
    async def scenario():
        router = open_router(*map(Replica, "abc"))
        names = await asyncio.gather(*(route(router, n, hint=Hint(500)) for n in range(30)))
        assert Counter(names) == dict.fromkeys("abc", 10)
        for request, name in enumerate(names):
            router.on_request_completed(ReplicaID("b" if name == "b" else "gone", DEPLOYMENT), str(request))
        assert [await route(router, n) for n in range(30, 35)] == ["b"] * 5

    asyncio.run(scenario())


def test_a_second_gateway_sends_the_next_turn_where_the_first_went():
    def turn(count):
        messages = [{"role": "user", "content": f"{n} " * 2000} for n in range(count)]
        return hint_for(Call([Conversation(messages)], SamplingParams()))

    async def scenario():
        replicas = {name: Replica(name) for name in "abcdef"}
        one, other, hint = open_router(*replicas.values()), open_router(*replicas.values()), turn(1)
        first = await route(one, 1, hint=hint)
        replica = replicas[first]
        replica.tracker.opened(0, 1000, 10, hint, time.time())
        replica.tracker.first_token(0, time.time())
        replica.routing_stats = replica.tracker.load(time.time()).routing_stats()
        other.update_replicas(list(replicas.values()))
        assert await route(other, 2, hint=turn(3)) == first
        assert await route(other, 3, hint=turn(3).again(first)) != first

    asyncio.run(scenario())


def test_missing_and_garbled_reports_and_hints_leave_the_least_loaded():
    async def scenario():
        router = open_router(Replica("a", {}), Replica("b", {"taken_at": "noon"}), Replica("c", [1]))
        assert sorted([await route(router, n, hint="no hint") for n in range(3)]) == ["a", "b", "c"]

    asyncio.run(scenario())


def test_a_replica_that_has_died_or_does_not_answer_is_passed_over():
    async def scenario():
        router = open_router(dead := Replica("dead"), Replica("hung", answers=False), Replica("well"))
        router.on_replica_actor_died(dead.replica_id)
        assert [await route(router, n) for n in range(3)] == ["well"] * 3

    asyncio.run(scenario())


def test_requests_wait_for_the_first_replica():
    async def scenario():
        router = open_router()
        waiting = asyncio.create_task(route(router, 1, hint=Hint(5)))
        await asyncio.sleep(0.01)
        router.update_replicas([Replica("first", {})])
        assert await waiting == "first"

    asyncio.run(scenario())


def test_a_fault_in_the_decision_does_not_strand_the_request():
    async def scenario():
        router = open_router(Replica("a"))
        router._fleet = SimpleNamespace()
        assert await route(router, 1) == "a"

    asyncio.run(scenario())


def test_a_calls_hint_covers_all_its_prompts_and_its_salt():
    call = Call([Text("x" * 400), [1, 2, 3]], SamplingParams(max_tokens=9, n=2))
    hint = hint_for(call)
    assert (hint.prompt_tokens, hint.max_tokens, hint.replies) == (103, 9, 4)
    assert hint_for(Call(call.prompts, call.params, cache_salt="tenant")).marks != hint.marks
