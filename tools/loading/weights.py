"""A network that PyTorch runs: what it is built from, and how a file of weights becomes one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from data.jpeg import Size
from models import Backbone, Loaded, build_backbone, load_weights, read_tensors
from models.patches import require_whole_patches
from utils.checkpoint.trained import another_network, exported_facts, stored_backbone
from utils.errors import UserError
from utils.messages import note
from utils.options import (
    merge_backbone_args,
    parse_backbone_args,
)

_FACE_BACKBONES = ("iresnet", "mobilefacenet", "face_vit_", "adaface_", "cvlface_")  # all published for 112x112
RAW_PIXELS = [0.0] * 3, [1 / 255] * 3  # the mean and deviation that leave pixels from 0 to 255 as they are


@dataclass
class Preprocessing:
    size: Size
    mean: Sequence[float]
    std: Sequence[float]
    mirror: bool = False
    bgr: bool = False

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:g}" for value in each) for each in (self.mean, self.std))
        scaling = "pixels from 0 to 255" if (self.mean, self.std) == RAW_PIXELS else f"mean {mean}, std {std}"
        return (
            f"{self.size[0]}x{self.size[1]} (bicubic), {'BGR' if self.bgr else 'RGB'}, {scaling}, "
            f"{'with' if self.mirror else 'without'} mirror images"
        )


@dataclass
class Source:
    """From which each GPU's replica is built."""

    factory: Callable[[Size], Backbone]
    weights: dict[str, Tensor]
    input_names: dict[str, list[str] | None]
    only_the_trunk: bool = False

    def build(self, size: Size, mean: Sequence[float], std: Sequence[float]) -> Backbone:
        backbone = self.factory(size)
        backbone.load_state_dict(self.weights)
        backbone.set_pixel_statistics(mean, std)
        backbone.input_names = self.input_names
        if self.only_the_trunk:
            backbone.body.projection, backbone.neck = nn.Identity(), nn.Identity()
        return backbone.eval()


def from_weights(
    path: str, name: str | None, args: list[str], feature_dim: int | None, size: Size | None, device: torch.device
) -> tuple[Source, Preprocessing]:
    weights = read_tensors(path, f"--checkpoint {path}")
    stored = exported_facts(Path(path)) if os.path.exists(path) else {}
    built_as = stored_backbone(path)
    if built_as and name in (None, built_as.name):
        name, args = built_as.name, merge_backbone_args(built_as.args, args)
    if not name:
        raise UserError(f"{path} is a file of weights: name their network with --backbone")
    trained_size = built_as.size if built_as else None
    size = size or trained_size
    if size is None and name.startswith(_FACE_BACKBONES):
        size = 112, 112
    if size is None:
        raise UserError(f"{path} does not say what size of image it was trained on: give --image_size")

    feature_dim = feature_dim or stored.get("feature_dim")
    widths = [feature_dim] if feature_dim else _last_lengths(weights)
    build = partial(build_backbone, name, settings=parse_backbone_args(args))
    load = partial(load_weights, weights=weights, source=f"--checkpoint {path}", size=trained_size)
    backbone, width, loaded = _best_fit(path, widths, lambda width: build(width, size), load)
    if size != trained_size:
        require_whole_patches(backbone, size)
    if not stored or loaded.dropped or loaded.untrained or loaded.resized:  # a whole export of ours needs no word
        print(loaded)
    spare = ("neck.", "body.projection.", "body.pool.")
    if loaded.unknown or not all(key.startswith(spare) for key in loaded.untrained):
        raise UserError(
            f"{path} is not wholly a {name}, so its scores would be wrong: export it as ONNX from its own code"
        )
    only_the_trunk = any(key.startswith("body.projection.") for key in loaded.untrained)
    if only_the_trunk:
        note("the file has no embedding layer, so the features are the pooled output of its trunk")
    probe = built_as.probe if built_as else None
    if backbone.inputs and not probe:
        cause = f"does not say what the {name}'s input {backbone.inputs[0]!r} held in training"
        raise UserError(f"{path} {cause}: name the run, or a file from export.py")
    source = Source(partial(build, width), backbone.state_dict(), probe.input_names if probe else {}, only_the_trunk)
    if probe:
        as_trained = replace(
            source, weights=source.weights | {key: weights[loaded.keys[key]] for key in loaded.resized}
        )
        if not probe.fits(as_trained.build(probe.size, probe.mean, probe.std).to(device)):
            raise another_network(path, name)
    mean, std = (
        (probe.mean, probe.std) if probe else (stored.get("mean", backbone.mean), stored.get("std", backbone.std))
    )
    return source, Preprocessing(size, mean, std, stored.get("add_mirror", False))


def _best_fit(
    path: str, widths: list[int], build: Callable[[int], Backbone], load: Callable[[Backbone], Loaded]
) -> tuple[Backbone, int, Loaded]:
    """The backbone with that of the embedding's sizes which leaves the fewest tensors untrained."""
    fits, errors = [], []
    for width in widths:
        backbone = build(width)
        try:
            loaded = load(backbone)
        except UserError as error:
            errors.append(error)
            continue
        fits.append((backbone, width, loaded))
        if not loaded.untrained:
            break
    if not fits:
        raise errors[0] if errors else UserError(f"{path} has no layers: name a file of weights")
    return min(fits, key=lambda fit: len(fit[2].untrained))


def _last_lengths(weights: Mapping[str, Tensor]) -> list[int]:
    """The embedding's size is the length of one of the last tensors."""
    lengths = (len(tensor) for key, tensor in reversed(list(weights.items())) if tensor.dim() and "optim" not in key)
    return [length for length in dict.fromkeys(lengths) if 1 < length <= 8192][:5]
