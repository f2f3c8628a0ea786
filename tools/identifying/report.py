"""Who the queries are, as a table for spreadsheets and as a page to review."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from data import Columns, Images
from data.shaping import has_boxes
from tools.loading.model import Embeddings
from tools.reviewing.page import ENROLLED, Candidate, Case, Review
from tools.reviewing.pictures import Picture
from tools.reviewing.tables import are_files, set_rows
from tools.spreadsheet import Row

from .gallery import Gallery, Match

MATCHES = "matches.csv"
_SHOWN = 3  # images of the first candidate; the others have one


@dataclass
class Answers:
    gallery: Gallery
    threshold: float
    images: Images
    columns: Columns
    found: Embeddings  # [n]
    matches: list[Match]  # [n]
    k: int  # candidates in each

    def rows(self) -> Iterator[Row]:
        images, found, gallery = self.images, self.found, self.gallery
        box_title = ["box"] if gallery.model.detector or has_boxes(images) else []
        candidate_titles = [f"{title}_{rank + 1}" for rank in range(self.k) for title in ("candidate", "cosine")]
        yield "path", "name", "cosine", *candidate_titles, *box_title, "gallery_image"
        for index, box, vector, match in zip(found.indices, found.boxes, found.embeddings, self.matches, strict=True):
            row: list[str | float] = [images.name(int(index)), match.name or "", round(match.cosine, 6)]
            for name, cosine in match.candidates:
                row += name, round(cosine, 6)
            row += [str(box.tolist()) if box.any() else "" for _ in box_title]
            yield [*row, gallery.rows.name(gallery.nearest_rows(match.candidates[0][0], vector)[0])]

    def review(self, most: int) -> Review:
        """Of the `most` queries whose cosines are nearest to the threshold. Save has the others too."""
        gallery, found, numbers = self.gallery, self.found, {name: i for i, name in enumerate(self.gallery.names)}

        def case(row: int) -> Case:
            match, candidates = self.matches[row], list[Candidate]()
            for name, cosine in match.candidates:
                nearest = gallery.nearest_rows(name, found.embeddings[row])[: 1 if candidates else _SHOWN]
                pictures = [Picture(gallery.rows, each, gallery.rows.boxes[each]) for each in nearest]
                candidates.append(Candidate(numbers[name], cosine, pictures))
            side = "below the threshold, so it is taken for a stranger" if match.name is None else "above the threshold"
            note = f"Its cosine is {abs(match.cosine - self.threshold):.4f} {side}."
            return Case(note, [Picture(self.images, int(found.indices[row]), found.boxes[row])], candidates, [row])

        closest = np.argsort([abs(match.cosine - self.threshold) for match in self.matches], kind="stable")[:most]
        table = set_rows(self.images, self.columns, [""] * len(self.matches), found) if are_files(self.images) else ()
        return Review(
            "Who is this?",
            {"Which candidate is it?": map(case, closest.tolist())},
            {number: (name, ENROLLED) for name, number in numbers.items()},
            list(table),
            [None if match.name is None else numbers[match.name] for match in self.matches],
        )
