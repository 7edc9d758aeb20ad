"""A checkpoint's tensors, checked against its config from the headers of its files alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from engine.checkpoint.folder import refuse_lfs_pointer, weight_files
from engine.checkpoint.parameters import published_shapes
from engine.errors import DegasError
from engine.protocol.spec import ModelSpec

_DERIVED = ".rotary_emb.inv_freq"  # old checkpoints saved it; it follows from the config
_QUANTIZED = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".scales", ".absmax", ".SCB")


class Stored(NamedTuple):
    path: Path
    name: str  # in that file
    shape: tuple[int, ...]
    dtype: str


def stored_in(folder: Path) -> dict[str, Stored]:
    stored = {}
    for path in (folder / name for name in weight_files(folder)):
        with opened(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                stored[name] = Stored(path, name, tuple(tensor.get_shape()), tensor.get_dtype())
    return stored


def matched(stored: Mapping[str, Stored], spec: ModelSpec, folder: Path) -> dict[str, Stored]:
    """Where each tensor that the model reads is. Raises DegasError unless `stored` is just what `spec` calls for."""
    for name in stored:
        for beginning, reason in spec.names.refused:
            if name.startswith(beginning):
                raise DegasError(f"the weights in {folder} hold {name}, {reason}")
    refuse_foreign(stored, folder)
    head = f"{spec.names.head}.weight"
    if spec.tied and head in stored:  # of two names for one tensor, a writer may keep either
        stored, spec = {spec.names.embedding: stored[head], **stored}, replace(spec, tied=False)
    shapes = published_shapes(spec)
    if "embed_tokens.weight" in stored and not shapes.keys() <= stored.keys():
        raise DegasError(
            f"the weights in {folder} are those of a model without a head, such as an embedding model; "
            "Degas serves only models that generate text"
        )
    check_tensors(stored, shapes, folder)
    return {name: stored[name] for name in shapes}


def refuse_foreign(stored: Mapping[str, Stored], folder: Path) -> None:
    """Quantized weights and adapters."""
    for name in stored:
        if name.endswith(_QUANTIZED):
            raise DegasError(
                f"the weights in {folder} hold {name}, but Degas does not implement quantized weights; "
                "use the 16-bit model"
            )
        if ".lora_A." in name:
            raise DegasError(
                f"the weights in {folder} hold {name}, part of an adapter; merge it with PEFT's merge_and_unload"
            )


@contextmanager
def opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with path.open("rb") as raw:
            refuse_lfs_pointer(path, raw.read(64))
        with safe_open(path, framework=framework) as file:
            yield file
    except SafetensorError as error:
        raise DegasError(f"{path.resolve()} is cut short or damaged ({error}); delete it and fetch it again") from None
    except OSError as error:
        raise DegasError(f"cannot read {path}: {error.strerror or error}") from None


def check_tensors(stored: Mapping[str, Stored], shapes: Mapping[str, tuple[int, ...]], folder: Path) -> None:
    if missing := [name for name in shapes if name not in stored]:
        raise DegasError(f"the weights in {folder} lack {_listed(missing)}, which config.json calls for")
    for name, shape in shapes.items():
        path, _, found, dtype = stored[name]
        if dtype not in ("BF16", "F16", "F32"):
            raise DegasError(f"{path}: {name} is {dtype}, but Degas loads only BF16, F16 and F32 weights")
        if found != shape:
            raise DegasError(f"{path}: {name} has shape {list(found)} but config.json calls for {list(shape)}")
    if unused := [name for name in stored if name not in shapes and not name.endswith(_DERIVED)]:
        raise DegasError(
            f"the weights in {folder} hold {_listed(unused)}, which the model in config.json has no use for"
        )


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
