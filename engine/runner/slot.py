"""The buffers that belong to one step from its launch to its commit."""

import numpy as np
import torch
from torch import Tensor

from engine.devices.interface import Device, Stream
from engine.kernels.interface import Samples
from engine.layers.encoder import Encoder
from engine.protocol import layout
from engine.protocol.results import Logprobs
from engine.scheduler.state import RequestState

LOWEST_LOGPROB = -9999.0  # stands for minus infinity and NaN, which JSON cannot carry
_INPUT_GRAIN = 256  # words


class Upload:
    """A buffer on the device, and the pinned twin from which its first lines go up."""

    def __init__(self, device: Device, target: Tensor, grain: int = 1) -> None:
        self.target, self._pinned, self._grain = target, device.pinned(target.shape, target.dtype), grain
        self.host = self._pinned.numpy()
        # Slicing two tensors takes about as long as queueing their copy. `grain` keeps the sizes few.
        self._views: dict[int, tuple[Tensor, Tensor]] = {}

    def queue(self, stream: Stream, lines: int) -> None:
        lines += -lines % self._grain
        if lines not in self._views:
            self._views[lines] = self.target[:lines], self._pinned[:lines]
        stream.copy(*self._views[lines])


class ImageBuffers:
    """A step's crops, and the inputs that tell the encoder what to make of them."""

    def __init__(self, device: Device, encoder: Encoder) -> None:
        spec = encoder.spec
        self.pixels = Upload(device, device.buffer((encoder.most_crops * spec.patches, spec.patch_bytes), torch.uint8))
        self.inputs = Upload(device, encoder.inputs, _INPUT_GRAIN)
        self.host_crops = list(self.pixels.host.reshape(-1, spec.patches, spec.patch_bytes))
        self.landed = device.event(timed=False)


class Slot:
    """The slots share `inputs` and the logits on the device, since one compute stream orders their use."""

    def __init__(self, device: Device, inputs: Tensor, rows: int, vocab: int, encoder: Encoder | None) -> None:
        logprobs = (rows, 1 + layout.MAX_LOGPROBS, 2)
        self.inputs = Upload(device, inputs, _INPUT_GRAIN)
        self.masks = Upload(device, device.buffer((rows, layout.mask_words(vocab)), torch.int32))
        self.samples = Samples(device.buffer((rows,), torch.int32), device.buffer(logprobs, torch.int32))
        self.pinned_samples = Samples(device.pinned((rows,), torch.int32), device.pinned(logprobs, torch.int32))
        self.host_tokens = self.pinned_samples.tokens.numpy()
        self._host_logprobs = self.pinned_samples.logprobs.numpy()
        self.images = ImageBuffers(device, encoder) if encoder else None
        self._vocab = vocab
        self.masks_landed = device.event(timed=False)
        self.results_landed = device.event(timed=False)

    def logprobs(self, entry: int, state: RequestState) -> Logprobs:
        pairs = self._host_logprobs[entry, : 1 + min(state.request.params.logprobs or 0, self._vocab)]
        values = np.fmax(pairs[:, 1].view(np.float32), LOWEST_LOGPROB).clip(max=0)
        (token, logprob), *top = zip(pairs[:, 0].tolist(), values.tolist(), strict=True)
        return Logprobs(token, logprob, top)
