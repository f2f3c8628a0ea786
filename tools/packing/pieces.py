"""A worker checks a job's images, aligns them, and saves them end to end as one piece. A tally adds up the pieces."""

import os
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from data import DamagedImages, DataError, Labelled
from data.alignment import align, cut
from data.boxes import CroppedImages
from data.checksums import checksum
from data.columns import CAMERAS, SIGHTINGS, VIEWS
from data.formats.recordio import MAX_IMAGE_BYTES, Records
from data.images import ImageFiles, as_png, decode
from data.joining import with_one_spelling
from data.sets import Column, Names
from data.shaping import encoded_image, innermost
from tools.detecting.detector import Detector
from tools.detecting.faces import by_prominence, find_faces
from utils.errors import UserError
from utils.messages import note

from .archives import Entry, LeftOut, Sample, Stray, read_shard
from .landmarks import Landmarks
from .sources import Job, Source

_MOST_NAMED = 20  # on the terminal
_OPENCV_READS = (b"\xff\xd8", b"\x89PNG", b"BM", b"P", b"II", b"MM", b"RIFF")  # as MXNet has it: no GIF, AVIF or HEIC
_HOPELESS = 1000  # packing gives up if this many images fail before one is good


@dataclass
class Piece:
    """The labels, checksums and losses of one job's images, whose bytes are in a file."""

    labels: Column = field(default_factory=Column)
    cameras: Column = field(default_factory=Column)
    sightings: Column = field(default_factory=Column)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # height and width
    left_out: list[str] = field(default_factory=list)
    unclear: list[str] = field(default_factory=list)  # sound photos that show no face, or no clear subject
    checksums: array = field(default_factory=lambda: array("q"))  # of the images as their source has them
    strays: int = 0
    a_stray: str = ""
    encoded_anew: int = 0
    landmark_rows: array = field(default_factory=lambda: array("i"))
    name_checksums: array = field(default_factory=lambda: array("I"))


@dataclass
class PieceMaker(Dataset):
    landmarks: Landmarks | None
    detector: Detector | None
    data: Labelled | None = None

    def __getitem__(self, request: tuple[Path, Job]) -> Piece | UserError | OSError:
        """Writes a job's images to a file. It returns an error, since a DataLoader would add a traceback to it."""
        path, job = request
        piece = Piece()
        try:
            with open(path, "wb") as file:
                for entry in self._entries(job):
                    if isinstance(entry, Stray):
                        piece.strays, piece.a_stray = piece.strays + 1, piece.a_stray or entry.name
                    elif isinstance(entry, LeftOut):
                        piece.left_out.append(entry.message)
                    else:
                        try:
                            if encoded := self._add(entry, piece):
                                file.writelines([len(encoded).to_bytes(4), encoded])
                        except DataError as error:
                            piece.left_out.append(str(error))
        except (UserError, OSError) as error:
            return error
        return piece

    def _entries(self, job: Job) -> Iterable[Entry]:
        if isinstance(job, range):
            return map(self._entry, job)
        return read_shard(job) if isinstance(job, Path) else job

    def _entry(self, index: int) -> Entry:
        assert self.data is not None
        images, inner = innermost(self.data.images, index)
        try:
            encoded = encoded_image(images, inner)
            known = images.checksum(inner) if isinstance(images, CroppedImages) else 0
        except DataError as error:
            return LeftOut(str(error))
        name = images.name(inner)
        path = os.path.abspath(name) if isinstance(images, ImageFiles) else ""
        known = int(images.content[inner]) if isinstance(images, Records) else known  # a packed set may be packed again
        label, is_crop = str(self.data.labels[index]), isinstance(images, CroppedImages)
        camera, sighting = (self.data.columns.name_at(title, index) for title in VIEWS)
        return Sample(name, path, encoded, label, camera, known, is_crop, sighting)

    def _add(self, sample: Sample, piece: Piece) -> bytes | None:
        """Checks and aligns an image, notes it in `piece`, and gives the bytes for its record."""
        image, encoded = decode(sample.encoded, sample.name), sample.encoded
        if sample.is_crop and (self.landmarks or self.detector):
            cause = f"--{'landmarks' if self.landmarks else 'detector'} and a table's box both say where the face is"
            raise UserError(f"{cause}: write box = {{}} in a description, or drop the flag")
        if self.landmarks:
            image = _aligned(image, sample, self.landmarks, piece)
        if self.detector:
            faces, doubt = by_prominence(find_faces(image, self.detector), np.r_[0, 0, image.size])
            if doubt:
                piece.unclear.append(f"{sample.name} {doubt}")
                return None
            image = cut(image, faces[0, 4:14])
        if self.landmarks or self.detector or not encoded.startswith(_OPENCV_READS):
            encoded = as_png(image)
        if len(encoded) > MAX_IMAGE_BYTES:
            raise DataError(f"{sample.name} is too large for a record")
        piece.labels.extend([sample.label])
        piece.cameras.extend([sample.camera])
        piece.sightings.extend([sample.sighting])
        piece.checksums.append(sample.checksum or checksum(sample.encoded))
        piece.sizes[image.height, image.width] += 1
        piece.encoded_anew += sample.is_crop or encoded is not sample.encoded
        return encoded


