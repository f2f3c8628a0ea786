"""Every registered backbone, published weights, and the replicas against one ordinary module."""

import re

import pytest
import torch
import torchvision
from helpers import assert_identical, refused
from torch import nn

from models import BACKBONES, Backbone, Replicas, build_backbone, load_weights, read_weights

CPU = torch.device("cpu")
# These only repeat the blocks of a smaller network that the contract test has.
DEEPER = r"resnet(34|101|152)(_bnneck|_ibn)?(_gem)?|iresnet(34|50|100|200)|(ada|cvl)face_ir(34|50|101)|face_vit_[sl]"


def pixels(count, size=(16, 16)):
    return torch.randint(256, (count, *size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", [name for name in BACKBONES if not re.fullmatch(DEEPER, name)])
def test_contract(name):
    with torch.device("meta"):  # shapes and gradients, without the arithmetic
        backbone = build_backbone(name, 24, (70, 38))
        features = backbone(torch.zeros(3, 3, 70, 38))
    features.sum().backward()
    assert features.shape == (3, 24)
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("name", "millions", "keys"),
    [
        ("iresnet50", 43.6, ["conv1.weight", "layer3.13.prelu.weight", "layer1.0.downsample.1.bias", "fc.bias"]),
        ("iresnet100", 65.2, ["layer3.29.bn3.running_var", "bn2.weight", "features.weight"]),
        ("mobilefacenet", 2.06, ["layers.5.layers.5.layers.2.layers.1.bias", "features.layers.3.running_mean"]),
    ],
)
def test_insightface_s_layout_loads(name, millions, keys, tmp_path):
    backbone = build_backbone(name, 512, (112, 112))
    neck = "features." if name.startswith("iresnet") else "features.layers.3."
    published = {
        key.removeprefix("body.").replace("neck.", neck): value + 1 for key, value in backbone.state_dict().items()
    }
    assert sum(p.numel() for p in backbone.parameters()) / 1e6 == pytest.approx(millions, rel=0.005)
    assert set(keys) <= set(published)
    load_weights(backbone, published, "backbone.pth")
    assert_identical(list(backbone.state_dict().values()), list(published.values()))
    del published[keys[0]]
    with refused("backbone.pth doesn't fit: it lacks"):
        load_weights(backbone, published, "backbone.pth")


def test_torchvision_s_weights_give_torchvision_s_features(tmp_path):
    reference = torchvision.models.resnet18().eval()
    torch.save({f"module.{key}": value for key, value in reference.state_dict().items()}, tmp_path / "resnet.pth")
    backbone, reference.fc = build_backbone("resnet18", 8, (32, 32)).eval(), nn.Identity()
    load_weights(backbone, read_weights(str(tmp_path / "resnet.pth"), backbone), "resnet.pth")
    images = pixels(2, (32, 32))
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = reference(normalize(images.permute(0, 3, 1, 2) / 255))
    torch.testing.assert_close(backbone.body.trunk(backbone.normalize(images)), expected, atol=1e-4, rtol=1e-4)


def test_the_bn_neck_resnet_keeps_the_last_stage_s_resolution():
    backbone, shapes = build_backbone("resnet18_bnneck", 512, (64, 32)), []
    backbone.body.trunk.layer4.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    backbone(torch.zeros(2, 3, 64, 32))
    assert shapes == [(2, 512, 4, 2)]
    assert not backbone.neck.bias.requires_grad


def small(dropout=0.0):
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(dropout), nn.Flatten(), nn.Linear(784, 6))
    return Backbone(body, nn.BatchNorm1d(6))


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("devices", [1, 3])
def test_replicas_give_one_module_s_gradient(devices, micro_batches):
    replicas = Replicas(small, [CPU] * devices, freeze_bn=True, micro_batches=micro_batches)
    reference, images, weights = small().eval(), pixels(13), torch.randn(13, 6)
    reference.load_state_dict(replicas.state_dict())
    before_neck = reference.body(reference.normalize(images))
    ((reference.neck(before_neck) * weights).sum() + (before_neck * weights).square().sum()).backward()
    ((replicas(images) * weights).sum() + (replicas.before_neck() * weights).square().sum()).backward()
    replicas.backward()
    replicas.sum_gradients()
    for backbone in replicas.backbones:
        ours, theirs = ([p.grad for p in each.parameters()] for each in (backbone, reference))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_in_pieces_statistics_move_once_a_piece_and_dropout_replays():
    replicas = Replicas(lambda: small(0.5), [CPU], micro_batches=3)
    reference, images, weights = small(0.5).to(memory_format=torch.channels_last), pixels(12), torch.randn(12, 6)
    reference.load_state_dict(replicas.state_dict())

    def step(embed):
        torch.manual_seed(0)
        (embed(images) * weights * torch.rand(1)).sum().backward()  # like sampling, this draws between the passes

    def in_pieces_but_for_the_neck(images):
        pieces, neck = [reference.body(reference.normalize(piece)) for piece in images.chunk(3)], reference.neck
        for piece in pieces:
            neck(piece)  # which moves its running statistics
        whole = torch.cat(pieces)
        return (whole - whole.mean(0)) / (whole.var(0, correction=0) + neck.eps).sqrt() * neck.weight + neck.bias

    step(in_pieces_but_for_the_neck)
    state_after = torch.get_rng_state()
    step(replicas)
    replicas.backward()
    assert torch.equal(torch.get_rng_state(), state_after)
    assert replicas.backbones[0].neck.num_batches_tracked == 3
    torch.testing.assert_close(replicas.state_dict(), dict(reference.state_dict()))
    ours, theirs = ([p.grad for p in each.parameters()] for each in (replicas.backbones[0], reference))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_statistics_are_averaged_for_evaluation_and_then_given_back():
    replicas = Replicas(small, [CPU] * 3)
    replicas(pixels(12))
    own = [backbone.neck.running_mean.clone() for backbone in replicas.backbones]
    with replicas.averaged():
        for backbone in replicas.backbones:
            torch.testing.assert_close(backbone.neck.running_mean, sum(own) / 3)
            assert not backbone.neck.training
    assert_identical([backbone.neck.running_mean for backbone in replicas.backbones], own)
    assert replicas.backbones[0].neck.training
