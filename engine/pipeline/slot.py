"""The buffers that belong to one step from its launch to its commit."""

import numpy as np
import torch

from engine import layout
from engine.devices.interface import Device
from engine.kernels.interface import Samples
from engine.messages import Logprobs
from engine.pipeline.packing import input_words
from engine.scheduler.job import Job
from engine.scheduler.scheduler import Limits

_LOWEST_LOGPROB = -9999.0  # stands for minus infinity and NaN, which JSON cannot carry


class Slot:
    """Inputs and logits on the device are not here: one compute stream orders their use, so the slots share them."""

    def __init__(self, device: Device, limits: Limits, vocab: int) -> None:
        masks = (limits.rows, layout.mask_words(vocab))
        logprobs = (limits.rows, 1 + layout.MAX_LOGPROBS, 2)
        self.masks = device.buffer(masks, torch.int32)
        self.samples = Samples(device.buffer((limits.rows,), torch.int32), device.buffer(logprobs, torch.int32))
        self.pinned_inputs = device.pinned((input_words(limits),), torch.int32)
        self.pinned_masks = device.pinned(masks, torch.int32)
        self.pinned_samples = Samples(device.pinned((limits.rows,), torch.int32), device.pinned(logprobs, torch.int32))
        self.host_inputs = self.pinned_inputs.numpy()
        self.host_masks = list(self.pinned_masks.numpy())
        self.host_tokens = self.pinned_samples.tokens.numpy()
        self._host_logprobs = self.pinned_samples.logprobs.numpy()
        self._vocab = vocab
        self.masks_landed = device.event(timed=False)
        self.results_landed = device.event(timed=False)

    def logprobs(self, entry: int, job: Job) -> Logprobs:
        pairs = self._host_logprobs[entry, : 1 + min(job.request.params.logprobs or 0, self._vocab)]
        values = np.fmax(pairs[:, 1].view(np.float32), _LOWEST_LOGPROB).clip(max=0)
        (token, logprob), *top = zip(pairs[:, 0].tolist(), values.tolist(), strict=True)
        return Logprobs(token, logprob, top)
