"""A norm, which first adds to the residual stream what the blocks before it computed."""

from torch import Tensor

from engine.checkpoint.parameters import NormParameters
from engine.kernels.interface import Kernels, Lines
from engine.layers.loader import Loader
from engine.protocol.spec import NormSpec


class Norm:
    def __init__(self, spec: NormSpec, parameters: NormParameters, loader: Loader) -> None:
        self._eps, self._weight = spec.eps, loader.tensor(parameters.weight)
        self._bias = loader.tensor(parameters.bias) if parameters.bias else None

    def __call__(self, kernels: Kernels, x: Tensor, updates: tuple[Tensor, ...], out: Lines, live: Tensor) -> None:
        """x += each update; then out = norm(x)."""
        if self._bias is None:
            (update,) = updates or (None,)
            kernels.rms_norm(x, update, self._weight, self._eps, out, live)
        else:
            kernels.layer_norm(x, updates, self._weight, self._bias, self._eps, out, live)
