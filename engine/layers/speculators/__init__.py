"""Drafters that read their target's hidden states. The runner gives them their batches and draws from their logits."""

from engine.layers.loader import Loader
from engine.layers.model import Model
from engine.layers.sizes import Sizes
from engine.layers.speculators.dflash import DFlash
from engine.layers.speculators.eagle3 import Eagle3
from engine.protocol.speculator import Eagle3Spec, SpeculatorSpec


def new_speculator(spec: SpeculatorSpec, loader: Loader, sizes: Sizes, target: Model) -> Eagle3 | DFlash:
    """From now on the target's forward keeps the states that it reads."""
    return (Eagle3 if isinstance(spec.method, Eagle3Spec) else DFlash)(spec, loader, sizes, target)
