"""The forward passes, by the name that a Spec gives."""

from engine.models.decoder import Decoder
from engine.models.model import Model
from engine.models.phi import Phi

FORWARDS: dict[str, type[Model]] = {"decoder": Decoder, "phi": Phi}
