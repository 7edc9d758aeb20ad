"""The published name and shape of every tensor that a model reads. No torch, so a checkpoint is checked early."""

from engine.protocol.layout import BINS
from engine.protocol.spec import ModelSpec, RegionSpec, VisionSpec

Shapes = dict[str, tuple[int, ...]]

HEAD = "lm_head.weight"


def published_shapes(spec: ModelSpec) -> Shapes:
    return {"decoder": _decoder, "phi": _phi}[spec.forward](spec)


def embedding_name(spec: ModelSpec) -> str:
    return f"{_text_prefix(spec)}.embed_tokens.weight"


def _text_prefix(spec: ModelSpec) -> str:
    return "model.text_model" if spec.vision else "model"


def _decoder(spec: ModelSpec) -> Shapes:
    width, queries, keys = spec.width, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    layer: Shapes = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
        layer |= _linear(f"self_attn.{part}_proj", outputs, width, spec.qkv_bias)
    if spec.head_norms:
        layer |= {f"self_attn.{part}_norm.weight": (spec.head_dim,) for part in "qk"}
    layer |= _linear("self_attn.o_proj", width, queries, spec.output_bias)
    for part in ("gate", "up"):
        layer |= _linear(f"mlp.{part}_proj", spec.intermediate_size, width, spec.mlp_bias)
    layer |= _linear("mlp.down_proj", width, spec.intermediate_size, spec.mlp_bias)

    shapes: Shapes = {embedding_name(spec): (spec.vocab, width), f"{_text_prefix(spec)}.norm.weight": (width,)}
    shapes |= _repeated(f"{_text_prefix(spec)}.layers", spec.layers, layer)
    if not spec.tied:
        shapes[HEAD] = spec.vocab, width
    if vision := spec.vision:
        shapes |= _within("model.vision_model", _idefics3_tower(vision))
        shapes |= _linear("model.connector.modality_projection.proj", width, vision.width * vision.group, False)
    return shapes


def _idefics3_tower(spec: VisionSpec) -> Shapes:
    width = spec.width
    block = (
        _norm("layer_norm1", width) | _norm("layer_norm2", width) | _mlp("mlp", width, spec.intermediate_size, width)
    )
    for part in ("q", "k", "v", "out"):
        block |= _linear(f"self_attn.{part}_proj", width, width)
    return {
        "embeddings.patch_embedding.weight": (width, 3, spec.patch, spec.patch),
        "embeddings.patch_embedding.bias": (width,),
        "embeddings.position_embedding.weight": (spec.patches, width),
        **_repeated("encoder.layers", spec.layers, block),
        **_norm("post_layernorm", width),
    }


def _phi(spec: ModelSpec) -> Shapes:
    vision, width = spec.vision, spec.width
    assert vision and spec.regions
    text = {
        "wte": (spec.vocab, width),
        **_repeated("blocks", spec.layers, _norm("ln", width) | _moondream_block(width, spec.intermediate_size)),
        **_norm("post_ln", width),
        **_linear("lm_head", spec.vocab, width),
    }
    block = (
        _norm("ln1", vision.width)
        | _norm("ln2", vision.width)
        | _moondream_block(vision.width, vision.intermediate_size)
    )
    tower = {
        **_linear("patch_emb", vision.width, vision.patch_bytes),
        "pos_emb": (1, vision.patches, vision.width),
        **_repeated("blocks", vision.layers, block),
        **_norm("post_ln", vision.width),
        **_mlp("proj_mlp", vision.width * vision.group, vision.projector_width, width),
    }
    return _within("model.text", text) | _within("model.vision", tower) | _regions(spec.regions, width)


def _moondream_block(width: int, inner: int) -> Shapes:
    return _linear("attn.qkv", 3 * width, width) | _linear("attn.proj", width, width) | _mlp("mlp", width, inner, width)


def _regions(spec: RegionSpec, width: int) -> Shapes:
    shapes: Shapes = {}
    for kind, values, features in (("coord", 1, spec.coordinate_features), ("size", 2, spec.size_features)):
        shapes[f"{kind}_features"] = values, features
        shapes |= _linear(f"{kind}_encoder", width, 2 * features)
        shapes |= _mlp(f"{kind}_decoder", width, spec.intermediate_size, values * BINS)
    return _within("model.region", shapes)


def _linear(name: str, outputs: int, inputs: int, biased: bool = True) -> Shapes:
    weight: Shapes = {f"{name}.weight": (outputs, inputs)}
    return weight | {f"{name}.bias": (outputs,)} if biased else weight


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _mlp(name: str, inputs: int, inner: int, outputs: int) -> Shapes:
    return _linear(f"{name}.fc1", inner, inputs) | _linear(f"{name}.fc2", outputs, inner)


def _within(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _repeated(prefix: str, count: int, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{index}.{name}": shape for index in range(count) for name, shape in shapes.items()}
