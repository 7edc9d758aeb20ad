"""Which of the GGUF files in a folder or a repository are meant, from their names alone."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from engine.checkpoint.gguf.header import MAGIC
from engine.errors import DegasError

NO_TAG = (None, "latest")

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|B?FP?(?:16|32)|MXFP4\w*))(?![^-.])", re.IGNORECASE
)
_MOST_LISTED = 30


class NoSuchModelError(DegasError):
    """No GGUF file has the tag."""


def split_tag(model: str) -> tuple[str, str | None]:
    """`owner/name:Q4_K_M` or `folder:Q4_K_M` as its two halves. A path that exists has no tag."""
    place, _, tag = model.rpartition(":")
    if not place or not tag or tag.startswith("/") or os.path.exists(os.path.expanduser(model)):
        return model, None
    return place, tag


def is_gguf_file(path: Path) -> bool:
    """By its name or its first bytes: Ollama names its files by their hashes."""
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return _is_gguf_name(path.name) or file.read(len(MAGIC)) == MAGIC
    except OSError:
        return _is_gguf_name(path.name)


def only_gguf(names: Collection[str]) -> bool:
    """Whether these files have their weights as GGUF, and not also in transformers' layout."""
    usual = "config.json" in names and any(name.endswith(".safetensors") and "/" not in name for name in names)
    return not usual and any(map(_is_gguf_name, names))


def parts_of(name: str) -> list[str]:
    """The names of all the files that `name` is one of."""
    if not (match := _PART.fullmatch(name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def choose(place: str, names: Collection[str], tag: str | None, usual: Collection[str] = ()) -> list[str]:
    """The files of the one model that `tag` names. Without it, the only one, or else the first of `usual`."""
    models = _models(names)
    if not models:
        raise NoSuchModelError(f"{place} has no GGUF file for the tag {tag} to choose; leave the tag out")
    if tag in names and _is_gguf_name(str(tag)):
        return _whole(place, str(tag), names)
    # If there are only helpers, their headers will say what they are.
    models = {stem: name for stem, name in models.items() if not _is_helper(stem)} or models
    if tag in NO_TAG:
        found = next(filter(None, (_tagged(models, each) for each in usual)), list(models))
    elif not (found := _tagged(models, str(tag))):
        raise NoSuchModelError(f"{place} has no GGUF file for the tag {tag}; it has {_tags(list(models), models)}")
    if len(found) > 1:
        raise DegasError(f"{place} has several GGUF files; add a colon and one of {_tags(found, models)}")
    return _whole(place, models[found[0]], names)


def _is_gguf_name(name: str) -> bool:
    """Hidden ones are such as macOS leaves beside each file."""
    return name.lower().endswith(".gguf") and not any(part[:1] in ("", ".") for part in name.split("/"))


def _models(names: Collection[str]) -> dict[str, str]:
    """A file of each model, by the name without its number and ending. Some are there both whole and in parts."""
    found = sorted(filter(_is_gguf_name, names))
    split = {match[1]: name for name in found if (match := _PART.fullmatch(name))}
    return split | {name[: -len(".gguf")]: name for name in found if not _PART.fullmatch(name)}


def _is_helper(stem: str) -> bool:
    return "mmproj" in stem.lower() or ("imatrix" in stem.lower() and not _TYPE.search(stem))


def _tagged(stems: Collection[str], tag: str) -> list[str]:
    """Q4_K does not name Q4_K_M, nor F16 BF16. Q4_K_M names UD-Q4_K_M only if there is no plain one."""
    word = rf"(?<![^-._/]){re.escape(re.sub(r'(?i)[.]gguf$', '', tag))}"
    last = [stem for stem in stems if re.search(f"{word}$", stem, re.IGNORECASE)]
    found = last or [stem for stem in stems if re.search(f"{word}[-./]", stem, re.IGNORECASE)]
    return [stem for stem in found if f"ud-{tag}".lower() not in stem.lower()] or found


def _tags(stems: list[str], models: dict[str, str]) -> str:
    def tag(stem: str) -> str:
        return next((each for each in _TYPE.findall(stem) if _tagged(models, each) == [stem]), models[stem])

    more = f" and {len(stems) - _MOST_LISTED:,} more" if len(stems) > _MOST_LISTED else ""
    return ", ".join(map(tag, sorted(stems)[:_MOST_LISTED])) + more


def _whole(place: str, name: str, names: Collection[str]) -> list[str]:
    parts = parts_of(name)
    if missing := next((part for part in parts if part not in names), None):
        raise DegasError(f"{place} lacks {missing}, one of the model's {len(parts):,} files")
    return parts
