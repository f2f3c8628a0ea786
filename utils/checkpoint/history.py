"""identities.pt: whom a checkpoint's weights were trained on, in this run and in all before it, and who is held out."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import (
    Comparison,
    Identities,
    Labelled,
    Split,
    builtin_training_set,
    join_sets,
    open_training_set,
    without_small_classes,
)
from data.holding_out import by_name_hash, seen_classes
from data.sets import Names
from data.shaping import distinct_names, with_classes
from models.pretrained import file_of
from utils.errors import UserError
from utils.messages import note, warn

from .run_folder import read_class_names
from .storage import Checkpoint, DamagedCheckpoint
from .trained import RunOptions, checkpoint_around, exported_facts, insightface_backbone, read_latest

FILE = "identities.pt"
EXPORTED_IMAGES = 4  # of each identity


@dataclass
class History:
    trained: list[Identities] = field(default_factory=list)  # each training set in turn, so the run's own is the last
    held_out: Identities | None = None
    set_aside: list[str] = field(default_factory=list)  # as in Split

    def after(self, train: Labelled) -> "History":
        """With one more training set."""
        own = Identities.of(train)
        earlier = (each.beyond(own) for each in self.trained)
        return replace(self, trained=[*filter(None, earlier), own])

    def state(self) -> dict[str, Any]:
        held_out = self.held_out and _state(self.held_out)
        return {"trained": list(map(_state, self.trained)), "held_out": held_out, "set_aside": self.set_aside}

    def for_export(self) -> torch.Tensor:
        """A few checksums of each identity's images. A model that is shipped names nobody."""
        chosen = []
        for each in self.trained:
            order = np.argsort(each.labels, kind="stable")
            labels = each.labels[order]
            chosen.append(each.checksums[order[np.arange(len(labels)) - labels.searchsorted(labels) < EXPORTED_IMAGES]])
        return torch.from_numpy(np.concatenate(chosen)).unique()

    def split(self, data: Labelled, run: str | Path, to_train: bool) -> Split:
        """Finds the held-out identities in today's data. Any that have gone, or have been trained on, are named."""
        assert self.held_out is not None
        found, names = Comparison(data, self.held_out), data.class_names
        held, out = found.same >= 0, np.zeros(len(names), bool)
        if self.set_aside:
            aside = set(self.set_aside)
            out = np.array([name in aside for name in map(str, names)])
        candidates, seen = with_classes(data, held), np.zeros(len(names), bool)
        if to_train:
            sharing = found.sharing | Comparison(data, Identities.of(candidates)).sharing  # they may have new images
            self._require_untrained([str(names[label]) for label in np.flatnonzero(sharing | held).tolist()], run)
        for each in self.trained:
            seen[held] |= Comparison(candidates, each).sharing
        held, out = held & ~seen, out | held
        lost = np.setdiff1d(np.arange(len(self.held_out.names)), found.same[held])
        if len(lost):
            warn(
                f"{len(lost):,} of the {len(self.held_out.names):,} identities that {run} holds out, such as "
                f"{self.held_out.names[lost[0]]!r}, are gone from the data or now have images that were trained on; "
                "scores on the rest don't compare with the run's earlier ones"
            )
        return Split.of(data, held, out)

    def _require_untrained(self, names: list[str], run: str | Path) -> None:
        assert self.held_out is not None
        strangers = set(names) - {*self.held_out.names, *self.set_aside}
        if strangers and (trained := strangers.intersection(self.trained[-1].names)):
            cause = f"the class {min(trained)!r} now shares images with an identity that {run} holds out"
            raise UserError(f"{cause}, so a resume would train on them: delete the copies that were added to either")


def stored_history(path: Path) -> tuple[Checkpoint, History | None]:
    """Of a checkpoint, or of a run's latest. Formats 1 and 2 have none."""

    def read(checkpoint: Checkpoint) -> History | None:
        if FILE not in checkpoint.manifest["files"]:
            return None
        try:
            saved = checkpoint.read(FILE)
        except DamagedCheckpoint as error:
            warn(f"{error.cause}; looking for its identities in the checkpoint before it")
            raise
        held_out = saved["held_out"] and _identities(saved["held_out"])
        return History(list(map(_identities, saved["trained"])), held_out, saved["set_aside"])

    return read_latest(path, read, quietly=True)  # whoever reads the weights names any other damage


def history_of(path: Path, data: Labelled) -> History:
    """Stored or worked out. `data` is the run's own, as it is today."""
    checkpoint, history = stored_history(path)
    return history or _worked_out(checkpoint, data, ())


def trained_identities(source: str, children: tuple[Path, ...] = ()) -> list[Identities] | None:
    """Whom the weights that --pretrained names have seen, or None if they don't say."""
    path = file_of(source)
    if path.is_dir() and insightface_backbone(path):
        return None
    if folder := path if path.is_dir() else checkpoint_around(path):
        checkpoint, history = stored_history(folder)
        if history is None and (checkpoint.run / "classes.jsonl").exists():
            history = _worked_out(checkpoint, None, children)
        return history.trained if history else None
    about = exported_facts(path) if path.exists() else {}  # loading the weights says what is wrong
    if "trained_on" not in about:
        return None
    checksums = about["trained_on"].numpy()
    return [Identities(Names.pack([""]), (), checksums, np.zeros(len(checksums), np.int32))]


