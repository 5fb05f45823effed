"""Runs the Python of each page, block after block, as a reader would.

A block that downloads a model is marked `py` in place of `python`, and is not run.
"""

import argparse
import importlib.util
import pathlib
import re

import jax
import numpy as np
import pytest

import jaxq.linen
import jaxq.lm
import jaxq.nnx
from jaxq._src.cli.main import _COMMANDS
from jaxq._src.formats import FORMATS

ROOT = pathlib.Path(__file__).parents[2]
# The `test` extra lacks these libraries, so their blocks run only where they are installed.
UNPINNED_IMPORTS = re.compile(r"^import (keras|haiku)", re.MULTILINE)


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run(page):
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks_of(page), 1):
        if all(map(importlib.util.find_spec, UNPINNED_IMPORTS.findall(block))):
            exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    return names


PAGES = sorted((ROOT / "docs").glob("*.md"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name
)
def test_a_page_runs_without_errors_or_warnings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    for package in re.findall(
        r"^import (equinox|gguf|orbax\.checkpoint)", "".join(blocks_of(page)), re.MULTILINE
    ):
        pytest.importorskip(package)
    with jax.numpy_rank_promotion("allow"):  # JAX's default, which conftest.py changes.
        assert "jaxq" in run(page)


def test_the_readme_quantizes_a_model():
    names = run(ROOT / "README.md")
    expected = np.asarray(names["model"]({"w": names["w"]}, names["x"]))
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


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES if f"](docs/{page.name}) |" not in readme] == []


def test_the_reference_has_every_public_name_and_format():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    modules = jaxq, jaxq.io, jaxq.nnx, jaxq.linen, jaxq.lm, jaxq.sharding, jaxq.export
    names = [*FORMATS, *(name for module in modules for name in module.__all__)]
    assert [name for name in names if not re.search(rf"[`.]{name}[`.]", reference)] == []


@pytest.mark.parametrize("command", _COMMANDS)
def test_the_manual_has_every_option_of_a_command(command):
    _COMMANDS[command].add_arguments(parser := argparse.ArgumentParser(add_help=False))
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    options = re.findall(r"--[\w-]+", parser.format_usage())
    assert [text for text in (f"jaxq {command}", *options) if f"`{text}" not in manual] == []


def test_files_that_are_named_exist():
    """Pages that the code names, and programs and tests that the pages name."""
    folders = "jaxq", "cc", "cmake", "benchmarks", "examples", "tests"
    code = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    code = [path for path in code if path.suffix in (".py", ".h", ".cc", ".cu", ".cuh", ".cmake")]
    programs, pages = rf"\b(?:{'|'.join(folders)})/[\w/]+\.\w+", r"docs/[\w-]+\.md"
    for path in (ROOT / "README.md", *PAGES, *code):
        kinds = programs if path.suffix == ".md" else pages
        for name in re.findall(kinds, path.read_text(encoding="utf-8")):
            assert (ROOT / name).exists(), f"{path} names {name}"
