"""The names that `--backbone` chooses from."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from utils.errors import UserError

from .backbone import Backbone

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
        raise UserError(
            f"--backbone {name} is unknown: if it is your own, name the file that registers it with --code FILE; "
            f"otherwise choose from: {', '.join(sorted(BACKBONES))}, timm:NAME"
        )
    return BACKBONES[name](feature_dim, image_size)


def from_timm(name: str, feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    """`--backbone timm:NAME`: any model of the optional package timm, with a projection and a BN neck."""
    try:
        import timm
    except ImportError:
        raise UserError(f"--backbone timm:{name} needs an optional package: pip install timm") from None

    def create(pretrained: bool) -> Any:
        try:  # transformers must be told the image size, and most others refuse it
            return timm.create_model(name, pretrained, num_classes=0, img_size=image_size)
        except TypeError:
            return timm.create_model(name, pretrained, num_classes=0)

    try:
        trunk = create(pretrained=False)
    except RuntimeError as error:
        raise UserError(f"--backbone timm:{name}: {error}; timm.list_models() gives the names") from None
    width, settings = trunk.head_hidden_size, trunk.pretrained_cfg
    projection = nn.Identity() if feature_dim == width else nn.Linear(width, feature_dim, bias=False)
    classifiers = [settings["classifier"]] if isinstance(settings["classifier"], str) else settings["classifier"] or []
    return Backbone(
        nn.Sequential(OrderedDict(trunk=trunk, projection=projection)),
        nn.BatchNorm1d(feature_dim),
        settings["mean"],
        settings["std"],
        published={**{f"{classifier}.": None for classifier in classifiers}, "": "body.trunk."},
        imagenet=lambda: create(pretrained=True).state_dict(),
    )
