"""Times calls in a graph, by the device's own events, on inputs that no cache holds."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from torch import Tensor

from engine.bench.report.scales import Scale
from engine.devices.interface import Device
from engine.kernels.interface import Kernels
from engine.kernels.operands import Noise, Unpacked, ints, mapped

_REPLAYS = 5
_MOST_COPIES = 32
_SWEEP_WIDTH = 4096


class Stopwatch:
    def __init__(self, device: Device, scale: Scale) -> None:
        self.noise = noise = Noise(scale.kernel_dtype)
        self._device, self._sweep_bytes = device, scale.sweep_bytes
        self._events = device.event(timed=True), device.event(timed=True)
        lines = scale.sweep_bytes // (_SWEEP_WIDTH * scale.kernel_dtype.itemsize)
        product = (noise(1, _SWEEP_WIDTH), Unpacked(noise(lines, _SWEEP_WIDTH)), None, noise(1, lines), ints([1]))
        self._product = self._placed(product)

    def bandwidth(self) -> float:
        """Bytes a second: the best seen in reading a large matrix, or in copying as much with both ways counted."""
        source = self._place(self.noise(self._sweep_bytes // self.noise(1).itemsize))
        target = self._device.buffer(source.shape, source.dtype)
        copying = min(self._times(lambda: self._device.compute.copy(target, source)))
        return self._sweep_bytes / min(*self._times(self._sweep), copying / 2)

    def seconds(self, call: Callable[..., object], arguments: tuple[Any, ...]) -> float:
        """One graph makes the call on each of several copies of the host's arguments. It takes the kernels first."""
        tensors: list[Tensor] = []
        mapped(arguments, tensors.append, pack=lambda weight: weight)
        count = self._sweep_bytes // 4 // sum(tensor.nbytes for tensor in tensors)
        copies = [self._placed(arguments) for _ in range(min(max(count, 2), _MOST_COPIES))]

        def program(kernels: Kernels) -> None:
            # A result that was dropped at once would leave its memory, still in the cache, to the next.
            results = [call(kernels, *each) for each in copies]
            results.clear()

        (graph,) = self._device.capture([program])
        return median(self._times(graph.replay)) / len(copies)

    def rival_seconds(self, rival: partial[Any]) -> float:
        return self.seconds(lambda kernels, *arguments: rival.func(*arguments), rival.args)

    def _times(self, launch: Callable[[], None]) -> list[float]:
        (began, ended), stream, times = self._events, self._device.compute, []
        for _ in range(_REPLAYS):
            self._sweep()  # it empties the cache, and keeps the device busy while the host launches
            stream.record(began)
            launch()
            stream.record(ended)
            ended.synchronize()
            times.append(ended.seconds_since(began))
        return times

    def _sweep(self) -> None:
        self._device.run(lambda kernels: kernels.linear(*self._product))

    def _placed(self, arguments: tuple[Any, ...]) -> Any:
        return mapped(arguments, self._place, self._device.kernels.pack)

    def _place(self, tensor: Tensor) -> Tensor:
        placed = self._device.place(tensor)
        return placed.clone() if placed is tensor else placed