def images_in(piece: Path) -> Iterator[bytes]:
    with open(piece, "rb") as file:
        while length := file.read(4):
            yield file.read(int.from_bytes(length))


def _aligned(image: Image.Image, sample: Sample, landmarks: Landmarks, piece: Piece) -> Image.Image:
    if not sample.path:
        raise DataError(f"{sample.name} has no file name by which to find its landmarks")
    if (row := landmarks.row_of(sample.path)) is None:
        raise DataError(f"{sample.name} has no landmarks in {landmarks.path}, whose names are like {landmarks.example}")
    piece.landmark_rows.append(row)
    piece.name_checksums.append(zlib.crc32(os.fsencode(sample.name)))
    try:
        return align(image, landmarks.points[row])
    except ValueError as error:
        raise DataError(f"{sample.name} can't be aligned: {error}") from None


class Tally:
    """Adds up the pieces of one set, and refuses the set if too much of it is lost."""

    def __init__(self, source: Source, max_damaged: float, log: TextIO) -> None:
        self._source, self._log = source, log
        self._labels, self._cameras, self._sightings, self._checksums = Column(), Column(), Column(), array("q")
        self._strays, self._a_stray = 0, ""
        self.sizes: Counter[tuple[int, int]] = Counter()
        self.left_out = DamagedImages("packed", max_damaged, _MOST_NAMED)
        self.encoded_anew = self.unclear = 0

    @property
    def seen(self) -> int:
        return len(self._labels) + len(self.left_out) + self.unclear

    def add(self, piece: Piece) -> None:
        self._labels.extend(piece.labels)
        self._cameras.extend(piece.cameras)
        self._sightings.extend(piece.sightings)
        self._checksums.extend(piece.checksums)
        self.sizes.update(piece.sizes)
        self.encoded_anew += piece.encoded_anew
        self._strays, self._a_stray = self._strays + piece.strays, self._a_stray or piece.a_stray
        for message in piece.left_out:
            self.left_out.add(len(self.left_out), message)
        self.unclear += len(piece.unclear)
        self._log.writelines(f"{message}\n" for message in piece.left_out + piece.unclear)
        if self._source.total:
            self.left_out.require_few(self._source.total, round_up=False)
        if self.left_out.max_share == 0 or len(self.left_out) == self.seen >= _HOPELESS:
            self.left_out.require_few(self.seen, round_up=False)

    def finish(self) -> Labelled:
        """The labels, names and columns of all the pieces, as a set whose `images` have only checksums."""
        path, known = self._source.path, self._source.class_names
        if self._strays:
            note(f"{path}: passed over {self._strays:,} hidden, stray or non-image files, such as {self._a_stray}")
        self.left_out.require_few(self.seen, round_up=False)
        if self.unclear:
            note(f"{path}: passed over {self.unclear:,} photos that show no face, or no clear subject")
        if not len(self._labels):
            raise UserError(f"{path} holds no usable images: check --data_path")
        labels, names = self._labels.numbered()
        if known is not None:
            present = np.fromiter(map(int, names), np.int64)
            absent = np.setdiff1d(np.arange(len(known)), present)
            if len(absent):
                note(f"{path}: {len(absent):,} classes have no image and are dropped, such as {known[absent[0]]!r}")
            names = Names.pack(str(known[index]) for index in present)
        images = Records("", np.zeros(0, np.int64), np.frombuffer(self._checksums, np.int64))
        data = Labelled(
            images, labels, names, self._cameras.titled(CAMERAS) | self._sightings.titled(SIGHTINGS), str(path)
        )
        set_names = self._source.data.set_names if self._source.data else ()
        return with_one_spelling(replace(data, set_names=set_names, numbers_itself=self._source.numbers_itself), path)
