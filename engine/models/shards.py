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
from engine.models.forwards import tensor_shapes
from engine.models.moondream import REVISION
from engine.models.spec import Spec

_EMBEDDING, _HEAD = ".embed_tokens.weight", "lm_head.weight"
_EARLIER_MOONDREAM = ("text_model.", "vision_encoder.", "region_model.")
_DERIVED = ".rotary_emb.inv_freq"  # old checkpoints saved it; it follows from the config


class _Stored(NamedTuple):
    path: Path
    name: str  # in that file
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
                    self._stored[name] = _Stored(path, name, tuple(tensor.get_shape()), tensor.get_dtype())
        if spec.regions and (earlier := [name for name in self._stored if name.startswith(_EARLIER_MOONDREAM)]):
            raise DegasError(
                f"the weights in {folder} hold {_listed(earlier)}, as in revisions of Moondream 2 before {REVISION}, "
                "which Degas does not implement; download that one"
            )
        has_head = spec.tied and _HEAD in self._stored
        shapes = tensor_shapes(replace(spec, tied=False) if has_head else spec)
        if has_head:  # of two names for one tensor, a writer may keep either
            embedding = next(name for name in shapes if name.endswith(_EMBEDDING))
            self._stored.setdefault(embedding, self._stored[_HEAD])
        self._check(shapes)
        if has_head:
            spec = replace(spec, tied=self._mapped(_HEAD).equal(self._mapped(embedding)))
        self.spec = spec

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        # A copy is aligned, and stays as it is when someone overwrites the file.
        return self._mapped(name).view(shape).clone()

    def _mapped(self, name: str) -> Tensor:
        # Each tensor gets its own mapping, so the pages of those already loaded are not kept resident.
        with _opened(self._stored[name].path) as file:
            return file.get_tensor(self._stored[name].name)

    def _check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if missing := [name for name in shapes if name not in self._stored]:
            raise DegasError(f"the weights in {self._folder} lack {_listed(missing)}, which config.json calls for")
        for name, shape in shapes.items():
            path, _, found, dtype = self._stored[name]
            if dtype not in ("BF16", "F16", "F32"):
                raise DegasError(f"{path}: {name} is {dtype}, but Degas loads only BF16, F16 and F32 weights")
            if found != shape:
                raise DegasError(f"{path}: {name} has shape {list(found)} but config.json calls for {list(shape)}")
        if unused := [name for name in self._stored if name not in shapes and not name.endswith(_DERIVED)]:
            raise DegasError(
                f"the weights in {self._folder} hold {_listed(unused)}, which the model in config.json has no use for"
            )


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
