"""A validation's nearest matches, and its ROC and CMC curves. Pillow draws them, so no other library is needed."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from data import Images, Labelled, Pairs, QueryGallery, Templates

from .retrieval import Curve
from .validation import Result, queries_and_gallery

QUERY, RIGHT, WRONG = (40, 90, 220), (30, 170, 60), (220, 40, 40)  # frames

_COLORS = ("#1f6fb4", "#d9651a", "#2a9248", "#b8324b", "#7a55b3", "#5c5c5c")
_TITLES = {
    "roc": ("ROC of the cosines: true-accept rate", "false-accept rate"),
    "cmc": ("CMC: share of queries with a match", "rank"),
}
_WIDTH, _HEIGHT = 1000, 760  # drawn at twice the final size, for smooth lines
_LEFT, _TOP, _RIGHT, _BOTTOM = 100, 80, 950, 640


def thumbnail(images: Images, index: int, size: tuple[int, int], frame: tuple[int, int, int] | None = None) -> Tensor:
    """One image as uint8 [H, W, 3], resized, with a frame of the given colour."""
    image = images.load(index).convert("RGB").resize(size[::-1])
    return torch.from_numpy(np.array(ImageOps.expand(image, 3, frame) if frame else image))


def grid(pictures: Tensor, columns: int) -> Tensor:
    """[N, H, W, 3] -> one picture [H', W', 3], without a last row that would be incomplete."""
    columns = min(columns, len(pictures))
    rows = pictures[: len(pictures) // columns * columns].unflatten(0, (-1, columns))
    return rows.transpose(1, 2).flatten(2, 3).flatten(0, 1)


def evenly_spaced(total: int, most: int) -> list[int]:
    return np.linspace(0, total - 1, min(total, most)).astype(int).tolist()


def nearest_matches(result: Result, image_size: tuple[int, int]) -> Tensor:
    """A query in blue on each row, then its nearest images: green where right, red where wrong."""
    size, images = (64, max(1, 64 * image_size[1] // image_size[0])), result.data.images
    data = _as_pairs(result.data) if isinstance(result.data, Templates) else result.data
    rows = _pair_rows(result, data) if isinstance(data, Pairs) else _gallery_rows(result, data)
    width = min(map(len, rows))
    return grid(torch.stack([thumbnail(images, i, size, frame) for row in rows for i, frame in row[:width]]), width)


def _as_pairs(data: Templates) -> Pairs:
    """A sample of the pairs of templates, with each template shown by its first image."""
    kinds = (np.flatnonzero(data.same == kind) for kind in (True, False))
    chosen = np.concatenate([each[evenly_spaced(len(each), 1000)] for each in kinds])
    return Pairs(data.images, np.unique(data.templates, return_index=True)[1][data.pairs[chosen]], data.same[chosen])


def _gallery_rows(result: Result, data: Labelled | QueryGallery) -> list[list[tuple[int, tuple[int, int, int]]]]:
    queries, gallery = queries_and_gallery(data, result.features)
    first_in_gallery, rows = len(result.features) - len(gallery.features), []
    for query in evenly_spaced(len(queries.features), 8):
        right = gallery.identities == queries.identities[query]
        is_apart = queries.rows(slice(query, query + 1), right.device).in_another_view(gallery)[0]
        counts = (gallery.identities >= 0) & (~right | is_apart)
        similarity = (gallery.features @ queries.features[query]).masked_fill(~counts, -torch.inf)
        nearest = similarity.topk(min(8, int(counts.sum()))).indices.tolist()
        rows.append([(query, QUERY), *((first_in_gallery + i, RIGHT if right[i] else WRONG) for i in nearest)])
    return rows


def _pair_rows(result: Result, data: Pairs) -> list[list[tuple[int, tuple[int, int, int]]]]:
    """The hardest pairs: the nearest ones of different identities, and the farthest ones of the same."""
    first, second = result.features[torch.from_numpy(data.pairs)].unbind(1)
    nearest_first = torch.cosine_similarity(first, second).argsort(descending=True).numpy()
    same = data.same[nearest_first]
    hardest = [*nearest_first[~same][:4], *nearest_first[same][-4:]]
    return [[(data.pairs[p, 0], QUERY), (data.pairs[p, 1], RIGHT if data.same[p] else WRONG)] for p in hardest]


def draw_curves(results: Sequence[Result]) -> Image.Image:
    """A panel for each kind of curve, with a line for each set."""
    kinds = [kind for kind in _TITLES if any(kind in result.curves for result in results)]
    picture = Image.new("RGB", (_WIDTH * max(1, len(kinds)), _HEIGHT), "white")
    for place, kind in enumerate(kinds):
        colored = zip(results, cycle(_COLORS))
        lines = [(result.name, color, result.curves[kind]) for result, color in colored if kind in result.curves]
        picture.paste(_panel(kind, lines), (place * _WIDTH, 0))
    return picture.reduce(2)


def _panel(kind: str, lines: list[tuple[str, str, Curve]]) -> Image.Image:
    if kind == "roc":
        lines = [(name, color, Curve(np.log10(x), y)) for name, color, (x, y) in lines]
        first = min(-1, math.floor(min(curve.x[0] for _, _, curve in lines)))
        ticks = {power: f"1e{power}" if power else "1" for power in range(first, 1)}
    else:
        ticks = {rank: str(rank) for rank in (1, 10, 20, 30, 40, 50)}
    least = min(curve.y.min() for _, _, curve in lines)
    lowest = next(start for start in (0.95, 0.9, 0.75, 0.5, 0) if start <= least)  # which give round ticks

    def point(x: float, y: float) -> tuple[float, float]:
        across, up = (x - min(ticks)) / (max(ticks) - min(ticks)), (y - lowest) / (1 - lowest)
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM - up * (_BOTTOM - _TOP)

    panel = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    canvas, font = ImageDraw.Draw(panel), ImageFont.load_default(26)
    for x, label in ticks.items():
        canvas.line([point(x, lowest), point(x, 1)], "#dddddd", 2)
        canvas.text((point(x, lowest)[0], _BOTTOM + 14), label, "black", font, "mt")
    for y in np.linspace(lowest, 1, 6):
        canvas.line([point(min(ticks), y), point(max(ticks), y)], "#dddddd", 2)
        canvas.text((_LEFT - 14, point(0, y)[1]), f"{y:.2f}", "black", font, "rm")
    canvas.text(((_LEFT + _RIGHT) / 2, _TOP / 2), _TITLES[kind][0], "black", font, "mm")
    canvas.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 80), _TITLES[kind][1], "black", font, "mm")
    for row, (name, color, curve) in enumerate(lines):
        canvas.line([point(x, y) for x, y in zip(*curve, strict=True)], color, 5, "curve")
        legend_y = _BOTTOM - 34 * (len(lines) - row)
        canvas.line([(_RIGHT - 60, legend_y), (_RIGHT - 16, legend_y)], color, 5)
        canvas.text((_RIGHT - 72, legend_y), name, color, font, "rm")
    return panel
