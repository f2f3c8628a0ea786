"""A .toml that says how to read a set whose own files leave that open. docs/data.md has the format."""

import difflib
import json
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

from utils.errors import UserError

from ..columns import VIEWS

FOLDER = "folder"  # as a label, unless a column has that title: each image's own folder
OWN_TABLE = "write a CSV as docs/own-table.md shows"
Lines = dict[str, tuple[object, str]]  # a description's keys to offer, each with a value and a hint
Rows = dict[str, list[str]]  # the values to keep in some columns

_BOXES = (("x1", "y1", "x2", "y2"), ("x", "y", "w", "h"), ("xywh",), ("xyxy",), ())
_TYPES: dict[str, tuple[type, ...]] = {
    "path": (str,),
    "images": (str,),
    "encoding": (str,),
    "label": (str, int),
    "camera": (str, int),
    "sighting": (str, int),
    "where": (dict,),
    "skip_labels": (list, str, int),
    "name_pattern": (str,),
    "box": (dict,),
    "query": (dict, str),
    "gallery": (dict, str),
    "columns": (list, str, int),
}


@dataclass
class Description:
    """How to read a set: the keys of a .toml, or only `path` if the set was named directly."""

    path: Path
    images: str | None = None  # a folder, or a template over the columns
    encoding: str | None = None  # of a table
    label: str | int | None = None  # a column's title, or its number from 1
    camera: str | int | None = None
    sighting: str | int | None = None
    where: Rows = field(default_factory=dict)
    skip_labels: list[str] = field(default_factory=list)
    name_pattern: str | None = None
    box: dict[str, str | int] | None = None  # a column for each side, in the order of _BOXES; empty for whole photos
    query: Rows | str | None = None  # or a folder inside `path`
    gallery: Rows | str | None = None
    columns: list[str] = field(default_factory=list)
    file: Path | None = None  # the .toml

    @property
    def template(self) -> str | None:
        return self.images if self.images and "{" in self.images else None

    @property
    def folder(self) -> Path:
        """The folder from which the description's paths count."""
        return (self.file or self.path).parent

    @property
    def names_identity(self) -> bool:
        return "(?P<identity>" in (self.name_pattern or "")

    def template_fields(self) -> list[str]:
        return re.findall(r"\{([^{}\[:!.]+)", self.template or "")

    def named_columns(self) -> list[str | int]:
        rows = [key for each in (self.where, self.query, self.gallery) if isinstance(each, dict) for key in each]
        keys = [self.label, self.camera, self.sighting, *rows, *(self.box or {}).values(), *self.columns]
        return [key for key in keys + self.template_fields() if key and key != FOLDER]

    def allow_only(self, kind: str, *keys: str) -> None:
        for key in _TYPES.keys() - {"path", "encoding", *keys}:
            if getattr(self, key):
                raise UserError(f"{self.file}: {key} means nothing for {self.path}, which is {kind}: remove that line")

    def incomplete(self, cause: str, lines: Lines) -> UserError:
        """An error that ends in a .toml to paste: this description, with `lines` added."""
        known: Lines = {key: (value, "") for key in _TYPES if (value := getattr(self, key)) != getattr(_BARE, key)}
        known["path"] = os.path.abspath(self.path), ""
        if self.images:
            known["images"] = os.path.abspath(self.folder / self.images), ""
        name = self.file or f"{self.path.stem}.toml"
        error = UserError(f"{self.path}: {cause}; check the lines below, save them as {name}, and pass that file")
        for key, (value, hint) in ({"path": known["path"]} | known | lines).items():
            line = f"{key} = {_toml(value)}"
            error.add_note(f"{line}  # {hint}" if hint else line)
        return error


_BARE = Description(Path())


