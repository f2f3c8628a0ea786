"""identities.pt: whom a checkpoint's weights were trained on, in this run and in all before it, and who is held out."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import Identities, Labelled, Split
from data.identities import compare, match
from data.sets import Names
from data.shaping import with_classes
from models.pretrained import file_of
from utils.errors import UserError
from utils.messages import warn

from . import upgrade
from .run_folder import read_class_names
from .storage import Checkpoint, DamagedCheckpoint
from .trained import checkpoint_around, exported_facts, insightface_backbone, read_latest

FILE = "identities.pt"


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

    def split(self, data: Labelled, run: str | Path, to_train: bool) -> Split:
        """Finds the held-out identities in today's data. Any that have gone, or have been trained on, are named."""
        assert self.held_out is not None
        names, own = list(map(str, data.class_names)), set(self.trained[-1].names)
        same = match(data, self.held_out, "same")  # it is the run's own data, so its numbers are no accident
        sharing, aside = compare(data, [self.held_out], "apart").by_image, set(self.set_aside)
        found = (same >= 0) & (sharing | [name not in own for name in names])
        candidates, held = with_classes(data, found), found.copy()
        if to_train:
            sharing |= compare(data, [Identities.of(candidates)], "apart").by_image  # they may have new images
            known = aside.union(self.held_out.names)
            if trained := own.intersection(names[label] for label in np.flatnonzero(sharing).tolist()) - known:
                cause = f"the class {min(trained)!r} now shares images with an identity that {run} holds out"
                raise UserError(f"{cause}, so a resume would train on them: delete the copies that were added")
        held[found] = ~compare(candidates, self.trained, "apart").by_image
        lost = np.setdiff1d(np.arange(len(self.held_out.names)), same[held])
        if len(lost):
            warn(
                f"{len(lost):,} of the {len(self.held_out.names):,} identities that {run} holds out, such as "
                f"{self.held_out.names[lost[0]]!r}, are gone from the data or now have images that were trained on; "
                "scores on the rest don't compare with the run's earlier ones"
            )
        return Split.of(data, held, found | [name in aside for name in names])


def stored_history(path: Path) -> tuple[Checkpoint, History | None]:
    """Of a checkpoint, or of a run's latest, and None if it stores none."""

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
    """The history of a checkpoint or a run. `data` is the run's own, as it is today."""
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
    return [Identities.nameless(about["trained_on"].numpy())] if "trained_on" in about else None


def _worked_out(checkpoint: Checkpoint, data: Labelled | None, children: tuple[Path, ...]) -> History:
    options, run = checkpoint.manifest["options"], checkpoint.run
    earlier = upgrade.inherited(options["pretrained"], (*children, run), trained_identities)
    return History(*upgrade.history(options, run, read_class_names(run), data, earlier))


def _state(identities: Identities) -> dict[str, Any]:
    names = identities.names
    arrays = {
        "text": names.text,
        "starts": names.starts,
        "checksums": identities.checksums,
        "labels": identities.labels,
    }
    tensors = {name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in arrays.items()}
    return {**tensors, "set_names": list(identities.set_names), "thumbnails": {}}  # format 3 has that key


def _identities(saved: dict[str, Any]) -> Identities:
    text, starts, checksums, labels = (saved[name].numpy() for name in ("text", "starts", "checksums", "labels"))
    return Identities(Names(text, starts), saved["set_names"], checksums, labels)
