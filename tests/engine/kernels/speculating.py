"""Speculators at the sizes of published ones for Qwen3-8B, for a card that is not there."""

from dataclasses import replace

from engine.layers.loader import Loader
from engine.layers.model import Model
from engine.layers.sizes import Sizes
from engine.layers.speculators import new_speculator
from engine.layers.weights import no_weights
from engine.protocol.spec import dense_spec
from engine.protocol.speculator import DFlashSpec, Eagle3Spec, SpeculatorSpec
from engine.runner.runner import Runner
from engine.scheduler.limits import Limits

_TARGET = dense_spec(151_936, 8192, 2, 4096, 12_288, 32, 8, 128, qk_norm=True)
_EAGLE3 = dense_spec(151_936, 8192, 1, 4096, 12_288, 32, 8, 128, draft_vocab=32_000)
SPECULATORS = {
    "eagle3": SpeculatorSpec(Eagle3Spec(norm_before_residual=True), _EAGLE3, (0, 1, 1), 4096, False, True),
    "dflash": SpeculatorSpec(DFlashSpec(16, 9), replace(_TARGET, draft_vocab=151_936), (1,) * 5, 4096, False, False),
}


def speculating_runner(method, device, dtype):
    limits = Limits(4, 256, _TARGET.context, 15, drafter=True, history=True)
    sizes, loader = Sizes(limits.context, limits.step_tokens, limits.logits), Loader(no_weights, device, dtype)
    model = Model(_TARGET, loader, sizes)
    return Runner(device, model, limits, None, new_speculator(SPECULATORS[method], loader, sizes, model))
