"""The order of docs/code.md: a part imports only from the lines below its own, and no files import each other."""

import ast
import graphlib
from importlib.util import resolve_name

from helpers import ROOT

LAYERS = [
    ["heads", "utils.errors", "utils.messages"],
    ["utils.files", "data", "models"],
    ["utils.options", "utils.outputs", "tools.page", "tools.spreadsheet", "utils.user_code"],
    ["utils.devices", "utils.nodes"],
    ["utils.checkpoint"],
    ["utils.datasets", "utils.evaluation"],
    ["utils.training", "utils.identification"],
    ["train", "evaluate", "embed", "identify", "export", "tools", "tools.command"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in (
        "train.py",
        "identify.py",
        "e*.py",
        *(f"{top}/**/*.py" for top in ("data", "heads", "models", "tools", "utils")),
    )
    for path in ROOT.glob(pattern)
}


def imports_of(module):
    """Our own modules, wherever the import stands: in a function or under TYPE_CHECKING too."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{source}.{alias.name}" if f"{source}.{alias.name}" in FILES else source for alias in node.names}
    return found & FILES.keys()


def part_of(module):
    return ".".join(module.split(".")[: 2 if module.startswith("utils") else 1])


def test_each_part_imports_only_from_below():
    assert {part_of(module) for module in FILES} == {*LEVELS, "utils"}
    upwards = [
        f"{module} imports {other}"
        for module in FILES
        for other in imports_of(module)
        if part_of(other) != part_of(module) and LEVELS[part_of(other)] >= LEVELS[part_of(module)]
    ]
    assert upwards == []


def test_no_files_import_each_other():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in FILES}).static_order()
    assert set(order) == FILES.keys()


def test_no_test_module_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert [node.module for node in imports if node.module.startswith(("test_", "conftest"))] == [], path
