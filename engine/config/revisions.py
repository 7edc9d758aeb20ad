"""The name of one version of a model on the hub."""

import re

from engine.errors import DegasError

_REVISION = re.compile(r"(?!/|.*\.\.)[^\s~^:?*\[\\\0]{1,255}")  # as in Git; it also names a file in the cache


def check_revision(revision: object, name: str = "revision") -> None:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise DegasError(f"{name} is {revision!r} but must be the name of a branch or a tag, or a commit")
