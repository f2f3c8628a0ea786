"""MXNet RecordIO, in which InsightFace's sets come, and the files that tools/prepare.py keeps beside it.

docs/data.md and docs/prepare.md describe the formats.
"""

import json
import os
import struct
from array import array
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from utils.errors import UserError
from utils.files import write_durably
from utils.messages import progress

from ..checksums import checksum
from ..columns import VIEWS, Columns
from ..images import MAX_BYTES, decode
from ..jpeg import Size
from ..sets import DataError, Labelled, Names, image_checksums
from .index_cache import Index, cached_index
from .joined import manifest_of, stored_facts

_MAGIC = struct.pack("<I", 0xCED7230A)
_PART = struct.Struct("<4sI")  # the magic; 3 bits of kind and 29 of length
_HEADER = struct.Struct("<IfQQ")  # number of labels that follow, label, id, id2
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
MOST_CLASSES = 2**24 + 1  # float32 rounds the labels of any more
MAX_IMAGE_BYTES = MAX_BYTES - _HEADER.size - len(_MAGIC)

FORMAT = 1


@dataclass
class Records:
    path: str
    offsets: np.ndarray  # [N] of the records that hold an image
    content: np.ndarray  # [N] checksums; in a set that we packed, of the images as they were before

    def __len__(self) -> int:
        return len(self.offsets)

    def name(self, index: int) -> str:
        return f"the record at byte {self.offsets[index]} of {self.path}"

    def keys(self) -> np.ndarray:
        """As `image_keys`. A record has no name, so its length stands in."""
        lengths = np.diff(self.offsets, append=os.path.getsize(self.path)).astype(np.uint32)
        return np.column_stack([np.zeros_like(lengths), lengths])

    def checksums(self) -> np.ndarray:
        return self.content

    def load(self, index: int, resized_to: Size | None = None) -> Image.Image:
        return decode(self.read(index), self.name(index), resized_to)

    def read(self, index: int) -> bytes:
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offsets[index])
                payload = _read_payload(file)
            return payload[_parse(payload)[1] :]
        except (OSError, ValueError) as error:
            raise DataError(f"{self.name(index)} can't be read ({error})") from None


def read_recordio(path: Path) -> Labelled:
    index = cached_index(path, ("recordio", path.with_suffix(".idx").resolve()), lambda: _scan(path))
    assert index.checksums is not None
    images = Records(str(path), index.places, index.checksums)
    data, facts = Labelled(images, index.labels, index.class_names, index.columns, "the records"), stored_facts(path)
    return replace(data, set_names=facts.get("sets", ()), numbers_itself=facts.get("numbers_itself", True))


def image_record(key: int, label: int, encoded: bytes) -> bytes:
    """One record's bytes. As in MXNet, it is cut wherever the payload holds the magic at a multiple of four."""
    payload = _HEADER.pack(0, label, key, 0) + encoded
    parts, start, found = [], 0, -1
    while (found := payload.find(_MAGIC, found + 1)) >= 0:
        if found % 4 == 0:
            parts.append(payload[start:found])
            start = found + len(_MAGIC)
    parts.append(payload[start:])
    kinds = [_WHOLE] if len(parts) == 1 else [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST]
    framed = (_PART.pack(_MAGIC, kind << 29 | len(part)) + part for kind, part in zip(kinds, parts, strict=True))
    return b"".join(framed) + bytes(-len(payload) % 4)


def _read_payload(file: BinaryIO) -> bytes:
    """The record at the file's position. The writer cut it wherever it held the magic."""
    parts: list[bytes] = []
    size = 0
    while True:
        start = file.read(_PART.size)
        if len(start) < _PART.size:
            raise ValueError("it is cut off")
        magic, word = _PART.unpack(start)
        kind, length = divmod(word, 2**29)
        if magic != _MAGIC or kind not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise ValueError("it does not start as a record does")
        size += length + len(_MAGIC)
        if size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        parts.append(file.read(length))
        if len(parts[-1]) < length:
            raise ValueError("it is cut off")
        file.read(-length % 4)
        if kind in (_WHOLE, _LAST):
            return _MAGIC.join(parts)


def _parse(payload: bytes) -> tuple[float, int]:
    """The class, and where the image starts."""
    count, label, _, _ = _HEADER.unpack_from(payload) if len(payload) >= _HEADER.size else (0, 0, 0, 0)
    start = _HEADER.size + 4 * count
    if start > len(payload):
        raise ValueError("it is shorter than its own header")
    return (struct.unpack_from("<f", payload, _HEADER.size)[0] if count else label), start


