"""Runs the Python of each page, block after block, as a reader would."""

import pathlib
import re

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run(page):
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks_of(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    return names


PAGES = sorted((ROOT / "docs").glob("*.md"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name
)
def test_a_page_runs_without_errors_or_warnings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for package in re.findall(
        r"^import (equinox|gguf|orbax\.checkpoint)", "".join(blocks_of(page)), re.MULTILINE
    ):
        pytest.importorskip(package)
    assert "jaxq" in run(page)


def test_the_readme_quantizes_a_model():
    names = run(ROOT / "README.md")
    expected = np.asarray(names["model"](names["x"]))
    assert np.linalg.norm(np.asarray(names["y"]) - expected) < 0.15 * np.linalg.norm(expected)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
