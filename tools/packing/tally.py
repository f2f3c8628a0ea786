"""What the pieces of one set add up to, and whether too much of it is lost."""

from collections import Counter
from typing import TextIO

import numpy as np

from data import DataError, Labelled
from data.images import ImageFiles
from data.messages import note
from data.sets import Names, number_cameras, number_classes

from .pieces import Column, Piece
from .sources import Source

_MOST_NAMED = 20  # on the terminal
_HOPELESS = 1000  # images left out before the first good one


class Tally:
    def __init__(self, source: Source, max_damaged: float, log: TextIO) -> None:
        self._source, self._max_damaged, self._log = source, max_damaged, log
        self._labels, self._cameras = Column(), Column()
        self._strays, self._a_stray, self._a_loss = 0, "", ""
        self.sizes: Counter[tuple[int, int]] = Counter()
        self.left_out = self.encoded_anew = 0

    @property
    def seen(self) -> int:
        return len(self._labels.rows) + self.left_out

    def add(self, piece: Piece) -> None:
        self._labels.extend(piece.labels)
        self._cameras.extend(piece.cameras)
        self.sizes.update(piece.sizes)
        self.encoded_anew += piece.encoded_anew
        self._strays, self._a_stray = self._strays + piece.strays, self._a_stray or piece.a_stray
        for message in piece.left_out:
            self.left_out, self._a_loss = self.left_out + 1, self._a_loss or message
            print(message, file=self._log)
            if self.left_out <= _MOST_NAMED:
                note(f"left out: {message}")
        if self._source.total:
            self._require_few_losses(self._source.total)
        if self._max_damaged == 0 or self.left_out == self.seen >= _HOPELESS:
            self._require_few_losses(self.seen)

    def finish(self) -> Labelled:
        """The labels, names and cameras of the images in the pieces. Its `images` is empty."""
        path, known = self._source.path, self._source.class_names
        if self._strays:
            note(f"{path}: passed over {self._strays:,} hidden, stray or non-image files, such as {self._a_stray}")
        self._require_few_losses(self.seen)
        if not self._labels.rows:
            raise DataError(f"{path} holds no usable images: check --data_path")
        numbers, names = number_classes(self._labels.texts)
        if known is not None:
            present = np.fromiter(map(int, names), np.int64)
            if len(absent := np.setdiff1d(np.arange(len(known)), present)):
                note(f"{path}: {len(absent):,} classes have no image and are dropped, such as {known[absent[0]]!r}")
            names = Names.pack(str(known[index]) for index in present)
        cameras = number_cameras(list(self._cameras.texts))
        cameras = None if cameras is None else cameras[np.frombuffer(self._cameras.rows, np.int32)]
        labels = numbers[np.frombuffer(self._labels.rows, np.int32)]
        return Labelled(ImageFiles("", Names.pack([])), labels, names, cameras, str(path))

    def _require_few_losses(self, total: int) -> None:
        if self.left_out > self._max_damaged * total:
            raise DataError(
                f"{self._source.path}: {self.left_out:,} of {total:,} images can't be packed, which is more than "
                f"--max_damaged {self._max_damaged:g} allows; the first: {self._a_loss}; mend them, or raise that share"
            )
