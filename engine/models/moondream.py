"""Moondream 2. Its published config.json states no size, so the defaults here are the model."""

from typing import Any

from engine.checkpoint.config_reader import ConfigReader
from engine.models.family import stored_dtype
from engine.protocol.layout import BINS
from engine.protocol.spec import ModelSpec, RegionSpec, VisionSpec

MODEL_TYPE = "moondream1"
REVISION = "2025-06-21"
TOKENIZER = "moondream/starmie-v1"
SAMPLING_DEFAULTS = {"temperature": 0.5, "top_p": 0.3}

_NORM_EPS = 1e-5
# A default of None marks a key that follows from the others, or that changes nothing.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "text": {
        "dim": 2048,
        "ff_dim": 8192,
        "n_layers": 24,
        "vocab_size": 51_200,
        "max_context": 2048,
        "n_heads": 32,
        "n_kv_heads": None,
        "prefix_attn": None,
    },
    "vision": {
        "enc_dim": 1152,
        "enc_patch_size": 14,
        "enc_n_layers": 27,
        "enc_ff_dim": 4304,
        "enc_n_heads": 16,
        "crop_size": 378,
        "max_crops": 12,
        "overlap_margin": 4,
        "proj_inner_dim": 8192,
        "proj_out_dim": None,
        "in_channels": None,
    },
    "region": {
        "coord_feat_dim": 256,
        "size_feat_dim": 512,
        "inner_dim": 8192,
        "dim": None,
        "coord_out_dim": None,
        "size_out_dim": None,
    },
}


def read(config: ConfigReader) -> ModelSpec:
    for name in ("text_config", "phi_config"):
        config.require(name, f"revisions of Moondream 2 before {REVISION}; download that one")
    inner = config.section("config")
    inner.require("tokenizer", f"token ids or prompts other than those of {TOKENIZER}", {})
    text, tower, region = (_section(inner, name) for name in _DEFAULTS)
    width, heads = text.count("dim"), text.count("n_heads")
    if width % (4 * heads):
        raise text.invalid("n_heads", f"a divisor of a quarter of dim ({width})")
    text.require("n_kv_heads", "grouped queries in Moondream", heads)
    tower.require("proj_out_dim", f"a width other than the text model's ({width})", width)
    region.require("dim", f"a width other than the text model's ({width})", width)
    return ModelSpec(
        vocab=text.count("vocab_size"),
        context=text.count("max_context"),
        layers=text.count("n_layers"),
        width=width,
        intermediate_size=text.count("ff_dim"),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        norm_eps=_NORM_EPS,
        dtype=stored_dtype(config, "bfloat16"),
        forward="phi",
        vision=_vision(tower),
        regions=_regions(region),
    )


def _section(inner: ConfigReader, name: str) -> ConfigReader:
    section = inner.section(name)
    section.require("group_size", "quantized weights; use the 16-bit model")
    for unknown in sorted(section.values.keys() - _DEFAULTS[name].keys()):
        section.require(unknown, "that option")
    return section.with_defaults(**_DEFAULTS[name])


def _vision(tower: ConfigReader) -> VisionSpec:
    tower.require("in_channels", "pictures other than RGB", 3)
    spec = VisionSpec(
        side=tower.count("crop_size"),
        patch=tower.count("enc_patch_size"),
        layers=tower.count("enc_n_layers"),
        width=tower.count("enc_dim"),
        intermediate_size=tower.count("enc_ff_dim"),
        heads=tower.count("enc_n_heads"),
        norm_eps=_NORM_EPS,
        projector_width=tower.count("proj_inner_dim"),
        margin=tower.count("overlap_margin"),
        most_crops=1 + tower.count("max_crops"),
        bidirectional=True,
    )
    if spec.width % spec.heads:
        raise tower.invalid("enc_n_heads", f"a divisor of enc_dim ({spec.width})")
    if spec.side % spec.patch:
        raise tower.invalid("crop_size", f"a multiple of enc_patch_size ({spec.patch})")
    if 2 * spec.margin >= spec.across:
        raise tower.invalid("overlap_margin", f"under half the patches along a crop's side ({spec.across})")
    return spec


def _regions(region: ConfigReader) -> RegionSpec:
    region.require("coord_out_dim", f"coordinates in other than {BINS:,} bins", BINS)
    region.require("size_out_dim", f"sizes in other than twice {BINS:,} bins", 2 * BINS)
    for name in ("coord_feat_dim", "size_feat_dim"):
        if region.count(name) % 2:
            raise region.invalid(name, "even")
    coordinates, sizes = region.count("coord_feat_dim") // 2, region.count("size_feat_dim") // 2
    return RegionSpec(intermediate_size=region.count("inner_dim"), coordinate_features=coordinates, size_features=sizes)
