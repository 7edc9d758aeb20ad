"""The encoder, the forward and the sampler of each bucket, over buffers that never move."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from engine.devices.interface import Device, Program
from engine.kernels.interface import Batch, Kernels, RowTable, Samples
from engine.layers.model import Model
from engine.protocol import layout
from engine.runner.buckets import Bucket, decode_buckets, mixed_buckets
from engine.runner.packing import input_words
from engine.runner.slot import Slot
from engine.scheduler.scheduler import Limits

Launch = Callable[[], None]  # queues work on the compute stream
Family = dict[int, Program]  # by the largest size that each serves


@dataclass(frozen=True)
class SlotLaunches:
    """The programs that name one slot's buffers."""

    sample: list[Launch]  # by entries
    locate: list[Launch]  # by entries
    normalise: list[Launch]  # by crops


@dataclass(frozen=True)
class Launches:
    """Each list is indexed by a step's live size, and is empty if the model has no such part."""

    decode: list[Launch]  # by entries
    mixed: list[Launch]  # by tokens
    encode: list[Launch]  # by crops
    slots: dict[Slot, SlotLaunches]
    eager: bool


class GraphSet:
    def __init__(self, device: Device, model: Model, limits: Limits) -> None:
        def words(*shape: int) -> Tensor:
            return device.buffer(shape, torch.int32)

        vocab = model.spec.vocab
        self.device, self.model, self.limits = device, model, limits
        self.inputs = words(input_words(limits))
        self.rows = RowTable(
            words(limits.rows, layout.row_width(limits.context, vocab)), layout.counts_column(limits.context)
        )
        self.slots = [Slot(device, self.inputs, limits.rows, vocab, model.encoder) for _ in range(2)]
        self.cache = model.new_cache(1)  # until the memory left for the real one is known
        self._live = words(1), words(1)
        self._per_entry = words(limits.rows, layout.ENTRY), words(limits.rows)
        self.entries = self._per_entry[0]  # [rows, ENTRY], as the forward leaves them for the sampler
        self._per_token = [words(limits.step_tokens) for _ in range(3)]
        self._decode, self._mixed = decode_buckets(limits, device.pads), mixed_buckets(limits, device.pads)

    def warm_up(self) -> None:
        """Run the largest step, so that the libraries take the memory that they will keep."""
        self._upload_empty_step()
        for family in self._families():
            if family:
                self.device.run(family[max(family)])
        self.device.synchronize()

    def launches(self, graphs: bool, warm: bool = True) -> Launches:
        """With `warm`, each has run once when this returns, so none compiles or loads while serving."""
        self._upload_empty_step()
        families = self._families()
        # The largest come first, so that the others fit in the memory that those took.
        programs = [family[size] for family in families for size in sorted(family, reverse=True)]
        launches: list[Launch]
        if graphs:
            launches = [graph.replay for graph in self.device.capture(programs)]
        else:
            launches = [partial(self.device.run, program) for program in programs]
        for launch in launches if warm else ():
            launch()
        self.device.synchronize()
        found = dict(zip(programs, launches, strict=True))
        encode, mixed, decode, *rest = (_by_size(family, found) for family in families)
        slots = {slot: SlotLaunches(*rest[3 * index : 3 * index + 3]) for index, slot in enumerate(self.slots)}
        return Launches(decode, mixed, encode, slots, eager=not graphs)

    def _families(self) -> list[Family]:
        """In the order that `launches` unpacks."""
        encoder, regions = self.model.encoder, self.model.regions
        families: list[Family] = [
            {crops: partial(encoder.forward, crops) for crops in self._crop_counts()} if encoder else {},
            {bucket.tokens: partial(self._forward, bucket) for bucket in self._mixed},
            {bucket.tokens: partial(self._forward, bucket) for bucket in self._decode},
        ]
        for slot in self.slots:
            pixels = slot.images and slot.images.pixels
            families += [
                {bucket.entries: partial(self._sample, slot, bucket) for bucket in self._decode},
                {bucket.entries: partial(self._locate, slot, bucket) for bucket in self._decode if regions},
                {encoder.most_crops: partial(encoder.normalise, pixels.target)} if encoder and pixels else {},
            ]
        return families

    def _crop_counts(self) -> range:
        """A crop is too much work to pad with, so each count has its graph."""
        encoder = self.model.encoder
        assert encoder
        return range(encoder.spec.crops((1, 1)) if self.device.pads else encoder.most_crops, encoder.most_crops + 1)

    def _upload_empty_step(self) -> None:
        """A step of nothing but padding runs every kernel and changes no row and no page."""
        slot, stream = self.slots[0], self.device.compute
        slot.inputs.host[: layout.HEADER] = 0
        slot.inputs.queue(stream, layout.HEADER)
        if slot.images and (encoder := self.model.encoder):
            slot.images.inputs.queue(stream, encoder.pack([], slot.images.inputs.host))

    def _batch(self, bucket: Bucket) -> Batch:
        entries, last = (each[: bucket.entries] for each in self._per_entry)
        ids, positions, places = (each[: bucket.tokens] for each in self._per_token)
        return Batch(*self._live, entries, last, ids, positions, places, bucket.decode_only)

    def _forward(self, bucket: Bucket, kernels: Kernels) -> None:
        batch = self._batch(bucket)
        kernels.prepare(self.inputs, self.rows, batch)
        self.model.forward(kernels, batch, self.rows, self.cache)

    def _sample(self, slot: Slot, bucket: Bucket, kernels: Kernels) -> None:
        entries = bucket.entries
        out = Samples(slot.samples.tokens[:entries], slot.samples.logprobs[:entries])
        kernels.sample(self.model.logits[:entries], slot.masks.target, self.rows, self._batch(bucket), out)

    def _locate(self, slot: Slot, bucket: Bucket, kernels: Kernels) -> None:
        assert self.model.regions
        logits, tokens = self.model.logits[: bucket.entries], slot.samples.tokens[: bucket.entries]
        self.model.regions.locate(kernels, logits, self.rows, self._batch(bucket), tokens)


def _by_size(family: Family, launches: Mapping[Program, Launch]) -> list[Launch]:
    table: list[Launch] = []
    for size in sorted(family):
        table += [launches[family[size]]] * (size + 1 - len(table))
    return table
