"""Which images have their features on the device, and which a step has to encode."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.protocol.layout import PAGE_TOKENS, pages_for
from engine.protocol.request import ImageInput
from engine.scheduler.plan import Plan
from engine.scheduler.state import RequestState


@dataclass(slots=True)
class _Features:
    pages: list[int]
    lines: NDArray[np.int32]  # one for each token
    last_step: int = -1  # the latest that reads them


class EncoderCache:
    """The table of features is allotted in pages of lines, so an image takes as much as it has tokens.

    A page can be reused at once: the one compute stream runs its new encoder after every step that read it.
    """

    def __init__(self, pages: int, step_patches: int, step_tokens: int, shared: bool) -> None:
        """Each of the sizes holds the largest image. With `shared`, requests of one salt find each other's images."""
        self.encoded_crops = 0
        self._step_patches, self._step_tokens, self._shared = step_patches, step_tokens, shared
        self._free = list(range(pages))
        self._images: OrderedDict[Hashable, _Features] = OrderedDict()  # least recently used first

    def fit(self, state: RequestState, start: int, size: int, plan: Plan) -> int:
        """How much of a chunk can run in this step. Adds the encoder's work for that much to the plan."""
        for image in state.request.images:
            first, end = max(image.position, start), min(image.end, start + size)
            if first >= end:
                continue
            key = image.key, state.request.cache_salt if self._shared else state.id
            if not (features := self._images.get(key) or self._encode(image, plan)):
                return first - start
            self._images[key], features.last_step = features, plan.step
            self._images.move_to_end(key)
            lines = features.lines[first - image.position : end - image.position]
            plan.features.append((plan.tokens + first - start, lines))
        return size

    def _encode(self, image: ImageInput, plan: Plan) -> _Features | None:
        """None if the step has no room for it."""
        images = [image, *(other for other, _ in plan.encoded)]
        patches = sum(len(crop) for each in images for crop in each.crops)
        if patches > self._step_patches or sum(each.num_tokens for each in images) > self._step_tokens:
            return None
        needed = pages_for(image.num_tokens)
        while len(self._free) < needed:
            if next(iter(self._images.values())).last_step == plan.step:
                return None
            self._free += self._images.popitem(last=False)[1].pages
        pages = self._free[:needed]
        del self._free[:needed]
        lines = np.add.outer(np.array(pages) * PAGE_TOKENS, np.arange(PAGE_TOKENS)).astype(np.int32)
        features = _Features(pages, lines.ravel()[: image.num_tokens])
        plan.encoded.append((image, features.lines))
        self.encoded_crops += len(image.crops)
        return features
