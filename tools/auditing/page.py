"""index.html: the worst of each finding. The thumbnails are inside it, so it needs no other file."""

import base64
import html
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from data import DataError
from utils.files import write_output

from .findings import Findings

PAGE = "index.html"
WORST_IMAGES, WORST_CLASSES, SAMPLES = 100, 40, 40
_SIDE = 80  # pixels
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; }
table { border-collapse: collapse; }
th, td { text-align: left; vertical-align: top; padding: 6px 16px 6px 0; border-bottom: 1px solid #ddd; }
img { height: 80px; margin-right: 3px; border: 1px solid #ccc; }
small { display: block; max-width: 32em; color: #555; overflow-wrap: anywhere; }
"""


def write_page(found: Findings, summary: list[str], out: Path) -> None:
    order = found.scores.worst_first()
    # Ranks that grow by a constant factor, because mistakes usually end within the first few percent.
    later = np.unique(np.geomspace(WORST_IMAGES, max(WORST_IMAGES, len(order) // 2), SAMPLES).astype(int))
    image_titles = "Row", "Image", "Its label", "The nearest other class"
    pairs = (
        (f"{pair.cosine:.3f}", _class(found, pair.label, 6), _class(found, pair.other, 6))
        for pair in found.pairs[:WORST_CLASSES]
    )
    mixed = (
        (f"{each.cosine:.3f}", _text(found.names[each.label]), _group(found, each.larger), _group(found, each.smaller))
        for each in found.mixed[:WORST_CLASSES]
    )
    sections = {
        "Likeliest wrong labels": _table(image_titles, _images(found, order, range(WORST_IMAGES))),
        "Further down the list, to choose a threshold": _table(image_titles, _images(found, order, later.tolist())),
        "Classes that are probably one identity": _table(("Cosine", "One class", "The other"), pairs),
        "Classes that probably hold several": _table(("Cosine", "Class", "Larger group", "Smaller group"), mixed),
    }
    lines = [
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>Label audit</title><style>{_STYLE}</style>',
        f"<h1>Label audit</h1><p>{'<br>'.join(map(_text, summary))}</p>",
        " · ".join(f'<a href="#part{number}">{title}</a>' for number, title in enumerate(sections)),
        *(f'<h2 id="part{number}">{title}</h2>{table}' for number, (title, table) in enumerate(sections.items())),
    ]
    write_output(out / PAGE, "\n".join([*lines, "</html>\n"]).encode("utf-8", "backslashreplace"))


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "\n".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return f"<table><tr><th>{'</th><th>'.join(titles)}</th></tr>\n{body}</table>" if body else "<p>None.</p>"


def _images(found: Findings, order: np.ndarray, ranks: Iterable[int]) -> Iterator[list[str]]:
    scores = found.scores
    for rank, row in ((rank, order[rank]) for rank in ranks if rank < len(order)):
        yield [
            f"{rank + 1:,}<small>{(rank + 1) / len(order):.1%}</small>",
            _thumbnail(found, row) + f"<small>{_text(found.image_name(row))}</small>",
            _class(found, found.features.labels[row], 3, without=row) + f"cosine {scores.cosine[row]:.3f}",
            _class(found, scores.nearest[row], 3) + f"cosine {scores.nearest_cosine[row]:.3f}",
        ]


def _class(found: Findings, label: int, count: int, without: int = -1) -> str:
    rows = found.members(label)
    thumbnails = "".join(_thumbnail(found, row) for row in found.best_first(rows[rows != without])[:count])
    return f"{thumbnails}<small>{_text(found.names[label])}; images: {len(rows):,}</small>"


def _group(found: Findings, rows: np.ndarray) -> str:
    thumbnails = "".join(_thumbnail(found, row) for row in found.best_first(rows)[:6])
    return f"{thumbnails}<small>images: {len(rows):,}</small>"


def _thumbnail(found: Findings, row: int) -> str:
    try:
        image = found.data.images.load(int(found.features.indices[row]))
    except DataError as error:  # it has changed since it was embedded
        return f"<small>{_text(str(error))}</small>"
    image.thumbnail((2 * _SIDE, _SIDE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return f'<img src="{source}" title="{_text(found.image_name(row))}" alt="">'


def _text(name: str) -> str:
    return html.escape(name, quote=True)
