"""torchvision's ResNets: as they are, and as re-identification uses them."""

from collections import OrderedDict
from functools import partial

from torch import nn

from ..backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone
from ..registry import register


def resnet(name: str, bn_neck: bool, feature_dim: int, image_size: tuple[int, int]) -> Backbone:
    """With `bn_neck`: last stride 1, and a BatchNorm without shift after the features (Luo et al., 2019)."""
    from torchvision.models import get_model, get_model_weights  # here, because it takes seconds

    trunk = get_model(name)
    width, trunk.fc = trunk.fc.in_features, nn.Identity()
    projection = nn.Identity() if bn_neck and feature_dim == width else nn.Linear(width, feature_dim)
    neck = None
    if bn_neck:
        for layer in trunk.layer4.modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
        neck = nn.BatchNorm1d(feature_dim)
        neck.bias.requires_grad_(False)
    return Backbone(
        nn.Sequential(OrderedDict(trunk=trunk, projection=projection)),
        neck,
        IMAGENET_MEAN,
        IMAGENET_STD,
        published={"fc.": None, "": "body.trunk."},
        imagenet=partial(get_model_weights(name)["IMAGENET1K_V1"].get_state_dict, check_hash=True),
    )


for depth in (18, 34, 50, 101, 152):
    register(f"resnet{depth}")(partial(resnet, f"resnet{depth}", False))
    register(f"resnet{depth}_bnneck")(partial(resnet, f"resnet{depth}", True))
