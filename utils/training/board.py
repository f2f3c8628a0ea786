"""What TensorBoard shows. Nothing here grows with the number of classes."""

import json
import os
import re
import threading
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data import Labelled, QueryGallery
from utils.evaluation.pictures import draw_curves, evenly_spaced, grid, nearest_matches, thumbnail
from utils.evaluation.validation import Result

PROJECTED_IMAGES = 600
# TensorBoard sorts its groups by name and opens the first two, so these tags get a copy in a group that sorts early.
AT_A_GLANCE = re.compile(r"train/(loss|accuracy)|val/(.+/)?(map|rank1|accuracy|tar_at_far_1e-4)")


class Board:
    def __init__(self, run: Path, first_step: int, options: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter  # here, so that loader workers never import it

        # If the disk fills, the writer's thread would print a traceback. Our next write raises the same error.
        self._excepthook = threading.excepthook
        threading.excepthook = self._unless_from_the_disk
        self.writer = SummaryWriter(str(run), purge_step=first_step, flush_secs=20)  # hides steps taken again
        self._options = options
        self.writer.add_custom_scalars({"devices": {"peak memory (GiB)": ["Multiline", ["memory/.*"]]}})
        as_code = "\n".join(f"    {line}" for line in json.dumps(options, indent=2).splitlines())  # not as Markdown
        self.writer.add_text("options", as_code, first_step)

    def scalars(self, step: int, scalars: Mapping[str, float | None]) -> None:
        for tag, value in scalars.items():
            if value is not None:
                self.writer.add_scalar(tag, value, step)
                if AT_A_GLANCE.fullmatch(tag):
                    self.writer.add_scalar(f"at_a_glance/{tag}", value, step)

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            threading.excepthook = self._excepthook

    def histogram(self, step: int, tag: str, vector: Tensor) -> None:
        finite = vector[vector.isfinite()]
        if len(finite):
            self.writer.add_histogram(tag, finite.double(), step, bins=30)  # type: ignore[arg-type]

    def batch(self, step: int, images: Tensor) -> None:
        self.writer.add_image("train/batch", grid(images[:32], 8), step, dataformats="HWC")

    def matches(self, step: int, tag: str, result: Result, image_size: tuple[int, int]) -> None:
        self.writer.add_image(tag, nearest_matches(result, image_size), step, dataformats="HWC")

    def curves(self, step: int, tag: str, result: Result) -> None:
        if result.curves:
            self.writer.add_image(tag, np.array(draw_curves([result]).convert("RGB")), step, dataformats="HWC")

    def projector(self, step: int, result: Result) -> None:
        """Runs of ten neighbours, which mostly share an identity, from all over the set."""
        data, total = result.data, len(result.features)
        starts = evenly_spaced(total, PROJECTED_IMAGES // 10)
        chosen = sorted({index for start in starts for index in range(start, min(start + 10, total))})

        def identity(index: int) -> object:
            if isinstance(data, Labelled):
                return data.class_names[data.labels[index]]
            return data.identities[index] if isinstance(data, QueryGallery) else "unknown"

        rows = [[_plain(identity(index)), _plain(os.path.basename(data.images.name(index)))] for index in chosen]
        thumbnails = (
            torch.stack([thumbnail(data.images, index, (40, 40)) for index in chosen]).permute(0, 3, 1, 2) / 255
        )
        with redirect_stdout(None):  # it chatters when a resumed run reaches the same step
            self.writer.add_embedding(
                result.features[chosen], rows, thumbnails, step, result.name, ["identity", "image"]
            )

    def final_scores(self, step: int, last: Mapping[str, float | None], best: Mapping[str, float | None]) -> None:
        """`best` are those of the best checkpoint."""
        options = {name: v if isinstance(v, int | float) else _plain(v) for name, v in self._options.items()}
        final = {f"final/{tag}": value for tag, value in last.items() if value is not None}
        final |= {f"best/{tag}": value for tag, value in best.items() if value is not None}
        self.writer.flush()  # add_hparams opens a newer event file, and a live reader may never look back
        self.writer.add_hparams(options, final, run_name=".", global_step=step)

    def _unless_from_the_disk(self, failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, OSError):
            self._excepthook(failure)


def _plain(name: object) -> str:
    """One cell of text: a tab or a line break would shift every label after it."""
    text = re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]", lambda match: ascii(match[0])[1:-1], str(name))
    return text.encode(errors="backslashreplace").decode()
