"""Finding a model's folder: on disk, in the Hugging Face cache, or by downloading what is needed. No torch.

The hub's client is imported only where it is used, since an engine is given a folder and should start soon.
"""

import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from engine.errors import DegasError
from engine.models import moondream
from engine.models.architectures import read_spec
from engine.models.folder import WEIGHTS, WEIGHTS_INDEX, read_json, weight_files
from engine.models.overlay import has_own_tokenizer, overlay, refuse_earlier_revision

Progress = Callable[[str], None]

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.json",  # last, so that a cache which has it has the others
)
_HUB_SECONDS = 10
_SECONDS_BETWEEN_LINES = 1.0


def quiet(text: str) -> None:
    """Progress that nobody watches."""


def locate(model: str, *, weights: bool, progress: Progress = quiet) -> Path:
    """The folder of `model`, which is a folder itself or a name on the hub. Raises DegasError.

    With `weights` false, only the configs, the tokenizer and the chat template are fetched.
    """
    folder = Path(model).expanduser()
    local = bool(model) and folder.is_dir()
    folder = _checked(folder, weights) if local else _from_hub(model, weights, progress)
    if not _is_moondream(folder):
        return folder
    refuse_earlier_revision(folder)
    return overlay(folder, folder / "tokenizer.json" if local and has_own_tokenizer(folder) else _moondream_tokenizer())


def _is_moondream(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == moondream.MODEL_TYPE


def _moondream_tokenizer() -> Path:
    from huggingface_hub import hf_hub_download

    try:  # the client itself falls back on its cache
        return Path(hf_hub_download(moondream.TOKENIZER, "tokenizer.json", tqdm_class=_reporter("", quiet)))
    except Exception as error:
        raise DegasError(
            f"Moondream 2 needs the tokenizer.json of {moondream.TOKENIZER}, which is not in the cache and could "
            f"not be downloaded ({_cause(error)}); check the network, or put that file in a folder with the model"
        ) from None


def _checked(folder: Path, weights: bool) -> Path:
    if not (folder / "config.json").is_file():
        raise DegasError(f"{folder} has no config.json; give the folder that holds the model's config and weights")
    if weights and (missing := _missing_weights(folder)):
        if missing == [WEIGHTS]:
            raise _no_safetensors(str(folder))
        raise DegasError(f"{folder} lacks {missing[0]}, which {WEIGHTS_INDEX} names; copy or download it again")
    return folder.resolve()


def _from_hub(model: str, weights: bool, progress: Progress) -> Path:
    from huggingface_hub import errors, try_to_load_from_cache
    from huggingface_hub.utils import validate_repo_id

    if Path(model).is_file():
        raise DegasError(f"{model} is a file; give the folder that holds config.json and the safetensors weights")
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        raise DegasError(f"{model!r} is neither a folder nor a name on the hub, which reads owner/model") from None
    try:
        return _download(model, weights, progress)
    except DegasError:
        raise
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it is built on
        config = try_to_load_from_cache(model, "config.json")
        if isinstance(config, str):
            folder = Path(config).parent
            has_small_files = _is_moondream(folder) or (folder / "tokenizer.json").is_file()
            if has_small_files and not (weights and _missing_weights(folder)):
                return folder
        raise DegasError(_explanation(model, error)) from None


def _download(model: str, weights: bool, progress: Progress) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    listed = {file.rfilename for file in HfApi().model_info(model, timeout=_HUB_SECONDS).siblings or ()}
    if "config.json" not in listed:
        raise DegasError(f"{model} has no config.json; Degas reads models in transformers' layout, not GGUF or ONNX")

    def fetch(name: str, commit: str | None, label: str = "") -> Path:
        bar = _reporter(name + label, progress)
        return Path(hf_hub_download(model, name, revision=commit, tqdm_class=bar))

    # Asking by branch records the commit for use offline. The rest is then asked of that commit.
    folder = fetch("config.json", None).parent
    read_spec(folder)  # refuse a model before downloading it
    if weights and not listed & {WEIGHTS, WEIGHTS_INDEX}:
        raise _no_safetensors(model)
    for name in () if _is_moondream(folder) else _SMALL_FILES:
        if name in listed:
            fetch(name, folder.name)
    if weights:
        if WEIGHTS not in listed:
            fetch(WEIGHTS_INDEX, folder.name)
        names = weight_files(folder)
        for number, name in enumerate(names, 1):
            fetch(name, folder.name, f" ({number} of {len(names)})" if len(names) > 1 else "")
    return folder


def _reporter(name: str, progress: Progress) -> type[tqdm]:
    """A progress bar that draws nothing and reports in lines, which can cross a pipe or go to a log."""

    class Reporter(tqdm):
        monitor_interval = 0  # no thread

        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO(), disable=True)
            self._due = 0.0

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.n >= 1e6 and (time.monotonic() >= self._due or self.n == self.total):
                self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
                whole = f" of {self.total / 1e6:,.0f}" if self.total else ""
                progress(f"downloading {name}: {self.n / 1e6:,.0f}{whole} MB")

        # With these two, a Xet download makes no second bar for the same bytes.
        def update_transfer(self, n: float | None = 1) -> None: ...
        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None: ...

    return Reporter


def _missing_weights(folder: Path) -> list[str]:
    return [name for name in weight_files(folder) if not (folder / name).is_file()]


def _no_safetensors(model: str) -> DegasError:
    return DegasError(
        f"{model} has neither {WEIGHTS} nor {WEIGHTS_INDEX}; Degas loads only safetensors, "
        "so convert the weights with transformers' save_pretrained"
    )


def _explanation(model: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated; accept its licence on the hub, then set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{model} is incomplete on the hub: it has no {error.response.url.path.rpartition('/')[2]}"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"{model} is not a folder, and the hub has no such model that you may read "
            f"(HTTP {error.response.status_code}); check the spelling, and set HF_TOKEN if it is private"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not a folder and not wholly in the cache, and HF_HUB_OFFLINE forbids downloading it"
    return (
        f"{model} is not wholly in the cache and could not be downloaded ({_cause(error)}); "
        "check the network and the cache's disk, or give a folder"
    )


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
