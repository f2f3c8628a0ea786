"""A saved gallery: one .npz with no pickle in it. docs/identify.md has the format."""

import json
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from models import Probe
from tools.loading.model import Model
from tools.outputs import Versions, is_a_gallery, require_output_file, version_of, write_outputs
from utils.errors import UserError, first_sentence
from utils.files import partial_file
from utils.messages import note
from utils.outputs import Inputs

from .calibration import Calibration, Threshold
from .rows import Rows

FORMAT = 2
SUFFIX = ".npz"


class Saved(NamedTuple):
    rows: Rows
    calibration: Calibration
    threshold: Threshold | None  # None if it must be worked out anew


def is_saved_gallery(path: Path) -> bool:
    """By its name; anything else is a set."""
    return path.suffix.lower() == SUFFIX and not path.is_dir()


def require_gallery_file(path: Path, inputs: Inputs, versions: Versions) -> None:
    """Refuses a path whose file is an input, no gallery, or a gallery that is not among `versions`."""
    if path.suffix.lower() != SUFFIX:
        raise UserError(f"--save {path}: end the name in {SUFFIX}")
    require_output_file("--save", path, inputs, galleries=versions)
    if path.is_file() and path.stat().st_size and not is_a_gallery(path):
        raise UserError(f"--save {path} would replace a file that is no gallery: name another")


def write_gallery(path: Path, saved: Saved, versions: Versions) -> list[int]:
    """Gives the new file's version."""
    rows, calibration, threshold = saved
    model = calibration.model
    facts = {
        "format_version": FORMAT,
        "model": model.checkpoint,
        "preprocessing": str(model.preprocessing),
        "detector": model.detector and os.path.basename(model.detector.path),
        "device": model.devices[0].type,
        "threshold": threshold and {"cosine": threshold.cosine, "basis": threshold.basis},
        "fpir_range": threshold and threshold.fpir_range,
        "fpir": calibration.fpir,
        "unseen": calibration.unseen,
        "strangers_are_given": calibration.are_given,
    }
    arrays = {"gallery": np.array(json.dumps(facts)), "probe": model.made_up_features().numpy(), **rows.arrays("")}
    if isinstance(calibration.strangers, Rows):
        arrays |= calibration.strangers.arrays("stranger_")
    version: list[int] = []

    def write(file: BinaryIO) -> None:
        np.savez(file, **arrays)  # type: ignore[arg-type]
        file.flush()
        version.extend(version_of(Path(file.name)))  # now, while no other program can save

    try:
        write_outputs({path: write}, galleries=versions)
    except KeyboardInterrupt:
        note(f"saving {path} was interrupted, so that file is as it was")
        raise
    return version


def read_gallery(path: Path, model: Model) -> tuple[Saved, list[int]]:
    """With the file's version."""
    was_cut_short = os.path.exists(partial_file(path.resolve()))
    if not os.path.exists(path):
        cause = "its first save was cut short, so make it again" if was_cut_short else "check the path"
        raise UserError(f"{path} does not exist: {cause}")
    if was_cut_short:
        note(f"a save of {path} was cut short, or is still going on; this is the gallery from before it")
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if "gallery" not in arrays:
                raise UserError(f"{path} is no saved gallery: make one from a set of images, with --save")
            facts = json.loads(arrays["gallery"].item())
            if facts["format_version"] not in range(1, FORMAT + 1):
                cause = f"has format {facts['format_version']}, and this release reads up to format {FORMAT}"
                raise UserError(f"{path} {cause}: upgrade shardhead")
            features, rows = torch.from_numpy(arrays["probe"]), Rows.from_arrays(arrays, "")
            has_strangers = facts["strangers_are_given"] or "stranger_vectors" in arrays
            strangers = Rows.from_arrays(arrays, "stranger_") if has_strangers else None
            version = version_of(file)
    except UserError:
        raise
    except Exception as error:  # the readers of zip and of NumPy raise many kinds on damaged bytes
        raise UserError(f"{path} can't be read ({first_sentence(error)}): restore it, or make it again") from None

    probe = Probe([], [], model.size, features, facts["device"])
    if not probe.agrees_with(model.made_up_features, model.devices[0]):
        raise UserError(
            f"{path} was made by another model, or with other preprocessing: by {facts['model']} as it was then, with "
            f"{facts['preprocessing']}; use that model, or make the gallery again from its images"
        )
    if facts.get("detector") and not model.detector:
        raise UserError(f"{path} holds faces that {facts['detector']} has aligned: pass that file as --detector")
    if model.detector and not facts.get("detector"):
        way_out = "drop that flag, or make the gallery again from its images with it"
        raise UserError(f"{path} was made without --detector, so its faces may be framed otherwise: {way_out}")
    calibration = Calibration(model, facts["fpir"], facts["unseen"], facts["strangers_are_given"], strangers)
    threshold = facts["threshold"] and Threshold(**facts["threshold"], fpir_range=facts.get("fpir_range"))
    if threshold and facts["fpir"] and not threshold.fpir_range:
        basis = f"{threshold.basis.removeprefix('at most ')}; pass --fpir once more for the real rate's range"
        threshold = threshold._replace(basis=basis)
    return Saved(rows, calibration, threshold), version
