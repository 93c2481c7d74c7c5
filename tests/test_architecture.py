"""Dependencies point one way, as docs/internals/architecture.md draws them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Names on one line are one layer. Those on no line, such as _arguments, are at the bottom.
PYTHON_FROM_THE_BOTTOM = [
    "",
    "_tuning",
    "_weights _weight _experts Weight Experts",
    "_ops",
    "_layers _reference",
    "checkpoint",
    "integrations",
    "_compare _serve bench",
    "cli",
]
# What each folder may include, besides itself and all that those may.
BELOW = {
    "turnout": [],
    "base": ["turnout"],
    "cpu": ["base"],
    "gpu": ["base"],
    "gpu/route": ["gpu"],
    "gpu/cache": ["gpu"],
    "gpu/norm": ["gpu"],
    "gpu/linear": ["gpu/norm"],
    "gpu/moe": ["gpu/route", "gpu/norm"],
    "gpu/attention": ["gpu/cache"],
    "gpu/indexer": ["gpu/attention"],
    "gpu/absorbed_mla": ["gpu/attention"],
    "ops": ["gpu"],
}
FILES = {
    str(path.relative_to(ROOT / top)): path for top in ("src", "include") for path in (ROOT / top).rglob("*")
}
INCLUDES = [
    (name, header)
    for name, path in FILES.items()
    if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    for header in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
]


def folder_of(name):
    name = name.replace("formats/", "base/", name.startswith("formats/"))  # They are one layer.
    return max((folder for folder in BELOW if name.startswith(folder + "/")), key=len)


def visible_from(folder):
    return {folder}.union(*map(visible_from, BELOW[folder]))


def test_cpp_includes_only_what_is_below():
    assert ("ops/moe/moe.cpp", "ops/explain.h") in INCLUDES
    assert [
        (name, header) for name, header in INCLUDES if folder_of(header) not in visible_from(folder_of(name))
    ] == []


def test_only_a_back_end_includes_its_own_files():
    """So a card's folder can be added or removed by itself."""

    def back_end(name):
        folder = Path(*Path(name).parts[:3])
        return folder.name if str(folder / "rows.cpp") in FILES else None

    assert back_end("gpu/moe/sm90/decode/plan.h") == "sm90"
    assert [
        (name, header) for name, header in INCLUDES if back_end(header) not in (None, back_end(name))
    ] == []


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_python_imports_only_what_is_below():
    def height(part):
        name = part.removesuffix(".py")
        return next((place for place, layer in enumerate(PYTHON_FROM_THE_BOTTOM) if name in layer.split()), 0)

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
