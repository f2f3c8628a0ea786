"""Tells archives, and folders of them, from the sets that can be trained on."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from utils.errors import UserError

from ..images import is_image_name
from .file_names import is_folder, is_hidden, list_folder, parse_name
from .reid import reid_layout

WEBDATASET, ZIP, PARQUET = "WebDataset", "zip", "Parquet"
ENDINGS = {".tar": WEBDATASET, ".tar.gz": WEBDATASET, ".tgz": WEBDATASET, ".zip": ZIP, ".parquet": PARQUET}
UNFINISHED = "unfinished.partial"  # the folder inside --out in which tools/prepare.py works
_MOST_PICTURES = 10  # a folder of archives may have this many, to illustrate its README


def ending_of(name: str) -> str:
    """An archive's extension as the name spells it, or "" for any other file."""
    return next((name[-len(ending) :] for ending in ENDINGS if name.lower().endswith(ending)), "")


def kind_of(path: Path) -> str:
    return ENDINGS.get(ending_of(path.name).lower(), "")


def find_archives(path: Path) -> tuple[list[Path], list[str]]:
    """The archives at or under `path`, and the other files. Both are empty if `path` is a set of images."""
    if not path.is_dir():
        return [path] if kind_of(path) else [], []
    if os.path.isfile(path / "train.rec") or reid_layout(path):
        return [], []
    archives, others, image_folders = list[Path](), list[str](), list[str]()
    for file in _files(str(path), set()):
        folder, name = os.path.split(file)
        if is_image_name(name):
            image_folders.append(folder)
            if parse_name(name)[0] or len(image_folders) > _MOST_PICTURES or len({*image_folders} - {str(path)}) > 1:
                return [], []
        if ending_of(name):
            archives.append(Path(file))
        else:
            others.append(file)
    return sorted(archives), sorted(others)


def require_packed(path: Path) -> None:
    if os.path.isdir(path / UNFINISHED):
        raise UserError(f"{path} is not completely packed: wait for tools.prepare to end, or run it again")
    archives, _ = find_archives(path)
    if not archives:
        return
    is_checkout = (Path(__file__).parents[2] / "pyproject.toml").exists()
    program = "python -m tools.prepare" if is_checkout else "shardhead prepare"
    out = f"{Path(os.path.abspath(path)).name.removesuffix(ending_of(path.name))}_packed"
    command = f"{program} --data_path {shlex.quote(str(path))} --out {shlex.quote(out)}"
    siblings = 0 if path.is_dir() else sum(kind_of(each) == kind_of(path) for each in path.parent.glob("*")) - 1
    more = f" (add any of the {siblings:,} files like it that belong to the set)" if siblings > 0 else ""
    raise UserError(
        f"{path} holds {kind_of(archives[0])} data, which must be packed first; "
        f"run this{more}, and pass {out} instead: {command}"
    )


def _files(folder: str, visited: set[str]) -> Iterator[str]:
    """All visible files under a folder, unsorted, so that a huge set shows its first images at once."""
    if os.path.realpath(folder) in visited:
        return
    visited.add(os.path.realpath(folder))
    for entry in list_folder(folder):
        if is_hidden(entry.name):
            continue
        if is_folder(entry):
            yield from _files(entry.path, visited)
        else:
            yield entry.path