def describe(path: Path) -> Description:
    """Reads and checks a .toml. Any other path gives a description that has only that path."""
    _require_exists(path, "check the path")
    if path.suffix.lower() != ".toml" or path.is_dir():
        return Description(path)
    try:
        lines = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f'{path} is not TOML in UTF-8 ({error}): write lines such as path = "train.csv"') from None
    for key, value in lines.items():
        if key not in _TYPES:
            close = difflib.get_close_matches(key.lower(), _TYPES, 1) or _TYPES
            raise UserError(f"{path}: a description has no key {key!r}; use {' or '.join(close)}")
        if type(value) not in _TYPES[key] or value in ("", 0):
            raise UserError(
                f"{path}: {key} can't be {_toml(value)}; docs/data.md shows each key, and columns count from 1"
            )
    if "path" not in lines:
        raise UserError(f'{path} names no set: add a line such as path = "train.csv"')
    lines["path"] = path.parent / os.path.expanduser(lines["path"].replace("\\", "/"))
    _require_exists(lines["path"], f"correct it in {path}, where paths count from that file's folder")
    if "images" in lines:
        lines["images"] = os.path.expanduser(lines["images"].replace("\\", "/"))
    if "name_pattern" in lines:
        _require_groups(lines["name_pattern"], path)
    if "box" in lines:
        lines["box"] = _box(lines["box"], path)
    for key in ("where", "query", "gallery"):
        if isinstance(lines.get(key), dict):
            lines[key] = {column: _texts(values) for column, values in lines[key].items()}
    for key in ("skip_labels", "columns"):
        lines[key] = _texts(lines.get(key, []))
    description = Description(**lines, file=path)
    _require_consistent_keys(description)
    return description


def _box(box: dict[str, Any], path: Path) -> dict[str, str | int]:
    for sides in _BOXES:
        if set(sides) == set(box) and all(type(key) in (str, int) for key in box.values()):
            return {side: box[side] for side in sides}
    raise UserError(f"{path}: box needs a column for each of x1, y1, x2 and y2; or of x, y, w and h; or xywh; or xyxy")


def _require_consistent_keys(description: Description) -> None:
    file, path, label = description.file, description.path, description.label
    if label and path.is_dir() and description.names_identity:
        raise UserError(f"{file}: both label and name_pattern give the identity: remove one of them")
    if label and path.is_dir() and label != FOLDER and not (isinstance(label, int) and label > 0):
        raise UserError(f'{file}: a folder has no column {label!r}; write label = "{FOLDER}", or a number of levels')
    kind, example = (str, 'query = "query"') if path.is_dir() else (dict, 'query = { split = "test" }')
    if {type(description.query), type(description.gallery)} not in ({kind}, {NoneType}):
        raise UserError(f"{file}: query and gallery go together, and for {path} each is written as {example}")
    for title in VIEWS.keys() & description.columns:
        raise UserError(f'{file}: the set\'s {title} are a column already; take "{title}" out of columns')
    if description.template and not description.template_fields():
        raise UserError(f'{file}: images is a template, but it names no column; write one such as "train/{{c1}}.jpg"')


def _require_exists(path: Path, way_out: str) -> None:
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be opened ({getattr(error, 'strerror', error)}): {way_out}") from None


def _require_groups(pattern: str, path: Path) -> None:
    try:
        groups = set(re.compile(pattern).groupindex)
    except re.error as error:
        raise UserError(f"{path}: name_pattern is not a regular expression ({error}): correct it") from None
    if not groups or groups - {"identity", *VIEWS.values()}:
        wanted = "(?P<identity>...), (?P<camera>...) or (?P<sighting>...)"
        raise UserError(f"{path}: name_pattern needs a group {wanted}, and no other")


def _texts(values: Any) -> list[str]:
    return [str(value) for value in (values if isinstance(values, list) else [values])]


def _toml(value: object) -> str:
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    keys = (key if re.fullmatch(r"\w+", key, re.ASCII) else _toml(key) for key in map(str, value))
    return f"{{ {', '.join(f'{key} = {_toml(each)}' for key, each in zip(keys, value.values(), strict=True))} }}"
