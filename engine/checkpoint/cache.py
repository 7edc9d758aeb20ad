"""What the Hugging Face cache has of a model, for when the hub cannot be asked."""

from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name


def snapshots(model: str, revision: str) -> list[Path]:
    """The folders that may stand for `revision`, best first. Any of them may be incomplete, or not there.

    A program that fetches one small file moves a branch to the newest commit, whose folder then lacks the weights.
    The commits that the branch named before follow, newest first. The cache does not say which those were, so they
    are the ones that nothing else names, and only for main or for a model's only branch.
    """
    root = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=model, repo_type="model")
    files = (path for path in (root / "refs").rglob("*") if path.is_file())
    commits = {path.relative_to(root / "refs").as_posix(): path.read_text().strip() for path in files}
    named = root / "snapshots" / commits.get(revision, revision)
    if revision not in commits or (revision != constants.DEFAULT_REVISION and len(commits) > 1):
        return [named]
    earlier = [folder for folder in root.glob("snapshots/*/") if folder.name not in commits.values()]
    return [named, *sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)]
