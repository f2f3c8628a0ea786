"""torchvision's ResNets: as they are, and as re-identification uses them."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone
from ..registry import register
from ..weight_file import read_file

_IBN_WEIGHTS = "https://github.com/XingangPan/IBN-Net/releases/download/v1.0/resnet{}_ibn_a-{}.pth"
_TIMM_RESNET18 = "{}/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
_IBN_CHECKSUMS = {18: "2f571257", 34: "94bc1577", 50: "d9d0bb7b", 101: "59ea0ac6"}


class GeM(nn.Module):
    """Generalised-mean pooling with a learnt exponent (Radenović et al., 2018, https://arxiv.org/abs/1711.02512)."""

    def __init__(self, p: float = 3.0) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.tensor([p]))

    def forward(self, maps: Tensor) -> Tensor:  # [B, C, H, W] -> [B, C]
        maps = maps.to(self.p.dtype).clamp(min=1e-6)  # a cube would overflow fp16
        return maps.pow(self.p).mean((2, 3)).pow(1 / self.p)


class IBN(nn.Module):
    """InstanceNorm on half the channels, BatchNorm on the rest (Pan et al., 2018, arxiv.org/abs/1807.09441)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.IN = nn.InstanceNorm2d(channels // 2, affine=True)  # the names are those of the published weights
        self.BN = nn.BatchNorm2d(channels - channels // 2)

    def forward(self, maps: Tensor) -> Tensor:
        first, second = maps.split([self.IN.num_features, self.BN.num_features], 1)
        return torch.cat([self.IN(first), self.BN(second)], 1)


def resnet(
    depth: int,
    feature_dim: int,
    image_size: tuple[int, int],
    *,
    bn_neck: bool = False,
    gem: bool = False,
    ibn: bool = False,
    last_stage: bool = True,
) -> Backbone:
    """With `bn_neck`: last stride 1, and a BatchNorm without shift after the features (Luo et al., 2019)."""
    from torchvision.models import get_model  # here, because it takes seconds

    trunk = get_model(f"resnet{depth}")
    width, trunk.fc = trunk.fc.in_features, nn.Identity()
    published: dict[str, str | None] = {"fc.": None, "": "body.trunk."}
    if not last_stage:
        width, trunk.layer4, published = width // 2, nn.Identity(), {"layer4.": None, **published}
    if ibn:
        for block in (*trunk.layer1, *trunk.layer2, *trunk.layer3):
            block.bn1 = IBN(block.bn1.num_features)
    body = OrderedDict[str, nn.Module](trunk=trunk)
    if gem:  # outside the trunk, since published weights don't have its exponent
        body.update(trunk=nn.Sequential(OrderedDict(list(trunk.named_children())[:-2])), pool=GeM())
    body["projection"] = nn.Identity() if bn_neck and feature_dim == width else nn.Linear(width, feature_dim)
    neck = None
    if bn_neck:
        for layer in trunk.layer4.modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
        neck = nn.BatchNorm1d(feature_dim)
        neck.bias.requires_grad_(False)
    imagenet = partial(_imagenet, depth, ibn) if last_stage else _timm_resnet18
    return Backbone(nn.Sequential(body), neck, IMAGENET_MEAN, IMAGENET_STD, published, imagenet)


def _imagenet(depth: int, ibn: bool) -> Mapping[str, Tensor]:
    from torchvision.models import get_model_weights

    if ibn:
        url = _IBN_WEIGHTS.format(depth, _IBN_CHECKSUMS[depth])
    else:
        url = get_model_weights(f"resnet{depth}")["IMAGENET1K_V1"].url
    return _downloaded(url, url.rpartition("/")[2])


def _timm_resnet18() -> Mapping[str, Tensor]:
    """The weights of "ResNet strikes back" (Wightman et al., 2021), which recipes/reid_small.toml is tuned for."""
    hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    return _downloaded(_TIMM_RESNET18.format(hub.rstrip("/")), "resnet18_a1_in1k-80c49dee.safetensors")


def _downloaded(url: str, name: str) -> Mapping[str, Tensor]:
    """The weights at `url`, cached by torch.hub. `name` ends in the first digits of the file's SHA-256."""
    path = Path(torch.hub.get_dir(), "checkpoints", name)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
    except (OSError, RuntimeError) as error:
        raise OSError(f"{error}; {url} belongs at {path}") from None
    return read_file(path)


for depth in (18, 34, 50, 101, 152):
    register(f"resnet{depth}")(partial(resnet, depth))
    register(f"resnet{depth}_bnneck")(partial(resnet, depth, bn_neck=True))
    register(f"resnet{depth}_gem")(partial(resnet, depth, bn_neck=True, gem=True))
for depth in _IBN_CHECKSUMS:
    register(f"resnet{depth}_ibn")(partial(resnet, depth, bn_neck=True, ibn=True))
    register(f"resnet{depth}_ibn_gem")(partial(resnet, depth, bn_neck=True, ibn=True, gem=True))
# ResNet-18 without its last stage, which holds three quarters of its weights.
register("resnet14_bnneck")(partial(resnet, 18, bn_neck=True, last_stage=False))
register("resnet14_gem")(partial(resnet, 18, bn_neck=True, last_stage=False, gem=True))
