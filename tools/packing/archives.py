"""Readers of the sets that can only be read from start to end: WebDataset shards, zips and Parquet files."""

import gzip
import json
import os
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data.formats.file_names import is_hidden, names_a_part, parse_name, recurring_folders
from data.formats.tables.cells import JUNK
from data.identities import loosely
from data.images import MAX_BYTES, image_names, is_image_name
from data.reading import are_the_same
from utils.errors import UserError
from utils.messages import note

_MOST_WAITING = 2**28  # bytes of images whose class has not come yet
_MOST_PADDING = 2**20  # more zeros than this are room that a download reserved, and never filled

_IS_UTF_8 = 0x800


@dataclass
class Sample:
    name: str  # for messages
    path: str  # by which a file of landmarks may know it
    encoded: bytes
    label: str
    camera: str | None = None
    checksum: int = 0  # of the original, if `encoded` is a crop or was packed before
    is_crop: bool = False  # whether it was cropped to a description's box
    sighting: str | None = None


@dataclass
class LeftOut:
    """An image that is lost to the set."""

    message: str


@dataclass
class Stray:
    """A file that is no part of the set."""

    name: str


Entry = Sample | LeftOut | Stray


def unreadable(path: Path, cause: object) -> UserError:
    """The error for a damaged archive. It ends the run, since nobody can tell how many images are lost."""
    cause = getattr(cause, "strerror", None) or " ".join(str(cause).split())
    return UserError(f"{path} is cut off or can't be read ({cause}): fetch it again, or move it away")


def read_shard(path: Path) -> Iterator[Entry]:
    """WebDataset: a tar file in which KEY.jpg is an image, and KEY.cls holds its class."""
    images: dict[str, tuple[str, bytes]] = {}  # by key, until the other half comes
    classes: dict[str, bytes] = {}
    waiting, has_samples = 0, False
    for member, content in _members(path):
        key, extension = os.path.splitext(member)
        if is_hidden(member) or not (is_image_name(member) or extension.lower() == ".cls"):
            yield Stray(f"{member} in {path}")
        elif content is None:
            yield LeftOut(f"{member} in {path} is a link, or larger than {MAX_BYTES >> 20} MiB")
        elif key in (images if is_image_name(member) else classes):
            yield LeftOut(f"{member} in {path} is the second of its kind with that key")
        elif is_image_name(member):
            images[key] = member, content
            waiting += len(content)
        else:
            classes[key] = content
        if key in images and key in classes:
            member, encoded = images.pop(key)
            waiting, has_samples = waiting - len(encoded), True
            yield _sample(path, member, encoded, classes.pop(key))
        if waiting > _MOST_WAITING:
            break
    if waiting > _MOST_WAITING or (images and not has_samples):
        raise UserError(
            f"{path} has no KEY.cls next to images such as {next(iter(images.values()))[0]}, as a WebDataset shard "
            "has: unpack it, and name its folder of identities or its table of labels"
        )
    yield from (LeftOut(f"{member} in {path} has no .cls") for member, _ in images.values())
    yield from (LeftOut(f"{key}.cls in {path} has no image") for key in classes)


def _sample(path: Path, member: str, encoded: bytes, label: bytes) -> Entry:
    name, label = f"{member} in {path}", label.strip()
    if not label.isdigit() or len(label) > 40:
        return LeftOut(f"{name} has the .cls {label[:40].decode(errors='replace')!r}, which is not a class number")
    return Sample(name, f"{path}/{member}", encoded, str(int(label)))


