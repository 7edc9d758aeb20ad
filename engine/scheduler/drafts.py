"""Several tokens a row. The host books every draft, and learns a step later how many the device has kept."""

from collections.abc import Iterator

from engine.protocol.layout import PAGE_TOKENS
from engine.scheduler.limits import Limits
from engine.scheduler.pages import PagePool
from engine.scheduler.plan import Plan
from engine.scheduler.state import Row


def add_drafts(plan: Plan, limits: Limits, pages: PagePool) -> None:
    """Drafts take only the tokens and pages that the rest of the step has left, and never pass a request's limit."""
    room = min(limits.step_tokens - plan.tokens, limits.logits - plan.entries)
    for row in plan.decodes:
        count = 0
        if not row.zombie and row.state.takes_drafts:
            count = min(limits.drafts, room - plan.drafted, row.state.limit - 1 - row.reserved)
        if count > (paged := len(row.pages) * PAGE_TOKENS - row.reserved):
            if pages.available:
                row.pages.append(pages.take())
                plan.grown.append(row)
            else:
                count = paged
        row.reserved += count
        plan.drafts.append(count)
        plan.drafted += count
    plan.tokens += plan.drafted
    if not plan.drafted:
        plan.drafts.clear()


def kept_lines(plan: Plan, counts: list[int]) -> Iterator[tuple[int, Row]]:
    """The lines of logits whose tokens the decode rows have kept. Rejected positions go back to their rows."""
    line = 0
    for row, drafts, count in zip(plan.decodes, plan.drafts, counts, strict=False):
        if drafts:
            row.reserved -= 1 + drafts - count
        yield line, row
        for later in range(1, count):
            if row.zombie:  # the token before has ended it
                break
            yield line + later, row
        line += 1 + drafts