def _read_idx(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The records' keys and offsets, from a train.idx."""
    keys, offsets = array("q"), array("q")
    try:
        with open(path, encoding="utf-8-sig") as file:
            for key, offset in filter(None, map(str.split, file)):
                keys.append(int(key))
                offsets.append(int(offset))
    except (OSError, ValueError, OverflowError) as error:
        cause = f"after {len(offsets):,} entries, expected a key and an offset in UTF-8 ({str(error)[:80]})"
        raise UserError(f"{path}: {cause}; mend or delete this file") from None
    return np.array(keys, np.int64), np.array(offsets, np.int64)


def _scan(path: Path) -> Index:
    """Read every record. InsightFace's header, which counts the images, is float32 and so wrong above 2^24."""
    idx, size, notes = path.with_suffix(".idx"), path.stat().st_size, []
    keys, listed = _read_idx(idx) if idx.exists() else np.zeros((2, 0), np.int64)
    starts, labels, content = array("q"), array("q"), array("q")  # the label is -1 where a record holds no image
    bar = progress(desc=f"scanning {path}", total=size, unit="B", unit_scale=True)
    with open(path, "rb", buffering=2**20) as file, bar:
        while (offset := file.tell()) < size:
            try:
                payload = _read_payload(file)
                label, image_start = _parse(payload)
                has_image = image_start < len(payload)
                if has_image and not (0 <= label < 2**62 and label == int(label)):
                    raise ValueError(f"its label, {label}, is not a class number")
            except ValueError as error:
                key = next(iter(keys[listed == offset]), len(starts))
                raise UserError(f"{path}, record {key} at byte {offset}: {error}; copy the file again") from None
            starts.append(offset)
            labels.append(int(label) if has_image else -1)
            content.append(checksum(payload[image_start:]))
            if len(starts) % 4096 == 0:
                bar.update(offset - bar.n)

    offsets, raw_labels = np.array(starts, np.int64), np.array(labels, np.int64)
    wanted = is_image = raw_labels >= 0
    if idx.exists():
        absent = np.flatnonzero(~np.isin(listed, offsets))
        if len(absent):
            lost = absent[listed[absent].argmin()]
            cause = "the file is cut off before it" if listed[lost] >= size else "no record starts there"
            raise UserError(f"{path}, record {keys[lost]} at byte {listed[lost]}: {cause}; copy it and its .idx again")
        if unlisted := np.count_nonzero(wanted & ~np.isin(offsets, listed)):
            notes.append(f"{idx} leaves out {unlisted:,} images of {path.name}; delete it to train on them too")
            wanted = is_image & np.isin(offsets, listed)
    if not wanted.any():
        images = "images that its .idx lists" if idx.exists() else "images"
        raise UserError(f"{path} holds no {images}: check the path")
    classes, numbers = np.unique(raw_labels[wanted], return_inverse=True)
    known_names, columns, originals = _read_side_files(path, raw_labels[is_image])
    names = Names.pack(known_names[label] if known_names else str(label) for label in classes.tolist())
    columns = columns.rows(wanted[is_image])
    checksums = np.frombuffer(content, np.int64)[wanted] if originals is None else originals[wanted[is_image]]
    watched = Names.pack(map(os.path.abspath, [path, idx, *side_files(path)]))
    numbers, no_paths = numbers.astype(np.int32), np.zeros(0, np.uint8)
    return Index(offsets[wanted], no_paths, numbers, names, watched, Names.pack(notes), columns, checksums=checksums)


def side_files(rec: Path) -> list[Path]:
    """The manifest, the class names, the checksums of the images before packing, their cameras and sightings."""
    endings = ".classes.jsonl", ".checksums.int64", *(f".{title}.int32" for title in VIEWS)
    return [manifest_of(rec), *map(rec.with_suffix, endings)]


def write_side_files(rec: Path, data: Labelled, rec_bytes: int) -> None:
    manifest, classes, checksums, *views = side_files(rec)
    facts = {"format": FORMAT, "bytes": rec_bytes, "classes": len(data.class_names), "sets": list(data.set_names)}
    facts |= {"checksums": True, "numbers_itself": data.numbers_itself}
    for (title, word), file in zip(VIEWS.items(), views, strict=True):
        names = data.columns.names.get(title, [])
        facts |= {title: len(names), f"{word}_names": names}
        if names:
            write_durably(file, [data.columns[title].astype("<i4").tobytes()])
    write_durably(manifest, [json.dumps(facts).encode() + b"\n"])
    write_durably(checksums, [image_checksums(data.images).astype("<i8").tobytes()])
    write_durably(classes, (json.dumps(name).encode() + b"\n" for name in data.class_names))


def _read_side_files(rec: Path, labels: np.ndarray) -> tuple[Names | None, Columns, np.ndarray | None]:
    """Each label's name, and each image's columns and checksum. `labels` are those of all the images in `rec`."""
    manifest, classes, checksums, *views = side_files(rec)
    if not manifest.exists() and not classes.exists():
        return None, Columns(), None
    try:
        facts = json.loads(manifest.read_bytes())
        if facts["format"] != FORMAT:
            cause = f"has format {facts['format']}, and this release reads {FORMAT}"
            raise UserError(f"{manifest} {cause}: update shardhead, or pack the set again")
        if facts["bytes"] != rec.stat().st_size:
            raise ValueError(f"they describe a file of {facts['bytes']:,} bytes")
        with open(classes, "rb") as lines:
            names = Names.pack(map(json.loads, lines))
        files = {title: file for title, file in zip(VIEWS, views, strict=True) if facts.get(title)}
        numbers = {title: np.frombuffer(file.read_bytes(), "<i4") for title, file in files.items()}
        originals = np.frombuffer(checksums.read_bytes(), "<i8") if facts.get("checksums") else None
        lengths = {len(each) for each in (labels, *numbers.values(), originals) if each is not None}
        if not labels.max() < len(names) == facts["classes"] or len(lengths) > 1:
            raise ValueError("they have too few or too many entries")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{manifest} and {classes.name} don't fit {rec.name} ({error}): copy the whole folder again, "
            "or delete those two to train without the class names"
        ) from None
    # Where only their numbers were packed, the cameras must not pass for others that are called 1, 2 and so on.
    texts = {t: facts.get(f"{VIEWS[t]}_names") or [f"packed as {n}" for n in range(facts[t])] for t in numbers}
    return names, Columns(numbers, texts), originals
