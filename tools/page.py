"""A page of tables and thumbnails in one file, which opens from the disk. A cell is HTML, so pass names to `text`."""

import base64
import html
import io
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from PIL import Image, ImageDraw

from data import DataError
from data.images import scale_of

PAGE = "index.html"
_SIDE = 80  # pixels
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; }
table { border-collapse: collapse; }
th, td { text-align: left; vertical-align: top; padding: 6px 16px 6px 0; border-bottom: 1px solid #ddd; }
img { height: 80px; margin-right: 3px; border: 1px solid #ccc; }
small { display: block; max-width: 32em; color: #555; overflow-wrap: anywhere; }
"""


def page_of(title: str, summary: Iterable[str], sections: Mapping[str, str]) -> bytes:
    """`sections` has the HTML under each heading."""
    lines = [
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{title}</h1><p>{'<br>'.join(map(text, summary))}</p>",
    ]
    if len(sections) > 1:
        lines.append(" · ".join(f'<a href="#part{number}">{heading}</a>' for number, heading in enumerate(sections)))
    lines += [f'<h2 id="part{number}">{heading}</h2>{sections[heading]}' for number, heading in enumerate(sections)]
    return "\n".join([*lines, "</html>\n"]).encode("utf-8", "backslashreplace")


def table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "\n".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return f"<table><tr><th>{'</th><th>'.join(titles)}</th></tr>\n{body}</table>" if body else "<p>None.</p>"


def thumbnail(load: Callable[[], Image.Image], name: str, box: np.ndarray | None = None) -> str:
    """The image. With a box [4], it is that part of the photo, and beside it the photo around that part."""
    try:
        photo = load()
    except DataError as error:  # it has changed since it was embedded
        return small(str(error))
    if box is None or not box.any():
        return _picture(photo, name)
    box = box * scale_of(photo)
    margin = 2 * (box[2:] - box[:2]).max() * np.array([-1.5, -1, 1.5, 1])
    around = (box + margin).clip(0, photo.size * 2)
    context = photo.crop(around.tolist()).convert("RGB")
    ImageDraw.Draw(context).rectangle(
        (box - np.tile(around[:2], 2)).tolist(), None, "yellow", 1 + context.height // _SIDE
    )
    return f"<nobr>{_picture(photo.crop(box.clip(0, photo.size * 2).tolist()), name)}{_picture(context, name)}</nobr>"


def _picture(image: Image.Image, name: str) -> str:
    if not (image.width and image.height):
        return small(f"its box lies outside {name}")
    image.thumbnail((2 * _SIDE, _SIDE))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return f'<img src="{source}" title="{text(name)}" alt="">'


def small(words: str) -> str:
    return f"<small>{text(words)}</small>"


def text(words: str) -> str:
    return html.escape(words, quote=True)
