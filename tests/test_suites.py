"""A slow suite is left out only if nothing that it depends on has changed."""

import ast
import shutil
import subprocess
from functools import cache
from types import SimpleNamespace

import pytest

from tests import suites
from tests.suites import ROOT, SUITES, Suite, digest

SUITE = Suite((), unread=("docs/",), tools=("bin/*",))


@cache
def imported_files(path):
    """The checkout's own files that `path` imports anywhere in its text, and the conftest files above it."""
    names = [".".join(path.relative_to(ROOT).parts[:-1])]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
    stems = [ROOT / name.replace(".", "/") for name in names]
    found = [each for stem in stems for each in (stem.with_suffix(".py"), stem / "__init__.py")]
    found += [folder / "conftest.py" for folder in path.parents if folder.is_relative_to(ROOT)]
    return {each for each in found if each.is_file()}


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_a_suite_imports_nothing_that_it_lists_as_unread(suite):
    assert all((ROOT / each).exists() for each in suite.tests)
    waiting = {path for each in suite.tests for path in (ROOT / each, *(ROOT / each).rglob("*.py")) if path.is_file()}
    seen = set()
    while waiting:
        seen.add(path := waiting.pop())
        waiting |= imported_files(path) - seen
    assert ROOT / "engine/errors.py" in seen
    assert [path for path in seen if str(path.relative_to(ROOT)).startswith(suite.unread)] == []


@pytest.fixture
def checkout(tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git")
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    for name in ("pyproject.toml", "engine/loop.py", "docs/page.md", ".tools/bin/promtool"):
        write(tmp_path / name, "before")
    write(tmp_path / ".gitignore", ".tools/\n.venv/\n")
    subprocess.run(["git", "add", "."], cwd=tmp_path, check=True)
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("engine/loop.py", True), ("new/file", True), (".tools/bin/promtool", True), ("docs/page.md", False)],
)
def test_digest_follows_every_file_but_the_unread(checkout, name, counts):
    before = digest(SUITE, checkout)
    write(checkout / name, "after")
    assert (digest(SUITE, checkout) != before) == counts


def test_digest_follows_a_deletion_a_selection_of_tests_and_the_installed_versions(checkout, monkeypatch):
    digests = [digest(SUITE, checkout)]
    (checkout / "engine/loop.py").unlink()
    digests.append(digest(SUITE, checkout))
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k nothing")
    digests.append(digest(SUITE, checkout))
    for version in ("2.13", "2.14"):
        monkeypatch.setattr(suites, "distributions", [SimpleNamespace(name="torch", version=version)].copy)
        digests.append(digest(SUITE, checkout))
    assert len(set(digests)) == len(digests)


def test_a_copy_whose_files_git_does_not_list_has_no_digest(checkout):
    write(checkout / ".venv/copy/pyproject.toml", "")
    with pytest.raises(SystemExit, match="does not list"):
        digest(SUITE, checkout / ".venv/copy")
