"""DFlash, as its authors, SpecForge and `speculators` save it. Its layers are Qwen3's, whatever the target."""

from engine.checkpoint.config_reader import ConfigReader
from engine.models.speculators.body import LIBRARY_KEY, body_spec, layer_config, speculator_spec, taps_of
from engine.protocol.layout import MAX_DRAFTS
from engine.protocol.spec import ModelSpec
from engine.protocol.speculator import DFlashSpec, SpeculatorSpec

_OPTIONS = {"block_size", "mask_token_id", "target_layer_ids", "num_target_layers"}


def recognises(config: ConfigReader) -> bool:
    return "dflash" in str(config.get("architectures")).lower() or config.get("dflash_config") is not None


def read(config: ConfigReader, target: ModelSpec) -> SpeculatorSpec:
    options = config.section("dflash_config")
    # Its successors, such as DSpark and Domino, have the same config with more options.
    for name in sorted(options.values.keys() - _OPTIONS):
        options.require(name, "that option of dflash_config", False)
    config.require("sample_from_anchor", "a draft from the block's first position", False)
    layers = layer_config(config)
    layers.require("is_causal", "a causal block", False)

    def holder(name: str) -> ConfigReader:
        return options if options.get(name) is not None else config

    depth = len(target.layers)
    if (section := holder("num_target_layers")).count("num_target_layers", depth) != depth:
        raise section.invalid("num_target_layers", f"the target's, {depth}; take a drafter that was trained for it")
    if not 2 <= (block := holder("block_size").count("block_size")) <= 1 + MAX_DRAFTS:
        raise holder("block_size").invalid("block_size", f"from 2 to {1 + MAX_DRAFTS}")
    if type(mask := holder("mask_token_id").get("mask_token_id")) is not int or not 0 <= mask < target.vocab:
        raise holder("mask_token_id").invalid("mask_token_id", f"a token from 0 to {target.vocab - 1}")

    body = body_spec(config, layers.without("is_causal"), target, qk_norm=True)
    if config.get(LIBRARY_KEY):
        taps = taps_of(config, "aux_hidden_state_layer_ids", target, outputs=False)
    else:
        options = options.with_defaults(target_layer_ids=_spread(len(body.layers), depth))
        taps = taps_of(options, "target_layer_ids", target, outputs=True)
    return speculator_spec(config, target, DFlashSpec(block, mask), body, taps)


def _spread(count: int, depth: int) -> list[int]:
    """The layers of a config that names none: evenly from the second to the third from last."""
    if count == 1:
        return [depth // 2]
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)]
