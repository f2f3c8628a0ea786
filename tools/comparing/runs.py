"""What a run has scored, and which runs differ only in their seed."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.checkpoint.keeping import best_checkpoints
from utils.checkpoint.run_folder import checkpoint_path, checkpoint_steps, read_metrics, read_options
from utils.checkpoint.storage import Checkpoint
from utils.errors import UserError
from utils.messages import note, warn

# These change no result. `devices` and `step` stand for --gpus and --max_steps.
_BOOKKEEPING = {
    "seed", "out_dir", "resume", "recipe", "recipe_values", "format_version", "log_every", "save_every",
    "keep_checkpoints", "profile", "rebuild_index", "num_workers", "worker_start", "gpus", "max_steps",
    "shared_names", "allow_overlap", "lenient_reading",
}  # fmt: skip
CONTENTS = ("code", "data", "weights")  # checksums of what may change under one name
Scores = dict[str, float | None]  # by their tags without val/


@dataclass
class Run:
    folder: Path
    seed: int
    options: dict[str, Any]
    scored_on: list[Any]  # a checksum of each validation set
    start: Scores  # before the first step
    best: Scores  # of the best checkpoint
    last: Scores


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A pattern such as runs/* also matches notes, tables and runs that have only begun. Each is named."""
    runs = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if not folder.exists():
            raise UserError(f"{folder} does not exist: name the runs' folders, as in runs/*")
        if not (folder / "run.json").is_file():
            if inner := next(folder.glob("*/run.json"), None):
                raise UserError(f"{folder} is no run, but holds some, such as {inner.parent}: name them by {folder}/*")
            note(f"passed over {folder}, which is not a run")
        elif run := _read_run(folder):
            runs.append(run)
        else:
            note(f"passed over {folder}, which has no checkpoint with scores")
    if not runs:
        raise UserError("none of these is a run with scores: name the runs' folders, as in runs/*")
    return runs


def _read_run(folder: Path) -> Run | None:
    record, steps = read_options(folder), checkpoint_steps(folder)
    if record["has_saved"] is not False and not steps:
        cause = "lacks its checkpoints, which say what it was scored on"
        raise UserError(f"{folder} {cause}: copy at least the manifest.json of each, or leave that run out")
    manifests = (Checkpoint(checkpoint_path(folder, step)).manifest for step in reversed(steps))
    last = next((each for each in manifests if each["score"] is not None or each["scores"]), None)
    if last is None:
        return None
    options = last["options"] | {"trainer": last["options"]["trainer"] or "train.Trainer"}
    seed, (nodes, devices, _) = options["seed"], last["layout"]
    options = {name: value for name, value in options.items() if name not in _BOOKKEEPING}
    starts = record["starts"]
    facts = {"devices": nodes * devices, "step": last["step"], "earlier": _earlier(starts), "code": _code(starts)}
    stored = last["files"].get("identities.pt")  # it stands for the data, where a run's starts don't record that
    facts["data"] = _in_turn(start.get("data") for start in starts) or (stored and f"{stored:08x}")
    facts["weights"] = _in_turn(start.get("weights") for start in starts)
    # A trainer's own flag may have one of these names.
    options = {f"own_{name}" if name in (*facts, "runs") else name: value for name, value in options.items()} | facts
    logged = {line["step"]: line for line in read_metrics(folder) if any(tag.startswith("val/") for tag in line)}

    def scores_at(step: int) -> Scores:
        if step not in logged:
            cause = f"{folder / 'metrics.jsonl'} lacks the scores of step {step}"
            raise UserError(f"{cause}: restore it, or leave that run out")
        return {tag.removeprefix("val/"): value for tag, value in logged[step].items() if tag.startswith("val/")}

    start = scores_at(0) if last["scored_on"] in last["baseline"] else {}  # unless the set has changed since
    best = [scores_at(each.manifest["step"]) for each in best_checkpoints(folder)[-1:]]
    return Run(folder, seed, options, last["checksums"], start, best[0] if best else {}, scores_at(last["step"]))


def _earlier(starts: list[dict[str, Any]]) -> str | None:
    """The options that a resume has changed, with the values that they had until then."""
    changes = [
        f"{name} {value} until step {start['after_step']}"
        for start in starts
        for name, value in start.get("changed", {}).items()
        if name not in (*_BOOKKEEPING, "val_path") and start["after_step"]
    ]
    return ", ".join(changes) or None


def _code(starts: list[dict[str, Any]]) -> str | None:
    """The commits, uncommitted changes and files that the run was trained with. People edit train.py between runs."""
    versions = []
    for start in starts:
        parts = [part for each in start["checkouts"] for part in ((each["commit"] or "")[:7], each["changes"])]
        versions.append(" ".join(filter(None, [*parts, *start.get("copies", {}).values()])))
    return _in_turn(versions)


def _in_turn(versions: Iterable[str | None]) -> str | None:
    return ", then ".join(dict.fromkeys(filter(None, versions))) or None


def grouped(runs: Sequence[Run], ignored: Collection[str]) -> list[list[Run]]:
    """Groups the runs that differ only in their seed. Sets are compared by their content, and not their paths."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        options = {name: value for name, value in run.options.items() if name not in (*ignored, "val_path")}
        groups.setdefault(json.dumps(options, sort_keys=True), []).append(run)
    for first, *others in groups.values():
        seeds = {first.seed: first}
        for run in others:
            if run.scored_on != first.scored_on:
                cause = "were scored on different validation sets, so their scores can't be averaged"
                raise UserError(f"{first.folder} and {run.folder} {cause}: compare the runs of one set at a time")
            if (twin := seeds.setdefault(run.seed, run)) is not run:
                warn(f"{twin.folder} and {run.folder} have the same seed, so their group's deviation may be too small")
    _warn_of_other_sets([group[0] for group in groups.values()])
    return list(groups.values())


def _warn_of_other_sets(runs: list[Run]) -> None:
    """A checksum is of the resized pixels, so between image sizes only the flags can tell."""
    first, *others = runs
    for run in others:
        is_the_same = run.scored_on == first.scored_on
        if run.options["image_size"] != first.options["image_size"]:
            is_the_same = all(run.options[name] == first.options[name] for name in ("val_path", "hold_out"))
        if not is_the_same:
            warn(f"{first.folder} and {run.folder} were scored on different validation sets; don't compare their rows")
            return
