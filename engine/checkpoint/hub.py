"""Finding a model's folder: on disk, in the Hugging Face cache, or by downloading what is needed. No torch.

The hub's client is imported only where it is used, since an engine is given a folder and should start soon.
"""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from engine.checkpoint import contents
from engine.checkpoint.file_set import FileSet
from engine.checkpoint.folder import WEIGHTS, WEIGHTS_INDEX, weight_files
from engine.checkpoint.progress import reporter
from engine.checkpoint.tensors import Stored, stored_in
from engine.errors import DegasError

Progress = Callable[[str], None]
FilesOf = Callable[[Path], FileSet]  # from a folder that has its config.json

_HUB_SECONDS = 10
_HEADERS_AT_ONCE = 8


class OutOfReachError(DegasError):
    """The model cannot be had on this machine. One with other folders, another token or a network may have it."""


def quiet(text: str) -> None:
    """Progress that nobody watches."""


@dataclass(frozen=True)
class Source:
    """A model of which all but the weights is on disk."""

    model: str
    files: Path  # the user's folder, or the cache's for one commit
    commit: str | None  # None for the user's folder
    completed: Callable[[], Path]  # see `FileSet.complete`

    @property
    def folder(self) -> Path:
        """What an engine is given. It has whatever weights there are by now."""
        return self.completed()

    def tensors(self) -> dict[str, Stored]:
        """Of weights that are still on the hub, only the headers are fetched. Empty if a mirror cannot send those."""
        if not self.commit or not contents.missing_weights(self.files):
            return stored_in(self.files)
        from huggingface_hub import HfApi

        def header(file: str) -> list[Stored]:
            found = HfApi().parse_safetensors_file_metadata(
                self.model, file, revision=self.commit, timeout=_HUB_SECONDS
            )
            return [Stored(self.files / file, name, tuple(x.shape), x.dtype) for name, x in found.tensors.items()]

        try:
            if not _sends_ranges(self.model, weight_files(self.files)[0], self.commit):
                return {}
            with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
                return {each.name: each for part in pool.map(header, weight_files(self.files)) for each in part}
        except Exception:  # the download will tell what is wrong, if anything is
            return {}

    def download(self, progress: Progress = quiet) -> Path:
        """The folder, with the weights. Raises DegasError."""
        names = weight_files(self.files)
        try:
            for number, name in enumerate(names if self.commit else (), 1):
                fetch(self.model, name, self.commit, progress, f" ({number} of {len(names)})" * (len(names) > 1))
        except Exception as error:
            raise OutOfReachError(_explanation(self.model, None, error)) from None
        return self.folder

    def located(self, weights: bool, progress: Progress = quiet) -> Path:
        return self.download(progress) if weights else self.folder


def locate(model: str, *, weights: bool, revision: str | None = None, progress: Progress = quiet) -> Path:
    """The folder of a model or a tokenizer in transformers' layout, whether or not it can be served."""
    return find(model, weights=weights, revision=revision, progress=progress).located(weights, progress)


def find(
    model: str,
    *,
    weights: bool,
    revision: str | None = None,
    progress: Progress = quiet,
    check: Callable[[Path], object] = lambda folder: None,
    files_of: FilesOf = lambda folder: FileSet(),
) -> Source:
    """`model` is a folder or a name on the hub. All but the weights is fetched, of one commit. Raises DegasError.

    With `weights`, those are known to exist. `check` may refuse a model on the hub by its config.json alone.
    """
    folder = Path(model).expanduser()
    if local := bool(model) and os.path.isdir(folder):
        if revision:
            raise DegasError(f"revision is {revision!r}, but {model} is a folder and so has none; leave it out")
        folder = _checked(folder, weights)
    else:
        folder = _from_hub(model, revision, weights, progress, check, files_of)
    return Source(model, folder, None if local else folder.name, files_of(folder).complete(folder, local))


def _checked(folder: Path, weights: bool) -> Path:
    found = [*folder.glob("*"), *folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]
    names = {path.relative_to(folder).as_posix() for path in found if os.path.isfile(path)}
    if not os.access(folder, os.R_OK | os.X_OK):
        raise OutOfReachError(f"cannot read {folder}: Permission denied")
    contents.check_config(str(folder), names)
    if weights:
        contents.check_weights(str(folder), names)
        _check_shards(str(folder), folder, names, "copy or download it again")
    return folder.resolve()


