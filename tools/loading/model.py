"""`load_model`: from what --checkpoint names, which is a run, an ONNX file or a file of weights, to embeddings."""

import argparse
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from data import Columns, DamagedImages, Identities, Images, Workers
from data.images import GivenImages
from data.jpeg import Size
from models import Backbone, Loaded, Replicas, build_backbone, load_weights, read_tensors
from models.patches import require_whole_patches
from models.pretrained import file_of
from models.probe import made_up_images
from tools.devices import borrowed
from tools.loading.run import load_backbone
from utils.checkpoint.history import trained_identities
from utils.checkpoint.trained import RunOptions, another_network, exported_facts, stored_backbone
from utils.devices import loader_workers, parse_devices, prepare_devices, require_usable
from utils.errors import UserError, explained
from utils.evaluation.embedding import Embedder, to_unit_length
from utils.messages import note, warn
from utils.options import (
    POSITIVE,
    SETTINGS,
    SIZE,
    WORKERS_HELP,
    Parser,
    merge_backbone_args,
    parse_backbone_args,
    parse_size,
    require_pixel_statistics,
)
from utils.user_code import Code, add_code_flag, import_code

from .onnx_model import OnnxModel

_FACE_BACKBONES = ("iresnet", "mobilefacenet", "face_vit_", "adaface_", "cvlface_")  # all published for 112x112
_RAW_PIXELS = [0.0] * 3, [1 / 255] * 3  # the mean and deviation that leave pixels from 0 to 255 as they are
ImageList = Iterable[str | os.PathLike[str] | Image.Image]


@dataclass
class Preprocessing:
    size: Size
    mean: Sequence[float]
    std: Sequence[float]
    mirror: bool = False
    bgr: bool = False

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:g}" for value in each) for each in (self.mean, self.std))
        scaling = "pixels from 0 to 255" if (self.mean, self.std) == _RAW_PIXELS else f"mean {mean}, std {std}"
        return (
            f"{self.size[0]}x{self.size[1]} (bicubic), {'BGR' if self.bgr else 'RGB'}, {scaling}, "
            f"{'with' if self.mirror else 'without'} mirror images"
        )


