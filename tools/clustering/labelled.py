"""The labelled images that choose the thresholds, and show how far the groups can be trusted."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data import DamagedImages, Labelled, QueryGallery, open_validation_set
from data.identities import compare
from data.reading import READING
from data.sets import distinct_in_each, sightings_in
from data.shaping import with_classes, with_images
from tools.loading.model import Model
from tools.loading.run import held_out_set
from tools.reviewing.tables import LeftOut
from utils.errors import UserError
from utils.messages import note

from .scores import Trial, places_within

MOST_IMAGES, MOST_OF_ONE = 4000, 40  # in all, and of an identity
BY_HAND = "set both --link_threshold and --merge_threshold by hand"


def open_labelled(path: Path | None, model: Model, class_depth: int) -> Labelled:
    """A sample of the identities at `path` that the model has not seen, or else of the run's held-out ones."""
    if path:
        data = _unseen(path, model, class_depth)
    elif model.run and model.run.hold_out and model.run.data_paths:
        if lost := [each for each in model.run.data_paths if not Path(each).exists()]:
            raise UserError(
                f"the run's held-out identities were in {lost[0]}, which is gone: name others by --val_path"
            )
        data = held_out_set(Path(model.checkpoint), model.run, model.run.data_paths)
    else:
        cause = "the thresholds come from labelled identities that the model has not seen, and it holds none out"
        raise UserError(f"{cause}: name some by --val_path, or {BY_HAND}")
    model.require_suitable(data.images, data.columns, path or "the held-out identities")
    return with_images(data, sample_of(data.labels))


def sample_of(labels: np.ndarray) -> np.ndarray:
    """The indices of whole identities, drawn at random. Those with several images come first."""
    draw, sizes = np.random.default_rng(0), np.bincount(labels)
    rows = np.flatnonzero(places_within(labels, draw.random(len(labels))) < MOST_OF_ONE)
    turns = draw.random(len(sizes)) + (sizes < 2)
    return np.sort(rows[turns[labels[rows]].argsort()[:MOST_IMAGES]])


def embed_labelled(data: Labelled, model: Model, pile_size: int, left_out: LeftOut) -> tuple[Tensor, Trial]:
    damaged = DamagedImages("used as labelled")
    found = model.embed_set(data.images, data.columns, damaged, wanted="subject")
    left_out.add("labelled", data.images, damaged, found.passed_over)
    labels, sightings = np.unique(data.labels[found.indices], return_inverse=True)[1], sightings_in(data.columns)
    sightings = np.arange(len(labels)) if sightings is None else sightings[found.indices]
    if np.count_nonzero(distinct_in_each(labels, sightings) > 1) < 2:
        cause = "fewer than two labelled identities have two usable images, from different sightings if they name any"
        raise UserError(f"{cause}: name more by --val_path, or {BY_HAND}")
    return torch.from_numpy(found.embeddings), Trial(labels, sightings, pile_size)


def _unseen(path: Path, model: Model, class_depth: int) -> Labelled:
    data = open_validation_set(path, class_depth)
    if isinstance(data, QueryGallery):  # junk and distractors have no query
        wanted = np.isin(data.identities, data.identities[: data.num_queries]) & (data.identities >= 0)
        names = data.class_names or range(data.identities.max() + 1)
        data = with_images(Labelled(data.images, data.identities, names, data.columns), np.flatnonzero(wanted))
        data = with_classes(data, np.bincount(data.labels, minlength=len(names)) > 0)
    if not isinstance(data, Labelled):
        raise UserError(f"--val_path {path} holds pairs, which can't be grouped: name a set of identities")
    known = compare(data, model.trained, READING.get().shared_names)
    if (is_seen := np.any(known, axis=0)).any():
        hint = "; if only their names are the same, pass --shared_names apart" * bool((is_seen > known.by_image).any())
        example = f"such as {str(data.class_names[int(is_seen.argmax())])!r}"
        if np.count_nonzero(~is_seen) < 2:
            raise UserError(f"--val_path {path}: the model was trained on its identities, {example}; name others{hint}")
        note(f"{path}: left out {is_seen.sum():,} identities that the model was trained on, {example}{hint}")
    return with_classes(data, ~is_seen)
