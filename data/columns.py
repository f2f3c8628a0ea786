"""What a set knows of each image beside its identity: its camera, its sighting, and a description's columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import torch

from utils.errors import UserError
from utils.messages import listed, warn

CAMERAS, SIGHTINGS = "cameras", "sightings"
VIEWS = {CAMERAS: "camera", SIGHTINGS: "sighting"}  # the columns that need no listing, and their titles in a table
Kinds = Mapping[str, list[str] | None]  # for each title, the names of a column of text, or None for one of numbers

_CAMERA = re.compile(r"(^|(?<=/))(c|cam|camera)?[_ ]?0*(\d+)([.,]0*)?$")


class Columns(dict[str, Any]):
    """By title, an array [N] in a set, and a tensor [B] in a batch.

    Numbers are float32, with NaN where one is missing. Text is indices into `names[title]`, with -1.
    """

    def __init__(
        self, values: Mapping[str, Any] | None = None, names: Mapping[str, list[str]] | None = None, source: str = ""
    ) -> None:
        super().__init__(values or {})
        self.names = dict(names or {})
        self.source = source  # the set's absolute path, if it has one

    @classmethod
    def given(cls, values: Mapping[str, Any], kinds: Kinds, images: int) -> "Columns":
        """From a program's keywords. Each has a name or a number for every image, and None where it is missing."""
        columns = cls(source="the call")
        for title in values.keys() | kinds.keys():
            if title not in kinds:
                raise UserError(f"the model takes no input {title!r}, but {', '.join(kinds) or 'only images'}: drop it")
            cells = np.asarray(values.get(title), object)
            if cells.shape != (images,):
                what = "number" if kinds[title] is None else "name"
                raise UserError(
                    f"the model takes the input {title!r}: pass {title}=[...], with a {what} for each image"
                )
            if kinds[title] is not None:
                names, columns[title] = np.unique([_as_name(cell) for cell in cells], return_inverse=True)
                columns.names[title] = names.tolist()
                continue
            try:
                columns[title] = cells.astype(np.float32)
            except ValueError as error:
                raise UserError(f"the model's input {title!r} holds numbers ({error}): pass those") from None
        return columns

    def __missing__(self, title: str) -> Any:
        raise UserError(f"{self._lack(title)}: {_way_to(title)}")

    def __or__(self, other: Mapping[str, Any]) -> "Columns":  # type: ignore[override]
        other = other if isinstance(other, Columns) else Columns(other)
        return Columns({**self, **other}, self.names | other.names, self.source or other.source)

    def name_at(self, title: str, index: int) -> str | None:
        """An image's text in that column, if it has any."""
        return self.names[title][self[title][index]] if title in self and self[title][index] >= 0 else None

    def map(self, function: Callable[[Any], Any]) -> "Columns":
        return Columns({title: function(values) for title, values in self.items()}, self.names, self.source)

    def rows(self, indices: np.ndarray | list[int] | slice) -> "Columns":
        return self.map(lambda values: values[indices])

    def tensors(self) -> "Columns":
        tensors = self.map(torch.as_tensor)
        return tensors.map(lambda values: values.float() if values.is_floating_point() else values.long())

    def kinds(self, earlier: Kinds | None = None) -> dict[str, list[str] | None]:
        """With the names that some image has. Those of `earlier` keep their indices, and new ones come after them."""
        kinds: dict[str, list[str] | None] = dict.fromkeys(self)
        for title, names in self.names.items():
            known = (earlier or {}).get(title) or []
            is_used = np.bincount(self[title] + 1, minlength=len(names) + 1)[1:] > 0
            is_new = is_used & (self._indices(title, names, known) < 0)
            kinds[title] = known + [names[index] for index in np.flatnonzero(is_new)]
        return kinds

    def like(self, kinds: Kinds) -> "Columns":
        """With the indices that the names have in `kinds`, and -1 for others. Columns that `kinds` lacks stay."""
        columns = Columns(self, self.names, self.source)
        for title in self.keys() & kinds.keys():
            known = kinds[title]
            if known is not None:
                indices, names = self._as_text(title)
                columns[title] = np.append(self._indices(title, names, known), np.int32(-1))[indices]
                columns.names[title] = known
            elif title in self.names:
                cause = f"the column {title!r} holds text, but the model was trained with numbers in it"
                raise UserError(f"{self.source or 'the set'}: {cause}; mend its cells")
        return columns

    def require(self, inputs: Kinds) -> None:
        for title in inputs:
            if title not in self:
                raise UserError(f"{self._lack(title)}, which the backbone takes as an input: {_way_to(title)}")

    def inputs(self, kinds: Kinds) -> "Columns":
        """Just the columns that a backbone takes, with the indices that it was trained with."""
        self.require(kinds)
        columns = self.like(kinds)
        return Columns({title: columns[title] for title in kinds}, columns.names, self.source)

    def check_inputs(self, kinds: Kinds) -> None:
        """Refuses a set that lacks one of them, and warns of values that are missing or unknown."""
        inputs = self.inputs(kinds)
        for title, values in inputs.items():
            known = kinds[title]
            if count := inputs._count_missing(title):
                what = "no number, so the backbone gets NaN"
                if known is not None:
                    indices, names = self._as_text(title)
                    first = indices[np.argmin(values)]
                    example = f"such as {names[first]!r}" if first >= 0 else "or none at all"
                    seen = listed(list(map(repr, known)), 3)
                    what = f"no name that training saw ({example}; it saw {seen}), so the backbone gets -1"
                warn(f"in {title!r} of {self.source or 'the set'}, {count:,} of {len(values):,} images have {what}")

    def summary(self) -> str:
        """For the plan."""
        parts = []
        for title in self:
            names, missing = self.names.get(title), self._count_missing(title)
            kind = "numbers" if names is None else listed(list(map(repr, names)), 3)
            parts.append(f"{title} ({kind}; {missing:,} missing)" if missing else f"{title} ({kind})")
        return ", ".join(parts)

    def _count_missing(self, title: str) -> int:
        return int(np.count_nonzero(self[title] < 0 if title in self.names else np.isnan(self[title])))

    def _as_text(self, title: str) -> tuple[np.ndarray, list[str]]:
        """In another table, the cells of a column of text may all happen to be numbers."""
        if title in self.names:
            return self[title], self.names[title]
        numbers, indices = np.unique(self[title], return_inverse=True)
        return indices, list(map(_as_name, numbers))

    def _indices(self, title: str, names: Sequence[str], known: Sequence[str]) -> np.ndarray:
        """Of each name among the known ones, or -1."""
        exact = {name: index for index, name in enumerate(known)}
        if title != CAMERAS:
            return np.array([exact.get(name, -1) for name in names], np.int32)
        # The cameras of joined sets are called SET/NAME, and this may be one of those sets, or lie inside one.
        joined = {name[: name.rfind("/") + 1] for name in known}
        prefix = max((each for each in joined if f"/{each}".lower() in f"{self.source}/".lower()), key=len, default="")
        plain = {plain_camera(name): index for name, index in exact.items()}
        return np.array([exact.get(name, plain.get(plain_camera(prefix + name), -1)) for name in names], np.int32)

    def _lack(self, title: str) -> str:
        others = f" (it has {', '.join(map(repr, self))})" if self else ""
        return f"{self.source or 'the set'} has no column {title!r}{others}"