@dataclass
class Model:
    """What `load_model` returns."""

    checkpoint: str  # an absolute path
    embedder: Embedder
    preprocessing: Preprocessing
    run: RunOptions | None  # if it came from one
    _factory: Callable[[], Backbone] | None

    @property
    def feature_dim(self) -> int:
        return self.embedder.feature_dim

    @property
    def size(self) -> Size:
        return self.embedder.size

    @property
    def inputs(self) -> dict[str, list[str] | None]:
        """The columns that it takes beside the images: the names that training saw in each, or None for numbers."""
        return self.embedder.network.input_names

    @property
    def devices(self) -> list[torch.device]:
        return self.embedder.network.devices

    @cached_property
    def trained(self) -> list[Identities]:
        """Whom it was trained on, as far as it says."""
        network = self.embedder.network
        return network.trained() if isinstance(network, OnnxModel) else trained_identities(self.checkpoint) or []

    def embed(self, images: ImageList, **inputs: Any) -> np.ndarray:
        """Paths and PIL images, and a list for each of the model's inputs -> float32 [N, D] of unit length."""
        return self.embed_set(*self.given(images, inputs))[0]

    def given(self, images: ImageList, inputs: Mapping[str, Any]) -> tuple[GivenImages, Columns]:
        """A program's arguments as a set."""
        if isinstance(images, str | os.PathLike):  # a text's letters would be taken for paths
            raise UserError("this takes a list of images: pass [image] for one, or sorted(folder.glob('*.jpg'))")
        items = list(images)
        columns = Columns.given(inputs, self.inputs, len(items))
        columns.check_inputs(self.inputs)
        return GivenImages(items), columns

    def embed_set(
        self, images: Images, columns: Columns, damaged: DamagedImages | None = None, indices: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Float32 [n, D] of unit length, and the indices [n] of their images, as `Embedder.batches` reads them."""
        indices, embedder = np.arange(len(images)) if indices is None else indices, self.embedder
        holds_pixels = isinstance(images, GivenImages) and not all(map(images.is_a_path, range(len(images))))
        if len(indices) <= embedder.batch_size or holds_pixels:
            embedder = replace(embedder, workers=Workers())  # starting them, or sending them images, would cost more
        features, read = torch.empty(len(indices), self.feature_dim, dtype=torch.float32), list[int]()
        with borrowed(self.devices), embedder.batches(images, columns, indices, damaged) as batches:
            for batch in batches:
                features[len(read) : len(read) + len(batch.indices)] = batch.features
                read += batch.indices
        return to_unit_length(features[: len(read)]).numpy(), np.array(read, np.int64)

    def made_up_features(self) -> Tensor:
        """They tell this model, with its preprocessing, from any other."""
        with borrowed(self.devices):
            return self.embedder.made_up_features()

    def backbone(self) -> Backbone:
        """A new copy of the network, on the CPU and in evaluation mode. `Trainer.replicate` takes this method."""
        if self._factory is None or self.preprocessing.bgr:
            raise UserError("an ONNX file, or a model that takes BGR, is no Backbone: load a run or a file of weights")
        return self._factory()


@torch.random.fork_rng(devices=[])  # building a network draws its initial weights
def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    code: Code = None,
    gpus: str | int | Sequence[int] | None = None,
    batch_size: int = 256,
    num_workers: int | None = None,
    backbone: str | None = None,
    backbone_args: Sequence[str] | None = None,
    feature_dim: int | None = None,
    image_size: str | int | Size | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    raw_pixels: bool = False,
    mirror: bool | None = None,
    bgr: bool = False,
    averaged: bool = True,
) -> Model:
    """The keywords are embed.py's flags, and override the preprocessing that the model brings.

    Without `averaged`, a run with --ema gives its training weights.
    """
    path, size_text = os.fspath(checkpoint), _as_flag(image_size, "x")
    if not file_of(path).exists():
        raise UserError(f"{path} does not exist, so it holds no checkpoint: name a run's folder, or a model's file")
    SIZE.require("image_size", size_text)
    size = parse_size(size_text) if size_text else None
    POSITIVE.require("batch_size", batch_size)
    backbone_args = [backbone_args] if isinstance(backbone_args, str) else list(backbone_args or [])
    SETTINGS.require("backbone_args", backbone_args)
    if raw_pixels and (mean is not None or std is not None):
        raise UserError("--raw_pixels is for a model that scales its own pixels: drop it, or drop --mean and --std")
    require_pixel_statistics(mean, std)
    if raw_pixels:
        mean, std = _RAW_PIXELS
    import_code(code)
    devices = parse_devices(_as_flag(gpus, ","))
    require_usable(devices, "fp32")
    is_run, is_onnx = os.path.isdir(path), path.lower().endswith(".onnx")
    given = {"--feature_dim": feature_dim, "--backbone_args": backbone_args, "--backbone": is_onnx and backbone}
    for flag, value in given.items():
        if value and (is_run or is_onnx):
            raise UserError(f"{flag} is for a file of weights, unlike {path}: drop it")

    run, source = None, None
    if is_run:
        with borrowed(devices), explained("the backbone"):
            trained, run = load_backbone(path, averaged, size, backbone, devices[0])
        own = Preprocessing(size or run.size, trained.mean, trained.std, run.mirror)
        source = _Source(run.build, trained.state_dict(), trained.input_names)
    elif is_onnx:
        onnx = OnnxModel(path, devices)
        own = _preprocessing_of_onnx(onnx, size, is_given=mean is not None and std is not None)
    else:
        with borrowed(devices), explained("the backbone"):
            source, own = _from_weights(path, backbone, backbone_args, feature_dim, size, devices[0])
    if bgr and source and source.factory(own.size).name.startswith("adaface_"):
        raise UserError("--bgr: AdaFace's backbones put blue first by themselves, so drop that flag")
    used = Preprocessing(
        own.size,
        own.mean if mean is None else list(mean),
        own.std if std is None else list(std),
        own.mirror if mirror is None else mirror,
        bgr,
    )
    statistics = (used.mean[::-1], used.std[::-1]) if bgr else (used.mean, used.std)

    workers = loader_workers(num_workers, devices, batch_bytes=batch_size * used.size[0] * used.size[1] * 3)
    network: OnnxModel | Replicas
    with borrowed(devices), explained("the backbone"):
        if source is None:
            network, factory = onnx, None
            if not (raw_pixels or onnx.preprocessing()):
                _warn_if_scaled_twice(onnx, used.size, *statistics)
            onnx.set_pixel_statistics(*statistics)
        else:
            factory = partial(source.build, used.size, *statistics)
            network = Replicas(factory, devices, freeze_bn=True).eval()
        embedder = Embedder(network, used.size, used.mirror, batch_size, workers, bgr=bgr)
    return Model(os.path.abspath(path), embedder, used, run, factory)


def embedding_parser(description: str | None, checkpoint: str) -> Parser:
    """With the flags of every script that embeds images. `checkpoint` is that flag's help."""
    parser = Parser(description)
    parser.add_argument("--checkpoint", required=True, metavar="RUN", help=checkpoint)
    add_code_flag(parser)
    parser.add_argument("--backbone", metavar="NAME", help="the network of a file of weights, or in place of a run's")
    parser.add_argument("--gpus", help="such as 0,1,2,3 or cpu (default: all GPUs, else the CPU)")
    parser.add_argument("--batch_size", type=int, default=256, metavar="N", help="over all GPUs (default: 256)")
    parser.add_argument("--num_workers", type=int, metavar="N", help=WORKERS_HELP)
    return parser


def model_parser(description: str | None) -> Parser:
    """With the flags that `model_from_flags` passes to `load_model`, under the same names."""
    parser = embedding_parser(description, "a run, one of its checkpoints, an ONNX file, or a file of weights")
    group = parser.add_argument_group("for a model from elsewhere, or to override a model's own preprocessing")
    group.add_argument("--backbone_args", nargs="+", action="extend", metavar="K=V", help="the network's settings")
    group.add_argument("--feature_dim", type=int, metavar="N", help="(default: as the weights have it)")
    group.add_argument("--image_size", metavar="HxW", help="if the model leaves it open")
    for name in ("mean", "std"):
        group.add_argument(f"--{name}", type=float, nargs=3, metavar=("R", "G", "B"), help="of pixels from 0 to 1")
    group.add_argument("--raw_pixels", action="store_true", help="the model scales pixels from 0 to 255 itself")
    group.add_argument("--mirror", action="store_true", default=None, help="add the features of the mirror image")
    group.add_argument("--no_mirror", action="store_false", dest="mirror", help="don't, although the run did")
    group.add_argument("--bgr", action="store_true", help="the model takes blue first; --mean still starts with red")
    return parser


def model_from_flags(args: argparse.Namespace) -> Model:
    """For a script that `model_parser` serves. It prints the preprocessing."""
    prepare_devices(parse_devices(args.gpus), "fp32")
    keywords = inspect.signature(load_model).parameters
    model = load_model(**{name: value for name, value in vars(args).items() if name in keywords})
    print(f"preprocessing: {model.preprocessing}")
    return model


@dataclass
class _Source:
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


def _as_flag(value: str | int | Sequence[int] | None, separator: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return separator.join(map(str, value)) if isinstance(value, Sequence) else str(value)


def _preprocessing_of_onnx(model: OnnxModel, size: Size | None, is_given: bool) -> Preprocessing:
    """`is_given` says whether the user has named the pixel statistics."""
    if size and model.size and size != model.size:
        raise UserError(f"{model.path} takes {model.size[0]}x{model.size[1]} pixels: drop --image_size")
    size = size or model.size
    if size is None:
        raise UserError(f"{model.path} leaves the size of its input open: give --image_size")
    if stored := model.preprocessing():
        return Preprocessing(size, stored["mean"], stored["std"], stored["add_mirror"])
    if not is_given:
        raise UserError(
            f"{model.path} does not say how its pixels are scaled: pass --raw_pixels if it takes 0 to 255 and scales "
            "them itself, as fast-reid's exports do; or else both --mean R G B and --std R G B, "
            "all 0.5 for InsightFace's"
        )
    return Preprocessing(size, [], [])


def _warn_if_scaled_twice(model: OnnxModel, size: Size, mean: Sequence[float], std: Sequence[float]) -> None:
    """Scaled twice, all images are nearly the same dark one."""

    def spread(mean: Sequence[float], std: Sequence[float]) -> Tensor:
        model.set_pixel_statistics(mean, std)
        features = nn.functional.normalize(model.embed(made_up_images(size), mirror=False, columns={}))
        return (features - features.mean(0)).norm(dim=1).mean()

    if (as_told := spread(mean, std)) < 0.05 and spread(*_RAW_PIXELS) > 10 * as_told:
        cause = "gives all images nearly the same features with that --mean and --std, unlike with unscaled pixels"
        warn(f"{model.path} {cause}; if it scales its own pixels, pass --raw_pixels in their place")


def _from_weights(
    path: str, name: str | None, args: list[str], feature_dim: int | None, size: Size | None, device: torch.device
) -> tuple[_Source, Preprocessing]:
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
    source = _Source(partial(build, width), backbone.state_dict(), probe.input_names if probe else {}, only_the_trunk)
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
