"""The guard of every script's outputs. Before any work, it refuses one that would destroy an input or a run's file."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from data import Images
from data.formats.description import describe
from data.formats.file_names import is_a_run, look_into
from data.images import is_image_name
from models.pretrained import file_of
from utils.errors import UserError

RUN_FILES = (
    "run.json", "metrics.jsonl", "classes.jsonl", "columns.json", "held_out.jsonl", "images.npy", "changes-*.diff",
    "code-????????-*", "checkpoints", "trace.json", "events.out.tfevents.*", "projector_config.pbtxt",
    "[0-9][0-9][0-9][0-9][0-9]",
)  # fmt: skip
_SET_FILES = ("*.rec", "*.idx", "*.bin", "*.csv", "*.tsv", "*.txt", "*.lst", "*.toml", "*.shardhead.json", "*.jsonl",
              "*.int32", "*.int64", "property")  # fmt: skip
_NEVER_RESULTS = ("*.rec", "*.idx", "*.bin", "*.csv", "*.toml", "*.py", "*.pt", "*.pth", "*.safetensors", "*.onnx")
Inputs = Iterable[str | Path | None]  # files and folders that the script reads, as its flags name them


def require_output_file(flag: str, path: Path, inputs: Inputs, images: Iterable[Images] = ()) -> None:
    """An earlier file of that name is replaced, unless the script reads it or it belongs to a run."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"{flag} {path} can't be written: name a file in a folder that exists and is writable")
    sources = _sources(inputs)
    _require_harmless(flag, path, sources, "file")
    for folder in sources:
        if folder in path.resolve().parents and not is_a_run(look_into(folder, most=1000)[1]):
            joins_a_class = is_image_name(path.name) and path.resolve().parent != folder
            if joins_a_class or (path.exists() and _is_one_of(path.name.lower(), _SET_FILES)):
                raise UserError(f"{flag} {path} would change the set {folder}: name a file outside it")
    if path.exists() and is_image_name(path.name):
        for name in (each.name(index) for each in images for index in range(len(each))):
            if os.path.basename(name) in (path.name, path.resolve().name) and _is_same(Path(name), path):
                raise UserError(f"{flag} {path} is one of the images that are being read: name another file")


def require_no_other_kind(flag: str, path: Path, suffix: str) -> None:
    """For a flag that takes any name, where a slip could replace an image, a set or a model."""
    if path.exists() and (is_image_name(path.name) or _is_one_of(path.name.lower(), _NEVER_RESULTS)):
        raise UserError(f"{flag} {path} would replace a file of another kind: end the name in {suffix}")


def require_output_folder(
    flag: str, folder: Path, inputs: Inputs, writes: Sequence[str], is_ours: bool, spares: Sequence[str] = ()
) -> None:
    """The script `writes` names of those patterns. Only a folder that `is_ours` by its record may have any already."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{flag} {folder} is a file: name a new or an empty folder")
    sources = _sources(inputs)
    _require_harmless(flag, folder, sources, "folder")
    for source in sources:
        if not is_ours and source in folder.resolve().parents and any(map(is_image_name, map(str, folder.rglob("*")))):
            raise UserError(f"{flag} {folder} holds images of the set {source}: name a new or an empty folder")
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # making it will say what is wrong
        for name in sorted(name for name in os.listdir(folder) if _is_one_of(name, writes) and name not in spares):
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


def _require_harmless(flag: str, path: Path, sources: list[Path], kind: str) -> None:
    for source in sources:
        if _is_same(path, source):
            raise UserError(f"{flag} {path} is also an input: name another {kind}")
    for place in (path.resolve(), Path(os.path.abspath(path))):  # the link `best` may lead out of its run
        for parent in place.parents:
            is_its_file = _is_one_of(place.relative_to(parent).parts[0], RUN_FILES)
            if is_its_file and "format_version" in record_in(parent / "run.json"):
                raise UserError(f"{flag} {path} belongs to the run {parent}: name another {kind}")
            if {"format_version", "files"} <= record_in(parent / "manifest.json").keys():
                raise UserError(f"{flag} {path} lies inside the checkpoint {parent}: name a {kind} outside it")


def _sources(inputs: Inputs) -> list[Path]:
    """With the file of a FILE:PART, and the set behind a description. A link counts in both of its places."""
    paths = []
    for given in (str(each) for each in inputs if each):
        paths.append(file_of(given))
        with suppress(UserError):  # opening it will say what is wrong
            paths.append(describe(paths[-1]).path)
    return [place for path in paths for place in (path.resolve(), path.parent.resolve() / path.name)]


def _is_same(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other))


def _is_one_of(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
