"""EAGLE-3 and 3.1, as EAGLE, SpecForge and `speculators` save them."""

from engine.checkpoint.config_reader import ConfigReader
from engine.errors import DegasError
from engine.models.speculators.body import LIBRARY_KEY, body_spec, layer_config, speculator_spec, taps_of
from engine.protocol.spec import ModelSpec
from engine.protocol.speculator import Eagle3Spec, SpeculatorSpec

_TAPS = "eagle_aux_hidden_state_layer_ids"


def recognises(config: ConfigReader) -> bool:
    """EAGLE's own checkpoints call themselves LlamaForCausalLM."""
    return "eagle3" in str(config.get("architectures")).lower() or config.get("draft_vocab_size") is not None


def read(config: ConfigReader, target: ModelSpec) -> SpeculatorSpec:
    layers, options = layer_config(config), config.section("eagle_config")
    layers.require("model_type", "EAGLE-3 layers other than llama's and qwen3's", "llama", "qwen3")
    if layers.count("num_hidden_layers") != 1:
        raise layers.unsupported("num_hidden_layers", "EAGLE-3 with more than one layer")
    for section in (config, options):
        section.require("parallel_drafting", "parallel drafting", False)
    options.require("use_aux_hidden_state", "EAGLE-3 on the last hidden state alone", True)
    options.require("use_input_layernorm_in_first_layer", "EAGLE-3 without a norm of its inputs", True)
    options.require("use_last_layernorm", "EAGLE-3 without a final norm", True)
    options.require("use_mtp_layernorm", "MTP's norms", False)
    options.require("next_layer_regular", "that option of eagle_config", True)

    # Where the library's layout does not say, vLLM takes the norm to come first.
    config = config.with_defaults(norm_before_residual=bool(config.get(LIBRARY_KEY)))
    names = "norm_before_residual", "norm_output", "norm_before_fc", "fc_norm"
    method = Eagle3Spec(**{name: config.flag(name) or options.flag(name) for name in names})
    body = body_spec(config, layers, target, qk_norm=layers.get("model_type") == "qwen3")
    return speculator_spec(config, target, method, body, sorted(_taps(config, options, target)))


def _taps(config: ConfigReader, options: ConfigReader, target: ModelSpec) -> tuple[int, ...]:
    """One key has two meanings: at the top it counts layers' inputs, and within eagle_config their outputs."""
    for section in (config, options):
        if section.get(_TAPS):
            return taps_of(section, _TAPS, target, outputs=section is options)
    depth = len(target.layers)
    if depth < 7:
        raise DegasError(
            f"{config.path} has no {_TAPS}, and the target's {depth} layers are too few for EAGLE-3's usual three; "
            "take a drafter that was trained for it"
        )
    return 2, depth // 2, depth - 3
