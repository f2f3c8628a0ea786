"""Where the images of a table lie: in its own folder, or in the one folder near it that holds them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from utils.errors import UserError

from ...images import EXTENSIONS, is_image_name
from ..description import Description
from ..file_names import look_into

_IMAGE_FOLDER = re.compile(r"(ima?ge?s?)([_-].*)?|.*[_-]ima?ge?s?|data|train|test|val|photos|faces", re.IGNORECASE)


class Completer:
    """Adds its file's extension to a name, or gives None if there is no such file."""

    def __init__(self, root: Path) -> None:
        self._root, self._extensions = str(root), [*EXTENSIONS, *map(str.upper, EXTENSIONS)]

    def __call__(self, name: str) -> str | None:
        for extension in [""] if is_image_name(name) else self._extensions:
            if os.path.isfile(os.path.join(self._root, name + extension)):
                if extension not in ("", self._extensions[0]):
                    self._extensions.sort(key=lambda other: other != extension)
                return name + extension
        return None


def folders_holding(names: Sequence[str], description: Description) -> list[Path]:
    """The nearest folders that hold most of those images, or else the table's own if it holds any."""
    names = [name.replace("\\", "/") for name in dict.fromkeys(names) if name]
    own = description.folder / description.images if description.images else description.path.parent
    own = description.folder if description.template else own
    probes = names[:: max(1, len(names) // 10)]
    for folders in [[own]] if description.images else _folders_near(own):
        held = {folder: _count_held(folder, probes) for folder in folders}
        if found := [folder for folder in folders if held[folder] == max(1, *held.values())]:
            part = re.escape(re.split(r"[_-]", description.path.stem)[0])  # val.csv goes with val/ or val_images/
            return [folder for folder in found if re.fullmatch(rf"{part}([_-]ima?ge?s)?", folder.name)] or found
    return [own] if any(map(Completer(own), names[:100] + probes)) else []


def image_folder(names: Sequence[str], description: Description, notes: list[str]) -> Path:
    found, path = folders_holding(names, description), description.path
    if not found and (other := folders_holding([os.path.splitext(name)[0] for name in names], description)):
        cause = f"it lists {names[0]}, but the images in {other[0]} have another extension"
        raise UserError(f"{path}: {cause}; replace it in the list, or delete it there")
    if not found and description.images:
        missing = description.folder / ("" if description.template else description.images) / names[0]
        way_out = f"correct images in {description.file}" if description.file else "restore it"
        raise UserError(f"{path} lists {missing}, which is missing: {way_out}")
    if not found:
        hint = 'the folder that the listed paths count from, or a template such as "train/{c1}.jpg"'
        cause = f"it lists {names[0]}, which is missing from its folder and from those near it"
        raise description.incomplete(cause, {"images": (os.path.abspath(path.parent / "FOLDER"), hint)})
    if len(found) > 1:
        line = os.path.abspath(found[0]), f"or {', '.join(map(os.path.abspath, found[1:4]))}"
        raise description.incomplete(f"{len(found)} folders near it hold images of the listed names", {"images": line})
    if found[0] != path.parent and not description.images:
        notes.append(f"{path}: its images are read from {found[0]}")
    return found[0]


def _count_held(folder: Path, names: Sequence[str]) -> int:
    """How many of the named images a folder holds, or 0 unless that is more than half."""
    complete, missing = Completer(folder), 0
    for name in names:
        missing += complete(name) is None
        if 2 * missing >= len(names):
            return 0
    return len(names) - missing


def _folders_near(own: Path) -> Iterator[list[Path]]:
    """Groups of folders, nearest first. Outside `own`, only names like images/ count, to avoid other sets."""
    yield [own]
    inner = _subfolders(own)
    yield inner
    yield [folder for each in inner for folder in _subfolders(each)]
    for level, ancestor in enumerate(Path(os.path.abspath(own)).parents[:2]):
        telling = [folder for folder in _subfolders(ancestor) if _IMAGE_FOLDER.fullmatch(folder.name)]
        yield [ancestor] if level == 0 else []
        yield telling
        yield [folder for each in telling for folder in _subfolders(each)]


def _subfolders(folder: Path) -> list[Path]:
    """A folder's subfolders. More than 30 are taken for identities, and only those named like images/ stay."""
    names = [name for name in look_into(folder, most=5000)[0] if not name.startswith("__")]
    return [folder / name for name in names if len(names) <= 30 or _IMAGE_FOLDER.fullmatch(name)]
