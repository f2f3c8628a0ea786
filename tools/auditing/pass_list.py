"""The images that pass, in a form that --data_path reads with the same class names, from any working folder."""

import io
import json
import os
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np

from data import Labelled, open_training_set, reading
from data.columns import VIEWS
from data.formats.joined import manifest_of
from data.formats.recordio import Records, side_files
from data.shaping import encoded_image, has_boxes, innermost, parts_of, with_classes, with_images
from tools.outputs import write_outputs
from tools.packing.output import unfinished, write_set
from tools.reviewing.tables import are_files, set_rows
from tools.spreadsheet import csv_of
from utils.errors import UserError
from utils.files import write_durably
from utils.messages import note

from .decisions import Decisions

TABLE, FOLDER = "passed.csv", "passed"
SETS = manifest_of(Path(TABLE)).name


def write_pass_list(decisions: Decisions, indices: np.ndarray, size: tuple[int, int], out: Path) -> Path:
    """Writes the images at the ascending `indices` as a set, and gives the path to train on."""
    data, passed = decisions.data, with_images(decisions.data, indices)
    if others := [title for title in data.columns if title not in VIEWS]:
        note(f"the list of images that pass leaves out the columns {', '.join(others)}")
    passed = with_classes(passed, np.bincount(passed.labels, minlength=len(data.class_names)) > 0)

    parts = parts_of(data.images)
    if are_files(data.images) and (decisions.summary or not has_boxes(data.images)):  # --threshold alone packs crops
        (out / SETS).unlink(missing_ok=True)  # of a list that has been deleted
        sets = {out / SETS: json.dumps({"format": 1, "sets": passed.set_names}).encode()} if passed.set_names else {}
        labels = (str(passed.class_names[label]) for label in passed.labels)
        write_outputs({**sets, out / TABLE: csv_of(set_rows(passed.images, passed.columns, labels))})
        if _reads_back(out / TABLE, passed):
            return out / TABLE
        for path in (out / TABLE, *sets):
            path.unlink()
        note("a table would change names such as 7 and 7.0, so the images that pass are packed instead")
    elif len(parts) == 1 and isinstance(parts[0], Records) and not decisions.relabels:
        offsets = [innermost(data.images, int(index))[1] for index in indices]
        _select_records(Path(parts[0].path), parts[0].offsets[offsets], out / FOLDER)
        return out / FOLDER
    with unfinished(out / FOLDER) as work:
        write_set(work, passed, (encoded_image(passed.images, index) for index in range(len(indices))), size)
    return out / FOLDER


def _reads_back(table: Path, passed: Labelled) -> bool:
    """Whether the table reads back unchanged. The reader joins 7 with 7.0, strips spaces, and more."""
    try:
        with redirect_stderr(io.StringIO()), reading(shared_names="apart"):
            read = open_training_set(table)
    except UserError:
        return False
    return len(read.labels) == len(passed.labels) and all(
        read.images.name(index) == os.path.abspath(passed.images.name(index))
        and read.class_names[read.labels[index]] == str(passed.class_names[label])
        for index, label in enumerate(passed.labels)
    )


def _select_records(rec: Path, offsets: np.ndarray, folder: Path) -> None:
    """Writes a train.idx of only these offsets, beside links to the set. The link to the records comes last."""
    folder.mkdir()
    write_durably(folder / "train.idx", (b"%d\t%d\n" % each for each in enumerate(offsets)))
    link = folder / "train.rec"
    for source, name in zip([*side_files(rec), rec], [*side_files(link), link], strict=True):
        if source.exists():
            name.symlink_to(source.resolve())
