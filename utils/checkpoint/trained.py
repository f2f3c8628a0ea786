"""What later work takes from a run: its backbone, its centres, and the few options that go with them."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from models import Backbone, build_backbone, load_weights, read_file
from utils.errors import UserError
from utils.options import Options
from utils.training.flags import Parser

from .run_folder import checkpoint_path, checkpoint_steps, known_options, read_class_names
from .storage import Checkpoint, DamagedCheckpoint, training_state_of_format_1

_INSIGHTFACE_SHARDS = (r"checkpoint_gpu_(\d+)\.pt", r"rank[_:](\d+)_softmax_weight\.pt")  # today's, and the older


def latest_checkpoint(path: Path) -> Checkpoint:
    """`path` is one checkpoint, or a run, which stands for its latest one whose backbone is sound."""
    return _read_latest(path)[0]


def read_trained(path: str | Path, averaged: bool = True) -> tuple[Options, dict[str, Tensor]]:
    """Of that checkpoint. If the run had --ema, it gives the average, unless `averaged` is False."""
    checkpoint, weights = _read_latest(Path(path), averaged)
    return Options(**known_options(checkpoint.manifest["options"])), weights


def _read_latest(path: Path, averaged: bool = False) -> tuple[Checkpoint, dict[str, Tensor]]:
    folders = (
        [path] if (path / "manifest.json").exists() else [checkpoint_path(path, s) for s in checkpoint_steps(path)]
    )
    for folder in reversed(folders):
        try:
            checkpoint = Checkpoint(folder)
            has_average = averaged and "ema.pt" in checkpoint.manifest["files"]
            return checkpoint, checkpoint.read("ema.pt" if has_average else "backbone.pt")
        except DamagedCheckpoint as error:
            if folder == folders[0]:
                raise UserError(f"{error}: restore it, or name another checkpoint") from None
            print(f"warning: {error}; using the checkpoint before it", file=sys.stderr)
    raise UserError(f"{path} holds no checkpoint: name a run's folder, or one of the folders in its checkpoints/")


def load_backbone(path: str | Path) -> tuple[Backbone, Options]:
    """On the CPU, in evaluation mode."""
    options, weights = read_trained(path)
    backbone = build_backbone(options.backbone, options.feature_dim, options.size)
    load_weights(backbone, weights, str(path))
    return backbone.eval(), options


def embedding_parser(description: str | None, checkpoint: str = "a run's folder, or one checkpoint in it") -> Parser:
    """With the flags of every script that embeds images."""

    def positive(text: str) -> int:
        return int(text) if int(text) > 0 else parser.error(f"--batch_size {text}: it must be above 0")

    parser = Parser(description)
    parser.add_argument("--checkpoint", required=True, metavar="RUN", help=checkpoint)
    parser.add_argument("--gpus", help="such as 0,1,2,3 or cpu (default: all GPUs, else the CPU)")
    parser.add_argument("--batch_size", type=positive, default=256, metavar="N", help="over all GPUs (default: 256)")
    parser.add_argument("--num_workers", type=int, default=8, metavar="N", help="at most one a core (default: 8)")
    return parser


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