def _check_shards(model: str, folder: Path, names: Collection[str], remedy: str) -> None:
    if WEIGHTS not in names and (missing := [name for name in weight_files(folder) if name not in names]):
        raise DegasError(f"{model} lacks {missing[0]}, which {WEIGHTS_INDEX} names; {remedy}")


def _from_hub(
    model: str,
    revision: str | None,
    weights: bool,
    progress: Progress,
    check: Callable[[Path], object],
    files_of: FilesOf,
) -> Path:
    from huggingface_hub import constants

    from engine.checkpoint.cache import snapshots

    _check_name(model)
    try:
        return _all_but_weights(model, revision, weights, progress, check, files_of)
    except DegasError:
        raise
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it is built on
        for age, folder in enumerate(snapshots(model, revision or constants.DEFAULT_REVISION)):
            if _is_whole(folder, weights, files_of):
                if age:
                    progress(f"the hub cannot be asked, so taking {folder.name[:7]}, the newest whole commit cached")
                return folder
        raise OutOfReachError(_explanation(model, revision, error)) from None


def _check_name(model: str) -> None:
    from huggingface_hub import errors
    from huggingface_hub.utils import validate_repo_id

    if model.lower().endswith(".gguf") and os.path.isfile(model):
        raise DegasError(f"{model} is a GGUF file, but Degas loads only safetensors; serve the model that it came from")
    if os.path.isfile(model):
        raise DegasError(f"{model} is a file; give the folder that holds config.json and the safetensors weights")
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        hint = "; a branch, tag or commit goes in revision" if "@" in model else ""
        raise OutOfReachError(
            f"{model!r} is neither a folder nor a name on the hub, which reads owner/model{hint}"
        ) from None


def _is_whole(folder: Path, weights: bool, files_of: FilesOf) -> bool:
    if not (folder / "config.json").is_file():
        return False
    has_small_files = not files_of(folder).has_tokenizer or (folder / "tokenizer.json").is_file()
    return has_small_files and not (weights and contents.missing_weights(folder))


def _all_but_weights(
    model: str,
    revision: str | None,
    weights: bool,
    progress: Progress,
    check: Callable[[Path], object],
    files_of: FilesOf,
) -> Path:
    from huggingface_hub import HfApi

    info = HfApi().model_info(model, revision=revision, timeout=_HUB_SECONDS)
    listed = {file.rfilename for file in info.siblings or ()}
    contents.check_config(model, listed)
    # Asking by branch records the commit for use offline. The rest is then asked of that commit.
    folder = fetch(model, "config.json", revision, progress).parent
    check(folder)
    if weights:
        contents.check_weights(model, listed)
        if WEIGHTS not in listed:
            fetch(model, WEIGHTS_INDEX, folder.name, progress)
        _check_shards(model, folder, listed, "its upload is incomplete")
    if (files := files_of(folder)).has_tokenizer:
        contents.check_tokenizer(model, listed)
    for name in files.fetched:
        if name in listed:
            fetch(model, name, folder.name, progress)
    return folder


def _sends_ranges(model: str, name: str, commit: str) -> bool:
    """From a mirror that does not, asking for a header would read the whole file into memory."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    url, headers = hf_hub_url(model, name, revision=commit), build_hf_headers() | {"range": "bytes=0-7"}
    with get_session().stream("GET", url, headers=headers, timeout=_HUB_SECONDS) as response:
        return response.status_code == 206


def fetch(model: str, name: str, revision: str | None, progress: Progress, label: str = "") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name, revision=revision, tqdm_class=reporter(name + label, progress)))


def _explanation(model: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated; accept its licence on the hub, then set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no branch, tag or commit {revision or 'main'!r} on the hub; check revision"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{model} is incomplete on the hub: it has no {error.response.url.path.rpartition('/')[2]}"
    wanted = f"{model} at revision {revision}" if revision else model
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"{wanted} is not a folder, and the hub has no such model that you may read "
            f"(HTTP {error.response.status_code}); check the spelling, and set HF_TOKEN if it is private"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{wanted} is not a folder and not wholly in the cache, and HF_HUB_OFFLINE forbids downloading it"
    return (
        f"{wanted} is not wholly in the cache and could not be downloaded ({cause_of(error)}); "
        "check the network and the cache's disk, or give a folder"
    )


def cause_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
