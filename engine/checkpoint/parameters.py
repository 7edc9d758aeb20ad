"""The name and shape of every tensor that a spec calls for, block by block.

A checkpoint is checked against this tree before any weight is downloaded, and the model is then loaded from it.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from engine.protocol.layout import BINS
from engine.protocol.names import LayerNames, RegionNames, VisionNames
from engine.protocol.spec import LayerSpec, ModelSpec, NormSpec, RegionSpec, VisionSpec


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]


class NormParameters(NamedTuple):
    weight: Parameter
    bias: Parameter | None


class LinearParameters(NamedTuple):
    """Projections of the same input, which become one matrix."""

    weights: tuple[Parameter, ...]  # each [outputs, inputs]
    biases: tuple[Parameter, ...]  # one for each, or none

    @property
    def outputs(self) -> int:
        return sum(weight.shape[0] for weight in self.weights)


class MlpParameters(NamedTuple):
    up: LinearParameters
    down: LinearParameters


class LayerParameters(NamedTuple):
    attention_norm: NormParameters
    mlp_norm: NormParameters | None
    qkv: LinearParameters
    qk_norms: tuple[Parameter, ...]  # the queries' and the keys', or none
    output: LinearParameters
    mlp: MlpParameters


class VisionParameters(NamedTuple):
    patch_weight: Parameter
    patch_bias: Parameter
    positions: Parameter
    layers: tuple[LayerParameters, ...]
    norm: NormParameters
    projector: tuple[LinearParameters, ...]


class RegionParameters(NamedTuple):
    speeds: Parameter
    encoder: LinearParameters
    decoder: MlpParameters


class ModelParameters(NamedTuple):
    embedding: Parameter
    norm: NormParameters
    layers: tuple[LayerParameters, ...]
    head: LinearParameters | None  # None if it is tied to the embedding
    vision: VisionParameters | None
    regions: tuple[RegionParameters, ...]  # coordinates and then sizes, or none


def parameters_of(spec: ModelSpec) -> ModelParameters:
    names, size = spec.names, spec.hidden_size
    return ModelParameters(
        embedding=Parameter(names.embedding, (spec.vocab, size)),
        norm=_norm(names.norm, spec.layers[-1].norm, size),
        layers=tuple(_layer(names.layers, index, layer, size) for index, layer in enumerate(spec.layers)),
        head=None if spec.tied else _linear([names.head], [spec.vocab], size, spec.head_bias),
        vision=_vision(names.vision, spec.vision, size) if spec.vision and names.vision else None,
        regions=_regions(names.regions, spec.regions, size) if spec.regions and names.regions else (),
    )


def published_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return shapes_in(parameters_of(spec))


def shapes_in(tree: tuple[object, ...]) -> dict[str, tuple[int, ...]]:
    return dict(_leaves(tree))


def _leaves(tree: tuple[object, ...]) -> Iterator[Parameter]:
    for branch in tree:
        if isinstance(branch, Parameter):
            yield branch
        elif isinstance(branch, tuple):
            yield from _leaves(branch)


def _layer(names: LayerNames, index: int, spec: LayerSpec, size: int) -> LayerParameters:
    at, attention, mlp = f"{names.prefix}.{index}.", spec.attention, spec.mlp
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    ups = [mlp.intermediate_size] * (2 if mlp.activation == "silu_gated" else 1)
    qk_norms = names.qk_norms if attention.qk_norm else ()
    return LayerParameters(
        attention_norm=_norm(at + names.attention_norm, spec.norm, size),
        mlp_norm=_norm(at + names.mlp_norm, spec.norm, size) if spec.residual == "serial" else None,
        qkv=_linear([at + name for name in names.qkv], [queries, keys, keys], size, attention.qkv_bias),
        qk_norms=tuple(Parameter(f"{at}{name}.weight", (attention.head_dim,)) for name in qk_norms),
        output=_linear([at + names.output], [size], queries, attention.output_bias),
        mlp=MlpParameters(
            _linear([at + name for name in names.up], ups, size, mlp.bias),
            _linear([at + names.down], [size], mlp.intermediate_size, mlp.bias),
        ),
    )


def _vision(names: VisionNames, spec: VisionSpec, text_size: int) -> VisionParameters:
    size = spec.hidden_size
    patch, lead = ((3, spec.patch, spec.patch), ()) if names.convolution else ((spec.patch_bytes,), (1,))
    projections = zip(
        names.projector, pairwise([size * spec.merge.group, *spec.projector_sizes, text_size]), strict=True
    )
    return VisionParameters(
        patch_weight=Parameter(f"{names.patches}.weight", (size, *patch)),
        patch_bias=Parameter(f"{names.patches}.bias", (size,)),
        positions=Parameter(names.positions, (*lead, spec.patches, size)),
        layers=tuple(_layer(names.layers, index, spec.layer, size) for index in range(spec.layers)),
        norm=_norm(names.norm, spec.layer.norm, size),
        projector=tuple(_linear([name], [out], inputs, spec.projector_bias) for name, (inputs, out) in projections),
    )


def _regions(names: Sequence[RegionNames], spec: RegionSpec, size: int) -> tuple[RegionParameters, ...]:
    def head(names: RegionNames, values: int, features: int) -> RegionParameters:
        up = _linear([names.up], [spec.intermediate_size], size, True)
        down = _linear([names.down], [values * BINS], spec.intermediate_size, True)
        encoder = _linear([names.encoder], [size], 2 * features, True)
        return RegionParameters(Parameter(names.speeds, (values, features)), encoder, MlpParameters(up, down))

    return head(names[0], 1, spec.coordinate_features), head(names[1], 2, spec.size_features)


def _norm(name: str, spec: NormSpec, size: int) -> NormParameters:
    bias = Parameter(f"{name}.bias", (size,)) if spec.kind == "layer" else None
    return NormParameters(Parameter(f"{name}.weight", (size,)), bias)


def _linear(names: Sequence[str], outputs: Sequence[int], inputs: int, biased: bool) -> LinearParameters:
    """One name for several outputs is that of a checkpoint which has joined them already."""
    parts = list(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True))
    weights = tuple(Parameter(f"{name}.weight", (size, inputs)) for name, size in parts)
    return LinearParameters(weights, tuple(Parameter(f"{name}.bias", (size,)) for name, size in parts if biased))
