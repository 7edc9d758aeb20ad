"""Plans each step ahead of the one in flight, and applies its tokens when they arrive."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from engine import layout
from engine.layout import PAGE_TOKENS, pages_for
from engine.messages import Finish, Logprobs, Reason, Results, Start
from engine.scheduler.features import FeatureCache
from engine.scheduler.job import Job, Row
from engine.scheduler.pages import PagePool, extend_keys
from engine.scheduler.plan import Chunk, Plan

_MOST_PASSED = 32  # waiting requests that a later one may overtake

ReadLogprobs = Callable[[int, Job], Logprobs]  # of one of the step's entries


@dataclass(frozen=True)
class Limits:
    rows: int  # also the most entries in a step
    step_tokens: int
    context: int

    @property
    def admission_writes(self) -> int:
        """Room in a step's inputs for setting up new rows: the longest request, or dozens of usual ones."""
        return most_writes(self.context) + 32 * most_writes(1024)


def most_writes(tokens: int) -> int:
    """A bound on the row-table writes that admit a request: settings, pages and penalty counts."""
    return layout.PAGES + pages_for(tokens) + tokens


class Scheduler:
    def __init__(self, limits: Limits, pages: int, prefix_caching: bool, features: FeatureCache | None = None) -> None:
        self.pages = PagePool(pages)
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        self.running: dict[Row, None] = {}  # oldest first
        self.zombies: list[Row] = []
        self.free_rows = list(reversed(range(limits.rows)))
        self.zombie_rows = self.preemptions = 0
        self._limits, self._prefix_caching, self._features = limits, prefix_caching, features
        self._jobs: dict[int, Job] = {}
        self._planned = self._committed = 0  # numbers of steps
        self._refused: Job | None = None  # found too few pages, and none has been released since

    @property
    def has_work(self) -> bool:
        return bool(self._jobs) or self._planned > self._committed

    def add(self, job: Job) -> None:
        self._jobs[job.id] = job
        self.waiting[job] = None

    def abort(self, request: int) -> None:
        if job := self._jobs.get(request):
            self._drop(job)

    def finish(self, job: Job, reason: Reason, results: Results, error: str | None = None) -> None:
        results.finishes.append(Finish(job.id, reason, error))
        self._drop(job)

    def plan(self, now: float) -> Plan | None:
        """Decodes first, then prompts under way, then new requests, within one budget of tokens."""
        plan = Plan(self._planned, now)
        prefilling, short = [], 0
        for row in list(self.running):
            job, launched = row.job, row.launched
            if launched < row.known:
                prefilling.append(row)
            elif launched + 1 < job.limit and not row.zombie:
                if launched == len(row.pages) * PAGE_TOKENS and not self._grow(row, plan, short):
                    short += 1
                    continue
                row.launched, row.last_step = launched + 1, plan.step
                if job.constraint or job.reports_logprobs or job.locates:
                    _note_sampling(plan, row, len(plan.decodes))
                plan.decodes.append(row)
        plan.tokens = len(plan.decodes)
        for row in prefilling:
            if not row.zombie:
                self._prefill(row, plan)
        if self.waiting and not short:
            self._admit(plan)
        if not plan.tokens:
            return None
        self._planned += 1
        return plan

    def commit(self, plan: Plan, tokens: Sequence[int], logprobs: ReadLogprobs, results: Results) -> None:
        """Apply a step's `tokens`, one for each entry. Steps are committed in the order of their plans."""
        self._committed += 1
        prefilled = self._commit_chunks(plan, logprobs, results) if plan.chunks else ()
        for entry, row in chain(enumerate(plan.decodes), prefilled):
            if row.zombie:
                self.zombie_rows += 1
                continue
            job, token = row.job, tokens[entry]
            written = len(job.tokens)
            if not written % PAGE_TOKENS:
                self._publish(row, written)
            job.tokens.append(token)
            results.requests.append(job.id)
            results.tokens.append(token)
            if job.reports_logprobs:
                results.logprobs[job.id] = logprobs(entry, job)
            if token in job.stop_tokens:
                self.finish(job, "stop", results)
            elif written + 1 == job.limit:
                self.finish(job, "length", results)
            elif job.constraint:
                job.constraint.advance(token)
        if self.zombies:
            zombies, self.zombies = self.zombies, []
            for row in zombies:
                self._release_when_unused(row)

    def _commit_chunks(self, plan: Plan, logprobs: ReadLogprobs, results: Results) -> list[tuple[int, Row]]:
        """Returns the entries that sampled a token, each with its row."""
        sampled = []
        for entry, (row, start, size, action) in enumerate(plan.chunks, len(plan.decodes)):
            if action == layout.SAMPLE:
                sampled.append((entry, row))
            if row.zombie:
                continue
            job = row.job
            if not job.started:
                job.started = True
                results.starts.append(Start(job.id, plan.at - job.arrived, row.cached_tokens))
            if action >= 0 and start + 1 == job.scored:
                job.scored += 1
                results.prompt_logprobs.append((job.id, logprobs(entry, job)))
            self._publish(row, start + size)
        return sampled

    def _grow(self, row: Row, plan: Plan, short: int) -> bool:
        """Find `row` another page, or have it sit this step out. `short` older rows already wait for one."""
        while not self.pages.available:
            leaving = self.zombies + [other for other in self.running if other.ending]
            if self.pages.gain(page for other in leaving for page in other.pages) > short:
                return False
            # Rows are planned oldest first, so the youngest is not in this plan.
            youngest = next(other for other in reversed(self.running) if not other.ending)
            self._preempt(youngest)
            if youngest is row:
                return False
        row.pages.append(self.pages.take())
        plan.grown.append(row)
        return True

    def _has_room(self, plan: Plan) -> bool:
        return plan.tokens < self._limits.step_tokens and plan.entries < self._limits.rows

    def _prefill(self, row: Row, plan: Plan) -> None:
        job = row.job
        prompt = len(job.request.prompt)
        # Scoring would take every entry, so it leaves half of them to any other request.
        most_entries = self._limits.rows if len(self._jobs) == 1 else (plan.entries + self._limits.rows + 1) // 2
        while row.launched < row.known and self._has_room(plan):
            start = row.launched
            if job.scored < prompt and start + 1 < prompt:
                if plan.entries == most_entries:
                    return
                # Only an entry's last position has logits, so each scored position is an entry.
                size, action = 1, job.tokens[start + 1]
            else:
                size = min(row.known - start, self._limits.step_tokens - plan.tokens)
                if self._features and not (size := self._features.fit(job, start, size, plan)):
                    return
                action = layout.SAMPLE if start + size == row.known else layout.NOTHING
            if action == layout.SAMPLE:
                _note_sampling(plan, row, plan.entries)
            plan.reports_logprobs |= action >= 0
            plan.chunks.append(Chunk(row, start, size, action))
            plan.tokens += size
            row.launched, row.last_step = start + size, plan.step

    def _admit(self, plan: Plan) -> None:
        """In order, but for those that wait for a prefix which another row is filling."""
        if not self.free_rows or self._refused is next(iter(self.waiting)):
            return
        self._refused, writes = None, self._limits.admission_writes
        passed = 0
        while self.free_rows and self._has_room(plan) and passed < min(len(self.waiting), _MOST_PASSED):
            job = next(islice(self.waiting, passed, None))
            if (shared := self._cached_prefix(job)) is None:
                passed += 1
                continue
            known = len(job.tokens)
            if (writes := writes - most_writes(known)) < 0:
                return
            fresh = pages_for(known) - len(shared)
            # A spare page for each running row keeps a newcomer from being preempted at once.
            if fresh + self.pages.unheld(shared) + len(self.running) > self.pages.available:
                self._refused = job
                return
            self.pages.share(shared)
            pages = shared + [self.pages.take() for _ in range(fresh)]
            job.row = row = Row(self.free_rows.pop(), job, pages, len(shared) * PAGE_TOKENS, known, len(shared))
            del self.waiting[job]
            self.running[row] = None
            row.last_step = plan.step
            plan.admitted.append(row)
            self._prefill(row, plan)

    def _cached_prefix(self, job: Job) -> list[int] | None:
        """The cached pages that `job` begins with; None if a prefill under way is about to add to them."""
        if not self._prefix_caching:
            return []
        # The position before the first token that needs logits has to run.
        needs_logits = job.scored if job.scored < len(job.request.prompt) else len(job.tokens)
        usable = (needs_logits - 1) // PAGE_TOKENS
        extend_keys(job.keys, job.tokens, job.request.cache_salt, usable, job.request.visuals)
        shared = self.pages.find(job.keys[:usable])
        if (missing := len(shared)) < usable:
            key = job.keys[missing]
            for row in self.running:
                if row.published <= missing < len(row.job.keys) and row.job.keys[missing] == key:
                    return None
        return shared

    def _publish(self, row: Row, written: int) -> None:
        """Offer the full pages among the first `written` positions, whose steps are all committed."""
        if self._prefix_caching:
            job, full = row.job, written // PAGE_TOKENS
            extend_keys(job.keys, job.tokens, job.request.cache_salt, full, job.request.visuals)
            for index in range(row.published, full):
                self.pages.publish(row.pages[index], job.keys[index])
            row.published = full

    def _preempt(self, row: Row) -> None:
        self.preemptions += 1
        self._retire(row)
        self.waiting[row.job] = None
        self.waiting.move_to_end(row.job, last=False)

    def _drop(self, job: Job) -> None:
        del self._jobs[job.id]
        if job.row:
            self._retire(job.row)
        else:
            del self.waiting[job]

    def _retire(self, row: Row) -> None:
        """The one way out of a row, for a stop, an abort, an error and a preemption alike."""
        del self.running[row]
        row.zombie, row.job.row = True, None
        self._release_when_unused(row)

    def _release_when_unused(self, row: Row) -> None:
        if row.last_step < self._committed:
            self._release(row)
        else:
            self.zombies.append(row)

    def _release(self, row: Row) -> None:
        self._refused = None
        self.pages.release(row.pages)
        self.free_rows.append(row.index)


def _note_sampling(plan: Plan, row: Row, entry: int) -> None:
    plan.reports_logprobs |= row.job.reports_logprobs
    plan.locates |= row.job.locates
    if row.job.constraint:
        plan.masked.append((entry, row))
