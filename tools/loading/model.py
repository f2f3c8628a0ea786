"""`load_model`: from a run, an ONNX file, a file of weights or timm:NAME to embeddings."""

import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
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
from data.shaping import box_of, has_boxes
from models import Backbone, Replicas
from models.pretrained import file_of
from models.probe import made_up_images
from tools.detecting.detector import Detector, open_detector
from tools.detecting.reading import FaceReader, Wanted, require_crops
from tools.devices import borrowed
from utils.checkpoint.history import trained_identities
from utils.checkpoint.trained import RunOptions
from utils.devices import loader_workers, parse_devices, require_usable
from utils.errors import UserError, explained
from utils.evaluation.embedding import Embedder, to_unit_length
from utils.messages import warn
from utils.options import DTYPES, POSITIVE, SETTINGS, SIZE, Limit, parse_size, require_pixel_statistics
from utils.user_code import Code, import_code

from .onnx_model import OnnxModel
from .run import from_run
from .weights import RAW_PIXELS, Preprocessing, Source, from_weights, is_small_square, published

ImageList = Iterable[str | os.PathLike[str] | Image.Image]
_FEW_PHOTOS = 8


@dataclass
class Embeddings:
    """A row for each image that was read, or with a detector for each face."""

    embeddings: np.ndarray  # float32 [n, D] of unit length
    indices: np.ndarray  # [n] of the images
    boxes: np.ndarray  # int32 [n, 4] of x1, y1, x2 and y2 in the upright photo; zeros for all of it
    landmarks: np.ndarray | None  # float32 [n, 5, 2] from a detector
    passed_over: dict[int, str]  # why a photo that could be read has no row, by its index


@dataclass
class Model:
    """What `load_model` returns."""

    checkpoint: str  # an absolute path, or timm:NAME
    embedder: Embedder
    preprocessing: Preprocessing
    run: RunOptions | None  # if it came from one
    source: Source | None  # unless it is ONNX
    detector: Detector | None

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
        if self.checkpoint.startswith("timm:"):
            return []
        return network.trained() if isinstance(network, OnnxModel) else trained_identities(self.checkpoint) or []

    def embed(self, images: ImageList, **inputs: Any) -> np.ndarray:
        """Paths and PIL images, and a list for each of the model's inputs -> float32 [N, D] of unit length."""
        return self.embed_set(*self.given(images, inputs), wanted="subject").embeddings

    def embed_faces(self, images: ImageList, **inputs: Any) -> Embeddings:
        """As `embed`, but with a row for every face."""
        if not self.detector:
            raise UserError("embed_faces needs a face detector: pass its file to load_model as detector")
        return self.embed_set(*self.given(images, inputs))

    def require_suitable(self, images: Images, columns: Columns, source: object) -> None:
        """For the scripts, before they embed anything."""
        columns.check_inputs(self.inputs)
        if self.preprocessing.expects_crops:
            require_crops(images, source)

    def given(self, images: ImageList, inputs: Mapping[str, Any]) -> tuple[GivenImages, Columns]:
        """A program's arguments as a set."""
        if isinstance(images, str | os.PathLike):  # a text's letters would be taken for paths
            raise UserError("this takes a list of images: pass [image] for one, or sorted(folder.glob('*.jpg'))")
        items = list(images)
        columns = Columns.given(inputs, self.inputs, len(items))
        columns.check_inputs(self.inputs)
        return GivenImages(items), columns

    def embed_set(
        self,
        images: Images,
        columns: Columns,
        damaged: DamagedImages | None = None,
        indices: np.ndarray | None = None,
        wanted: Wanted = "all",
    ) -> Embeddings:
        """The images at `indices`, as `Embedder.batches` reads them. A detector takes the `wanted` faces of each.

        Without `damaged`, a damaged image is an error, and so is a photo without the subject that is wanted.
        """
        indices, embedder = np.arange(len(images)) if indices is None else indices, self.embedder
        holds_pixels = isinstance(images, GivenImages) and not all(map(images.is_a_path, range(len(images))))
        if len(indices) <= (_FEW_PHOTOS if self.detector else embedder.batch_size) or holds_pixels:
            embedder = replace(embedder, workers=Workers())  # starting them, or sending them images, would cost more
        if reader := self.detector and FaceReader(self.detector, wanted):
            embedder = replace(embedder, read=reader)
        features, read = bytearray(), array("q")  # which grow in place
        with borrowed(self.devices), embedder.batches(images, columns, indices, damaged) as batches:
            for batch in batches:
                features += batch.features.numpy().tobytes()
                read.extend(batch.indices)
        vectors, rows = np.frombuffer(features, np.float32).reshape(-1, self.feature_dim), np.asarray(read)
        to_unit_length(torch.from_numpy(vectors))
        if reader and reader.doubts and wanted == "subject" and damaged is None:
            index, doubt = min(reader.doubts.items())
            raise UserError(f"{images.name(index)} {doubt}: crop it or leave it out; only embed_faces takes any photo")
        if reader:
            faces = np.reshape(reader.faces, (-1, 15))
            boxes, landmarks = faces[:, :4].round().astype(np.int32), faces[:, 4:14].reshape(-1, 5, 2)
            return Embeddings(vectors, rows, boxes, landmarks, reader.doubts)
        boxes = np.zeros((len(rows), 4), np.int32)
        for row, index in enumerate(read if has_boxes(images) else ()):
            boxes[row] = box_of(images, index) or 0
        return Embeddings(vectors, rows, boxes, None, {})

    def made_up_features(self) -> Tensor:
        """They tell this model, with its preprocessing, from any other."""
        with borrowed(self.devices):
            return self.embedder.made_up_features()

    def backbone(self) -> Backbone:
        """A new copy of the network, on the CPU and in evaluation mode. `Trainer.replicate` takes this method."""
        if self.source is None:
            way_out = "name the run or the file of weights that it was made from"
            raise UserError(f"{self.checkpoint} is an ONNX file, which can't become a PyTorch network: {way_out}")
        return self.source.build(self.preprocessing)