def plain_camera(name: str) -> str:
    """c1, Cam_01 and 1.0 are all the camera 1."""
    return _CAMERA.sub(r"\3", name.lower())


def joined_columns(parts: Sequence[Columns], sizes: Sequence[int], prefixes: Sequence[str]) -> Columns:
    """Of several sets, end to end. Equal text has one index in all of them, but cameras and sightings stay apart."""
    joined = Columns()
    for title in dict.fromkeys(title for part in parts for title in part if title not in VIEWS):
        for part in parts:
            if title not in part:
                raise UserError(f"{part._lack(title)}, as another set does: give all sets the same columns")
            if (title in part.names) != (title in parts[0].names):
                cause = f"the column {title!r} holds numbers in only one of {parts[0].source} and {part.source}"
                raise UserError(f"{cause}: mend its cells")
        if title in parts[0].names:
            joined.names[title] = sorted({name for part in parts for name in part.names[title]})
        joined[title] = np.concatenate([part.like({title: joined.names.get(title)})[title] for part in parts])

    for title in (title for title in VIEWS if any(title in part for part in parts)):
        numbers, names = [], list[str]()
        for part, size, prefix in zip(parts, sizes, prefixes, strict=True):
            own = part.get(title, np.broadcast_to(np.int32(-1), size))
            numbers.append(np.where(own < 0, own, own + len(names)))
            names += [f"{prefix}/{name}" for name in part.names.get(title, [])[: own.max() + 1]]
        if names:
            joined[title], joined.names[title] = np.concatenate(numbers), names
    return joined


def _as_name(value: object) -> str:
    """As a table would have it, so 3.0 is the name 3."""
    if isinstance(value, float | np.floating):
        return np.format_float_positional(value, trim="-")
    return normalize("NFKC", str(value)).strip()


def _way_to(title: str) -> str:
    if title == CAMERAS:
        return "give it a column camera, file names such as 0001_c1.jpg, or a .toml with camera or name_pattern"
    if title.lower() in ("camera", "cam", "cameras"):
        return f'the cameras\' column is called "{CAMERAS}"'
    return f'pass a .toml that describes a table with that column, and has columns = ["{title}"]'
