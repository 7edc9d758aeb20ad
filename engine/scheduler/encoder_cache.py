"""Which visuals have their features on the device, and which a step has to encode."""

from collections import OrderedDict
from collections.abc import Hashable

from engine.protocol.spec import VisionSpec
from engine.scheduler.plan import Plan
from engine.scheduler.state import RequestState


class EncoderCache:
    """A slot can be reused at once: the one compute stream runs its new encoder after every step that read it.

    There are more slots than one step can read, so the least recently used is never of the step being planned.
    """

    def __init__(self, spec: VisionSpec, slots: int, step_crops: int, shared: bool) -> None:
        self._spec, self._size, self._step_crops, self._shared = spec, slots, step_crops, shared
        self.encoded_crops = 0
        self._slots: OrderedDict[Hashable, int] = OrderedDict()  # least recently used first

    def fit(self, state: RequestState, start: int, size: int, plan: Plan) -> int:
        """How much of a chunk can run in this step. Adds the encoder's work for that much to the plan."""
        spec, end = self._spec, start + size
        for visual in state.request.visuals:
            first, last = max(visual.position, start), min(visual.position + spec.tokens, end)
            if first >= last:
                continue
            key = visual.key, state.request.cache_salt if self._shared else state.id
            if key in self._slots:
                self._slots.move_to_end(key)
            elif plan.encoded and (not spec.shuffle or len(plan.encoded) == self._step_crops):
                return first - start
            else:
                full = len(self._slots) == self._size
                self._slots[key] = self._slots.popitem(last=False)[1] if full else len(self._slots)
                self.encoded_crops += len(visual.crops)
                plan.encoded.append((visual, self._slots[key]))
            line = self._slots[key] * spec.tokens + first - visual.position
            plan.features.append((plan.tokens + first - start, last - first, line))
        return size
