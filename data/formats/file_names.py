"""The names in a folder, and what they say: an identity, a camera, or a part of a set."""

import os
import re
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from utils.errors import UserError
from utils.messages import listed

from ..reading import READING

MARKET = re.compile(r"(-1|\d{1,18})_c(\d{1,9})", re.IGNORECASE)  # 0002_c1s1_000451_03.jpg; VeRi and Duke too
_MSMT17 = re.compile(r"(\d{1,18})_\d{3}_(\d\d)_\d{4}[a-z]", re.IGNORECASE)  # 0000_000_01_0303morning_0015_0.jpg

TRAINING = ("train", "training", "trainval", "database")
VALIDATION = ("val", "valid", "validation", "dev")
TEST = ("test", "testing", "eval", "evaluation")
QUERY, GALLERY = ("query", "probe"), ("gallery", "database")
PARTS = frozenset(TRAINING + VALIDATION + TEST + QUERY + GALLERY)
_PART = re.compile(rf"(bounding_box_|images?_)?({'|'.join(PARTS)})([_ -]?(images?|imgs?|set|data)|20\d\d)?")
_BINS = {"#recycle", "#snapshot", "@recycle", "@recently-snapshot", "$recycle.bin", "recycler", "recycle bin",
         "network trash folder", "system volume information", "lost+found"}  # fmt: skip

Named = tuple[str | None, str | None]  # identity, camera


def is_hidden(path: str) -> bool:
    """Whether any part of the path is a dot file, a recycle bin, or a folder that a system or a NAS adds."""
    if "/" in path:
        return any(is_hidden(part) for part in path.split("/") if part not in (".", ".."))
    return path.startswith((".", "__MACOSX", "@eaDir")) or (path.lower() in _BINS and not READING.get().lenient)


def list_folder(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, unsorted, so that a folder of millions shows its first ones at once."""
    try:
        with os.scandir(folder) as entries:
            yield from entries
    except OSError as error:
        raise UserError(f"{folder} can't be listed ({error.strerror}): mend it, or move it away") from None


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Whether an entry is a folder or a link to one. `entry.is_dir` would raise for a circular link."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def is_a_run(names: Container[str]) -> bool:
    """Whether a folder with those entries is a run's, whose pictures for TensorBoard are nobody's images."""
    return "run.json" in names and "classes.jsonl" in names


def look_into(folder: Path, most: int | None = None) -> tuple[list[str], list[str]]:
    """The visible subfolders and files among the first `most` entries, sorted. An unreadable folder has none."""
    folders, files = list[str](), list[str]()
    with suppress(UserError):
        for entry in islice(list_folder(folder), most):
            if not is_hidden(entry.name):
                (folders if is_folder(entry) else files).append(entry.name)
    return sorted(folders), sorted(files)


def parse_name(path: str, pattern: str | None = None) -> Named:
    """The identity and camera in a file's name, by `pattern`, or else as Market-1501 or MSMT17 spell them."""
    name = path.rpartition("/")[2]
    if pattern:
        groups = match.groupdict() if (match := re.search(pattern, name)) else {}
        return groups.get("identity"), groups.get("camera")
    match = MARKET.match(name) or _MSMT17.match(name)
    return (str(int(match[1])), str(int(match[2]))) if match else (None, None)


def disagreement(folders: Sequence[str], identities: Sequence[str | None]) -> str:
    """A phrase saying that folders and file names group the images differently, or "" if they agree."""
    both = {pair for pair in zip(folders, identities, strict=True) if pair[1] is not None}
    by_folder, by_name = (len(set(side)) for side in zip(*both, strict=True)) if both else (0, 0)
    if len(both) == by_folder == by_name:
        return ""
    return f"its {by_folder:,} folders and the {by_name:,} identities in its file names disagree"


def names_a_part(folder: str) -> bool:
    return _PART.fullmatch(folder.lower()) is not None


def recurring_folders(folders: Collection[str]) -> str:
    """A phrase saying that most inner folders recur under each outer one, as in day/ada and night/ada; or ""."""
    nested, inner = [folder.rpartition("/") for folder in folders if "/" in folder], dict[str, set[str]]()
    if 2 * len(nested) <= len(folders):
        return ""
    for outer, _, name in nested:
        inner.setdefault(outer, set()).add(name)
    everywhere = set.intersection(*inner.values())
    if len(inner) < 2 or len(everywhere) < 2 or 2 * len(everywhere) <= len({name for _, _, name in nested}):
        return ""
    return f"the same {len(everywhere):,} folders, {listed(sorted(everywhere), 4)}, recur under each outer one"


def pattern_for(name: str) -> tuple[str, str]:
    """A name_pattern that fits this file's name, and a hint, for a refusal to offer."""
    stem = name.rpartition("/")[2].rpartition(".")[0]
    identity = "[^_]+(?=_)" if "_" in stem[1:] else f".{{{(len(stem) + 1) // 2}}}"
    taken = re.search(identity, stem)
    hint = f"the identity in a file's name: of {name!r}, this takes {taken and taken[0]!r}"
    return f"^(?P<identity>{identity})", hint
