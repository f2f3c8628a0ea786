"""What tools take from a run: its network, and the identities that it holds out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import data
from models import Backbone, build_backbone, load_weights
from models.backbones.from_timm import with_hub_config
from models.patches import require_whole_patches
from utils.checkpoint.history import history_of, stored_history
from utils.checkpoint.trained import RunOptions, another_network, read_trained
from utils.datasets import join_training_sets, open_training_sets
from utils.errors import UserError
from utils.messages import note
from utils.options import parse_backbone_args

from .weights import FACE_BACKBONES, Preprocessing, Source


def from_run(
    path: str, averaged: bool, size: tuple[int, int] | None, name: str | None, device: torch.device
) -> tuple[Source, Preprocessing, RunOptions]:
    """Its network is checked on `device` to compute what it did in the run. `size` and `name` override the run's."""
    options, weights, probe, trainer = read_trained(path, averaged)
    if name and name != options.backbone:
        if probe is None:
            raise UserError(f"--backbone {name}: {path} is too old to check another network against; drop that flag")
        options = replace(options, backbone=name, backbone_args=[])  # they were for the other factory
    args = with_hub_config(options.backbone, options.backbone_args)  # for an export, if the run does not hold it

    def built(size: tuple[int, int]) -> Backbone:
        backbone = build_backbone(options.backbone, options.feature_dim, size, parse_backbone_args(args))
        if size != options.size:
            require_whole_patches(backbone, size)
        loaded = load_weights(backbone, weights, path, options.size)
        if loaded.untrained:
            way_out = "restore the backbone that it was trained with"
            raise UserError(f"{path} doesn't fit: it lacks {loaded.untrained[0]}; {way_out}")
        if loaded.resized:
            note(loaded.resizing)
        if probe:
            probe.restore(backbone)
        return backbone.eval()

    backbone = built(options.size)
    if probe and not probe.fits(backbone.to(device)):
        raise another_network(path, options.backbone, trainer)
    backbone = built(size) if size and size != options.size else backbone.cpu()
    size, is_for_faces = size or options.size, options.backbone.startswith(FACE_BACKBONES)
    source = Source(options.backbone, args, options.feature_dim, backbone.state_dict(), backbone.input_names)
    return source, Preprocessing(size, backbone.mean, backbone.std, options.mirror, is_for_faces), options


def held_out_set(source: Path, run: RunOptions, paths: Sequence[str]) -> data.Labelled:
    """The identities that a run, or one of its checkpoints, holds out. Its data now lies at `paths`."""
    with run.reading():
        sets = open_training_sets(paths, run.class_depth)
        everything = join_training_sets(sets, paths, run.min_images, stored_history(source)[0].run)
        held_out = history_of(source, everything).split(everything, source, to_train=False).held_out
    if len(held_out.class_names) < 2:
        cause = f"fewer than two of the identities that {source} holds out are in {' and '.join(paths)} and unseen"
        raise UserError(f"{cause}: name another set with --val_path, or their place with --data_path if they moved")
    return held_out
