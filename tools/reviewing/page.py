"""A review as one file that opens from the disk: page.html, with the style, the script and the data inside it."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from data.formats.tables.cells import NEEDS_APOSTROPHE
from tools.spreadsheet import Row

from .pictures import Picture, draw

PAGE = "index.html"
SHOWN = 6  # pictures of an identity
GENERATED, GIVEN, ENROLLED = range(3)  # of two names, a merge keeps the higher kind; an enrolled one can't change


class Candidate(NamedTuple):
    identity: int
    cosine: float
    pictures: Sequence[Picture]


class Case(NamedTuple):
    """Asks which candidate the pictures show. The answer moves some rows of the table, or merges a whole identity."""

    note: str
    pictures: Sequence[Picture]
    candidates: Sequence[Candidate]
    rows: Sequence[int] = ()
    identity: int | None = None


@dataclass
class Review:
    title: str
    cases: Mapping[str, Iterable[Case]]  # by their kind, the most doubtful first
    identities: Mapping[int, tuple[str, int]]  # the name and its kind
    table: Sequence[Row]  # the titles and the rows that Save fills in; empty if the images have no files
    labels: Sequence[int | None]  # each row's identity before the review
    only_decisions: bool = False  # then the last column gets the label, and otherwise the second

    def page(self, warnings: Sequence[str], summary: Sequence[str]) -> bytes:
        numbers: dict[object, int] = {}
        pictures: list[Picture] = []

        def number_of(picture: Picture) -> int:
            if numbers.setdefault(picture.key(), len(pictures)) == len(pictures):
                pictures.append(picture)
            return numbers[picture.key()]

        def numbered(each: Case | Candidate) -> dict[str, Any]:
            return each._asdict() | {"pictures": list(map(number_of, each.pictures))}

        of_each_kind = ([(kind, case) for case in cases] for kind, cases in self.cases.items())
        cases = [
            numbered(case) | {"kind": kind, "candidates": list(map(numbered, case.candidates))}
            for kind, case in filter(None, chain.from_iterable(zip_longest(*of_each_kind)))
        ]
        data = vars(self) | {"cases": cases}
        key = hashlib.sha256(json.dumps([data, list(numbers)]).encode()).hexdigest()  # of the decisions in the browser
        data |= {"key": key, "warnings": warnings, "summary": summary, "pictures": draw(pictures)}
        text = json.dumps(data | {"needs_apostrophe": NEEDS_APOSTROPHE.pattern}).replace("<", "\\u003c")
        html, css, js = (Path(__file__).with_suffix(each).read_text("utf-8") for each in (".html", ".css", ".js"))
        return Template(html).substitute(style=css, script=js, data=text).encode()
