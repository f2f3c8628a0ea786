"""Which checkpoints stay: the latest few, and the best on each validation set that the run has had."""

import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from .run_folder import checkpoint_path, checkpoint_steps
from .storage import Checkpoint, DamagedCheckpoint


def is_best(run: Path, score: float, scored_on: str, val_path: list[str]) -> bool:
    rivals = [m for m in _scored(run).values() if _same_set(m, {"scored_on": scored_on, "val_path": val_path})]
    return all(score > rival["score"] for rival in rivals)


def prune_checkpoints(run: Path, keep: int) -> None:
    """The link `best` points at the best on the set that was used last. What can't be deleted is only a warning."""
    scored = _scored(run)
    best = {
        step: max((other for other in scored if _same_set(scored[other], facts)), key=lambda s: scored[s]["score"])
        for step, facts in scored.items()
    }
    folder = run / "checkpoints"
    if best:
        name = checkpoint_path(run, best[max(best)]).name
        try:
            (folder / ".best").unlink(missing_ok=True)
            (folder / ".best").symlink_to(name)
            (folder / ".best").replace(folder / "best")
        except OSError as error:
            print(f"note: {folder / 'best'} can't be made ({error.strerror}); the best is {name}")
    for leftover in folder.glob(".deleting-*"):
        shutil.rmtree(leftover, ignore_errors=True)  # it has had its warning
    for step in checkpoint_steps(run)[:-keep]:
        if step not in best.values():
            path = checkpoint_path(run, step)
            try:  # renamed first, so that it is never seen half deleted
                shutil.rmtree(path.rename(folder / f".deleting-{uuid.uuid4().hex}"))
            except OSError as error:
                print(f"warning: {path} can't be deleted ({error.strerror}); later saves try again", file=sys.stderr)


def last_sound_checkpoint(run: Path, last_good_step: int) -> str:
    """For a message. That step's own update led to the weights that fail, so a sound checkpoint is from before it."""
    steps = checkpoint_steps(run)
    sound = [step for step in steps if step < last_good_step]
    if not sound:
        return "no checkpoint is from before the update that led there, so start anew"
    first = "move the later ones out of checkpoints/, and " if sound[-1] < steps[-1] else ""
    return f"the last sound checkpoint is {checkpoint_path(run, sound[-1])}: {first}resume"


def _scored(run: Path) -> dict[int, dict[str, Any]]:
    found = {}
    for step in checkpoint_steps(run):
        with suppress(DamagedCheckpoint):  # it is named if it is ever needed
            manifest = Checkpoint(checkpoint_path(run, step)).manifest
            if manifest["score"] is not None:
                found[step] = manifest | {"val_path": manifest["options"]["val_path"][:1]}
    return found


def _same_set(rival: dict[str, Any], facts: dict[str, Any]) -> bool:
    """`scored_on` is a checksum of the set. Format 1 has a list of names there, so its sets go by their paths.

    A newer checkpoint is no rival to one of format 1, whose best therefore always stays.
    """
    if isinstance(rival["scored_on"], list):
        return rival["val_path"] == facts["val_path"]
    return rival["scored_on"] == facts["scored_on"]
