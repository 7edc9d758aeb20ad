"""What the Hugging Face cache has of a model, for when the hub cannot be asked."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from engine.checkpoint.folder import write_whole


def snapshots(model: str, revision: str) -> list[Path]:
    """The folders that may stand for `revision`, best first. Any of them may be incomplete, or not there.

    A program that fetches one small file moves a branch to the newest commit, whose folder then lacks the weights.
    The commits that the branch named before follow, newest first. The cache does not say which those were, so they
    are the ones that nothing else names, and only for main or for a model's only branch.
    """
    root = _root(model)
    files = (path for path in (root / "refs").rglob("*") if path.is_file())
    commits = {path.relative_to(root / "refs").as_posix(): path.read_text().strip() for path in files}
    named = root / "snapshots" / commits.get(revision, revision)
    if revision not in commits or (revision != constants.DEFAULT_REVISION and len(commits) > 1):
        return [named]
    earlier = [folder for folder in root.glob("snapshots/*/") if folder.name not in commits.values()]
    return [named, *sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)]


def recorded(model: str, revision: str, commit: str) -> Path:
    """The folder of the commit that `revision` names now. The hub's client notes that only when it fetches by name."""
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise OSError(f"the hub gives {commit[:50]!r} as the commit")
    folder, ref = _root(model) / "snapshots" / commit, _root(model) / "refs" / revision
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # a cache that is read-only may have the files already
        if revision != commit and not (ref.is_file() and ref.read_text() == commit):
            ref.parent.mkdir(parents=True, exist_ok=True)
            write_whole(ref, commit)
    return folder


def _root(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(repo_id=model, repo_type="model")