def _members(path: Path) -> Iterator[tuple[str, bytes | None]]:
    try:
        with open(path, "rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            with tarfile.open(fileobj=file, mode="r:") as tar:
                while member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every header
                    if not member.isdir():
                        content = tar.extractfile(member) if member.isfile() and member.size <= MAX_BYTES else None
                        yield member.name, content.read() if content else None
            # tarfile takes a missing or damaged header for the end. A true end is followed by a block of zeros.
            rest = file.read(_MOST_PADDING)
            if not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING or rest.strip(b"\0"):
                raise tarfile.ReadError("it does not end as a tar file does")
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise unreadable(path, error) from None


def read_zips(paths: Sequence[Path], class_depth: int) -> Iterator[Entry]:
    """Zips of identity folders, as one set. They give the classes and the order that the unpacked folders would."""
    first_in: dict[str, Path] = {}
    for path in paths:
        for entry in _read_zip(path, class_depth):
            if isinstance(entry, Sample) and (first := first_in.setdefault(loosely([entry.label])[0], path)) != path:
                are_the_same(f"{first} and {path} both have the folder {entry.label!r}")
            yield entry


def _read_zip(path: Path, class_depth: int) -> Iterator[Entry]:
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise unreadable(path, error) from None
    with archive:
        members = [(_name(member), member) for member in archive.infolist()]
        members.sort(key=lambda pair: pair[0].replace("/", "\0"))  # folder by folder
        images = image_names([name for name, _ in members if not is_hidden(name)])
        wrapper = _wrapper(path, set(map(os.path.dirname, images)), class_depth)
        for name, member in members:
            if name.endswith("/"):
                continue
            inner = name.removeprefix(wrapper).split("/")[:-1]
            if name not in images or not inner:
                yield Stray(f"{name} in {path}")
            elif member.file_size > MAX_BYTES:
                yield LeftOut(f"{name} in {path} is larger than {MAX_BYTES >> 20} MiB")
            else:
                try:
                    encoded = archive.read(member)
                except Exception as error:  # each method of compression has its own kinds
                    yield LeftOut(f"{name} in {path} can't be unpacked ({error})")
                else:
                    label, camera = "/".join(inner[:class_depth]), parse_name(name)[1]
                    yield Sample(f"{name} in {path}", f"{path}/{name}", encoded, label, camera)


def _name(member: zipfile.ZipInfo) -> str:
    """A member's path, also where macOS wrote UTF-8 without saying so, or Windows wrote backslashes."""
    name = member.filename if member.flag_bits & _IS_UTF_8 else os.fsdecode(member.orig_filename.encode("cp437"))
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _wrapper(path: Path, folders: set[str], class_depth: int) -> str:
    """The top folders that hold all the identities, with a final slash."""
    wrapper, inner = "", [folder.split("/") for folder in folders if folder]
    while len({parts[0] for parts in inner}) == 1 and any(len(parts) > class_depth for parts in inner):
        wrapper, inner = f"{wrapper}{inner[0][0]}/", [parts[1:] for parts in inner if parts[1:]]
    if not inner:
        raise UserError(f"{path} holds no folders of images: unpack it, and name its table of labels or a .toml")
    tops = {parts[0] for parts in inner}
    if 2 * sum(map(names_a_part, tops)) >= len(tops):
        found = ", ".join(f"{wrapper}{top}/" for top in sorted(tops)[:8])
        if class_depth == 1:
            raise UserError(f"{path} holds the parts of a set, not identities: {found}; unpack it, and name one part")
        note(f"{path}: the classes of all its parts are used, {found}; to keep them apart, unpack it and name one")
    if cause := recurring_folders(list(map("/".join, inner))):
        raise UserError(f"{path}: {cause}, so either could be the identities; unpack it, and name its folder")
    if all(len(parts) > class_depth for parts in inner):
        note(
            f"{path}: all images lie deeper than its class folders; "
            f"if the inner folders are the classes, pass --class_depth {class_depth + 1}"
        )
    return wrapper


class ParquetSet:
    """Files with a column of encoded images and one of labels, as Hugging Face's `datasets` writes them.

    Every file's columns are checked before the first image is read.
    """

    def __init__(self, paths: Sequence[Path], image_column: str, label_column: str) -> None:
        self._paths, self._image, self._label = paths, image_column, label_column
        self.rows = 0
        self.class_names: list[str] | None = None  # by label, from Hugging Face's metadata
        for path in paths:
            with _opened(path) as file:
                schema, self.rows = file.schema_arrow, self.rows + file.metadata.num_rows
                self._require_columns(path, schema)
                names = _class_names(schema, label_column)
            if path == paths[0]:
                self.class_names = names
                if unused := [name for name in schema.names if name not in (image_column, label_column)]:
                    note(f"{path}: the classes are in its column {label_column!r}; passed over {', '.join(unused)}")
            elif names != self.class_names:
                raise UserError(f"{paths[0]} and {path} name their classes differently: put each set in its own folder")

    def __iter__(self) -> Iterator[Entry]:
        splits = set()
        for path in self._paths:
            with _opened(path) as file:
                columns = [name for name in file.schema_arrow.names if name in (self._image, self._label, "split")]
                batches = file.iter_batches(64, columns=columns, use_threads=False)
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    splits.add(str(row.get("split")))
                    if len(splits) > 1:
                        found = " and ".join(sorted(splits))
                        raise UserError(f"{path}: the column 'split' mixes {found}: save the rows of one by themselves")
                    yield self._sample(f"row {number} of {path}", row[self._image], row[self._label])

    def _sample(self, name: str, image: Any, label: object) -> Entry:
        encoded, path = (image.get("bytes"), image.get("path") or "") if isinstance(image, dict) else (image, "")
        name += f" ({path})" if path else ""
        text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
        if not isinstance(encoded, bytes):
            return LeftOut(f"{name} holds no image's bytes")
        if text in JUNK or (self.class_names and not (text.isdecimal() and int(text) < len(self.class_names))):
            return LeftOut(f"{name} has the label {text!r}, which names no class")
        return Sample(name, path, encoded, text)

    def _require_columns(self, path: Path, schema: Any) -> None:
        for flag, column in (("--image_column", self._image), ("--label_column", self._label)):
            if column not in schema.names:
                raise UserError(f"{path} has no column {column!r}: pass {flag} with one of {', '.join(schema.names)}")
        if schema.field(self._label).type.num_fields:
            raise UserError(f"{path}: its column {self._label!r} holds several values a row: pass --label_column")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs the extra `parquet`: pip install pyarrow") from None
    try:
        # Without a buffer's size, a whole group of rows is read at once.
        with open(path, "rb") as raw:
            yield pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None


def _class_names(schema: Any, column: str) -> list[str] | None:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column, {})
    names = [str(name) for name in feature.get("names") or ()]
    counts = Counter(names)  # two people may have one name
    return [name if counts[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)] or None
