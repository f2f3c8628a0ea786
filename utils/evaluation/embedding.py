"""Unit-length features of a set of images, computed on all GPUs."""

import zlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from data import Images, Workers, evaluation_batches, progress
from models import Replicas
from utils.config.options import Options
from utils.distributed.cluster import Cluster
from utils.errors import UserError, may_be_out_of_memory


class FeaturesOverflow(UserError):
    pass


@dataclass
class Embedder:
    replicas: Replicas
    options: Options  # of the run that trained them
    workers: Workers
    cluster: Cluster = field(default_factory=Cluster)

    def __call__(self, images: Images, batch_size: int) -> Tensor:
        """[N, D] on the host, in float32. The replicas must be in evaluation mode."""
        return self.with_checksum(images, batch_size)[0]

    def with_checksum(self, images: Images, batch_size: int) -> tuple[Tensor, int]:
        """Also a checksum of the images' pixels, which does not depend on how the work is divided."""
        hosts = self.cluster.hosts
        features, checksums = self.cluster.in_unison(lambda: self._read(images, hosts.mine(len(images)), batch_size))
        norms = features.norm(dim=1, keepdim=True)
        if self.cluster.anyone(not norms.isfinite().all()):
            raise FeaturesOverflow("the backbone's features are NaN or overflow: use another checkpoint")
        features /= norms.clamp_(min=1e-12)
        return hosts.gather(features, len(images)), zlib.crc32(hosts.gather(checksums, len(images)).numpy().data)

    def _read(self, images: Images, mine: range, batch_size: int) -> tuple[Tensor, Tensor]:
        features, checksums = torch.empty(len(mine), self.options.feature_dim), torch.empty(len(mine), dtype=torch.long)
        done, stride = 0, max(1, min(self.options.size) // 16)
        bar = progress(desc="embedding", total=len(mine), unit=" images", disable=not self.cluster.is_main)
        with bar, evaluation_batches(images, mine, self.options.size, batch_size, self.workers) as batches:
            for pixels in batches:
                rows = slice(done, done := done + len(pixels))
                features[rows] = self._embed(pixels)
                sparse = pixels[:, ::stride, ::stride].contiguous().numpy()
                checksums[rows] = torch.tensor([zlib.crc32(image) for image in sparse])
                bar.update(len(pixels))
        return features, checksums

    def _embed(self, pixels: Tensor) -> Tensor:
        try:
            return self.replicas.embed(pixels, mirror=self.options.flip > 0)
        except RuntimeError as error:
            if not may_be_out_of_memory(error):
                raise
            if len(pixels) <= len(self.replicas.devices):
                raise UserError(f"even one image fails on a GPU ({error}): free its memory, or check cuDNN") from None
        return torch.cat([self._embed(half) for half in pixels.chunk(2)])  # here, the failed tensors are free
