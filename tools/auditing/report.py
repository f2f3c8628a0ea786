"""What an audit has found, as tables for spreadsheets and as one page that has its thumbnails inside it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data import Labelled
from data.shaping import box_of, has_boxes
from tools import page
from tools.spreadsheet import Row

from .features import Features
from .scores import ImageScores, Mixed, Pair

IMAGES, CLASSES, NOT_AUDITED = "images.csv", "classes.csv", "not_audited.csv"
WORST_IMAGES, WORST_CLASSES, SAMPLES = 100, 40, 40


@dataclass
class Findings:
    data: Labelled
    names: list[str]  # of the run's classes, by the class numbers in the fields below
    features: Features
    scores: ImageScores
    pairs: list[Pair]
    mixed: list[Mixed]
    unknown: np.ndarray  # the images of classes that the run does not know

    def image_name(self, row: int) -> str:
        return self.data.images.name(int(self.features.indices[row]))

    @cached_property
    def box_title(self) -> list[str]:
        """The title of the box's column, or nothing for a set without boxes."""
        return ["box"] if has_boxes(self.data.images) else []

    def box(self, index: int) -> list[str]:
        return [str(box_of(self.data.images, index) or "") for _ in self.box_title]

    def members(self, label: int) -> np.ndarray:
        """The rows of that class's images."""
        return np.arange(*np.searchsorted(self.features.labels, [label, label + 1]))

    def best_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(-self.scores.cosine[rows], kind="stable")]


def tables(found: Findings) -> dict[str, Iterator[Row]]:
    return {IMAGES: _image_rows(found), CLASSES: _class_rows(found), NOT_AUDITED: _not_audited(found)}


def _image_rows(found: Findings) -> Iterator[Row]:
    yield "path", "label", "cosine", "nearest_class", "nearest_cosine", *found.box_title
    scores = found.scores
    for row in scores.worst_first():
        own = found.names[found.features.labels[row]], round(float(scores.cosine[row]), 4)
        nearest = found.names[scores.nearest[row]], round(float(scores.nearest_cosine[row]), 4)
        yield found.image_name(row), *own, *nearest, *found.box(int(found.features.indices[row]))


def _class_rows(found: Findings) -> Iterator[Row]:
    yield "finding", "class", "other_class", "cosine", "images", "other_images", "example", "other_example"
    for pair in found.pairs:
        groups = found.members(pair.label), found.members(pair.other)
        names = found.names[pair.label], found.names[pair.other]
        examples = (found.image_name(found.best_first(rows)[0]) for rows in groups)
        yield "one identity", *names, round(pair.cosine, 4), *map(len, groups), *examples
    for mixed in found.mixed:
        groups = mixed.larger, mixed.smaller
        examples = (found.image_name(found.best_first(rows)[0]) for rows in groups)
        yield "several identities", found.names[mixed.label], "", round(mixed.cosine, 4), *map(len, groups), *examples


def _not_audited(found: Findings) -> Iterator[Row]:
    def row(index: int, reason: str) -> Row:
        label = str(found.data.class_names[found.data.labels[index]])
        return found.data.images.name(index), label, reason, *found.box(index)

    yield "path", "label", "reason", *found.box_title
    yield from (row(index, complaint) for index, complaint in found.features.damaged.items())
    yield from (row(int(index), "the run does not know its class") for index in found.unknown)


def page_for(found: Findings, summary: list[str]) -> bytes:
    order = found.scores.worst_first()
    # Ranks that grow by a constant factor, because mistakes usually end within the first few percent.
    later = np.unique(np.geomspace(WORST_IMAGES, max(WORST_IMAGES, len(order) // 2), SAMPLES).astype(int))
    image_titles = "Row", "Image", "Its label", "The nearest other class"
    pairs = (
        (f"{cosine:.3f}", _class(found, label, 6), _class(found, other, 6))
        for cosine, label, other in found.pairs[:WORST_CLASSES]
    )
    mixed = (
        (f"{cosine:.3f}", page.text(found.names[label]), _group(found, larger), _group(found, smaller))
        for cosine, label, larger, smaller in found.mixed[:WORST_CLASSES]
    )
    sections = {
        "Likeliest wrong labels": page.table(image_titles, _images(found, order, range(WORST_IMAGES))),
        "Further down the list, to choose a threshold": page.table(image_titles, _images(found, order, later.tolist())),
        "Classes that are probably one identity": page.table(("Cosine", "One class", "The other"), pairs),
        "Classes that probably hold several": page.table(("Cosine", "Class", "Larger group", "Smaller group"), mixed),
    }
    return page.page_of("Label audit", summary, sections)


def _images(found: Findings, order: np.ndarray, ranks: Iterable[int]) -> Iterator[list[str]]:
    scores = found.scores
    for rank in ranks:
        if rank >= len(order):
            return
        row = order[rank]
        yield [
            f"{rank + 1:,}<small>{(rank + 1) / len(order):.1%}</small>",
            _thumbnail(found, row) + page.small(found.image_name(row)),
            _class(found, found.features.labels[row], 3, without=row) + f"cosine {scores.cosine[row]:.3f}",
            _class(found, scores.nearest[row], 3) + f"cosine {scores.nearest_cosine[row]:.3f}",
        ]


def _class(found: Findings, label: int, count: int, without: int = -1) -> str:
    rows = found.members(label)
    thumbnails = "".join(_thumbnail(found, row) for row in found.best_first(rows[rows != without])[:count])
    return f"{thumbnails}<small>{page.text(found.names[label])}; images: {len(rows):,}</small>"


def _group(found: Findings, rows: np.ndarray) -> str:
    thumbnails = "".join(_thumbnail(found, row) for row in found.best_first(rows)[:6])
    return f"{thumbnails}<small>images: {len(rows):,}</small>"


def _thumbnail(found: Findings, row: int) -> str:
    images, index = found.data.images, int(found.features.indices[row])
    return page.thumbnail(lambda: images.load(index), images.name(index))
