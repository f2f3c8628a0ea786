"""Who the queries are, as a table for spreadsheets and as a page."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from data import Images
from data.shaping import box_of, has_boxes
from tools import page
from tools.spreadsheet import Row
from utils.messages import progress

from .gallery import Gallery, Match

MATCHES, DAMAGED = "matches.csv", "damaged.csv"
Damaged = list[tuple[str, str, str]]  # each image's path, its set, and what is wrong


@dataclass
class Answers:
    gallery: Gallery
    threshold: float
    images: Images
    indices: np.ndarray  # [n] of the images that could be read
    vectors: np.ndarray  # [n, D]
    matches: list[Match]  # [n]
    damaged: Damaged


def tables(answers: Answers) -> dict[str, Iterable[Row]]:
    """A damaged query has no row in matches.csv, where it would look like a stranger."""
    return {MATCHES: _match_rows(answers), DAMAGED: [("path", "set", "reason"), *answers.damaged]}


def _match_rows(answers: Answers) -> Iterator[Row]:
    images, ranks = answers.images, range(1, len(answers.matches[0].candidates) + 1)
    box_title = ["box"] if has_boxes(images) else []
    candidate_titles = [f"{title}_{rank}" for rank in ranks for title in ("candidate", "cosine")]
    yield "path", "name", "cosine", *candidate_titles, *box_title
    for index, match in zip(answers.indices.tolist(), answers.matches, strict=True):
        row: list[str | float] = [images.name(index), match.name or "", round(match.cosine, 6)]
        for name, cosine in match.candidates:
            row += name, round(cosine, 6)
        yield row + [str(box_of(images, index) or "") for _ in box_title]


def page_for(answers: Answers, summary: list[str], most: int) -> bytes:
    """With the `most` queries whose cosines are nearest to the threshold."""
    gallery, threshold = answers.gallery, answers.threshold
    closest = np.argsort([abs(match.cosine - threshold) for match in answers.matches], kind="stable")

    @cache
    def enrolled(row: int) -> str:
        return page.thumbnail(gallery.rows, row)

    def cells(row: int) -> Iterator[str]:
        index, match = int(answers.indices[row]), answers.matches[row]
        yield page.thumbnail(answers.images, index) + page.small(answers.images.name(index))
        verdict = "<i>a stranger</i>" if match.name is None else f"<b>{page.text(match.name)}</b>"
        side = "below" if match.name is None else "above"
        yield verdict + page.small(f"{abs(match.cosine - threshold):.4f} {side} the threshold")
        for name, cosine in match.candidates:
            picture = enrolled(gallery.nearest_row(name, answers.vectors[row]))
            yield f"{picture}<div>{cosine:.4f}</div>{page.small(name)}"

    heading = "The closest calls first"
    if len(closest) > most:
        heading = f"The {most:,} closest calls of {len(closest):,}; {MATCHES} has all, and --page_rows shows more"
    titles = "Query", "Verdict", *(f"Candidate {rank + 1}" for rank in range(len(answers.matches[0].candidates)))
    sections = {heading: page.table(titles, map(cells, progress(closest[:most], desc="drawing", unit=" queries")))}
    if answers.damaged:
        rows = (map(page.text, row) for row in answers.damaged[:most])
        sections["Images that can't be read"] = page.table(("Path", "Set", "Reason"), rows)
    return page.page_of("Who is this?", summary, sections)
