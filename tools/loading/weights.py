"""A network that PyTorch runs: what it is built from, and how a file of weights or timm:NAME becomes one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from data.jpeg import Size
from models import Backbone, Loaded, build_backbone, load_weights, read_tensors
from models.backbones.from_timm import with_hub_config
from models.patches import require_whole_patches, timm_model
from models.recognize import TRANSFORMERS, is_from_transformers
from utils.checkpoint.trained import another_network, exported_facts, stored_backbone
from utils.errors import UserError, first_sentence
from utils.messages import note
from utils.options import merge_backbone_args, parse_backbone_args

FACE_BACKBONES = ("iresnet", "mobilefacenet", "face_vit_", "adaface_", "cvlface_")  # all published for 112x112
RAW_PIXELS = [0.0] * 3, [1 / 255] * 3  # the mean and deviation that leave pixels from 0 to 255 as they are
_IMAGENET_CLASSES = 1000, 11221, 11821, 21841, 21842, 21843  # in its subsets


@dataclass
class Preprocessing:
    size: Size
    mean: Sequence[float]
    std: Sequence[float]
    mirror: bool = False
    expects_crops: bool = False  # of faces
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

    name: str
    args: list[str]  # as --backbone_args
    feature_dim: int
    weights: dict[str, Tensor]
    input_names: dict[str, list[str] | None] = field(default_factory=dict)
    only_the_trunk: bool = False

    def build(self, used: Preprocessing) -> Backbone:
        """It takes RGB, whichever order its weights do."""
        backbone = build_backbone(self.name, self.feature_dim, used.size, parse_backbone_args(self.args))
        backbone.load_state_dict(self.weights)
        backbone.set_pixel_statistics(used.mean, used.std)
        backbone.input_names = self.input_names
        if self.only_the_trunk:
            backbone.body.projection, backbone.neck = nn.Identity(), nn.Identity()
        if used.bgr:
            backbone.register_forward_pre_hook(lambda _, images: images[0].flip(1))
        return backbone.eval()


def is_small_square(size: Size) -> bool:
    """Another project's model with such an input is nearly always for faces."""
    return size[0] == size[1] <= 112


def published(name: str, args: list[str], feature_dim: int | None, size: Size | None) -> tuple[Source, Preprocessing]:
    """A model of timm with its published weights."""
    args = with_hub_config(name, args)
    trunk = timm_model(build_backbone(name, 1, size, parse_backbone_args(args)))
    size = size or tuple(trunk.pretrained_cfg["input_size"][1:])
    args = _with_num_classes(name, args, feature_dim, trunk.head_hidden_size, trunk.pretrained_cfg["num_classes"])
    settings = parse_backbone_args(args)
    width = settings["num_classes"] or trunk.head_hidden_size
    if feature_dim not in (None, width):
        raise UserError(f"--feature_dim {feature_dim}: {name} gives {width} features, so drop that flag")
    backbone = build_backbone(name, width, size, settings)
    require_whole_patches(backbone, size)
    assert backbone.imagenet
    try:
        weights = backbone.imagenet()
    except Exception as error:  # each downloader has errors of its own
        way_out = f"get their file in another way, and pass --checkpoint FILE --backbone {name}"
        raise UserError(f"{name}: its weights can't be fetched ({first_sentence(error)}); {way_out}") from None
    load_weights(backbone, weights, f"--checkpoint {name}")
    return Source(name, args, width, backbone.state_dict()), Preprocessing(size, backbone.mean, backbone.std)


def from_weights(
    path: str, name: str | None, args: list[str], feature_dim: int | None, size: Size | None, device: torch.device
) -> tuple[Source, Preprocessing]:
    weights = read_tensors(path, f"--checkpoint {path}")
    stored = exported_facts(Path(path)) if os.path.exists(path) else {}
    built_as = stored_backbone(path)
    if built_as and name in (None, built_as.name):
        name, args = built_as.name, merge_backbone_args(built_as.args, args)
    if not name:
        way_out = TRANSFORMERS if is_from_transformers(weights) else "name their network with --backbone"
        raise UserError(f"{path} is a file of weights: {way_out}")
    args = with_hub_config(name, args)
    trained_size = built_as.size if built_as else None
    size = size or trained_size
    if size is None and name.startswith(FACE_BACKBONES):
        size = 112, 112
    if size is None:
        raise UserError(f"{path} does not say what size of image it was trained on: give --image_size")

    widths = [feature_dim or stored["feature_dim"]] if feature_dim or stored else _last_lengths(weights)
    load = partial(load_weights, weights=weights, source=f"--checkpoint {path}", size=trained_size)
    build = partial(build_backbone, name, image_size=size, settings=parse_backbone_args(args))
    backbone, width, loaded = _best_fit(path, widths, build, load)
    classifiers = [f"{loaded.prefix}{key}weight" for key, ours in backbone.published.items() if ours is None]
    rows = [len(weights[key]) for key in classifiers if key in weights]
    if rows and name.startswith("timm:") and "neck.weight" in loaded.untrained:
        args = _with_num_classes(path, args, feature_dim, timm_model(backbone).head_hidden_size, rows[0])
        if (settings := parse_backbone_args(args))["num_classes"]:
            backbone, width, loaded = _best_fit(path, rows[:1], partial(build, settings=settings), load)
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
        note("none of the file's layers after the trunk was loaded, so the features are the trunk's pooled output")
    probe = built_as.probe if built_as else None
    if backbone.inputs and not probe:
        cause = f"does not say what the {name}'s input {backbone.inputs[0]!r} held in training"
        raise UserError(f"{path} {cause}: name the run, or a file from export.py")
    source = Source(name, args, width, backbone.state_dict(), probe.input_names if probe else {}, only_the_trunk)
    if probe:
        as_trained = replace(
            source, weights=source.weights | {key: weights[loaded.keys[key]] for key in loaded.resized}
        )
        if not probe.fits(as_trained.build(Preprocessing(probe.size, probe.mean, probe.std)).to(device)):
            raise another_network(path, name)
    mean, std = (
        (probe.mean, probe.std) if probe else (stored.get("mean", backbone.mean), stored.get("std", backbone.std))
    )
    is_foreign = not (built_as or name.startswith("timm:"))
    expects_crops = name.startswith(FACE_BACKBONES) or stored.get("expects_crops", is_foreign and is_small_square(size))
    return source, Preprocessing(size, mean, std, stored.get("add_mirror", False), expects_crops)


def _with_num_classes(source: str, args: list[str], feature_dim: int | None, width: int, rows: int) -> list[str]:
    """Settles whether the embedding is a timm model's `width` features, or the `rows` outputs of its classifier."""
    if "num_classes" in parse_backbone_args(args):
        return args
    if feature_dim == rows != width:
        return [*args, f"num_classes={rows}"]
    if rows in (0, *_IMAGENET_CLASSES) or feature_dim == width != rows:
        return [*args, "num_classes=0"]
    raise UserError(
        f"{source} ends in a layer from {width} features to {rows}: pass --backbone_args num_classes={rows} if that "
        "gives its embedding, or num_classes=0 if it gives the scores of classes"
    )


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
