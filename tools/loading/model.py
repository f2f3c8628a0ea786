"""`load_model`: from what --checkpoint names, which is a run, an ONNX file or a file of weights, to embeddings."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from data import Columns, DamagedImages, Identities, Images, Workers
from data.images import GivenImages
from data.jpeg import Size
from models import Backbone, Replicas
from models.pretrained import file_of
from models.probe import made_up_images
from tools.devices import borrowed
from tools.loading.run import load_backbone
from utils.checkpoint.history import trained_identities
from utils.checkpoint.trained import RunOptions
from utils.devices import loader_workers, parse_devices, require_usable
from utils.errors import UserError, explained
from utils.evaluation.embedding import Embedder, to_unit_length
from utils.messages import warn
from utils.options import (
    POSITIVE,
    SETTINGS,
    SIZE,
    parse_size,
    require_pixel_statistics,
)
from utils.user_code import Code, import_code

from .onnx_model import OnnxModel
from .weights import RAW_PIXELS, Preprocessing, Source, from_weights

ImageList = Iterable[str | os.PathLike[str] | Image.Image]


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
        mean, std = RAW_PIXELS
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
        source = Source(run.build, trained.state_dict(), trained.input_names)
    elif is_onnx:
        onnx = OnnxModel(path, devices)
        own = _preprocessing_of_onnx(onnx, size, is_given=mean is not None and std is not None)
    else:
        with borrowed(devices), explained("the backbone"):
            source, own = from_weights(path, backbone, backbone_args, feature_dim, size, devices[0])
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

    if (as_told := spread(mean, std)) < 0.05 and spread(*RAW_PIXELS) > 10 * as_told:
        cause = "gives all images nearly the same features with that --mean and --std, unlike with unscaled pixels"
        warn(f"{model.path} {cause}; if it scales its own pixels, pass --raw_pixels in their place")
