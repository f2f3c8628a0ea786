"""A .toml that says how to read a set whose own files leave that open. docs/data.md has the format."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from utils.errors import UserError

_TYPES: dict[str, tuple[type, ...]] = {
    "path": (str,),
    "images": (str,),
    "label": (str, int),
    "camera": (str, int),
    "where": (dict,),
    "skip_labels": (list, str, int),
    "name_pattern": (str,),
}


@dataclass
class Description:
    """A set that is named directly has only its `path`."""

    path: Path
    images: str | None = None  # a folder, or a template over the columns
    label: str | int | None = None  # a column's title, or its number from 1
    camera: str | int | None = None
    where: dict[str, list[str]] = field(default_factory=dict)
    skip_labels: list[str] = field(default_factory=list)
    name_pattern: str | None = None
    file: Path | None = None  # the .toml

    @property
    def template(self) -> str | None:
        return self.images if self.images and "{" in self.images else None

    @property
    def folder(self) -> Path:
        """From which its paths count."""
        return (self.file or self.path).parent

    def allow_only(self, kind: str, *keys: str) -> None:
        for key in _TYPES.keys() - {"path", *keys}:
            if getattr(self, key):
                raise UserError(f"{self.file}: {key} means nothing for {self.path}, which is {kind}: remove that line")

    def incomplete(self, cause: str, lines: Mapping[str, tuple[object, str]]) -> UserError:
        """An error that ends in a description to paste. `lines` gives the keys to add, each with a value and a hint."""
        known = {key: (value, "") for key in _TYPES if (value := getattr(self, key))}
        known["path"] = os.path.abspath(self.path), ""
        if self.images:
            known["images"] = os.path.abspath(self.folder / self.images), ""
        name = self.file or f"{self.path.stem}.toml"
        error = UserError(f"{self.path}: {cause}; check the lines below, save them as {name}, and pass that file")
        for key, (value, hint) in {**known, **lines}.items():
            line = f"{key} = {_toml(value)}"
            error.add_note(f"{line}  # {hint}" if hint else line)
        return error


def describe(path: Path) -> Description:
    """Of a .toml, or of the set itself."""
    _require(path, "check the path")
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
    _require(lines["path"], f"correct it in {path}, where paths count from that file's folder")
    if "images" in lines:
        lines["images"] = os.path.expanduser(lines["images"].replace("\\", "/"))
    if "name_pattern" in lines:
        _require_groups(lines["name_pattern"], path)
    lines["where"] = {column: _texts(values) for column, values in lines.get("where", {}).items()}
    lines["skip_labels"] = _texts(lines.get("skip_labels", []))
    return Description(**lines, file=path)


def _require(path: Path, way_out: str) -> None:
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be opened ({getattr(error, 'strerror', error)}): {way_out}") from None


def _require_groups(pattern: str, path: Path) -> None:
    try:
        groups = set(re.compile(pattern).groupindex)
    except re.error as error:
        raise UserError(f"{path}: name_pattern is not a regular expression ({error}): correct it") from None
    if not groups or groups - {"identity", "camera"}:
        raise UserError(f"{path}: name_pattern needs a group (?P<identity>...) or (?P<camera>...), and no other")


def _texts(values: Any) -> list[str]:
    return [str(value) for value in (values if isinstance(values, list) else [values])]


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(key)} = {_toml(each)}' for key, each in value.items())} }}"
    return json.dumps(value, ensure_ascii=False, default=str)
