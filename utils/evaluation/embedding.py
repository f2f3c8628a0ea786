"""Unit-length features of a set of images, computed on all GPUs."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Images, Workers, evaluation_batches, progress
from models import Replicas
from utils.config.options import Options
from utils.distributed.cluster import Cluster
from utils.errors import UserError, is_out_of_memory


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
        mine = self.cluster.hosts.mine(len(images))
        features, done = torch.empty(len(mine), self.options.feature_dim), 0
        bar = progress(desc="embedding", total=len(mine), unit=" images", disable=not self.cluster.is_main)
        with bar, evaluation_batches(images, mine, self.options.size, batch_size, self.workers) as batches:
            for pixels in batches:
                features[done : done + len(pixels)] = self._embed(pixels)
                done += len(pixels)
                bar.update(len(pixels))
        if self.cluster.anyone(not features.norm(dim=1).isfinite().all()):
            raise FeaturesOverflow("the backbone's features are NaN or overflow: use another checkpoint")
        return self.cluster.hosts.gather(F.normalize(features, out=features), len(images))

    def _embed(self, pixels: Tensor) -> Tensor:
        try:
            return self.replicas.embed(pixels, mirror=self.options.flip > 0)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(pixels) <= len(self.replicas.devices):
                raise UserError(f"one image runs a GPU out of memory ({error}): free some of it") from None
        return torch.cat([self._embed(half) for half in pixels.chunk(2)])  # here, the failed tensors are free