@torch.random.fork_rng(devices=[])  # building a network draws its initial weights
def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    code: Code = None,
    gpus: str | int | Sequence[int] | None = None,
    batch_size: int = 256,
    num_workers: int | None = None,
    precision: str = "fp32",
    backbone: str | None = None,
    backbone_args: Sequence[str] | None = None,
    feature_dim: int | None = None,
    image_size: str | int | Size | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    raw_pixels: bool = False,
    mirror: bool | None = None,
    bgr: bool = False,
    onnx_output: str | None = None,
    detector: str | os.PathLike[str] | None = None,
    averaged: bool = True,
) -> Model:
    """The keywords are embed.py's flags, and override the preprocessing that the model brings.

    Without `averaged`, a run with --ema gives its training weights.
    """
    path, size_text = os.fspath(checkpoint), _as_flag(image_size, "x")
    is_timm = path.startswith("timm:")
    if not (is_timm or file_of(path).exists()):
        way_out = "name a run's folder, a model's file, or timm:NAME"
        raise UserError(f"{path} does not exist, so it holds no checkpoint: {way_out}")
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
    Limit(f"one of {', '.join(DTYPES)}", DTYPES.__contains__).require("precision", precision)
    require_usable(devices, precision)
    is_run, is_onnx = os.path.isdir(path), path.lower().endswith(".onnx")
    for flag, value, kind, is_apt in (
        ("--feature_dim", feature_dim, "a file of weights", not (is_run or is_onnx)),
        ("--backbone_args", backbone_args, "a file of weights", not (is_run or is_onnx)),
        ("--backbone", backbone, "a file of weights", not (is_timm or is_onnx)),
        ("--precision", precision != "fp32", "a network that PyTorch runs", not is_onnx),
        ("--onnx_output", onnx_output, "an ONNX file", is_onnx),
    ):
        if value and not is_apt:
            raise UserError(f"{flag} is for {kind}, unlike {path}: drop it")
    finder = open_detector(detector)

    run, source = None, None
    with borrowed(devices), explained("the backbone"):
        if is_run:
            source, own, run = from_run(path, averaged, size, backbone, devices[0])
        elif is_onnx:
            onnx = OnnxModel(path, devices, onnx_output, bgr)
            own = _preprocessing_of_onnx(onnx, size, is_given=mean is not None and std is not None)
        elif is_timm:
            source, own = published(path, backbone_args, feature_dim, size)
        else:
            source, own = from_weights(path, backbone, backbone_args, feature_dim, size, devices[0])
    if bgr and source and source.name.startswith("adaface_"):
        raise UserError("--bgr: AdaFace's backbones put blue first by themselves, so drop that flag")
    if bgr and not source and onnx.preprocessing():
        raise UserError(f"--bgr: {path} is from export.py, and takes red first whatever its weights do; drop that flag")
    used = Preprocessing(
        own.size,
        own.mean if mean is None else list(mean),
        own.std if std is None else list(std),
        own.mirror if mirror is None else mirror,
        own.expects_crops and not detector,
        bgr,
    )

    workers = loader_workers(num_workers, devices, batch_bytes=batch_size * used.size[0] * used.size[1] * 3)
    network: OnnxModel | Replicas
    with borrowed(devices), explained("the backbone"):
        if source is None:
            network = onnx
            if not (raw_pixels or onnx.preprocessing()):
                _warn_if_scaled_twice(onnx, used.size, used.mean, used.std)
            onnx.set_pixel_statistics(used.mean, used.std)
        else:
            network = Replicas(partial(source.build, used), devices, freeze_bn=True).eval()
        embedder = Embedder(network, used.size, used.mirror, batch_size, workers, precision=precision)
    if source and source.only_the_trunk and feature_dim not in (None, embedder.feature_dim):
        cause = f"{path} has no such layer that {source.name} can load, and its trunk gives {embedder.feature_dim}"
        raise UserError(f"--feature_dim {feature_dim}: {cause}; drop the flag, or export it as ONNX from its own code")
    return Model(path if is_timm else os.path.abspath(path), embedder, used, run, source, finder)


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
        expects_crops = stored.get("expects_crops", is_small_square(size))
        return Preprocessing(size, stored["mean"], stored["std"], stored["add_mirror"], expects_crops)
    if not is_given:
        raise UserError(
            f"{model.path} does not say how its pixels are scaled: pass --raw_pixels if it takes 0 to 255 and scales "
            "them itself, as fast-reid's exports do; or else both --mean R G B and --std R G B, "
            "all 0.5 for InsightFace's"
        )
    return Preprocessing(size, [], [], expects_crops=is_small_square(size))


def _warn_if_scaled_twice(model: OnnxModel, size: Size, mean: Sequence[float], std: Sequence[float]) -> None:
    """Scaled twice, all images are nearly the same dark one."""

    def spread(mean: Sequence[float], std: Sequence[float]) -> Tensor:
        model.set_pixel_statistics(mean, std)
        features = nn.functional.normalize(model.embed(made_up_images(size), mirror=False, columns={})[0])
        return (features - features.mean(0)).norm(dim=1).mean()

    if (as_told := spread(mean, std)) < 0.05 and spread(*RAW_PIXELS) > 10 * as_told:
        cause = "gives all images nearly the same features with that --mean and --std, unlike with unscaled pixels"
        warn(f"{model.path} {cause}; if it scales its own pixels, pass --raw_pixels in their place")