def _worked_out(checkpoint: Checkpoint, data: Labelled | None, children: tuple[Path, ...]) -> History:
    """For formats 1 and 2: the classes of classes.jsonl were trained on, so only others can be the held-out ones."""
    options, run = RunOptions.of(checkpoint.manifest["options"]), checkpoint.run
    paths, names = list(map(Path, options.data_paths)), read_class_names(run)
    names = names[: len(names) // 4] if options.flipped_classes else names
    by_name = Identities(Names.pack(names), distinct_names(paths) if len(paths) > 1 else ())
    earlier = _inherited(checkpoint.manifest["options"]["pretrained"], (*children, run))
    is_given = data is not None
    if data is None and not paths:
        data = builtin_training_set(len(names))
    if data is None:
        with suppress(UserError):  # then the names are all that is left
            sets = [open_training_set(path, options.class_depth) for path in paths]
            data = without_small_classes(join_sets(sets, paths), options.min_images)
    if data is None:
        return _by_names_alone(run, paths, [*earlier, by_name])

    number = {name: label for label, name in enumerate(names)}
    labels = np.array([number.get(name, -1) for name in map(str, data.class_names)], np.int32)
    if not set(by_name.set_names) <= set(data.set_names) or 2 * np.count_nonzero(labels >= 0) < len(names):
        if is_given and options.hold_out:
            raise UserError(
                f"{run} knows its classes only by names such as {names[0]!r}, and the data has others, such as "
                f"{str(data.class_names[0])!r}: name its own sets, and keep their folders' names"
            )
        return _by_names_alone(run, paths, [*earlier, by_name])
    present = Identities.of(with_classes(data, labels >= 0))
    own = replace(present, names=by_name.names, labels=labels[labels >= 0][present.labels])
    trained = [*earlier, own] if len(present.names) == len(names) else [*earlier, by_name, own]
    if not (is_given and options.hold_out):
        return History(trained)

    untrained = by_name_hash(data, np.flatnonzero((labels < 0) & (np.bincount(data.labels) > 1)))
    if len(untrained) != options.hold_out:
        warn(
            f"{run} does not record its {options.hold_out:,} held-out identities, and the data now has "
            f"{len(untrained):,} that it was not trained on; scores on those don't compare with the run's earlier ones"
        )
    out = np.isin(np.arange(len(labels)), untrained[: options.hold_out])
    candidates, held = with_classes(data, out), out.copy()
    held[out] = ~(seen_classes(candidates, earlier)[0] | Comparison(candidates, own).sharing)
    split = Split.of(data, held, out)
    if split.set_aside:
        warn(
            f"{len(split.set_aside):,} identities that {run} held out, such as {split.set_aside[0]!r}, had been "
            "trained on, so its earlier scores are too high; they are left out now"
        )
    return History(trained, Identities.of(split.held_out), split.set_aside)


def _by_names_alone(run: Path, paths: list[Path], trained: list[Identities]) -> History:
    cause = (
        f"{run} stored only its classes' names, and {' and '.join(map(str, paths)) or 'its data'} no longer has them"
    )
    warn(f"{cause}, so --hold_out can't avoid them under other names: put the data back, if you can")
    return History(trained)


def _inherited(source: str | None, children: tuple[Path, ...]) -> list[Identities]:
    """What an older run's --pretrained had seen, if that is still there. A later run may have taken its folder."""
    if not source or source in ("none", "imagenet"):
        return []
    places = [Path(source), children[-1].parent / Path(source).name]  # the path counted from a folder that is unknown
    for place in places:
        if place.exists() and not any(place.resolve().is_relative_to(child) for child in children):
            with suppress(UserError):
                return trained_identities(str(place), children) or []
    note(f"{source}, from which {children[-1]} started, is not there, so --hold_out can't avoid whom it had seen")
    return []


def _state(identities: Identities) -> dict[str, Any]:
    names = identities.names
    arrays = {
        "text": names.text,
        "starts": names.starts,
        "checksums": identities.checksums,
        "labels": identities.labels,
    }
    thumbnails = _tensors(identities.thumbnails)
    return {**_tensors(arrays), "set_names": list(identities.set_names), "thumbnails": thumbnails}


def _tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in arrays.items()}


def _identities(saved: dict[str, Any]) -> Identities:
    text, starts, checksums, labels = (saved[name].numpy() for name in ("text", "starts", "checksums", "labels"))
    thumbnails = {name: tensor.numpy() for name, tensor in saved["thumbnails"].items()}
    return Identities(Names(text, starts), saved["set_names"], checksums, labels, thumbnails)
