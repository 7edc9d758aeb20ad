"""The tick: launch the next step, commit the last one, and finalize the next if its sampler was held back."""

from dataclasses import dataclass
from time import perf_counter

import torch

from engine.constraints.masks import Forward, catch_up, fill_masks, is_ready
from engine.core.grammar_queue import GrammarQueue
from engine.core.phases import Phases
from engine.core.timeline import Marks, Timeline
from engine.protocol import layout
from engine.protocol.request import Request, resolve
from engine.protocol.results import EngineInfo, Finish, Results, Stats
from engine.runner.graphs import GraphSet, Launches
from engine.runner.packing import Packer
from engine.runner.slot import Slot
from engine.scheduler.plan import Plan
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.state import RequestState, Row

_GRAMMAR_WAIT = 0.002  # how long a tick with nothing else to do waits for a grammar or a late mask


@dataclass(slots=True)
class Step:
    plan: Plan
    slot: Slot
    marks: Marks


class Loop:
    """Whoever drives it adds and aborts requests between ticks, and ticks while it has work."""

    def __init__(
        self,
        info: EngineInfo,
        programs: GraphSet,
        launches: Launches,
        scheduler: Scheduler,
        grammars: GrammarQueue,
        depth: int,
    ) -> None:
        self.info, self.programs, self.scheduler, self.grammars = info, programs, scheduler, grammars
        self.phases = Phases()
        self.timeline = Timeline(programs.device, self.phases)
        self.depth = depth  # may be changed while there is no work
        self._launches = launches
        self._compute, self._transfer = programs.device.compute, programs.device.transfer
        self._packer = Packer(programs.limits, info.vocab)
        self._nothing = programs.device.pinned((1,), torch.int32).fill_(layout.NOTHING)
        self._held: list[Row] = []  # they sit steps out until their masks have come
        self.free_slots = list(programs.slots)
        self._in_flight: Step | None = None
        self._steps = self._crops = 0

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self.grammars.states)

    def add(self, request: Request) -> None:
        """Raises RequestError if the request is invalid. A bad grammar is found later, and ends in a Finish."""
        now = self.phases.enter("receive")
        request, vision = resolve(request, self.info), self.info.vision
        bidirectional = (
            request.visuals[0].position + vision.tokens if request.visuals and vision and vision.bidirectional else 0
        )
        state = RequestState(request, self.info.end_tokens, now, bidirectional)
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
        if self._held:
            self._release_held(0 if ahead or results else _GRAMMAR_WAIT)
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
            self._held.clear()
            self.grammars.tend()
        return results or None

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            device_seconds=self.timeline.totals(),
            bubble_seconds=dict(self.timeline.bubbles),
            host_seconds=self.phases.totals(),
            steps=self._steps,
            eager_steps=self._steps if self._launches.eager else 0,
            zombie_rows=scheduler.zombie_rows,
            preemptions=scheduler.preemptions,
            displacements=scheduler.displacements,
            encoded_crops=self._crops,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self.grammars.states),
            kv_pages=scheduler.pages.counts(),
        )

    def close(self) -> None:
        self.grammars.close()
        self.programs.device.close()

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
        slot, marks, entries = self.free_slots.pop(0), self.timeline.next_marks(), plan.entries
        words = self._packer.pack(plan, slot.inputs.host)
        forward = self._launches.decode[entries] if plan.tokens == entries else self._launches.mixed[plan.tokens]
        self.phases.enter("launch")
        crops = self._upload_images(plan, slot) if plan.encoded else 0
        marks.queued_at = perf_counter()
        self._compute.record(marks.queued)
        # On the compute stream, so that the shared inputs and the row table change only after the step in flight.
        slot.inputs.queue(self._compute, words)
        if crops and slot.images:
            self._compute.wait(slot.images.landed)
        self._compute.record(marks.began)
        if crops:
            self._launches.slots[slot].normalise[crops]()
            self._launches.encode[crops]()
        forward()
        self._compute.record(marks.forwarded)
        step = Step(plan, slot, marks)
        if not plan.masked:
            self._sample(step)
        return step

    def _upload_images(self, plan: Plan, slot: Slot) -> int:
        """Returns the number of crops. The pixels cross while the step in flight still runs."""
        buffers, encoder, stream = slot.images, self.programs.model.encoder, self.programs.device.pixels
        assert buffers and encoder
        crops = [crop for visual, _ in plan.encoded for crop in visual.crops]
        for target, crop in zip(buffers.host_crops, crops, strict=False):
            target[:] = crop
        buffers.pixels.queue(stream, len(crops) * encoder.spec.patches)
        stream.record(buffers.landed)
        words = encoder.pack([(visual.grid, place) for visual, place in plan.encoded], buffers.inputs.host)
        buffers.inputs.queue(self._compute, words)
        self._crops += len(crops)
        return len(crops)

    def _finalize(self, step: Step, results: Results) -> None:
        """Every earlier step is committed, so each constraint has seen all of its tokens."""
        self.phases.enter("masks")
        slot, masked = step.slot, step.plan.masked
        constraints = [None if row.zombie else row.state.constraint for _, row in masked]
        recent = self.timeline.recent
        forward = Forward(step.plan.entries, recent[-1].forward if recent else 0, step.marks.forwarded.synchronize)
        errors, late = fill_masks(constraints, slot.masks.host, forward)
        for line, error in errors.items():
            self.scheduler.finish(masked[line][1].state, "error", results, error)
        for line in late:
            self._hold(*masked[line])
        slot.masks.queue(self._transfer, len(masked))
        self._transfer.record(slot.masks_landed)
        self._compute.wait(slot.masks_landed)
        step.marks.resumed_at = perf_counter()
        self._compute.record(step.marks.resumed)
        self._sample(step)

    def _hold(self, entry: int, row: Row) -> None:
        """The sampler passes the entry by, so the row stays as it was, and a later step runs the same position."""
        self._compute.copy(self.programs.entries[entry, layout.ACTION : layout.ACTION + 1], self._nothing)
        row.sit_out()
        self._held.append(row)

    def _release_held(self, timeout: float) -> None:
        """Only once the steps that they sat out are committed."""
        self.phases.enter("masks")
        rows = [row for row in self._held if not row.zombie]
        catch_up((row.state.constraint for row in rows), timeout)
        for row in rows:
            row.held = not is_ready(row.state.constraint)
        self._held = [row for row in rows if row.held]

    def _sample(self, step: Step) -> None:
        slot, launches, entries = step.slot, self._launches.slots[step.slot], step.plan.entries
        launches.sample[entries]()
        if step.plan.locates:
            launches.locate[entries]()
        self._compute.record(step.marks.sampled)
        # Only now: a wait queued before that record would bind to the event's previous one.
        self._transfer.wait(step.marks.sampled)
        self._transfer.copy(slot.pinned_samples.tokens, slot.samples.tokens)
        if step.plan.reports_logprobs:
            self._transfer.copy(slot.pinned_samples.logprobs, slot.samples.logprobs)
        self._transfer.record(slot.results_landed)

    def _commit(self, step: Step, results: Results) -> None:
        plan, slot = step.plan, step.slot
        self.phases.enter("wait")
        # Even if nothing was sampled: the upload may be reading the pinned inputs until then.
        slot.results_landed.synchronize()
        self.phases.enter("commit")
        self.scheduler.commit(plan, slot.host_tokens[: plan.entries].tolist(), slot.logprobs, results)
        self.timeline.record(step.marks, plan.entries, plan.tokens)
        self.free_slots.append(slot)
        self._steps += 1
