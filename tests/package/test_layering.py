"""The source's imports run one way, and the public modules hold nothing else."""

import ast
import graphlib
from pathlib import Path

import pytest

import jaxq

PACKAGE = Path(jaxq.__file__).parent
# Each may import those before it.
LAYERS = [
    *("runtime", "formats", "array", "quantize", "ops", "accelerate", "calibrate"),
    *("flax", "io", "lm", "cli", "old_paths"),
]


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


SOURCES = {module_name(path): path for path in (PACKAGE / "_src").rglob("*.py")}


def imports_of(path):
    """jaxq's modules that a file imports, also inside functions."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in names}
    return {name for name in found if name.split(".")[0] == "jaxq"}


GRAPH = {name: imports_of(path) for name, path in SOURCES.items()}


def test_a_folder_imports_only_earlier_ones():
    for name, imported in GRAPH.items():
        for other in imported:
            assert other in SOURCES, f"{name} imports the public module {other}"
            own, its = (LAYERS.index(module.split(".")[2]) for module in (name, other))
            assert its <= own, f"{name} imports {other}"


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(SOURCES)


@pytest.mark.parametrize(
    "path", sorted(set(PACKAGE.glob("*.py")) - {PACKAGE / "__main__.py"}), ids=module_name
)
def test_a_public_module_holds_only_imports(path):
    _docstring, *imports, exported = ast.parse(path.read_text(encoding="utf-8")).body
    assert all(isinstance(node, ast.ImportFrom) for node in imports)
    assert ast.unparse(exported).startswith("__all__ = ")


def test_tests_mirror_the_source():
    folders = {path.parent.name for path in (PACKAGE / "_src").glob("*/__init__.py")}
    assert all(any(Path(__file__).parents[1].glob(f"{name}/**/test_*.py")) for name in folders)
