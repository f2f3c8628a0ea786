"""What every backbone is: a body, a neck, and the pixel statistics that it expects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """`body` maps normalised images [B, 3, H, W] to [B, D]. `neck` is usually a BatchNorm1d.

    `published` renames the keys of weights from elsewhere, by the first prefix that matches;
    None drops a key. `imagenet` fetches such weights.
    """

    inputs: Sequence[str] = ()  # the set's columns that `forward` takes by keyword, as tensors [B]
    embed_before_neck = False  # in evaluation mode; training always passes the neck
    name = ""  # as --backbone gave it
    trained_size: tuple[int, int] | None = None  # of another project's weights, if --backbone_args says so
    gain: Tensor
    offset: Tensor

    def __init__(
        self,
        body: nn.Module,
        neck: nn.Module | None = None,
        mean: Sequence[float] = (0.5, 0.5, 0.5),
        std: Sequence[float] = (0.5, 0.5, 0.5),
        published: Mapping[str, str | None] | None = None,
        imagenet: Callable[[], Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self.body, self.neck = body, nn.Identity() if neck is None else neck
        self.published, self.imagenet = published or {"": "body."}, imagenet
        # From the training set: what each input's indices stand for, or None if it holds numbers.
        self.input_names: dict[str, list[str] | None] = {}
        for name in ("gain", "offset"):
            self.register_buffer(name, torch.empty(3), persistent=False)
        self.set_pixel_statistics(mean, std)

    def set_pixel_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Of pixels from 0 to 1."""
        self._mean, self._std = tuple(mean), tuple(std)
        self.gain.copy_(1 / (255 * torch.tensor(std)))
        self.offset.copy_(-torch.tensor(mean) / torch.tensor(std))

    @property
    def mean(self) -> list[float]:
        return list(self._mean)

    @mean.setter
    def mean(self, mean: Sequence[float]) -> None:
        self.set_pixel_statistics(mean, self._std)

    @property
    def std(self) -> list[float]:
        return list(self._std)

    @std.setter
    def std(self, std: Sequence[float]) -> None:
        self.set_pixel_statistics(self._mean, std)

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 [B, H, W, 3] -> float [B, 3, H, W], which is channels_last without a copy."""
        return (pixels * self.gain).add_(self.offset).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        """Training, validation and export all call this. An override may return a dict, with these as "features"."""
        features = self.body(images)
        return features if self.embed_before_neck and not self.training else self.neck(features)

    def pretrained_body(self) -> nn.Module:
        """The body, without the layers that published weights don't have, such as a new projection."""
        return self.get_submodule((self.published.get("") or "body").rstrip("."))

    @property
    def default_weights(self) -> str:
        return "imagenet" if self.imagenet else "none"
