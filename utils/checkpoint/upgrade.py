"""Turns what earlier releases stored into today's form as it is read. No other module knows of them."""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data import (
    Identities,
    Labelled,
    Split,
    builtin_training_set,
    join_sets,
    open_training_set,
    reading,
    without_small_classes,
)
from data.holding_out import by_name_hash
from data.identities import compare
from data.joining import distinct_names
from data.sets import Names
from data.shaping import with_classes
from heads import MARGINS
from utils.errors import UserError
from utils.messages import note, warn
from utils.options import DEFAULTS, list_of_paths

# A run that began without this option keeps its classes and its validation sets, which may overlap. They are read with
# recycle bins, without rare formats, with no classes merged, and with no question about pairs, parts or species.
_AS_IT_BEGAN = {"lenient_reading": ["data_path", "val_path"]}


def manifest(saved: dict[str, Any]) -> dict[str, Any]:
    """Options that came later get their defaults. A "caveat" is a warning for whoever takes the moving average."""
    options = DEFAULTS | _AS_IT_BEGAN | {"trainer": None} | saved["options"]
    steps_per_epoch = options["num_images"] // options["batch_size"]
    today = {"scores": {}, "baseline": {}, "steps_per_epoch": steps_per_epoch} | saved | {"options": options}
    if "checksums" not in saved:  # it knows the first validation set's at most, and the others' paths
        today["checksums"] = [saved["scored_on"], *options["val_path"][0 if options["hold_out"] else 1 :]]
    if saved["format_version"] == 1:  # it knew its validation set only by its path
        today["scored_on"] = str(saved["scored_on"])
    if saved["format_version"] == 2 and "ema.pt" in saved["files"]:  # its average began at the initial weights
        share = options["ema"] ** (saved["step"] - saved["skipped"][0])
        if share > 0.5:
            today["files"] = {name: checksum for name, checksum in saved["files"].items() if name != "ema.pt"}
        if share > 0.05:
            outcome = "so its training weights are used" if share > 0.5 else "so it may score badly"
            today["caveat"] = f"{share:.0%} of the moving average is the weights that it began with, {outcome}"
    return today


def training_state(saved: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """Of training.pt. Format 1 has four flat dicts, with optimiser state under "parameter/state"."""
    if manifest["format_version"] == 2 and "ema" in saved:
        saved["ema"]["steps"] = sys.maxsize  # it had the full decay from the start
        if "ema.pt" not in manifest["files"]:
            del saved["ema"]
    if manifest["format_version"] > 1:
        return saved
    by_parameter: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in saved["backbone optimiser"].items():
        parameter, name = key.rsplit("/", 1)
        by_parameter[parameter][name] = tensor
    optimizer, loss = "AdamW" if "step" in saved["head optimiser"] else "SGD", manifest["options"]["loss"]
    margin = saved[f"loss {loss}"]
    return {
        "backbone": {
            "kind": f"the optimiser {optimizer}",
            "optimizer": {"state": dict(by_parameter), "param_groups": []},
        },
        "head": {
            "kind": f"the loss {MARGINS[loss].__name__ if loss in MARGINS else loss}",
            "module": {key: tensor for key, tensor in margin.items() if "/" not in key},
            "optimizer": {key: tensor for key, tensor in margin.items() if "/" in key} | saved["head optimiser"],
        },
        "loss_scale": {"kind": "fp16" if saved["loss scale"] else "no loss scaling", "module": saved["loss scale"]},
    }


def run_record(saved: dict[str, Any]) -> dict[str, Any]:
    """Of run.json. Neither format says whether the run has saved, and format 1 lacks its recipe's lines."""
    is_a_file = str(saved.get("recipe")).lower().endswith(".toml")  # whose lines all count as edited, unlike ours
    return {"recipe_values": {} if is_a_file else None, "starts": [], "has_saved": None} | _AS_IT_BEGAN | saved


def history(
    options: dict[str, Any], run: Path, names: list[str], data: Labelled | None, earlier: list[Identities]
) -> tuple[list[Identities], Identities | None, list[str]]:
    """What identities.pt would hold. The run trained on the classes of `names`, so only others can be held out.

    `data` is the run's own as it is today, if the caller has it. `earlier` is whom its first weights had seen.
    """
    paths = list(map(Path, list_of_paths(options["data_path"])))
    names = names[: len(names) // 4] if options["flipped_classes"] else names
    by_name = Identities(Names.pack(names), distinct_names(paths) if len(paths) > 1 else ())
    hold_out = 0 if data is None else options["hold_out"]
    if data is None and not paths:
        data = builtin_training_set(len(names))
    if data is None:
        with suppress(UserError), reading(lenient=True):  # then the names are all that is left
            sets = [open_training_set(path, options["class_depth"]) for path in paths]
            data = without_small_classes(join_sets(sets, paths), options["min_images"])

    number = {name: label for label, name in enumerate(names)}
    labels = np.array([number.get(str(name), -1) for name in data.class_names] if data else [], np.int32)
    if not (data and set(by_name.set_names) <= set(data.set_names) and 2 * (labels >= 0).sum() >= len(names)):
        if data and hold_out:
            raise UserError(
                f"{run} knows its classes only by names such as {names[0]!r}, and the data has others, such as "
                f"{str(data.class_names[0])!r}: name its own sets, and keep their folders' names"
            )
        place = " and ".join(map(str, paths)) or "its data"
        cause = f"{run} stored only its classes' names, and {place} no longer has them"
        warn(f"{cause}, so they can't be recognised under other names: put the data back, if you can")
        return [*earlier, by_name], None, []
    present = Identities.of(with_classes(data, labels >= 0))
    own = replace(present, names=by_name.names, labels=labels[labels >= 0][present.labels])
    trained = [*earlier, own] if len(present.names) == len(names) else [*earlier, by_name, own]
    if not hold_out:
        return trained, None, []

    untrained = by_name_hash(data, np.flatnonzero((labels < 0) & (np.bincount(data.labels) > 1)))
    if len(untrained) != hold_out:
        warn(
            f"{run} does not record its {hold_out:,} held-out identities, and the data now has "
            f"{len(untrained):,} that it was not trained on; scores on those don't compare with the run's earlier ones"
        )
    out = np.isin(np.arange(len(labels)), untrained[:hold_out])
    candidates, held = with_classes(data, out), out.copy()
    known = compare(candidates, earlier)
    held[out] = ~(known.by_image | known.by_name | compare(candidates, [own]).by_image)
    split = Split.of(data, held, out)
    if split.set_aside:
        warn(
            f"{len(split.set_aside):,} identities that {run} held out, such as {split.set_aside[0]!r}, had been "
            "trained on, so its earlier scores are too high; they are left out now"
        )
    return trained, Identities.of(split.held_out), split.set_aside


def inherited(
    source: str | None, children: tuple[Path, ...], trained_identities: Callable[..., list[Identities] | None]
) -> list[Identities]:
    """Whom `source` had seen, from which the last of the `children` started. One of them may now have its folder."""
    if not source or source in ("none", "imagenet"):
        return []
    places = [Path(source), children[-1].parent / Path(source).name]  # the path counted from a folder that is unknown
    for place in places:
        if place.exists() and not any(place.resolve().is_relative_to(child) for child in children):
            with suppress(UserError):
                return trained_identities(str(place), children) or []
    note(f"{source}, from which {children[-1]} started, is not there, so whom it had seen is unknown")
    return []
