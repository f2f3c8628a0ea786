"""The one loop that embeds images: for validation, the scripts, `load_model`, the audit and --keep_centers."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import starmap
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from data import Columns, DamagedImages, Images, Workers, plain_batches
from heads.links import Download
from models.probe import IMAGES, made_up_images, made_up_inputs
from utils.devices import autocast
from utils.errors import UserError, first_sentence, may_be_out_of_memory
from utils.messages import progress
from utils.nodes import Nodes

AHEAD = 4  # batches by which the host may run ahead of the GPUs


class FeaturesOverflow(UserError):
    """A run goes on after this error, since its cause may only be BatchNorm's untrained statistics."""


class Network(Protocol):
    """Replicas in evaluation mode, or an ONNX file."""

    devices: list[torch.device]

    @property
    def input_names(self) -> dict[str, list[str] | None]:
        """The columns that it takes, as `Backbone.input_names`."""

    def embed(self, images: Tensor, mirror: bool, columns: Mapping[str, Tensor]) -> list[Tensor]:
        """uint8 [B, H, W, 3] and those columns [B] -> float32 [B, D], in parts that lie on the devices."""


class EmbeddedBatch(NamedTuple):
    indices: list[int]  # of the images
    pixels: Tensor  # [B, H, W, 3]
    features: Tensor  # [B, D] on the host, of any length


@dataclass
class Embedder:
    network: Network
    size: tuple[int, int]  # height, width
    mirror: bool  # whether the mirror image's features are added
    batch_size: int
    workers: Workers
    nodes: Nodes = field(default_factory=Nodes)
    precision: str = "fp32"
    feature_dim: int = 0  # of the embedding, which may differ from that of the features in training
    read: Callable[..., AbstractContextManager[Iterator[tuple[Tensor, list[int]]]]] = plain_batches  # or a detector's

    def __post_init__(self) -> None:
        if not self.feature_dim:
            blank = torch.zeros(1, *self.size, 3, dtype=torch.uint8)
            self.feature_dim = self._embed(blank, Columns(made_up_inputs(self.network.input_names, 1)))[0].shape[1]

    @contextmanager
    def batches(
        self, images: Images, columns: Columns, indices: range | np.ndarray, damaged: DamagedImages | None = None
    ) -> Iterator[Iterator[EmbeddedBatch]]:
        """Those images in order. One that can't be read goes into `damaged`, and is an error without that."""
        inputs = columns.inputs(self.network.input_names)

        def embedded() -> Iterator[EmbeddedBatch]:
            waiting = deque[tuple[list[int], Tensor, Download]]()
            for pixels, read in batches:
                with autocast(self.network.devices, self.precision):
                    waiting.append((read, pixels, Download(self._embed(pixels, inputs.rows(read).tensors()))))
                while waiting and (len(waiting) > AHEAD or waiting[0][2].has_arrived()):
                    yield finished(*waiting.popleft())
            yield from starmap(finished, waiting)

        def finished(read: list[int], pixels: Tensor, features: Download) -> EmbeddedBatch:
            bar.update(len(set(read)))
            return EmbeddedBatch(read, pixels, features.rows())

        bar = progress(desc="embedding", total=len(indices), unit=" images", disable=not self.nodes.is_main)
        with bar, self.read(images, indices, self.size, self.batch_size, self.workers, damaged) as batches:
            yield embedded()

    def whole_set(self, images: Images, columns: Columns, unit: bool = True) -> tuple[Tensor, int]:
        """Features [N, D] on the host, and a checksum of the pixels. Neither depends on how nodes divide the work."""
        hosts = self.nodes.hosts
        with self.nodes.together():
            features, checksums = self._my_share(images, columns, hosts.mine(len(images)))
            (to_unit_length if unit else finite_norms)(features)
        return hosts.gather(features, len(images)), zlib.crc32(hosts.gather(checksums, len(images)).numpy().data)

    def made_up_features(self) -> Tensor:
        """[IMAGES, D] of any length, as a `Probe` holds them. They are in fp32, whatever the precision."""
        inputs = Columns(made_up_inputs(self.network.input_names, IMAGES))
        return Download(self._embed(made_up_images(self.size), inputs)).rows()

    def _my_share(self, images: Images, columns: Columns, mine: range) -> tuple[Tensor, Tensor]:
        features, checksums = torch.empty(len(mine), self.feature_dim), torch.empty(len(mine), dtype=torch.long)
        stride = max(1, min(self.size) // 16)
        with self.batches(images, columns, mine) as batches:
            for batch in batches:
                rows = torch.tensor(batch.indices) - mine.start
                features[rows] = batch.features
                sparse = batch.pixels[:, ::stride, ::stride].contiguous().numpy()
                checksums[rows] = torch.tensor([zlib.crc32(image) for image in sparse])
        return features, checksums

    def _embed(self, pixels: Tensor, inputs: Columns) -> list[Tensor]:
        """A batch that does not fit is halved."""
        try:
            return self.network.embed(pixels, self.mirror, inputs)
        except RuntimeError as error:
            if not may_be_out_of_memory(error):
                raise
            if len(pixels) <= len(self.network.devices):
                cause = f"even one image fails on a GPU ({first_sentence(error)})"
                raise UserError(f"{cause}: free its memory, or check cuDNN") from None
        middle = (len(pixels) + 1) // 2  # out here, the failed try's tensors are free
        halves = slice(middle), slice(middle, None)
        return [part for half in halves for part in self._embed(pixels[half], inputs.rows(half))]


def to_unit_length(features: Tensor) -> Tensor:
    """Scales each row, in place."""
    return features.div_(finite_norms(features).clamp_(min=1e-12))


def finite_norms(features: Tensor) -> Tensor:  # [N, D] -> [N, 1]
    norms = features.norm(dim=1, keepdim=True)
    if not norms.isfinite().all():
        way_out = "use another checkpoint, or --precision bf16 if it was fp16"
        raise FeaturesOverflow(f"the backbone's features are NaN or overflow: {way_out}")
    return norms
