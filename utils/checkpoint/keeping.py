"""Which of a run's checkpoints stay: the latest few, the best, and the best on any earlier validation set."""

import shutil
from contextlib import suppress
from pathlib import Path

from utils.messages import note, warn

from .run_folder import checkpoint_path, checkpoint_steps
from .storage import Checkpoint, DamagedCheckpoint, out_of_sight


def best_checkpoints(run: Path) -> list[Checkpoint]:
    """The best on each validation set, with the set that was used last at the end. The earlier step wins a tie.

    The manifests decide, and not the links, because `scp -r` turns a link into a folder, and some disks have none.
    """
    scored = []
    for folder in [*(checkpoint_path(run, step) for step in checkpoint_steps(run)), run / "checkpoints" / "best"]:
        with suppress(DamagedCheckpoint):  # it is named if it is ever needed
            if (checkpoint := Checkpoint(folder)).manifest["score"] is not None:
                scored.append(checkpoint)
    best: dict[str, Checkpoint] = {}
    for each in sorted(scored, key=lambda each: each.manifest["step"]):
        rival = best.pop(each.manifest["scored_on"], each)
        best[each.manifest["scored_on"]] = max(rival, each, key=lambda each: each.manifest["score"])
    return list(best.values())


def link_the_best(run: Path) -> None:
    """Points `best` at the best on the present validation set, and `earlier-best-STEP` at that on each other one."""
    folder, link = run / "checkpoints", run / "checkpoints" / "best"
    try:
        if link.is_dir() and not link.is_symlink():  # a copy, which goes unless it is the only one of its step
            original = checkpoint_path(run, Checkpoint(link).manifest["step"])
            link.rename(out_of_sight(link) if original.exists() else original)
        for each in reversed(best := best_checkpoints(run)):
            if each is best[-1]:
                (folder / ".best").unlink(missing_ok=True)
                (folder / ".best").symlink_to(each.folder.name)
                (folder / ".best").replace(link)
            elif not (earlier := folder / f"earlier-best-{each.manifest['step']}").exists():
                earlier.symlink_to(each.folder.name)
                cause = "the validation set's pixels or labels have changed, or --best_by has"
                note(f"{cause}, so checkpoints/best starts afresh; the earlier best is kept as {earlier}")
    except (OSError, DamagedCheckpoint) as error:
        note(f"{link} can't be made a link ({error.args[-1]}); the scripts find the best checkpoint by its scores")


def prune(run: Path, keep: int) -> None:
    """What can't be deleted is only a warning."""
    folder, best = run / "checkpoints", [each.folder for each in best_checkpoints(run)]
    for leftover in folder.glob(".deleting-*"):
        shutil.rmtree(leftover, ignore_errors=True)  # it has had its warning
    for path in (checkpoint_path(run, step) for step in checkpoint_steps(run)[:-keep]):
        if path not in best:
            try:
                shutil.rmtree(path.rename(out_of_sight(path)))  # so that it is never seen half deleted
            except OSError as error:
                warn(f"{path} can't be deleted ({error.strerror}); later saves try again")
    for link in folder.glob("earlier-best-*"):
        if not link.exists():  # the run has gone back to that set, and done better
            link.unlink()
