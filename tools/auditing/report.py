"""What an audit has found, as tables for spreadsheets and as a page to review."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data import Labelled
from data.formats.tables.cells import with_apostrophe
from data.shaping import box_of, has_boxes
from tools.reviewing.page import GIVEN, SHOWN, Candidate, Case, Review
from tools.reviewing.pictures import Picture
from tools.spreadsheet import Row

from .decisions import TITLES
from .features import Features
from .scores import ImageScores, Mixed, Pair

IMAGES, HELD_OUT, CLASSES, NOT_AUDITED = "images.csv", "held_out.csv", "classes.csv", "not_audited.csv"
SAMPLES = 40


@dataclass
class Findings:
    data: Labelled
    names: list[str]  # by the class numbers in the fields below
    num_trained: int  # the first classes, which have centres
    features: Features
    scores: ImageScores
    pairs: list[Pair]
    mixed: list[Mixed]

    @cached_property
    def trained(self) -> np.ndarray:
        """The rows of the classes that have centres, the lowest cosine first."""
        return self.best_first(np.flatnonzero(self.features.labels < self.num_trained), sign=1)

    @cached_property
    def held_out(self) -> np.ndarray:
        """The same for the other classes, without those of one image."""
        rows = np.arange(len(self.trained), len(self.features.labels))
        return self.best_first(rows[~np.isnan(self.scores.cosine[rows])], sign=1)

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

    def best_first(self, rows: np.ndarray, sign: int = -1) -> np.ndarray:
        return rows[np.argsort(sign * self.scores.cosine[rows], kind="stable")]


def tables(found: Findings) -> dict[str, Iterator[Row]]:
    images = {IMAGES: _image_rows(found, found.trained), HELD_OUT: _image_rows(found, found.held_out)}
    return images | {CLASSES: _class_rows(found), NOT_AUDITED: _not_audited(found)}


def _image_rows(found: Findings, rows: np.ndarray) -> Iterator[Row]:
    yield "path", "label", "cosine", "nearest_class", "nearest_cosine", *found.box_title
    scores = found.scores
    for row in rows:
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
    alone = found.features.indices[np.isnan(found.scores.cosine)].tolist()
    yield from (row(index, "the run does not know its class, which has no other image") for index in alone)


def review(found: Findings, most: int) -> Review:
    """With the `most` doubtful cases of each kind. Its table has only the images that they ask about."""
    features, scores, places, identities = found.features, found.scores, dict[int, int](), dict[int, tuple[str, int]]()

    def pictures(rows: np.ndarray, count: int = SHOWN) -> list[Picture]:
        indices = features.indices[found.best_first(rows)[:count]].tolist()
        return [Picture(found.data.images, index, box_of(found.data.images, index)) for index in indices]

    def identity(label: int) -> int:
        identities[int(label)] = found.names[label], GIVEN
        return int(label)

    def in_the_table(rows: np.ndarray) -> list[int]:
        return [places.setdefault(row, len(places)) for row in rows.tolist()]

    def images(order: np.ndarray, table: str) -> Iterator[Case]:
        # Then ranks that grow by a constant factor, because mistakes usually end within the first few percent.
        later = np.geomspace(most, max(most, len(order) // 2), SAMPLES).astype(int)
        for rank in (rank for rank in np.union1d(np.arange(most), later[later > most]) if rank < len(order)):
            row, own = order[rank], found.members(features.labels[order[rank]])
            label, other = features.labels[row], scores.nearest[row]
            candidates = [Candidate(identity(label), float(scores.cosine[row]), pictures(own[own != row], 3))]
            if np.isfinite(cosine := float(scores.nearest_cosine[row])):
                candidates.append(Candidate(identity(other), cosine, pictures(found.members(other), 3)))
            note = f"It is in row {rank + 1:,} of {table}, at {(rank + 1) / len(order):.1%}. Candidate 1 is its label."
            yield Case(note, pictures(order[[rank]]), candidates, in_the_table(order[[rank]]))

    def pair(cosine: float, *labels: int) -> Case:
        (small, ours), (large, theirs) = sorted(((c, found.members(c)) for c in labels), key=lambda each: len(each[1]))
        note = f"They have {len(ours):,} and {len(theirs):,} images."
        return Case(note, pictures(ours), [Candidate(identity(large), cosine, pictures(theirs))], (), identity(small))

    def mixed(cosine: float, label: int, larger: np.ndarray, smaller: np.ndarray) -> Case:
        note, rest = f"The candidate shows its other {len(larger):,} images.", pictures(larger)
        return Case(note, pictures(smaller), [Candidate(identity(label), cosine, rest)], in_the_table(smaller))

    cases = {
        "Is this label right?": list(images(found.trained, IMAGES)),
        "Is this held-out label right?": list(images(found.held_out, HELD_OUT)),
        "Are these two classes one?": [pair(*each) for each in found.pairs[:most]],
        "Is this class one identity?": [mixed(*each) for each in found.mixed[:most]],
    }
    labels, table = features.labels[list(places)].tolist(), list[Row]([TITLES])
    for row, label in zip(places, labels, strict=True):
        box = str(box_of(found.data.images, int(features.indices[row])) or "")
        table.append((found.image_name(row), with_apostrophe(found.names[label]), box))
    return Review("Label audit", cases, identities, table, labels, only_decisions=True)
