"""What a network computes for a few made-up images. Weights fit many networks, and this tells theirs from the rest."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from heads.links import move
from utils.randomness import keeping_generators

from .backbone import Backbone
from .outputs import features_of
from .replay import evaluating

IMAGES = 4
TOLERANCE = 0.03  # of how far the images' features lie apart, which is all that a network tells of them
ROUNDING = {"cpu": 1e-4, "cuda": 1e-2}  # of the features' length; GPUs multiply in TF32, and a backbone may use half


@dataclass(frozen=True)
class Probe:
    mean: list[float]
    std: list[float]
    size: tuple[int, int]
    features: Tensor | None  # [IMAGES, D]
    device: str  # "cpu" or "cuda"
    input_names: dict[str, list[str] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, backbone: Backbone, size: tuple[int, int]) -> "Probe":
        with _undisturbed(backbone):
            probe = cls.without_features(backbone, size)
            return replace(probe, features=probe._features(backbone))

    @classmethod
    def without_features(cls, backbone: Backbone, size: tuple[int, int]) -> "Probe":
        """Only the pixel statistics and the inputs' names, for a network that can't run by itself."""
        mean, std = ([float(value) for value in each] for each in (backbone.mean, backbone.std))
        return cls(mean, std, size, None, backbone.gain.device.type, backbone.input_names)

    def restore(self, backbone: Backbone) -> None:
        """Gives a backbone what its state dict lacks."""
        backbone.set_pixel_statistics(self.mean, self.std)
        backbone.input_names = self.input_names

    def fits(self, backbone: Backbone) -> bool:
        """Whether the backbone computes the same features, as far as other hardware and precisions can."""
        if set(backbone.inputs) != self.input_names.keys():
            return False
        with _undisturbed(backbone):
            return self.agrees_with(lambda: self._features(backbone), backbone.gain.device)

    def agrees_with(self, compute: Callable[[], Tensor], device: torch.device) -> bool:
        """`compute` gives the made-up images' features on the host, with a network on that device."""
        if self.features is None:
            return True
        usable = self.features.abs().amax(1) < 1e30  # an untrained network may overflow
        expected = self.features[usable].double()
        rounding = max(ROUNDING[self.device], ROUNDING[device.type])
        allowed = TOLERANCE * (expected - expected.mean(0)).norm() + rounding * expected.norm()
        found = compute()
        if found.shape != self.features.shape:
            return False
        difference = (found[usable] - expected).norm()
        if difference > allowed:  # a network that draws random numbers differs even from itself
            allowed += 2 * (found - compute())[usable].norm()
        return bool(difference <= allowed)

    def _features(self, backbone: Backbone) -> Tensor:
        """Embeds the made-up images two at a time, which is the least that training needs room for."""
        device, features = backbone.gain.device, []
        pixels, inputs = move(made_up_images(self.size), device), made_up_inputs(self.input_names, IMAGES)
        for pair in (slice(start, start + 2) for start in range(0, IMAGES, 2)):
            columns = {title: move(column[pair], device) for title, column in inputs.items()}
            features.append(features_of(backbone, backbone.normalize(pixels[pair]), columns).float().cpu())
        return torch.cat(features)


def made_up_images(size: tuple[int, int]) -> Tensor:
    """uint8 [IMAGES, H, W, 3]: coarse waves under finer ones. Whole numbers make them the same on every machine."""
    height, width = size
    image, y, x, channel = torch.meshgrid(*map(torch.arange, (IMAGES, height, width, 3)), indexing="ij")
    y, x = y * 512 // height, x * 512 // width

    def wave(phase: Tensor) -> Tensor:
        return (phase % 510 - 255).abs()

    coarse = wave((image - 1) * x + (2 - image) * y + 60 * channel * image)
    fine = wave((3 + 2 * image) * x + 90 * channel) * wave((9 - 2 * image) * y + x * y // 128) // 255
    return ((coarse + fine) * (5 - image % 2 * 2) // 10 + 100 * (image == 3)).to(torch.uint8)


def made_up_inputs(input_names: Mapping[str, list[str] | None], images: int) -> dict[str, Tensor]:
    """Numbers above 0 and up to 1, or the first indices in turn."""
    rows = torch.arange(images)
    return {title: 1 / (1.0 + rows) if names is None else rows % len(names) for title, names in input_names.items()}


@contextmanager
def _undisturbed(backbone: Backbone) -> Iterator[None]:
    """Evaluation mode, in float32, with no search for kernels. Training goes on as if nothing ran."""
    device, benchmark = backbone.gain.device, torch.backends.cudnn.benchmark
    try:
        torch.backends.cudnn.benchmark = False
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            evaluating([backbone]),
            keeping_generators([device]),
        ):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
