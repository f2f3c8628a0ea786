"""The framework works without the tools, and no files import each other."""

import ast
import graphlib
import shutil
from importlib.util import resolve_name

from helpers import ROOT, fork, python, series

SCRIPTS = ["evaluate.py", "embed.py", "identify.py", "export.py"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for pattern in ("train.py", *SCRIPTS, *(f"{top}/**/*.py" for top in ("data", "heads", "models", "tools", "utils")))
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


def test_it_trains_validates_and_resumes_with_the_tools_deleted(flags, faces, tmp_path):
    root = fork(tmp_path / "fork")
    shutil.rmtree(root / "tools")
    for script in SCRIPTS:
        (root / script).unlink()
    python("train.py", *flags, "--val_path", faces / "val", "--max_steps", 2, cwd=root)
    python("train.py", "--resume", tmp_path / "run", "--max_steps", 3, cwd=root)
    assert (len(series(tmp_path / "run")), len(series(tmp_path / "run", "val/map"))) == (3, 3)


def test_each_folder_imports_only_what_the_map_of_the_code_says():
    allowed = {
        "heads": {"heads"},
        "data": {"data", "utils"},
        "models": {"models", "heads", "utils"},
        "utils": {"utils", "data", "models", "heads"},
        "train": {"utils", "data", "models", "heads"},
    }
    for module in FILES:
        imported = {other.split(".")[0] for other in imports_of(module)}
        assert imported <= allowed.get(module.split(".")[0], imported), module


def test_no_files_import_each_other():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in FILES}).static_order()
    assert set(order) == FILES.keys()


def test_no_test_module_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert [node.module for node in imports if node.module.startswith(("test_", "conftest"))] == [], path
