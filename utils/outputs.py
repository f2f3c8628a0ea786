"""Before any work, an output folder is refused if writing there would destroy an input or a run's file."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from data.formats.description import describe
from data.images import is_image_name
from models.pretrained import file_of
from utils.errors import UserError

RUN_FILES = (
    "run.json", "metrics.jsonl", "classes.jsonl", "columns.json", "held_out.jsonl", "images.npy", "changes-*.diff",
    "code-????????-*", "checkpoints", "trace.json", "events.out.tfevents.*", "projector_config.pbtxt",
    "[0-9][0-9][0-9][0-9][0-9]",
)  # fmt: skip
Inputs = Iterable[str | Path | None]  # files and folders that the script reads, as its flags name them


def require_output_folder(
    flag: str, folder: Path, inputs: Inputs, writes: Sequence[str], is_ours: bool, spares: Sequence[str] = ()
) -> None:
    """`writes` are the patterns of the names that the script writes. Only a folder that `is_ours` may have any."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{flag} {folder} is a file: name a new or an empty folder")
    sources = sources_of(inputs)
    require_harmless(f"{flag} {folder}", folder, sources, "folder")
    for source in sources:
        if not is_ours and source in folder.resolve().parents and any(map(is_image_name, map(str, folder.rglob("*")))):
            raise UserError(f"{flag} {folder} holds images of the set {source}: name a new or an empty folder")
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # making it will say what is wrong
        for name in sorted(name for name in os.listdir(folder) if is_one_of(name, writes) and name not in spares):
            if not is_ours:
                raise UserError(f"{flag} {folder} already holds {name}: name a new or an empty folder")
            for source in sources:
                if source.is_relative_to(folder.resolve() / name):
                    raise UserError(f"{flag} {folder} holds {source}, which is being read: name another folder")


def record_in(path: Path) -> dict[str, Any]:
    """What a JSON file such as run.json holds. It is empty if the file is absent, or is no such record."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def require_harmless(what: str, path: Path, sources: list[Path], kind: str) -> None:
    for source in sources:
        if is_same(path, source):
            raise UserError(f"{what} is also an input: name another {kind}")
    for place in (path.resolve(), Path(os.path.abspath(path))):  # the link `best` may lead out of its run
        for parent in place.parents:
            is_its_file = is_one_of(place.relative_to(parent).parts[0], RUN_FILES)
            if is_its_file and "format_version" in record_in(parent / "run.json"):
                raise UserError(f"{what} belongs to the run {parent}: name another {kind}")
            if {"format_version", "files"} <= record_in(parent / "manifest.json").keys():
                raise UserError(f"{what} lies inside the checkpoint {parent}: name a {kind} outside it")


def sources_of(inputs: Inputs) -> list[Path]:
    """The inputs' real paths, with the set behind each description. A link counts in both of its places."""
    paths = []
    for given in (str(each) for each in inputs if each):
        paths.append(file_of(given))
        with suppress(UserError):  # opening it will say what is wrong
            paths.append(describe(paths[-1]).path)
    return [place for path in paths for place in (path.resolve(), path.parent.resolve() / path.name)]


def is_same(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other))


def is_one_of(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
