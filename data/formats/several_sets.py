"""Refuses a folder whose subfolders are whole sets, cameras or parts such as train/, and not classes."""

import re
from contextlib import suppress
from pathlib import Path

from utils.errors import UserError
from utils.messages import listed, note

from ..images import EXTENSIONS, is_image_name
from .description import FOLDER, OWN_TABLE, Description, Lines
from .file_names import look_into, names_a_part, pattern_for
from .reid import reid_layout

_MOST_SETS = 30  # more subfolders than this are identities
_TABLES = (".csv", ".tsv", ".txt", ".lst", ".toml", ".bin", ".rec", ".xml", ".json")
_CAMERA = re.compile(r"cam(era)?[_ -]?(\d+|[a-z])", re.IGNORECASE)
_NO_TABLES = ("readme", "license", "licence", "sample_submission")


def require_one_set(description: Description, class_depth: int) -> None:
    root = description.path
    folders, files = _entries(root)
    if len(folders) > _MOST_SETS:
        return
    is_deeper = class_depth > 1 or bool(description.label)  # then the user has chosen the level
    tables = [name for name in files if name.lower().endswith(_TABLES) and not name.lower().startswith(_NO_TABLES)]
    tables.sort(key=lambda name: (not _names_images(root / name), "train" not in name.lower()))
    sets = [name for name in folders if reid_layout(root / name) or (root / name / "train.rec").exists()]
    sets += [name for name in folders if name not in sets and _has_parts_with_identities(root / name)]
    parts = sorted(filter(names_a_part, folders), key=lambda name: "train" not in name.lower())
    if sets and not is_deeper and (len(sets) > 1 or len(folders) < 4):
        raise UserError(
            f"{root} holds whole sets, not identities: {listed(sets, 8)}; name one, such as {root / sets[0]}"
        )
    if len(folders) > 1 and all(map(_CAMERA.fullmatch, folders)) and not (is_deeper or description.name_pattern):
        inner, names = _entries(root / folders[0])
        lines: Lines = {"label": (FOLDER, "each image's own folder")}
        if not inner and (name := next(filter(is_image_name, names), None)):
            lines = {"name_pattern": pattern_for(name)}
        raise description.incomplete(f"its folders are cameras, not identities: {listed(folders, 8)}", lines)
    if _are_parts(folders, least=min(2, len(folders))) or (tables and len(folders) < 2):
        nested = [name for name in parts or folders if _entries(root / name)[0]]
        found = listed([*(f"{name}/" for name in folders), *tables], 8)
        if tables and not (nested and parts):
            way_out = f"name the table of labels, such as {root / tables[0]}"
            way_out += f"; if no one table has both images and labels, {OWN_TABLE}"
        elif nested:
            way_out = f"name one part, such as --data_path {root / nested[0]}"
            way_out += f" --val_path {root / nested[1]}" if len(nested) > 1 else ""
        else:
            way_out = f'name a table of labels, or a .toml with path = "{parts[0]}" and a name_pattern'
        if is_deeper:
            note(f"{root}: the classes of all its parts are used, {found}; to keep them apart, {way_out}")
        elif folders or not any(map(is_image_name, files)):
            raise UserError(f"{root} holds the parts of a set, not identities: {found}; {way_out}")
    elif tables and len(folders) < 4 and not description.file:
        note(f"{root}: its {len(folders)} folders are the classes; if the labels are in {tables[0]}, name that file")
    elif len(parts) > 1:
        note(f"{root}: {listed(parts, 8)} are taken for identities; if they are parts of a set, name one of them")


def _names_images(table: Path) -> bool:
    with suppress(OSError), open(table, "rb") as file:
        start = file.read(4096).lower()
        return any(extension.encode() in start for extension in EXTENSIONS)
    return False


def _are_parts(folders: list[str], least: int) -> bool:
    return sum(map(names_a_part, folders)) >= max(least, len(folders) // 2 + 1)


def _has_parts_with_identities(folder: Path) -> bool:
    """Whether a folder has a train/ and a test/ with subfolders. One identity's would hold only images."""
    inner = _entries(folder)[0]
    return _are_parts(inner, least=2) and any(_entries(folder / name)[0] for name in inner)


def _entries(root: Path) -> tuple[list[str], list[str]]:
    return look_into(root, most=1000)
