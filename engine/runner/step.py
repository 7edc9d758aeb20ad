"""A step in flight."""

from dataclasses import dataclass

from engine.devices.interface import Device
from engine.runner.slot import Slot
from engine.scheduler.plan import Plan


class StepEvents:
    """The timed events around one step, and when the host recorded the two that can follow a gap."""

    def __init__(self, device: Device) -> None:
        self.queued, self.began, self.forwarded = (device.event(timed=True) for _ in range(3))
        self.resumed, self.sampled = (device.event(timed=True) for _ in range(2))
        self.queued_at = 0.0
        self.resumed_at: float | None = None  # only if the sampler was held back


@dataclass(slots=True)
class Step:
    plan: Plan
    slot: Slot
    events: StepEvents
    drafting: set[int] | None = None  # the entries that get drafts after it, if a drafter chooses among them
