"""Which of a run's checkpoints stay: the latest few, the best, and the best on any earlier validation set."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

from utils.messages import note, warn

from .run_folder import checkpoint_path, checkpoint_steps
from .storage import Checkpoint, DamagedCheckpoint, out_of_sight


def best_checkpoints(run: Path) -> list[Checkpoint]:
    """The best on each validation set, with the present set's at the end. The earlier step wins a tie.

    The manifests decide, and not the links, because `scp -r` turns a link into a folder, and some disks have none.
    """
    steps, checkpoints = checkpoint_steps(run), []
    for folder in [*(checkpoint_path(run, step) for step in steps), run / "checkpoints" / "best"]:
        with suppress(DamagedCheckpoint):  # it is named if it is ever needed
            if (checkpoint := Checkpoint(folder)).manifest["step"] <= max(steps, default=math.inf):
                checkpoints.append(checkpoint)
    best: dict[str, Checkpoint] = {}
    for each in sorted(checkpoints, key=lambda each: each.manifest["step"]):
        key = each.manifest["scored_on"]
        if rivals := [one for one in (best.pop(key, None), each) if one and one.manifest["score"] is not None]:
            best[key] = max(rivals, key=lambda one: one.manifest["score"])
    return list(best.values())


def link_the_best(run: Path) -> None:
    """Points `best` at the best on the present validation set, and `earlier-best-STEP` at that on each other one."""
    folder, link = run / "checkpoints", run / "checkpoints" / "best"
    try:
        if link.is_dir() and not link.is_symlink():  # a copy, which goes unless it is the only one of its step
            step = Checkpoint(link).manifest["step"]
            is_abandoned = step > checkpoint_steps(run)[-1]  # the run has gone back to before it
            place = folder / f"abandoned-best-{step}" if is_abandoned else checkpoint_path(run, step)
            link.rename(out_of_sight(link) if place.exists() else place)
        best = best_checkpoints(run)
        if best:
            (folder / ".best").unlink(missing_ok=True)
            (folder / ".best").symlink_to(best[-1].folder.name)
            (folder / ".best").replace(link)
        earlier = {folder / f"earlier-best-{each.manifest['step']}": each for each in best[:-1]}
        for path in {*earlier, *folder.glob("earlier-best-*")}:
            if path not in earlier and path.is_symlink():  # the run has gone back to that set
                path.unlink()
            elif not path.exists():
                path.symlink_to(earlier[path].folder.name)
                cause = "the validation set's pixels or labels have changed, or --best_by has"
                note(f"{cause}, so checkpoints/best is now the best by that; the earlier best is kept as {path}")
    except (OSError, DamagedCheckpoint) as error:
        note(f"{link} can't be made a link ({error.args[-1]}); the scripts find the best checkpoint by its scores")


def prune(run: Path, keep: int) -> None:
    """Deletes all but the last `keep` checkpoints and the best ones. A failure only warns."""
    folder, best = run / "checkpoints", [each.folder for each in best_checkpoints(run)]
    for leftover in folder.glob(".deleting-*"):
        shutil.rmtree(leftover, ignore_errors=True)  # it has had its warning
    for path in (checkpoint_path(run, step) for step in checkpoint_steps(run)[:-keep]):
        if path not in best:
            try:
                shutil.rmtree(path.rename(out_of_sight(path)))  # so that it is never seen half deleted
            except OSError as error:
                warn(f"{path} can't be deleted ({error.strerror}); later saves try again")
