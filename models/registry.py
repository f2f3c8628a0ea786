"""The names that `--backbone` chooses from."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from utils.errors import UserError

from .backbone import Backbone
from .backbones.from_timm import from_timm

Factory = Callable[..., Backbone]  # (feature_dim, (height, width), **settings)
BACKBONES: dict[str, Factory] = {}


def register(name: str) -> Callable[[Factory], Factory]:
    """Make a factory available as `--backbone NAME`. It is called once for each GPU."""

    def add(factory: Factory) -> Factory:
        if name in BACKBONES:
            raise ValueError(f"a backbone named {name!r} exists already: choose another name")
        BACKBONES[name] = factory
        return factory

    return add


def build_backbone(
    name: str, feature_dim: int, image_size: tuple[int, int] | None, settings: Mapping[str, Any] | None = None
) -> Backbone:
    """With random weights. The factory gets `settings`, which are those of --backbone_args, as keywords.

    Only a timm model has a usual size, for which None stands.
    """
    if name not in BACKBONES and not name.startswith("timm:"):
        raise UserError(
            f"--backbone {name} is unknown: if it is your own, name the file that registers it with --code FILE; "
            f"otherwise choose from: {', '.join(sorted(BACKBONES))}, or timm:NAME for a model of timm"
        )
    factory = BACKBONES.get(name) or partial(from_timm, name.removeprefix("timm:"))
    try:
        backbone = factory(feature_dim, image_size, **(settings or {}))
    except (TypeError, ValueError, ArithmeticError) as error:
        if not settings:
            raise
        given = " ".join(f"{key}={value}" for key, value in settings.items() if key != "hub_config")
        way_out = "correct that, or drop a recipe's setting with --backbone_args NAME=none"
        raise UserError(f"--backbone_args {given}: {name} can't be built so ({error}); {way_out}") from None
    backbone.name = name
    return backbone
