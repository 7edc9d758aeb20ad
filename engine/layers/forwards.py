"""The forward passes, by the name that a ModelSpec gives."""

from engine.layers.decoder import Decoder
from engine.layers.model import Model
from engine.layers.phi import Phi

FORWARDS: dict[str, type[Model]] = {"decoder": Decoder, "phi": Phi}
