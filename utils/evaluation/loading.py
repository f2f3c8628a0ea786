"""What --checkpoint names in evaluate.py and embed.py: a run, an ONNX file, or a file of weights."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from heads.links import all_reduce, move
from models import Backbone, BackboneError, Replicas, build_backbone, load_weights, read_file, read_tensors
from utils.checkpoint.trained import embedding_parser, read_trained
from utils.datasets import loader_workers
from utils.devices import parse_devices, prepare_devices
from utils.errors import UserError
from utils.options import SIZE, Options, parse_size
from utils.training.flags import Parser

from .embedding import Embedder
from .onnx_model import OnnxModel

_FACE_BACKBONES = ("iresnet", "mobilefacenet")  # whose published weights all take 112x112


def model_parser(description: str | None) -> Parser:
    parser = embedding_parser(description, "a run, one of its checkpoints, an ONNX file, or a file of weights")
    group = parser.add_argument_group("for a model from elsewhere")
    group.add_argument("--backbone", metavar="NAME", help="the network of a file of weights, as in train.py")
    group.add_argument("--feature_dim", type=int, metavar="N", help="(default: as the weights have it)")
    group.add_argument("--image_size", metavar="HxW", help="if the model leaves it open")
    for name in ("mean", "std"):
        group.add_argument(f"--{name}", type=float, nargs=3, metavar=("R", "G", "B"), help="of pixels from 0 to 1")
    group.add_argument("--mirror", action="store_true", default=None, help="add the features of the mirror image")
    group.add_argument("--no_mirror", action="store_false", dest="mirror", help="don't, although the run did")
    group.add_argument("--bgr", action="store_true", help="the model takes blue first; --mean still starts with red")
    return parser


@dataclass
class Preprocessing:
    size: tuple[int, int]
    mean: Sequence[float]
    std: Sequence[float]
    mirror: bool = False


def load_embedder(args: argparse.Namespace) -> tuple[Embedder, Options | None]:
    """Also the options, if it is a run. Flags override the preprocessing that the model brings."""
    size, devices, options = _checked_size(args), parse_devices(args.gpus), None
    prepare_devices(devices, "fp32")
    is_run, is_onnx = os.path.isdir(args.checkpoint), args.checkpoint.lower().endswith(".onnx")
    if (is_run or is_onnx) and (args.backbone or args.feature_dim):
        raise UserError(f"--backbone and --feature_dim are for a file of weights, unlike {args.checkpoint}: drop them")
    model: OnnxModel | Replicas
    if is_run:
        options, weights = read_trained(args.checkpoint)
        size = size or options.size
        model = _replicas(partial(build_backbone, options.backbone, options.feature_dim, size), devices)
        load_weights(model.backbones[0], weights, args.checkpoint)
        model.load_state_dict(model.state_dict())
        own = Preprocessing(size, model.backbones[0].mean, model.backbones[0].std, options.flip > 0)
    elif is_onnx:
        model, own = _from_onnx(args, size, devices)
    else:
        model, own = _from_weights(args, size, devices)

    mean, std, mirror = args.mean or own.mean, args.std or own.std, own.mirror if args.mirror is None else args.mirror
    mean_text, std_text = (" ".join(f"{value:g}" for value in each) for each in (mean, std))
    print(
        f"preprocessing: {own.size[0]}x{own.size[1]} (bicubic), {'BGR' if args.bgr else 'RGB'}, mean {mean_text}, "
        f"std {std_text}, {'with' if mirror else 'without'} mirror images"
    )
    for each in model.backbones if isinstance(model, Replicas) else [model]:
        each.set_pixel_statistics(*((mean[::-1], std[::-1]) if args.bgr else (mean, std)))
    width = model.embed(torch.zeros(1, *own.size, 3, dtype=torch.uint8), mirror=False).shape[1]
    return Embedder(model, own.size, width, mirror, loader_workers(args.num_workers, devices), bgr=args.bgr), options


def _checked_size(args: argparse.Namespace) -> tuple[int, int] | None:
    if args.std and not all(0 < value < math.inf for value in args.std):
        raise UserError(f"--std {' '.join(map(str, args.std))}: each must be above 0")
    if args.mean and not all(0 <= value <= 1 for value in args.mean):
        raise UserError("--mean and --std are of pixels from 0 to 1: divide both by 255")
    if args.image_size and not SIZE.holds(args.image_size):
        raise UserError(f"--image_size {args.image_size}: it must be {SIZE.wording}")
    return parse_size(args.image_size) if args.image_size else None


def _replicas(factory: Callable[[], Backbone], devices: list[torch.device]) -> Replicas:
    return Replicas(factory, devices, move, all_reduce, freeze_bn=True).eval()


def _from_onnx(
    args: argparse.Namespace, size: tuple[int, int] | None, devices: list[torch.device]
) -> tuple[OnnxModel, Preprocessing]:
    model = OnnxModel(args.checkpoint, devices)
    if size and model.size not in (None, size):
        raise UserError(f"{args.checkpoint} takes {'x'.join(map(str, model.size or ()))} pixels: drop --image_size")
    if not (size := size or model.size):
        raise UserError(f"{args.checkpoint} leaves the size of its input open: give --image_size")
    if stored := model.preprocessing():
        return model, Preprocessing(size, stored["mean"], stored["std"], stored["add_mirror"])
    if not (args.mean and args.std):
        cause = f"{args.checkpoint} does not say how its pixels are scaled, so InsightFace's 0.5 is assumed"
        print(f"warning: {cause}; to be sure, pass --mean and --std", file=sys.stderr)
    return model, Preprocessing(size, [0.5] * 3, [0.5] * 3)


def _from_weights(
    args: argparse.Namespace, size: tuple[int, int] | None, devices: list[torch.device]
) -> tuple[Replicas, Preprocessing]:
    path, source = args.checkpoint, f"--checkpoint {args.checkpoint}"
    if not os.path.exists(path) and not os.path.exists(path.rpartition(":")[0]):
        raise UserError(f"{path} holds no checkpoint: name a run's folder, an ONNX file, or a file of weights")
    weights = read_tensors(path, source)
    stored: dict[str, Any] = (
        getattr(read_file(path), "_metadata", {}).get("shardhead", {}) if os.path.exists(path) else {}
    )
    if not (name := args.backbone or stored.get("backbone")):
        raise UserError(f"{path} is a file of weights: name their network with --backbone")
    size = (
        size
        or (stored and (stored["height"], stored["width"]))
        or ((112, 112) if name.startswith(_FACE_BACKBONES) else None)
    )
    if not size:
        raise UserError(f"{path} does not say what size of image it was trained on: give --image_size")

    # The embedding's size is the length of one of the last tensors.
    widths = [args.feature_dim or stored["feature_dim"]] if args.feature_dim or stored else _last_lengths(weights)
    tries, first_error = [], None
    for width in widths:
        try:
            tries.append(
                (load_weights(backbone := build_backbone(name, width, size), weights, source), width, backbone)
            )
        except BackboneError as error:
            first_error = first_error or error
        if tries and not tries[-1][0].untrained:
            break
    if not tries:
        raise first_error or UserError(f"{path} has no layers: name a file of weights")
    loaded, width, backbone = min(tries, key=lambda each: len(each[0].untrained))
    print(loaded)
    lacks_projection = any(key.startswith("body.projection.") for key in loaded.untrained)
    spare = ("neck.", "body.projection.", "body.pool.")
    if loaded.unknown or not all(key.startswith(spare) for key in loaded.untrained):
        raise UserError(
            f"{path} is not wholly a {name}, so its scores would be wrong: export it as ONNX from its own code"
        )
    if lacks_projection:
        print("note: the file has no embedding layer, so the features are the pooled output of its trunk")

    def factory() -> Backbone:
        replica = build_backbone(name, width, size)
        replica.load_state_dict(backbone.state_dict())
        if lacks_projection:
            replica.body.projection, replica.neck = nn.Identity(), nn.Identity()
        return replica

    return _replicas(factory, devices), Preprocessing(
        size, backbone.mean, backbone.std, stored.get("add_mirror", False)
    )


def _last_lengths(weights: Mapping[str, Tensor]) -> list[int]:
    lengths = (len(tensor) for key, tensor in reversed(list(weights.items())) if tensor.dim() and "optim" not in key)
    return [length for length in dict.fromkeys(lengths) if 1 < length <= 8192][:5]
