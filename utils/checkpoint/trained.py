"""What later work takes from a run: its backbone, its centres, and the few options that go with them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

import data
from models import Probe, read_file
from utils.errors import UserError
from utils.messages import warn
from utils.options import DEFAULTS, list_of_paths, parse_size

from .keeping import best_checkpoints
from .run_folder import checkpoint_path, checkpoint_steps, read_class_names
from .storage import Checkpoint, DamagedCheckpoint

_Content = TypeVar("_Content")
_INSIGHTFACE_SHARDS = (r"checkpoint_gpu_(\d+)\.pt", r"rank[_:](\d+)_softmax_weight\.pt")  # today's, and the older


@dataclass(frozen=True)
class RunOptions:
    """Those of a run's options that its model and its data need. The others may name code that is not here."""

    backbone: str
    backbone_args: list[str]
    feature_dim: int
    image_size: str
    flip: float
    data_path: str | list[str] | None
    val_path: list[str]
    class_depth: int
    min_images: int
    hold_out: int
    flipped_classes: bool
    shared_names: str | None
    lenient_reading: list[str]

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "RunOptions":
        """Options that came after the record was written keep their defaults."""
        return cls(**{option.name: record.get(option.name, DEFAULTS.get(option.name)) for option in fields(cls)})

    def reading(self, flag: str = "data_path") -> AbstractContextManager[None]:
        """Inside it, sets are read as the run read those of that flag."""
        return data.reading(shared_names=self.shared_names, lenient=flag in self.lenient_reading)

    @property
    def size(self) -> tuple[int, int]:
        return parse_size(self.image_size)

    @property
    def mirror(self) -> bool:
        return self.flip > 0

    @property
    def data_paths(self) -> list[str]:
        return list_of_paths(self.data_path)


class Trained(NamedTuple):
    options: RunOptions
    weights: dict[str, Tensor]  # the backbone's
    probe: Probe | None
    trainer: str | None  # its class


def another_network(path: str | Path, name: str, trainer: str | None = None) -> UserError:
    cause = "its code has changed since: restore that, as `starts` in its run's run.json records it"
    if trainer not in (None, "train.Trainer"):
        cause = (
            f"{trainer} changed it in build(), or its code has changed since: register a backbone that is as it "
            "was in training, and pass --code FILE --backbone NAME"
        )
    return UserError(f"{path}: the backbone {name} computes other features than it did then, probably because {cause}")


def read_trained(path: str | Path, averaged: bool = True) -> Trained:
    """If the run had --ema, the weights are the average, unless `averaged` is False."""

    def read(checkpoint: Checkpoint) -> Trained:
        file, record = checkpoint.weights_file(averaged), checkpoint.manifest["options"]
        return Trained(RunOptions.of(record), checkpoint.read(file), checkpoint.probe(file), record["trainer"])

    checkpoint, trained = read_latest(Path(path), read)
    if averaged and "caveat" in checkpoint.manifest:
        warn(f"in {checkpoint.folder}, {checkpoint.manifest['caveat']}")
    return trained


def checkpoint_around(file: Path) -> Path | None:
    """The checkpoint's folder, if the file is a checkpoint's weights."""
    return file.parent if file.name in ("backbone.pt", "ema.pt") and (file.parent / "manifest.json").exists() else None


