"""The names that `--backbone` chooses from."""

from collections.abc import Callable

from .backbone import Backbone, BackboneError
from .backbones.timm_models import from_timm

Factory = Callable[[int, tuple[int, int]], Backbone]  # (feature_dim, (height, width))
BACKBONES: dict[str, Factory] = {}


def register(name: str) -> Callable[[Factory], Factory]:
    """Make a factory available as `--backbone NAME`. It is called once for each GPU."""

    def add(factory: Factory) -> Factory:
        if name in BACKBONES:
            raise ValueError(f"a backbone named {name!r} exists already: choose another name")
        BACKBONES[name] = factory
        return factory

    return add


def build_backbone(name: str, feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    """With random weights."""
    if name.startswith("timm:"):
        return from_timm(name.removeprefix("timm:"), feature_dim, image_size)
    if name not in BACKBONES:
        raise BackboneError(f"--backbone {name} is unknown; choose from: {', '.join(sorted(BACKBONES))}, timm:NAME")
    return BACKBONES[name](feature_dim, image_size)
