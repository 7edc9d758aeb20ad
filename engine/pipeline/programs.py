"""The forward and the sampler of each bucket, over buffers that never move."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from engine import layout
from engine.devices.interface import Device, Program
from engine.kernels.interface import Batch, Kernels, RowTable, Samples
from engine.models.decoder import Decoder
from engine.pipeline.buckets import Bucket, decode_buckets, mixed_buckets
from engine.pipeline.packing import input_words
from engine.pipeline.slot import Slot
from engine.scheduler.scheduler import Limits

Launch = Callable[[], None]  # queues work on the compute stream


@dataclass(frozen=True)
class Launches:
    """Each list is indexed by a step's live size."""

    decode: list[Launch]  # by entries
    mixed: list[Launch]  # by tokens
    sample: list[list[Launch]]  # by slot, then entries
    eager: bool


class Programs:
    def __init__(self, device: Device, model: Decoder, limits: Limits) -> None:
        def words(*shape: int) -> Tensor:
            return device.buffer(shape, torch.int32)

        vocab = model.spec.vocab
        self.device, self.model, self.limits = device, model, limits
        self.inputs = words(input_words(limits))
        self.rows = RowTable(
            words(limits.rows, layout.row_width(limits.context, vocab)), layout.counts_column(limits.context)
        )
        self.slots = [Slot(device, limits, vocab) for _ in range(2)]
        self.cache = model.new_cache(1)  # until the memory left for the real one is known
        self._live = words(1), words(1)
        self._per_entry = words(limits.rows, layout.ENTRY), words(limits.rows)
        self._per_token = [words(limits.step_tokens) for _ in range(3)]
        self._decode, self._mixed = decode_buckets(limits, device.pads), mixed_buckets(limits, device.pads)

    def warm_up(self) -> None:
        """Run the largest step, so that the libraries take the memory that they will keep."""
        self._upload_empty_step()
        self.device.run(partial(self._forward, self._mixed[-1]))
        self.device.run(partial(self._sample, self.slots[0], self._decode[-1]))
        self.device.synchronize()

    def launches(self, graphs: bool) -> Launches:
        """Every program has run once when this returns, so none compiles or loads while serving."""
        self._upload_empty_step()
        groups = [(self._mixed, self._forward), (self._decode, self._forward)]
        groups += [(self._decode, partial(self._sample, slot)) for slot in self.slots]
        # The largest come first, so that the others fit in the memory that those took.
        programs: list[Program] = [partial(run, bucket) for buckets, run in groups for bucket in reversed(buckets)]
        launches: list[Launch]
        if graphs:
            launches = [graph.replay for graph in self.device.capture(programs)]
        else:
            launches = [partial(self.device.run, program) for program in programs]
        for launch in launches:
            launch()
        self.device.synchronize()
        remaining = iter(launches)
        mixed, decode, *sample = (_by_size(buckets, [next(remaining) for _ in buckets][::-1]) for buckets, _ in groups)
        return Launches(decode, mixed, sample, eager=not graphs)

    def _upload_empty_step(self) -> None:
        """A step of nothing but padding runs every kernel and changes no row and no page."""
        slot = self.slots[0]
        slot.host_inputs[: layout.HEADER] = 0
        self.device.compute.copy(self.inputs[: layout.HEADER], slot.pinned_inputs[: layout.HEADER])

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
        kernels.sample(self.model.logits[:entries], slot.masks, self.rows, self._batch(bucket), out)


def _by_size(buckets: Sequence[Bucket], launches: Sequence[Launch]) -> list[Launch]:
    table: list[Launch] = []
    for bucket, launch in zip(buckets, launches, strict=True):
        table += [launch] * (bucket.tokens + 1 - len(table))
    return table
