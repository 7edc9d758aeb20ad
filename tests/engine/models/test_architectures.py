import json

import pytest
from transformers import AutoConfig

from engine.errors import DegasError
from engine.models.architectures import ARCHITECTURES, read_spec
from engine.models.spec import Llama3Scaling

LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}


@pytest.fixture
def spec_of(tmp_path):
    def read(model_type="llama", encoding="utf-8", **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **config}), encoding=encoding)
        return read_spec(tmp_path)

    return read


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize("given", [{}, {"num_attention_heads": 64}])
def test_missing_keys_take_transformers_defaults(spec_of, tmp_path, kind, given):
    spec, config = spec_of(kind, sliding_window=None, **given), AutoConfig.from_pretrained(tmp_path)
    assert (spec.vocab, spec.context) == (config.vocab_size, config.max_position_embeddings)
    assert (spec.width, spec.mlp_width) == (config.hidden_size, config.intermediate_size)
    assert (spec.heads, spec.kv_heads) == (config.num_attention_heads, config.num_key_value_heads)
    assert spec.head_dim == getattr(config, "head_dim", spec.width // spec.heads)
    assert (spec.layers, spec.tied) == (config.num_hidden_layers, config.tie_word_embeddings)
    assert (spec.norm_eps, spec.rope_theta) == (config.rms_norm_eps, config.rope_parameters["rope_theta"])


@pytest.mark.parametrize(
    "config",
    [
        {"torch_dtype": "float16", "rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"torch_dtype": "float16", "rope_theta": 500_000, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"dtype": "float16", "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_older_and_newer_spellings_agree(spec_of, config, encoding):
    spec = spec_of(encoding=encoding, **config)
    assert (spec.dtype, spec.rope_theta, spec.rope_scaling) == ("float16", 5e5, Llama3Scaling(8, 1, 4, 64))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("mistral", {"sliding_window": 131_072}),
        ("qwen2", {"sliding_window": 128, "use_sliding_window": False, "use_mrope": False}),
        ("qwen3", {"sliding_window": 128, "use_sliding_window": True, "max_window_layers": 32}),
        ("llama", {"rope_scaling": None, "pretraining_tp": 2, "rope_interleaved": False, "partial_rotary_factor": 1.0}),
    ],
)
def test_options_that_change_nothing_are_accepted(spec_of, kind, config):
    assert spec_of(kind, **config) == spec_of(kind, sliding_window=None)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma" but must be one of llama, mistral, qwen2, qwen3'),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Own"}}, "never runs the code that auto_map names"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config is .*awq"),
        ({"torch_dtype": "float8_e4m3fn"}, "torch_dtype is .*float8"),
        ({"hidden_act": "gelu"}, "hidden_act is .*gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type is .*yarn"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2}}, "rope_type is .*linear"),
        ({"rope_scaling": {"factor": 2}}, "factor is 2"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved is true"),
        ({"model_type": "mistral"}, "sliding_window is 4096"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding_window is 4096"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual chunk"),
        ({"hidden_size": "big"}, 'hidden_size is "big" but must be a whole number'),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 5}, "a divisor of num_attention_heads"),
        ({"rms_norm_eps": None}, "rms_norm_eps is null"),
        ({"tie_word_embeddings": "false"}, "true or false"),
    ],
)
def test_what_is_not_implemented_or_invalid_is_refused_by_name(spec_of, config, complaint):
    with pytest.raises(DegasError, match=f"config.json: .*{complaint}"):
        spec_of(**config)
