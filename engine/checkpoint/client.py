"""Requests to the Hugging Face hub, and what their errors mean.

The hub's client is imported only where it is used, since an engine is given a folder and should start soon.
"""

from collections.abc import Callable
from pathlib import Path

from engine.checkpoint.progress import reporter

HUB_SECONDS = 10


def size_of(model: str, name: str, commit: str) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    size = get_hf_file_metadata(hf_hub_url(model, name, revision=commit), timeout=HUB_SECONDS).size
    if size is None:
        raise OSError(f"the hub gives no size for {name}")
    return size


def read_range(model: str, name: str, commit: str, offset: int, size: int) -> bytes:
    """Of a mirror that sends only whole files, what comes before is dropped and the rest is not waited for."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url, data = hf_hub_url(model, name, revision=commit), bytearray()
    headers = build_hf_headers() | {"range": f"bytes={offset}-{offset + size - 1}", "accept-encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=HUB_SECONDS) as response:
        hf_raise_for_status(response)
        before = 0 if response.status_code == 206 else offset
        for chunk in response.iter_bytes():
            data += chunk[before:]
            before = max(before - len(chunk), 0)
            if len(data) >= size:
                return bytes(data[:size])
    raise OSError(f"the hub sent only a part of {name}")


def sends_ranges(model: str, name: str, commit: str) -> bool:
    """From a mirror that does not, asking for a header would read the whole file into memory."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    url, headers = hf_hub_url(model, name, revision=commit), build_hf_headers() | {"range": "bytes=0-7"}
    with get_session().stream("GET", url, headers=headers, timeout=HUB_SECONDS) as response:
        return response.status_code == 206


def fetch(model: str, name: str, revision: str | None, progress: Callable[[str], None], label: str = "") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name, revision=revision, tqdm_class=reporter(name + label, progress)))


def explanation(model: str, revision: str | None, error: Exception) -> str:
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
