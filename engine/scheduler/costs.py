"""What a part of a step takes at each size, from the device's own times."""

import numpy as np

_WEIGHT = 0.2  # of the latest step
_OUTLIER = 1.5  # a step that was interrupted counts as no more than so many times the usual
_STEPS_KEPT = 256


class CostCurve:
    """Sizes that have not run lately are guessed on the cheap side, so that a promising one is tried and measured."""

    def __init__(self, largest: int) -> None:
        self._sizes = np.arange(largest + 1)
        self._measured: dict[int, tuple[float, int]] = {}  # by size: (seconds, step)
        self._prefill = 0.0, 1  # the seconds and tokens of the step with a prompt that took the least for each

    def record(self, size: int, seconds: float, step: int) -> bool:
        """Returns whether the size is new."""
        usual, at = self._measured.get(size, (0.0, -_STEPS_KEPT))
        if not (new := step - at >= _STEPS_KEPT):
            seconds = usual + _WEIGHT * (min(seconds, _OUTLIER * usual) - usual)
        self._measured[size] = seconds, step
        return new

    def record_prefill(self, tokens: int, seconds: float) -> None:
        """No smaller step takes less for each token, which tells when a device is bound by arithmetic."""
        if not 0 < self.least_per_token <= seconds / tokens:
            self._prefill = seconds, tokens

    @property
    def least_per_token(self) -> float:
        """0 until a prompt has run."""
        return self._prefill[0] / self._prefill[1]

    def seconds(self, step: int) -> list[float] | None:
        """By size. None if nothing has been measured."""
        fresh = sorted((size, seconds) for size, (seconds, at) in self._measured.items() if step - at < _STEPS_KEPT)
        if not fresh:
            return None
        sizes, times = np.array(fresh).T
        times = np.minimum.accumulate(times[::-1])[::-1]  # noise only adds, and more work takes no less
        curve = np.interp(self._sizes, sizes, times)
        smallest, largest = int(sizes[0]), int(sizes[-1])
        curve[:smallest] *= np.sqrt((1 + self._sizes[:smallest]) / (1 + smallest))
        slope = max((times[-1] - times[0]) / max(largest - smallest, 1) / 2, 0.02 * times[-1] / max(largest, 1))
        curve[largest:] += slope * self._sizes[: len(curve) - largest]
        per_token = min(self.least_per_token, times[-1] / max(largest, 1))
        curve[largest:] = np.maximum(curve[largest:], per_token * self._sizes[largest:].clip(max=self._prefill[1]))
        return curve.tolist()