def exported_facts(file: Path) -> dict[str, Any]:
    """What export.py has stored beside the weights. It is empty for any other file."""
    status = file.stat()
    return _facts_of(file, version=(status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1)  # one start asks several times, and each answer would read all the weights
def _facts_of(file: Path, version: tuple[int, int, int]) -> dict[str, Any]:
    return getattr(read_file(file), "_metadata", {}).get("shardhead", {})


class StoredBackbone(NamedTuple):
    name: str
    args: list[str]
    feature_dim: int
    size: tuple[int, int]
    probe: Probe | None


def stored_backbone(source: str, averaged: bool = False) -> StoredBackbone | None:
    """What a run, a checkpoint, its weights or an export says of its backbone. It is None for any other source."""
    path, facts = Path(source), {}
    folder = checkpoint_around(path)
    if folder or (source and _checkpoints_in(path)):

        def read(checkpoint: Checkpoint) -> Probe | None:
            return checkpoint.probe(path.name if folder else checkpoint.weights_file(averaged))

        checkpoint, probe = read_latest(folder or path, read, quietly=True)
        run = RunOptions.of(checkpoint.manifest["options"])
        return StoredBackbone(run.backbone, run.backbone_args, run.feature_dim, run.size, probe)
    with suppress(UserError, OSError):  # loading its weights will say what is wrong
        facts = exported_facts(path) if path.is_file() else {}
    if "backbone" not in facts:
        return None
    size, probe = (facts["height"], facts["width"]), Probe(**facts["probe"]) if "probe" in facts else None
    return StoredBackbone(facts["backbone"], facts.get("backbone_args", []), facts["feature_dim"], size, probe)


def latest_checkpoint(path: Path) -> Checkpoint:
    """The latest one whose backbone is sound."""
    return read_latest(path, lambda checkpoint: checkpoint.read("backbone.pt"))[0]


def read_latest(
    path: Path, read: Callable[[Checkpoint], _Content], quietly: bool = False
) -> tuple[Checkpoint, _Content]:
    """`path` is one checkpoint, or a run, which stands for its latest one in which `read` meets no damage."""
    folders = _checkpoints_in(path)
    for folder in reversed(folders):
        try:
            checkpoint = Checkpoint(folder)
            return checkpoint, read(checkpoint)
        except DamagedCheckpoint as error:
            if folder == folders[0]:
                raise
            if not quietly:
                warn(f"{error.cause}; using the checkpoint before it")
    raise UserError(f"{path} holds no checkpoint: name a run's folder, or one of the folders in its checkpoints/")


def _checkpoints_in(path: Path) -> list[Path]:
    place = Path(os.path.abspath(path))
    is_a_lost_link = place.parts[-2:] == ("checkpoints", "best") and not place.is_symlink()
    if is_a_lost_link and (best := best_checkpoints(place.parents[1])):
        return [best[-1].folder]
    return [path] if (path / "manifest.json").exists() else [checkpoint_path(path, n) for n in checkpoint_steps(path)]


@dataclass
class SavedCenters:
    names: list[str]  # of the classes, in order. A head with --num_classes has more rows, which have no name.
    sub_centers: int
    feature_dim: int
    pieces: Callable[[], Iterator[tuple[int, Tensor]]]  # each piece's first row, and its rows [n, D] on the host
    margin_state: dict[str, Any] | None = None  # the loss's name as "loss", and its running values as "state"
    is_insightface: bool = False


def read_centers(path: Path) -> SavedCenters:
    """`path` is a run, one of its checkpoints, or the folder of an InsightFace run."""
    if not path.is_dir():
        raise UserError(f"{path} is not a run's folder, so it has no centres: name one")
    return _of_insightface(path) if insightface_shards(path) else centers_of(latest_checkpoint(path))


def insightface_shards(folder: Path) -> list[Path]:
    """The files of its head, in the order of their ranks."""
    for pattern in _INSIGHTFACE_SHARDS:
        found = {}
        for file in folder.iterdir():
            if match := re.fullmatch(pattern, file.name):
                found[int(match[1])] = file
        if absent := set(range(max(found, default=-1))) - set(found):
            raise UserError(f"{folder} lacks the file of rank {min(absent)}, so its head is short of rows: restore it")
        if found:
            return [found[rank] for rank in range(len(found))]
    return []


def insightface_backbone(folder: Path) -> Path | None:
    """The file whose backbone belongs to the centres, if the folder is a run of InsightFace's."""
    if (folder / "run.json").exists():
        return None
    shards = insightface_shards(folder)
    if shards and shards[0].name.startswith("checkpoint"):
        return shards[0]
    return next((folder / name for name in ("backbone.pth", "model.pt") if (folder / name).is_file()), None)


def centers_of(checkpoint: Checkpoint) -> SavedCenters:
    options, files = checkpoint.manifest["options"], checkpoint.pieces("head")
    names, k = read_class_names(checkpoint.run), options["sub_centers"]
    rows = sum(map(len, files.values()))
    if rows < len(names) * k:
        cause = f"has {rows // k:,} centres for the {len(names):,} classes of its classes.jsonl"
        raise UserError(f"{checkpoint.folder} {cause}, so its head is short of rows: restore the run's own files")

    def pieces() -> Iterator[tuple[int, Tensor]]:
        for name in sorted(files, key=lambda name: files[name].start):
            yield files[name].start, checkpoint.read(name)["weight"]

    training = checkpoint.training_state()
    margin = {"loss": options["loss"], "state": training["head"]["module"]}
    return SavedCenters(names, k, options["feature_dim"], pieces, margin)


def _of_insightface(folder: Path) -> SavedCenters:
    """With the ranks' files joined, row i is the class whose label in the RecordIO file is i."""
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
