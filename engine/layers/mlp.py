"""Two linear layers with an activation between them."""

from torch import Tensor

from engine.checkpoint.parameters import MlpParameters
from engine.kernels.interface import Kernels, Lines
from engine.layers.linear import Linear, input_of
from engine.layers.loader import Loader
from engine.protocol.spec import MlpSpec


class Mlp:
    def __init__(self, spec: MlpSpec, parameters: MlpParameters, loader: Loader, lines: int) -> None:
        self.up, self._down = Linear.load(parameters.up, loader), Linear.load(parameters.down, loader)
        self._activated = loader.scratch("activated", lines, spec.intermediate_size)
        gated = {"silu_gated": True, "gelu": False}[spec.activation]
        self._gate_up = loader.scratch("gate_up", lines, 2 * spec.intermediate_size) if gated else None

    def __call__(self, kernels: Kernels, x: Lines, out: Tensor, live: Tensor) -> None:
        activated = self._activated[: len(x)]
        if self._gate_up is None:
            self.up(kernels, x, activated, live, gelu=True)
        else:
            gate_up, activated = self._gate_up[: len(x)], input_of(activated, self._down)
            self.up(kernels, x, gate_up, live)
            kernels.silu_mul(gate_up, activated, live)
        self._down(kernels, activated, out, live)
