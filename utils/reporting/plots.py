"""ROC and CMC curves as a picture, drawn with Pillow so that no plotting library is needed."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from utils.evaluation.validation import Result
from utils.evaluation.verification import Curve

_COLORS = ("#1f6fb4", "#d9651a", "#2a9248", "#b8324b", "#7a55b3", "#5c5c5c")
_TITLES = {
    "roc": ("ROC of the cosines: true-accept rate", "false-accept rate"),
    "cmc": ("CMC: share of queries with a match", "rank"),
}
_WIDTH, _HEIGHT = 1000, 760  # drawn at twice the final size, for smooth lines
_LEFT, _TOP, _RIGHT, _BOTTOM = 100, 80, 950, 640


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
