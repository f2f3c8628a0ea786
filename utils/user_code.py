"""--code FILE: imports a user's file, so that the backbones and losses which it registers are known."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from utils.errors import UserError

Code = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


def add_code_flag(parser: argparse._ActionsContainer) -> None:
    help = "a Python file to import first, for its backbones and losses; may be repeated"
    parser.add_argument("--code", action="append", metavar="FILE", help=help)


def import_code(code: Code) -> None:
    """Only the user names a file. A run may come from anyone, so what it records is never imported."""
    for file in [code] if isinstance(code, str | os.PathLike) else code or []:
        path = Path(file).resolve()
        if not (path.is_file() and path.suffix == ".py"):
            raise UserError(f"--code {file} is not a Python file: name the FILE.py that registers your backbone")
        namesakes = (Path(each).resolve() for each in imported_files() if each.endswith(path.name))
        if path not in namesakes:  # a second import would register its names again
            _import(path)


def imported_files() -> list[str]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def _import(path: Path) -> None:
    sys.path.append(str(path.parent))  # for the files beside it, as when it runs as a script
    taken = "." in path.stem or path.stem in sys.modules
    name = f"code_{len(sys.modules)}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
