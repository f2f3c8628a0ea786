"""Image folders: one folder a class."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.messages import note, progress

from ..images import ImageFiles, image_names, is_image_name
from ..sets import Labelled, Names, camera_column, number_classes
from .description import FOLDER, Description
from .file_names import (
    disagreement,
    is_a_run,
    is_folder,
    is_hidden,
    list_folder,
    look_into,
    parse_name,
    pattern_for,
    recurring_folders,
)
from .index_cache import Index, cached_index

WHICH_FOLDERS = FOLDER, "if those are the identities; write 1 if the outer folders are, or 2 if no two are the same"


class FolderWalk:
    """Iterates over the images under `root`, as sorted relative paths. It follows links."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.watched: dict[str, None] = {}  # the paths whose change would change the result
        self.passed_over, self.example = 0, ""

    def __iter__(self) -> Iterator[str]:
        images = self._walk(os.path.abspath(self.root), "", frozenset())
        return iter(progress(images, desc=f"scanning {self.root}", unit=" images"))

    def pass_over(self, path: str) -> None:
        self.passed_over, self.example = self.passed_over + 1, self.example or path

    def notes(self) -> list[str]:
        message = f"{self.root}: passed over {self.passed_over:,} hidden, stray, junk or non-image entries, such as "
        return [message + self.example] if self.passed_over else []

    def _walk(self, folder: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
        entries, status = sorted(list_folder(folder), key=lambda entry: entry.name), os.stat(folder)
        identity = status.st_dev, status.st_ino
        leads_back_up = identity in ancestors
        if leads_back_up or (prefix and is_a_run([entry.name for entry in entries])):
            self.pass_over(prefix)
            return
        self.watched[folder] = None
        images = image_names([entry.name for entry in entries])
        for entry in entries:
            leads_nowhere = entry.is_symlink() and not os.path.exists(entry.path)
            if entry.is_symlink():  # its target can come and go without a change to this folder
                target = entry.path if leads_nowhere else os.path.dirname(os.path.realpath(entry.path))
                self.watched[target] = None
            if leads_nowhere or is_hidden(entry.name):
                self.pass_over(prefix + entry.name)
            elif is_folder(entry):
                yield from self._walk(entry.path, f"{prefix}{entry.name}/", ancestors | {identity})
            elif entry.is_file() and entry.name in images:
                yield prefix + entry.name
            else:
                self.pass_over(prefix + entry.name)


def find_images(root: Path) -> ImageFiles:
    """Every image under a folder, however it is arranged."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder: name a folder of images")
    walk = FolderWalk(root)
    paths = Names.pack(walk)
    if not len(paths):
        raise UserError(f"{root} holds no images: check the path, and for a packed set name the images themselves")
    for message in walk.notes():
        note(message)
    return ImageFiles(str(root), paths)


def read_folder(description: Description, class_depth: int) -> Labelled:
    """An image's class is the first `class_depth` folders of its path, unless the description says otherwise."""
    root, label = description.path, description.label
    settings = "folder", class_depth, label, description.name_pattern
    return cached_index(root, settings, lambda: _scan(description, class_depth)).labelled_files(str(root))


def folder_label(path: str, label: str | int) -> str:
    """The image's own folder, or that number of folders from the top."""
    folders = path.split("/")[:-1]
    return "/".join(folders[:label] if isinstance(label, int) else folders[-1:])


def _scan(description: Description, class_depth: int) -> Index:
    root, label, pattern = description.path, description.label, description.name_pattern
    walk, all_deeper, own_folders = FolderWalk(root), not label, set[str]()
    classes, identities, cameras = list[str](), list[str | None](), list[str | None]()
    shared: dict[str | None, Any] = {}  # one string for each name
    by_name = description.names_identity or (not label and _is_flat_and_named(root))

    def in_classes() -> Iterator[str]:
        nonlocal all_deeper
        for path in walk:
            folders, (identity, camera) = path.split("/")[:-1], parse_name(path, pattern)
            if by_name and identity is None:
                way_out = "rename it, or pass a .toml with path and a name_pattern that fits"
                raise UserError(f"{root / path}: its name gives no identity, as the others' do; {way_out}")
            if identity == "-1" if by_name else not folders:
                walk.pass_over(path)
                continue
            name = identity if by_name else folder_label(path, label or class_depth)
            if not (label or by_name):
                own_folders.add("/".join(folders))
            for names, value in ((classes, name), (identities, identity), (cameras, camera)):
                names.append(shared.setdefault(value, value))
            all_deeper &= len(folders) > class_depth and not by_name
            yield path

    paths = Names.pack(in_classes())
    if not classes:
        if not is_image_name(walk.example):
            raise UserError(f"{root} holds no folders of images: put each identity's images in a folder of its own")
        cause = "it holds no folders of images, so only their names can give the labels"
        raise description.incomplete(cause, {"name_pattern": pattern_for(walk.example)})
    if cause := recurring_folders(own_folders):
        raise description.incomplete(cause, {"label": WHICH_FOLDERS})
    labels, class_names = number_classes(classes)
    notes = walk.notes()
    if all_deeper:
        notes.append(
            f"{root}: all images lie deeper than its {len(class_names):,} class folders; "
            f"if the inner folders are the classes, pass --class_depth {class_depth + 1}"
        )
    if not label and (cause := disagreement(classes, identities)):
        way_out = "to believe the names, pass a .toml with path and name_pattern = '(?P<identity>^-?\\d+)'"
        notes.append(f"{root}: {cause}, and the folders are believed; {way_out}")
    source = "the file names" if by_name else "the folder names"
    watched, told = Names.pack(walk.watched), Names.pack(notes)
    index = Index(paths.starts, paths.text, labels, class_names, watched, told, camera_column(cameras), source=source)
    return replace(index, numbers_itself=by_name and not pattern)  # as a part of Market-1501 does


def _is_flat_and_named(root: Path) -> bool:
    """Whether the folder holds no subfolders, but images whose names give identities, as in Market-1501."""
    folders, files = look_into(root)
    return set(folders) <= {"runs"} and any(parse_name(name)[0] for name in files)
