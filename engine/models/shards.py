"""A checkpoint's safetensors files, checked against its config before any tensor is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import DegasError
from engine.models.folder import refuse_lfs_pointer, weight_files
from engine.models.spec import Spec

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DERIVED = ".rotary_emb.inv_freq"  # old checkpoints saved it; it follows from the config


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Shards:
    """The `Weights` of a folder. `spec` is the config's, untied if the checkpoint has a head of its own."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder = folder
        self._stored: dict[str, _Stored] = {}
        for path in (folder / name for name in weight_files(folder)):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    self._stored[name] = _Stored(path, tuple(tensor.get_shape()), tensor.get_dtype())
        both = spec.tied and _HEAD in self._stored
        self._check(tensor_shapes(replace(spec, tied=False) if both else spec))
        self.spec = replace(spec, tied=self._mapped(_HEAD).equal(self._mapped(_EMBEDDING))) if both else spec

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        # A copy is aligned, and stays as it is when someone overwrites the file.
        return self._mapped(name).view(shape).clone()

    def _mapped(self, name: str) -> Tensor:
        # Each tensor gets its own mapping, so the pages of those already loaded are not kept resident.
        with _opened(self._stored[name].path) as file:
            return file.get_tensor(name)

    def _check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if missing := [name for name in shapes if name not in self._stored]:
            raise DegasError(f"the weights in {self._folder} lack {_listed(missing)}, which config.json calls for")
        for name, shape in shapes.items():
            path, found, dtype = self._stored[name]
            if dtype not in ("BF16", "F16", "F32"):
                raise DegasError(f"{path}: {name} is {dtype}, but Degas loads only BF16, F16 and F32 weights")
            if found != shape:
                raise DegasError(f"{path}: {name} has shape {list(found)} but config.json calls for {list(shape)}")
        if unused := [name for name in self._stored if name not in shapes and not name.endswith(_DERIVED)]:
            raise DegasError(
                f"the weights in {self._folder} hold {_listed(unused)}, which the model in config.json has no use for"
            )


def tensor_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """Every tensor that the decoder reads, by its published name."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    layer: dict[str, tuple[int, ...]] = {}
    for name, outputs, inputs, biased in [
        ("self_attn.q_proj", queries, spec.width, spec.qkv_bias),
        ("self_attn.k_proj", keys, spec.width, spec.qkv_bias),
        ("self_attn.v_proj", keys, spec.width, spec.qkv_bias),
        ("self_attn.o_proj", spec.width, queries, spec.output_bias),
        ("mlp.gate_proj", spec.mlp_width, spec.width, spec.mlp_bias),
        ("mlp.up_proj", spec.mlp_width, spec.width, spec.mlp_bias),
        ("mlp.down_proj", spec.width, spec.mlp_width, spec.mlp_bias),
    ]:
        layer[f"{name}.weight"] = (outputs, inputs)
        if biased:
            layer[f"{name}.bias"] = (outputs,)
    layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (spec.width,)
    if spec.head_norms:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (spec.head_dim,)
    shapes = {_EMBEDDING: (spec.vocab, spec.width), "model.norm.weight": (spec.width,)}
    if not spec.tied:
        shapes[_HEAD] = (spec.vocab, spec.width)
    return shapes | {f"model.layers.{i}.{name}": shape for i in range(spec.layers) for name, shape in layer.items()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as raw:
            refuse_lfs_pointer(path, raw.read(64))
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise DegasError(f"{path.resolve()} is cut short or damaged ({error}); delete it and fetch it again") from None
    except OSError as error:
        raise DegasError(f"cannot read {path}: {error.strerror or error}") from None


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
