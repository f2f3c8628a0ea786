"""Unit-length features of a set of images, computed on all GPUs."""

import zlib
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from data import Images, Workers, evaluation_batches, progress
from utils.cluster import Cluster
from utils.errors import UserError, may_be_out_of_memory


class FeaturesOverflow(UserError):
    pass


class Model(Protocol):
    """Replicas in evaluation mode, or an ONNX file."""

    devices: list[torch.device]

    def embed(self, images: Tensor, mirror: bool) -> Tensor:
        """uint8 [B, H, W, 3] -> [B, D] on the host."""


@dataclass
class Embedder:
    model: Model
    size: tuple[int, int]  # height, width
    feature_dim: int
    mirror: bool  # whether the mirror image's features are added
    workers: Workers
    cluster: Cluster = field(default_factory=Cluster)
    bgr: bool = False

    def __call__(self, images: Images, batch_size: int) -> Tensor:
        """[N, D] on the host, in float32."""
        return self.with_checksum(images, batch_size)[0]

    def with_checksum(self, images: Images, batch_size: int, unit: bool = True) -> tuple[Tensor, int]:
        """Also a checksum of the images' pixels, which does not depend on how the work is divided."""
        hosts = self.cluster.hosts
        features, checksums = self.cluster.in_unison(lambda: self._read(images, hosts.mine(len(images)), batch_size))
        norms = features.norm(dim=1, keepdim=True)
        if self.cluster.anyone(not norms.isfinite().all()):
            raise FeaturesOverflow("the backbone's features are NaN or overflow: use another checkpoint")
        if unit:
            features /= norms.clamp_(min=1e-12)
        return hosts.gather(features, len(images)), zlib.crc32(hosts.gather(checksums, len(images)).numpy().data)

    def _read(self, images: Images, mine: range, batch_size: int) -> tuple[Tensor, Tensor]:
        features, checksums = torch.empty(len(mine), self.feature_dim), torch.empty(len(mine), dtype=torch.long)
        done, stride = 0, max(1, min(self.size) // 16)
        bar = progress(desc="embedding", total=len(mine), unit=" images", disable=not self.cluster.is_main)
        with bar, evaluation_batches(images, mine, self.size, batch_size, self.workers) as batches:
            for pixels in batches:
                rows = slice(done, done := done + len(pixels))
                features[rows] = self._embed(pixels.flip(3) if self.bgr else pixels)
                sparse = pixels[:, ::stride, ::stride].contiguous().numpy()
                checksums[rows] = torch.tensor([zlib.crc32(image) for image in sparse])
                bar.update(len(pixels))
        return features, checksums

    def _embed(self, pixels: Tensor) -> Tensor:
        try:
            return self.model.embed(pixels, self.mirror)
        except RuntimeError as error:
            if not may_be_out_of_memory(error):
                raise
            if len(pixels) <= len(self.model.devices):
                raise UserError(f"even one image fails on a GPU ({error}): free its memory, or check cuDNN") from None
        return torch.cat([self._embed(half) for half in pixels.chunk(2)])  # here, the failed tensors are free
