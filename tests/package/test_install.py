"""The pinned versions, the set-up script, and the cures for a broken installation."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from jaxq._src.runtime import extras

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
CORE, EXTRAS = (PYPROJECT["project"][key] for key in ("dependencies", "optional-dependencies"))
EVERYTHING = CORE + [text for requirements in EXTRAS.values() for text in requirements]


def pins_of(name):
    lines = (ROOT / "constraints" / f"{name}.txt").read_text().splitlines()
    pins = [re.fullmatch(r"([a-z0-9-]+)==([\w.]+)", line) for line in lines if line[0] != "#"]
    assert all(pins)
    return dict(pin.groups() for pin in pins)


@pytest.mark.parametrize(
    ("name", "requirements"),
    [
        ("newest", EVERYTHING),
        ("oldest", EVERYTHING),
        ("core", CORE + EXTRAS["io"] + EXTRAS["lm"] + EXTRAS["test-core"]),
        ("build", [*PYPROJECT["build-system"]["requires"], "cmake", "ninja"]),
    ],
)
def test_every_requirement_is_pinned(name, requirements):
    pins = pins_of(name)
    for requirement in map(Requirement, requirements):
        if requirement.name != "jaxq":
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_only_the_flax_extra_bounds_jax_and_only_by_tested_versions():
    oldest, newest = pins_of("oldest"), pins_of("newest")
    assert [text for text in CORE if text.startswith("jax")] == [f"jax>={oldest['jax']}"]
    assert f"flax>={oldest['flax']},<={newest['flax']}" in EXTRAS["flax"]
    assert f"jax<={newest['jax']}" in EXTRAS["flax"]
    assert f"tokenizers>={oldest['tokenizers']}" in EXTRAS["lm"]


@pytest.mark.parametrize("extra", ["flax", "io"])
def test_the_cure_installs_what_the_extra_does(extra):
    command = extras.install_hint(extra).split("`")[-2]
    assert shlex.split(re.sub(r"\[cuda\d+\]", "", command))[3:] == EXTRAS[extra]


def test_a_flax_that_does_not_import_gets_the_cure(tmp_path, monkeypatch):
    (tmp_path / "flax.py").write_text("from jax import _gone")
    (tmp_path / "jax_cuda13_plugin.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flax", raising=False)
    with pytest.raises(ImportError, match=r"not import beside jax .*_gone.*jax\[cuda13\]<="):
        extras.require("flax.nnx", "jaxq.nnx")


def test_nothing_says_to_install_jaxq_by_name():
    """It is not on PyPI, where that name could be anyone's."""
    for pattern in ("*.md", "docs/*.md", "jaxq/**/*.py", "examples/*.py", "scripts/*"):
        for path in ROOT.glob(pattern):
            assert not re.search(r"pip install\W+jaxq|jaxq\[", path.read_text("utf-8")), path


def test_examples_use_public_names_and_download_through_jaxq():
    for path in (ROOT / "examples").glob("*.py"):
        assert not re.search(r"jaxq[\w.]*\._|import _|huggingface_hub", path.read_text("utf-8"))


def test_ci_names_tests_that_exist():
    paths = re.findall(r"tests/[\w/.]+", (ROOT / ".ci" / "run").read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.fixture
def setup(tmp_path):
    """Runs scripts/setup with stand-ins for nvidia-smi, the build and pip. Returns their calls."""

    def write_program(name, body):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)

    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copytree(ROOT / "constraints", tmp_path / "constraints")
    build = 'echo "build ${JAXQ_CUDA:-ON} ${JAXQ_CUDA_ARCHITECTURES:-}" >calls; echo jaxq.whl'
    write_program("scripts/build-wheel", build)
    write_program("bin/nvidia-smi", '[[ -n $CARDS ]] && printf "%s\\n" $CARDS')
    write_program(".venv/bin/pip", "")
    write_program(".venv/bin/python", '[[ $1 == -c ]] && exit "${IS_3_11:-0}"; echo "$*" >>calls')

    def run(*arguments, **variables):
        path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        command = [tmp_path / "scripts" / "setup", "test", *arguments]
        subprocess.run(command, env={"PATH": path, **variables}, check=True)
        return (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("variables", "build", "install"),
    [
        ({}, "OFF ", "constraints/newest.txt jaxq.whl[test]"),
        ({"IS_3_11": "1"}, "OFF ", "constraints/oldest.txt jaxq.whl[test]"),
        ({"CARDS": "6.1"}, "OFF ", "constraints/newest.txt jaxq.whl[test]"),
        ({"CARDS": "9.0 6.1 12.0 9.0"}, "ON 120;90a", "newest.txt jaxq.whl[test,cuda]"),
        ({"CARDS": "8.9", "JAXQ_CUDA_ARCHITECTURES": "80"}, "ON 80", "[test,cuda]"),
        ({"CARDS": "8.9", "JAXQ_VERSIONS": "core"}, "ON 89", "core.txt jaxq.whl[test]"),
    ],
)
def test_setup_follows_the_machine(setup, variables, build, install):
    calls = setup(**variables)
    assert calls[0] == f"build {build}"
    assert calls[-1].endswith(install)


def test_setup_installs_again_only_for_other_versions(setup):
    setup()
    assert setup() == ["build OFF "]
    assert "constraints/oldest.txt" in setup(JAXQ_VERSIONS="oldest")[-1]
    assert "constraints/newest.txt" in setup()[-1]
    assert "constraints" not in setup("jax==0.11.2")[-1]
