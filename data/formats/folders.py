"""Image folders: one folder a class."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..images import ImageFiles, is_image_name
from ..messages import DataError, note, progress
from ..sets import Labelled, Names, number_classes
from .index_cache import Index, cached_index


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
        message = f"{self.root}: passed over {self.passed_over:,} hidden, stray or non-image entries, such as "
        return [message + self.example] if self.passed_over else []

    def _walk(self, folder: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
        try:
            status, entries = os.stat(folder), sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise DataError(f"{folder} can't be listed ({error.strerror}): mend it, or move it away") from None
        if (status.st_dev, status.st_ino) in ancestors:  # a link that leads back up
            self.pass_over(prefix)
            return
        self.watched[folder] = None
        for entry in entries:
            leads_nowhere = entry.is_symlink() and not os.path.exists(entry.path)
            if entry.is_symlink():  # its target can come and go without a change to this folder
                target = entry.path if leads_nowhere else os.path.dirname(os.path.realpath(entry.path))
                self.watched[target] = None
            if leads_nowhere or entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
                self.pass_over(prefix + entry.name)
            elif entry.is_dir():
                yield from self._walk(
                    entry.path, f"{prefix}{entry.name}/", ancestors | {(status.st_dev, status.st_ino)}
                )
            elif entry.is_file() and is_image_name(entry.name):
                yield prefix + entry.name
            else:
                self.pass_over(prefix + entry.name)


def find_images(root: Path) -> ImageFiles:
    """Every image under a folder, however it is arranged."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder: name a folder of images")
    walk = FolderWalk(root)
    paths = Names.pack(walk)
    if not len(paths):
        raise DataError(f"{root} holds no images: check the path")
    for message in walk.notes():
        note(message)
    return ImageFiles(str(root), paths)


def read_folder(root: Path, class_depth: int) -> Labelled:
    """An image's class is the first `class_depth` folders of its path."""
    index = cached_index(root, ("folder", class_depth), lambda: _scan(root, class_depth))
    return Labelled(ImageFiles(str(root), Names(index.text, index.places)), index.labels, index.class_names)


def _scan(root: Path, class_depth: int) -> Index:
    walk, classes, all_deeper = FolderWalk(root), list[str](), True

    def in_classes() -> Iterator[str]:
        nonlocal all_deeper
        for path in walk:
            folders = path.split("/")[:-1]
            if not folders:
                walk.pass_over(path)
                continue
            name = "/".join(folders[:class_depth])
            classes.append(classes[-1] if classes and classes[-1] == name else name)  # one string a class
            all_deeper &= len(folders) > class_depth
            yield path

    paths = Names.pack(in_classes())
    if not classes:
        raise DataError(f"{root} holds no folders of images: put each identity's images in a folder of its own")
    labels, class_names = number_classes(classes)
    notes = walk.notes()
    if all_deeper:
        notes.append(
            f"{root}: all images lie deeper than its {len(class_names):,} class folders; "
            f"if the inner folders are the classes, pass --class_depth {class_depth + 1}"
        )
    return Index(paths.starts, paths.text, labels, class_names, Names.pack(walk.watched), Names.pack(notes))
