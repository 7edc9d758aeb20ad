"""The tensors of each quantized matrix, found by their names and checked by their headers."""

import re
from collections.abc import Mapping
from pathlib import Path

from engine.checkpoint.inventory import Extent, Inventory
from engine.checkpoint.schemes.encodings import Encoded, Part, Scheme, Shape
from engine.checkpoint.tensors import FLOATS, Stored
from engine.errors import DegasError

Found = Stored | Encoded

# After a module's name, these show that it is quantized.
_MARKS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".scales", "_blocks", "_scales")
_MARKS_OF_OTHERS = (".absmax", ".SCB")
# Activations get their scales anew at each step, and the KV cache's are read apart.
_FOR_ACTIVATIONS = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point|scale_ub)$")


def folded(
    stored: Mapping[str, Stored], shapes: Mapping[str, Shape], embedding: str, scheme: Scheme | None, folder: Path
) -> dict[str, Found]:
    """`stored`, with one entry for each quantized matrix of `shapes`. Raises DegasError."""
    rest = {name: each for name, each in stored.items() if not _FOR_ACTIVATIONS.search(name)}
    if not scheme:
        if name := next((name for name in rest if name.endswith(_MARKS + _MARKS_OF_OTHERS)), None):
            raise DegasError(
                f"the weights in {folder} hold {name}, but config.json has no quantization_config that says how "
                "they are quantized"
            )
        return dict(rest)
    matrices = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if len(shape) > 1 and (mark := _mark(rest, module)):
            kind = "Embedding" if name == embedding or name.endswith("embedding.weight") else "Linear"
            # A drafter's tensors have other names in its files and its config than here.
            if not (encoding := scheme.encoding(rest[module + mark].name.removesuffix(mark), kind)):
                raise DegasError(f"the weights in {folder} hold {module} quantized, but their config leaves it out")
            parts = {role: _take(rest, module, part, scheme, folder) for role, part in encoding.parts(shape).items()}
            if (bias := f"{module}.bias") not in shapes:  # AutoGPTQ gives every module one, of zeros
                parts["bias"] = rest.pop(bias, None)
            matrices[name] = Encoded(encoding, shape, {role: each for role, each in parts.items() if each})
    if not matrices and shapes.keys() & rest.keys():
        raise DegasError(
            f"the config in {folder} says that its weights are quantized by {scheme.method}, but none is; "
            "if they were unpacked, remove its quantization_config"
        )
    return {**rest, **matrices}


def inventory_of(found: Mapping[str, Found], scheme: Scheme | None) -> Inventory:
    matrices = {name: each for name, each in found.items() if isinstance(each, Encoded)}
    plain = Inventory.of({name: each.shape for name, each in found.items()})
    if not scheme or not matrices:
        return plain
    extents = {name: Extent(plain.extents[name].values, x.encoding.nbytes(x.shape)) for name, x in matrices.items()}
    label = " + ".join(sorted({each.encoding.label for each in matrices.values()}))
    label += "" if label.startswith(scheme.method) else f" ({scheme.method})"
    precisions = frozenset(each.encoding.precision for each in matrices.values())
    return Inventory({**plain.extents, **extents}, scheme.method, label, precisions)


def _mark(stored: Mapping[str, Stored], module: str) -> str | None:
    if (weight := stored.get(f"{module}.weight")) and weight.dtype not in FLOATS:
        return ".weight"
    return next((mark for mark in _MARKS if module + mark in stored), None)


def _take(stored: dict[str, Stored], module: str, part: Part, scheme: Scheme, folder: Path) -> Stored | None:
    names = [module + ending for ending in part.endings]
    if not (name := next((name for name in names if name in stored), None)):
        if part.required:
            raise DegasError(f"the weights in {folder} lack {' or '.join(names)}, which {scheme.method} calls for")
        return None
    found, calls = stored.pop(name), f"but the config of {scheme.method} calls for"
    if found.dtype not in part.dtypes:
        raise DegasError(f"{found.path}: {name} is {found.dtype} {calls} {' or '.join(part.dtypes)}")
    if found.shape not in part.shapes:
        raise DegasError(f"{found.path}: {name} has shape {list(found.shape)} {calls} {list(part.shapes[0])}")
    return found
