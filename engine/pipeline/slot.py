"""The buffers that belong to one step from its launch to its commit."""

import numpy as np
import torch

from engine import layout
from engine.devices.interface import Device
from engine.kernels.interface import Samples
from engine.messages import Logprobs
from engine.models.encoder import Encoder
from engine.pipeline.packing import input_words
from engine.scheduler.job import Job
from engine.scheduler.scheduler import Limits

LOWEST_LOGPROB = -9999.0  # stands for minus infinity and NaN, which JSON cannot carry


class ImageBuffers:
    """A step's crops, and the inputs that tell the encoder what to make of them."""

    def __init__(self, device: Device, encoder: Encoder) -> None:
        spec = encoder.spec
        shape = (encoder.most_crops * spec.patches, spec.patch_bytes)
        self.pixels, self.pinned_pixels = device.buffer(shape, torch.uint8), device.pinned(shape, torch.uint8)
        self.pinned_inputs = device.pinned(encoder.inputs.shape, torch.int32)
        self.host_crops = list(self.pinned_pixels.numpy().reshape(-1, spec.patches, spec.patch_bytes))
        self.host_inputs = self.pinned_inputs.numpy()
        self.landed = device.event(timed=False)


class Slot:
    """Inputs and logits on the device are not here: one compute stream orders their use, so the slots share them."""

    def __init__(self, device: Device, limits: Limits, vocab: int, encoder: Encoder | None) -> None:
        masks = (limits.rows, layout.mask_words(vocab))
        logprobs = (limits.rows, 1 + layout.MAX_LOGPROBS, 2)
        self.masks = device.buffer(masks, torch.int32)
        self.samples = Samples(device.buffer((limits.rows,), torch.int32), device.buffer(logprobs, torch.int32))
        self.pinned_inputs = device.pinned((input_words(limits),), torch.int32)
        self.pinned_masks = device.pinned(masks, torch.int32)
        self.pinned_samples = Samples(device.pinned((limits.rows,), torch.int32), device.pinned(logprobs, torch.int32))
        self.host_inputs = self.pinned_inputs.numpy()
        self.host_masks = self.pinned_masks.numpy()
        self.host_tokens = self.pinned_samples.tokens.numpy()
        self._host_logprobs = self.pinned_samples.logprobs.numpy()
        self.images = ImageBuffers(device, encoder) if encoder else None
        self._vocab = vocab
        self.masks_landed = device.event(timed=False)
        self.results_landed = device.event(timed=False)

    def logprobs(self, entry: int, job: Job) -> Logprobs:
        pairs = self._host_logprobs[entry, : 1 + min(job.request.params.logprobs or 0, self._vocab)]
        values = np.fmax(pairs[:, 1].view(np.float32), LOWEST_LOGPROB).clip(max=0)
        (token, logprob), *top = zip(pairs[:, 0].tolist(), values.tolist(), strict=True)
        return Logprobs(token, logprob, top)
