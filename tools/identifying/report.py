"""Who the queries are, as a table for spreadsheets and as a page."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from data import Images
from data.shaping import has_boxes, photo_of
from tools import page
from tools.loading.model import Embeddings
from tools.spreadsheet import Row
from utils.messages import progress

from .gallery import Gallery, Match

MATCHES, DAMAGED, PASSED_OVER = "matches.csv", "damaged.csv", "passed_over.csv"
HEADINGS = {DAMAGED: "Images that can't be read", PASSED_OVER: "Photos that show no face or no clear subject"}
Lists = dict[str, list[tuple[str, str, str]]]  # for those two files: each image's path, its set, and the reason


@dataclass
class Answers:
    gallery: Gallery
    threshold: float
    images: Images
    found: Embeddings  # [n]
    matches: list[Match]  # [n]
    k: int  # candidates in each
    lists: Lists


def tables(answers: Answers) -> dict[str, Iterable[Row]]:
    """A query in one of the lists has no row in matches.csv, where it would look like a stranger."""
    lists = {name: [("path", "set", "reason"), *rows] for name, rows in answers.lists.items()}
    return {MATCHES: _match_rows(answers), **lists}


def _match_rows(answers: Answers) -> Iterator[Row]:
    images, found = answers.images, answers.found
    box_title = ["box"] if answers.gallery.model.detector or has_boxes(images) else []
    candidate_titles = [f"{title}_{rank + 1}" for rank in range(answers.k) for title in ("candidate", "cosine")]
    yield "path", "name", "cosine", *candidate_titles, *box_title
    for index, box, match in zip(found.indices.tolist(), found.boxes, answers.matches, strict=True):
        row: list[str | float] = [images.name(index), match.name or "", round(match.cosine, 6)]
        for name, cosine in match.candidates:
            row += name, round(cosine, 6)
        yield row + [str(box.tolist()) if box.any() else "" for _ in box_title]


def page_for(answers: Answers, summary: list[str], most: int) -> bytes:
    """With the `most` queries whose cosines are nearest to the threshold."""
    gallery, threshold, images, found = answers.gallery, answers.threshold, answers.images, answers.found
    closest = np.argsort([abs(match.cosine - threshold) for match in answers.matches], kind="stable")
    query_photo = lru_cache(1)(partial(photo_of, images))

    @cache
    def enrolled(row: int) -> str:
        return page.thumbnail(partial(gallery.rows.load, row), gallery.rows.name(row), gallery.rows.boxes[row])

    def cells(row: int) -> Iterator[str]:
        index, match = int(found.indices[row]), answers.matches[row]
        name = images.name(index)
        yield page.thumbnail(partial(query_photo, index), name, found.boxes[row]) + page.small(name)
        verdict = "<i>a stranger</i>" if match.name is None else f"<b>{page.text(match.name)}</b>"
        side = "below" if match.name is None else "above"
        yield verdict + page.small(f"{abs(match.cosine - threshold):.4f} {side} the threshold")
        for name, cosine in match.candidates:
            picture = enrolled(gallery.nearest_row(name, found.embeddings[row]))
            yield f"{picture}<div>{cosine:.4f}</div>{page.small(name)}"

    heading = "The closest calls first"
    if len(closest) > most:
        heading = f"The {most:,} closest calls of {len(closest):,}; {MATCHES} has all, and --page_rows shows more"
    titles = "Query", "Verdict", *(f"Candidate {rank + 1}" for rank in range(answers.k))
    in_order = progress(np.sort(closest[:most]), desc="drawing", unit=" queries")  # so that a photo is decoded once
    drawn = {row: list(cells(row)) for row in in_order}
    sections = {heading: page.table(titles, map(drawn.__getitem__, closest[:most]))}
    for name, rows in answers.lists.items():
        if rows:
            sections[HEADINGS[name]] = page.table(("Path", "Set", "Reason"), (map(page.text, r) for r in rows[:most]))
    return page.page_of("Who is this?", summary, sections)
