"""Dependencies point one way, as docs/internals/architecture.md draws them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]

PYTHON_FROM_THE_BOTTOM = ["", "checkpoint", "integrations", "_serve", "bench", "cli"]
# What each folder may include, besides itself and all that those may.
BELOW = {
    "turnout": [],
    "common": ["turnout"],
    "reference": ["common"],
    "cpu": ["common"],
    "gpu/common": ["common"],
    "gpu/attention": ["gpu/common"],
    "gpu/portable": ["gpu/attention"],
    "gpu/sm90": ["gpu/portable"],
    "gpu": ["gpu/sm90"],
    "core": ["reference", "cpu", "gpu"],
}


def folder_of(name):
    name = name.replace("gpu/runtime/", "gpu/common/")  # They are one layer.
    return max((folder for folder in BELOW if name.startswith(folder + "/")), key=len)


def visible_from(folder):
    return {folder}.union(*map(visible_from, BELOW[folder]))


def test_cpp_includes_only_what_is_below():
    files = {
        str(path.relative_to(ROOT / top)): path
        for top in ("src", "include")
        for path in (ROOT / top).rglob("*")
    }
    includes = {
        name: re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
        for name, path in files.items()
        if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    }

    def needs(name):
        """A header beside the tables is as low as what it includes: the back end's interface, say."""
        if Path(name).parent == Path("gpu"):
            return set().union(*map(needs, includes[name]))
        return {folder_of(name)}

    upwards = [
        f"{name} includes {header}"
        for name, headers in includes.items()
        for header in headers
        if not needs(header) <= visible_from(folder_of(name))
    ]
    assert "core/plan.h" in includes["core/moe.cpp"]
    assert upwards == []


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_python_imports_only_what_is_below():
    def height(part):
        return PYTHON_FROM_THE_BOTTOM.index(part if part in PYTHON_FROM_THE_BOTTOM else "")

    package = ROOT / "python" / "turnout"
    front_doors = (package / "__init__.py", package / "__main__.py")
    imports = [
        (path.relative_to(package), name.split(".")[1])
        for path in package.rglob("*.py")
        for name in imported_by(path)
        if name.startswith("turnout.") and path not in front_doors
    ]
    assert (Path("cli/check.py"), "checkpoint") in imports
    assert [f"{path} imports {part}" for path, part in imports if height(part) > height(path.parts[0])] == []
