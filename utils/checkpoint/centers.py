"""The class centres of a finished run, ours or InsightFace's, read a piece at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from models import read_file
from utils.errors import UserError

from .format_1 import training_state_of_format_1
from .run_folder import read_class_names
from .storage import Checkpoint, DamagedCheckpoint
from .trained import latest_checkpoint

_INSIGHTFACE_SHARDS = (r"checkpoint_gpu_(\d+)\.pt", r"rank[_:](\d+)_softmax_weight\.pt")  # today's, and the older


@dataclass
class SavedCenters:
    names: list[str]  # of the classes, in order. A head with --num_classes has more rows, which have no name.
    sub_centers: int
    feature_dim: int
    pieces: Callable[[], Iterator[tuple[int, Tensor]]]  # each piece's first row, and its rows [n, D] on the host
    margin_state: dict[str, Any] | None = None  # the loss's name as "loss", and its running values as "state"
    set_name: str | None = None  # of its training set, if it had just one
    is_insightface: bool = False


def read_centers(path: str | Path) -> SavedCenters:
    """`path` is a run, one of its checkpoints, or the folder of an InsightFace run."""
    if not (path := Path(path)).is_dir():
        raise UserError(f"{path} is not a run's folder, so it has no centres: name one")
    return _of_insightface(path) if insightface_shards(path) else _of_run(latest_checkpoint(path))


def insightface_shards(folder: Path) -> list[Path]:
    """In the numeric order of their ranks."""
    for pattern in _INSIGHTFACE_SHARDS if folder.is_dir() else ():
        found = {int(match[1]): file for file in folder.iterdir() if (match := re.fullmatch(pattern, file.name))}
        if absent := set(range(max(found, default=-1))) - set(found):
            raise UserError(f"{folder} lacks the file of rank {min(absent)}, so its head is short of rows: restore it")
        if found:
            return [found[rank] for rank in range(len(found))]
    return []


def insightface_backbone(folder: Path) -> Path | None:
    """The file whose backbone belongs to the run's centres."""
    shards = insightface_shards(folder)
    if shards and shards[0].name.startswith("checkpoint"):
        return shards[0]
    return next((folder / name for name in ("backbone.pth", "model.pt") if (folder / name).is_file()), None)


def _of_run(checkpoint: Checkpoint) -> SavedCenters:
    options, files = checkpoint.manifest["options"], checkpoint.pieces("head")
    names, k = read_class_names(checkpoint.folder.resolve().parents[1]), options["sub_centers"]
    if (rows := sum(map(len, files.values()))) < len(names) * k:
        cause = f"has {rows // k:,} centres for the {len(names):,} classes of its classes.jsonl"
        raise UserError(f"{checkpoint.folder} {cause}, so its head is short of rows: restore the run's own files")

    def read(name: str) -> Any:
        try:
            return checkpoint.read(name)
        except DamagedCheckpoint as error:
            raise UserError(f"{error}: restore it, or name another checkpoint") from None

    def pieces() -> Iterator[tuple[int, Tensor]]:
        return ((files[name].start, read(name)["weight"]) for name in sorted(files, key=lambda name: files[name].start))

    training = read("training.pt")
    if checkpoint.manifest["format_version"] == 1:
        training = training_state_of_format_1(training, options["loss"])
    margin = {"loss": options["loss"], "state": training["head"]["module"]}
    set_name = Path(options["data_path"]).name if isinstance(options["data_path"], str) else None
    return SavedCenters(names, k, options["feature_dim"], pieces, margin, set_name)


def _of_insightface(folder: Path) -> SavedCenters:
    """Joined, row i is the class whose label in the RecordIO file is i."""
    files = insightface_shards(folder)

    def pieces() -> Iterator[tuple[int, Tensor]]:
        first = 0
        for file in files:
            rows = read_file(file)
            if not isinstance(rows, Tensor):
                rows = rows.get("state_dict_softmax_fc", {}).get("weight") if isinstance(rows, dict) else None
            if not isinstance(rows, Tensor) or rows.dim() != 2:
                raise UserError(f"{file} holds no centres, so the head is short of rows: restore it")
            yield first, rows.detach()
            first += len(rows)

    shapes = [rows.shape for _, rows in pieces()]
    sizes = [shape[0] for shape in shapes]
    if sizes != sorted(sizes, reverse=True) or sizes[0] - sizes[-1] > 1 or len({shape[1] for shape in shapes}) > 1:
        listed = ", ".join(f"{size:,}" for size in sizes[:16])
        raise UserError(f"{folder}: its ranks have {listed} centres, so some are short of rows: restore them")
    return SavedCenters(list(map(str, range(sum(sizes)))), 1, shapes[0][1], pieces, is_insightface=True)
