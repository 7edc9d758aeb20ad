"""The manual's links and paths lead somewhere, and the page on extending quotes the code as it is."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
QUOTES = re.findall(r"`([\w/]+\.py)`:\n\n```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines())


@every_page
def test_every_link_within_the_project_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@every_page
def test_every_path_that_is_named_exists(page):
    named = re.findall(r"[` ]((?:engine|deployments|autoscaling|benchmarks|tests)/[\w/.]*[\w/])", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_example_of_extending_is_in_the_file_named_before_it():
    assert len(QUOTES) == (ROOT / "docs/extending.md").read_text().count("```python")
    for path, code in QUOTES:
        for part in code.split("...\n"):
            assert unindented(part) in unindented((ROOT / path).read_text()), path
