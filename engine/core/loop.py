"""The tick: launch the next step, commit the last one, and finalize the next if its sampler was held back."""

from engine.core.grammar_queue import GrammarQueue
from engine.core.masking import Masking
from engine.core.phases import Phases
from engine.core.timeline import Timeline
from engine.protocol.request import Request, resolve
from engine.protocol.results import EngineInfo, Finish, Results, Stats
from engine.runner.runner import Runner
from engine.runner.step import Step
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.state import RequestState

_GRAMMAR_WAIT = 0.002  # how long a tick with nothing else to do waits for a grammar or a late mask


class Loop:
    """Whoever drives it adds and aborts requests between ticks, and ticks while it has work."""

    def __init__(
        self, info: EngineInfo, runner: Runner, scheduler: Scheduler, grammars: GrammarQueue, depth: int
    ) -> None:
        self.info, self.runner, self.scheduler, self.grammars = info, runner, scheduler, grammars
        self.phases = Phases()
        self.timeline = Timeline(self.phases)
        self.depth = depth  # may be changed while there is no work
        self._masking = Masking(scheduler)
        self._in_flight: Step | None = None

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self.grammars.states)

    def add(self, request: Request) -> None:
        """Raises RequestError if the request is invalid. A bad grammar is found later, and ends in a Finish."""
        now = self.phases.enter("receive")
        state = RequestState(resolve(request, self.info), self.info.end_tokens, now)
        if self.grammars.equip(state):
            self._enqueue(state)

    def abort(self, request: int) -> None:
        """Unknown and finished requests are ignored."""
        self.grammars.abort(request)
        self.scheduler.abort(request)
        if not self.scheduler.has_work:
            self.timeline.rest()

    def tick(self) -> Results | None:
        results = Results()
        if self.grammars.states:
            self._take_compiled(results)
        ahead = self._launch()  # the device has work before the host does any
        if self._in_flight:
            self._commit(self._in_flight, results)
        if self._masking.held:
            self.phases.enter("masks")
            self._masking.release(0 if ahead or results else _GRAMMAR_WAIT)
        if ahead and ahead.plan.masked:
            self._finalize(ahead, results)
        if ahead and self.depth == 1:
            self._commit(ahead, results)
        else:
            self._in_flight = ahead
        if self.scheduler.has_work:
            self.phases.enter("send")
        else:
            self.phases.enter("idle")
            self.timeline.rest()
            self._masking.held.clear()
            self.grammars.tend()
        return results or None

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            device_seconds=self.timeline.totals(),
            bubble_seconds=dict(self.timeline.bubbles),
            host_seconds=self.phases.totals(),
            steps=scheduler.committed,
            eager_steps=scheduler.committed if self.runner.graphs.eager else 0,
            zombie_rows=scheduler.zombie_rows,
            preemptions=scheduler.preemptions,
            displacements=scheduler.displacements,
            encoded_crops=scheduler.encoder_cache.encoded_crops if scheduler.encoder_cache else 0,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self.grammars.states),
            kv_pages=scheduler.pages.counts(),
        )

    def close(self) -> None:
        self.grammars.close()
        self.runner.close()

    def _enqueue(self, state: RequestState) -> None:
        self.timeline.wake()
        self.scheduler.add(state)

    def _take_compiled(self, results: Results) -> None:
        for state, error in self.grammars.collect(0 if self.scheduler.has_work else _GRAMMAR_WAIT):
            if error is None:
                results.compiled.append(state.id)
                self._enqueue(state)
            else:
                results.finishes.append(Finish(state.id, "error", error))

    def _launch(self) -> Step | None:
        plan = self.scheduler.plan(self.phases.enter("plan"))
        if not plan:
            return None
        self.phases.enter("launch")
        return self.runner.launch(plan)

    def _commit(self, step: Step, results: Results) -> None:
        self.phases.enter("wait")
        output, plan = self.runner.collect(step), step.plan
        self.phases.enter("commit")
        self.scheduler.commit(plan, output, results)
        self.timeline.record(step.events, plan.entries, plan.tokens)

    def _finalize(self, step: Step, results: Results) -> None:
        self.phases.enter("masks")
        recent = self.timeline.recent
        late = self._masking.fill(step, recent[-1].forward if recent else 0, results)
        self.runner.finalize(step, skipped=late)
