"""`--backbone timm:NAME`: any model of the optional package timm, with a projection and a BN neck."""

import json
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.torch_version import TorchVersion

from utils.errors import UserError, first_sentence
from utils.options import parse_size

from ..backbone import Backbone
from ..patches import Size, grid_of

_ABOUT = "input_size", "fixed_input_size", "mean", "std", "classifier", "num_classes"  # what we use of a hub's config


def from_timm(
    name: str,
    feature_dim: int,
    image_size: Size | None,  # None for the model's usual one
    *,
    patch_stride: int | None = None,  # below the patch's size, a ViT's patches overlap
    neck_bias: bool = True,
    embed_before_neck: bool = False,
    num_classes: int = 0,  # keeps the classifier, where that is the embedding layer
    trained_size: str | int | None = None,  # of another project's file, whose grid of positions doesn't show it
    hub_config: str | None = None,  # from `with_hub_config`
    **settings: Any,  # for timm.create_model
) -> Backbone:
    timm = _timm(name)
    _require_sound(settings, neck_bias=neck_bias, embed_before_neck=embed_before_neck)
    if patch_stride is not None:
        settings["embed_layer"] = partial(_strided_patches, patch_stride)

    def create(name: str, pretrained: bool, settings: dict[str, Any]) -> Any:
        try:  # transformers must be told the image size, and most others refuse it
            return timm.create_model(name, pretrained, **settings | {"img_size": image_size})
        except TypeError:
            return timm.create_model(name, pretrained, **settings)

    with _explaining(name, settings):
        architecture, config = json.loads(hub_config) if hub_config else (name, {})
        trunk = create(architecture, False, config | settings | {"num_classes": num_classes})
        width, about = num_classes or trunk.head_hidden_size, trunk.pretrained_cfg
    # Download with these settings only: another may add layers, which timm would silently leave random.
    resizing: dict[str, Any] = {
        key: settings[key] for key in ("embed_layer", "patch_size", "window_size") if key in settings
    }
    resizing["num_classes"] = None if num_classes else 0  # None is the published number
    projection = nn.Identity() if feature_dim == width else nn.Linear(width, feature_dim, bias=False)
    classifiers = [about["classifier"]] if isinstance(about["classifier"], str) else about["classifier"] or []
    unused = [f"{classifier}." for classifier in classifiers if not num_classes]
    if not any(key.startswith("mask_token") for key in trunk.state_dict()):  # Meta's own files of DINOv2 have one
        unused.append("mask_token")
    neck = nn.BatchNorm1d(feature_dim)
    neck.bias.requires_grad_(neck_bias)
    backbone = Backbone(
        nn.Sequential(OrderedDict(trunk=trunk, projection=projection)),
        neck,
        about["mean"],
        about["std"],
        published={**dict.fromkeys(unused), "": "body.trunk."},
        imagenet=lambda: create(name, True, resizing).state_dict(),
    )
    backbone.embed_before_neck = embed_before_neck
    backbone.trained_size = parse_size(str(trained_size)) if trained_size else None
    return backbone


def with_hub_config(backbone: str, args: list[str]) -> list[str]:
    """--backbone_args with the description of a model from a hub or a folder, so that a run needs neither later."""
    name = backbone.removeprefix("timm:")
    if name == backbone or ":" not in name or any(text.startswith("hub_config=") for text in args):
        return args
    models = _timm(name).models
    with _explaining(name, {}):
        source, place = models.parse_model_name(name)
        read = models._hub.load_model_config_from_path if source == "local-dir" else models.load_model_config_from_hf
        about, architecture, settings = read(place)
    config = settings | {"pretrained_cfg": {key: about[key] for key in _ABOUT if key in about}}
    return [*args, f"hub_config={json.dumps([architecture, config])}"]


def _timm(name: str) -> Any:
    try:
        import timm
    except ImportError:
        raise UserError(f"timm:{name} needs an optional package: pip install timm") from None
    if TorchVersion(timm.__version__) < "1.0.7":
        raise UserError(f"timm {timm.__version__} is too old, and 1.0.7 or later is needed: pip install --upgrade timm")
    return timm


@contextmanager
def _explaining(name: str, settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # timm, its models and the hub raise every kind
        others = "timm:hf-hub:OWNER/NAME or timm:local-dir:PATH any other model that is there and in timm's format"
        way_out = f"timm.list_models() gives the names, and {others}"
        if settings:
            way_out = f"check --backbone_args, where NAME=none drops a recipe's setting; or {way_out}"
        if "embed_layer" in str(error):
            way_out = "patch_stride is for timm's plain ViTs, so drop it from --backbone_args"
        cause = f"timm can't build it ({type(error).__name__}: {first_sentence(error)})"
        raise UserError(f"timm:{name}: {cause}; {way_out}") from None


def _require_sound(settings: dict[str, Any], **switches: object) -> None:
    """Refuses wrong --backbone_args that timm would accept."""
    if "img_size" in settings:
        raise ValueError("it is built for --image_size, and takes no img_size")
    for key, value in switches.items():
        if not isinstance(value, bool):
            raise ValueError(f"{key} must be true or false")
    for key, value in settings.items():
        if "drop" in key and key.endswith("_rate") and not (isinstance(value, int | float) and 0 <= value < 1):
            raise ValueError(f"{key} must be a number from 0 to below 1")


def _strided_patches(stride: int, **settings: Any) -> nn.Module:
    """timm's PatchEmbed with a smaller stride, so that the patches overlap."""
    from timm.layers import PatchEmbed

    settings["strict_img_size"] = True  # or it would want a multiple of the patch's size
    layer = PatchEmbed(**settings)
    if not (isinstance(stride, int) and 0 < stride <= min(layer.patch_size)):
        raise ValueError(f"patch_stride must be a whole number from 1 to {min(layer.patch_size)}")
    layer.proj.stride = stride, stride
    layer.grid_size = grid_of(layer.img_size, layer.patch_size, layer.proj.stride)
    layer.num_patches = layer.grid_size[0] * layer.grid_size[1]
    return layer
