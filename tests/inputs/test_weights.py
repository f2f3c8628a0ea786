"""Other people's files of weights: what loads, what is reported, and what is refused."""

import argparse
import collections
import enum
import os
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_identical, refused
from torch import nn

from models import Backbone, build_backbone, load_weights, read_file, read_weights
from utils.training.network import load_pretrained

Stage = enum.Enum("Stage", "FIT")


def narrow_resnet(depths=(2, 2, 2, 2), seed=0):
    """torchvision's ResNet with two channels everywhere, and so with its names in a small file."""
    torch.manual_seed(seed)
    with torch.device("meta"):
        net = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, list(depths))
    for name, layer in list(net.named_modules()):
        if isinstance(layer, nn.Conv2d):
            net.set_submodule(name, nn.Conv2d(3 if name == "conv1" else 2, 2, 1, layer.stride, bias=False))
        elif isinstance(layer, nn.BatchNorm2d):
            net.set_submodule(name, nn.BatchNorm2d(2))
    net.fc = nn.Identity()
    return net


def ours(feature_dim=2):
    projection = nn.Identity() if feature_dim == 2 else nn.Linear(2, feature_dim)
    body = nn.Sequential(collections.OrderedDict(trunk=narrow_resnet(seed=9), projection=projection))
    return Backbone(body, nn.BatchNorm1d(feature_dim), published={"fc.": None, "": "body.trunk."})


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def shapes_of(module):
    return {key: torch.zeros(()).expand(value.shape) for key, value in module.state_dict().items()}


TRUNK, OTHER = dict(narrow_resnet().state_dict()), dict(narrow_resnet(seed=1).state_dict())
NECK = {key: value + 3 for key, value in nn.BatchNorm1d(2).state_dict().items()}
CLASSIFIER = {"weight": torch.ones(7, 2)}


@pytest.fixture
def load(tmp_path):
    def load(content, backbone=None, part="", **options):
        backbone = backbone or ours()
        torch.save(content, tmp_path / "file.pth", **options)
        return backbone, load_weights(backbone, read_weights(f"{tmp_path}/file.pth{part}", backbone), "file.pth")

    return load


LAYOUTS = {
    "torchreid": ({"state_dict": under("module.", TRUNK | under("classifier.", CLASSIFIER))}, "state_dict.classifier"),
    "layumi": (under("model.", TRUNK) | under("classifier.add_block.1.", NECK), "classifier"),
    "lightning": ({"state_dict": under("model._orig_mod.backbone.", TRUNK)}, "nothing"),
    "nested": ({"net": {"model": TRUNK}, "optimizer": {"state": {0: CLASSIFIER}}}, "optimizer"),
    "insightface": ({"state_dict_backbone": TRUNK, "state_dict_softmax_fc": CLASSIFIER}, "state_dict_softmax_fc"),
    "timm": ({"state_dict_ema": OTHER, "state_dict": TRUNK}, "state_dict_ema"),
    "an average inside": (TRUNK | under("ema.", OTHER), "ema"),
    "compiled stage": ({key.replace("layer2.", "layer2._orig_mod."): TRUNK[key] for key in TRUNK}, "nothing"),
    "named as ours": (under("body.", TRUNK), "nothing"),
    "twice the same": ({"last": TRUNK, "best": dict(TRUNK)}, "best"),
    "a larger teacher": ({"teacher": narrow_resnet((3, 4, 6, 3)).state_dict(), "student": TRUNK}, "teacher"),
    "whole model": (nn.DataParallel(narrow_resnet()).cpu(), "nothing"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_trunk_is_found(name, load):
    content, dropped = LAYOUTS[name]
    backbone, loaded = load(content)
    assert_identical(dict(backbone.body.trunk.state_dict()), TRUNK)
    assert str(loaded).endswith(f"; dropped {dropped}; left untrained neck")
    assert loaded.untrained == ["neck.weight", "neck.bias", "neck.running_mean", "neck.running_var"]


@pytest.mark.parametrize("name", ["bottleneck.", "heads.bottleneck.0.", "heads.bnneck."])
def test_a_neck_loads_only_behind_the_layers_that_it_was_trained_on(name, load):
    weights = under("base.", TRUNK) | under(name, NECK) | under("heads.", CLASSIFIER) | {"pixel_mean": torch.ones(3)}
    backbone, loaded = load({"model": weights})
    assert_identical(dict(backbone.neck.state_dict()), NECK)
    assert (loaded.untrained, loaded.dropped) == ([], ["model.heads.weight", "model.pixel_mean"])
    assert str(load(weights | under(name, nn.BatchNorm1d(5).state_dict()), ours(5))[1]).endswith("projection, neck")
    for more in [{"feat.weight": torch.ones(2, 2)}, under("neck.", NECK), under(name, nn.BatchNorm1d(5).state_dict())]:
        assert "neck.weight" in load(weights | more)[1].untrained


def test_of_two_encoders_the_user_chooses(load):
    moco = {"state_dict": under("module.encoder_q.", TRUNK) | under("module.encoder_k.", OTHER)}
    with refused("2 networks.* FILE:state_dict.encoder_k or FILE:state_dict.encoder_q$"):
        load(moco)
    for part, expected in [(":state_dict.encoder_q", TRUNK), (":state_dict.encoder_k", OTHER)]:
        assert_identical(dict(load(moco, part=part)[0].body.trunk.state_dict()), expected)
    with refused("no key starts with teacher"):
        load(moco, part=":teacher")
    with refused("has both"):
        load(TRUNK | under("module.", OTHER))


def test_another_network_does_not_pass_for_ours(load):
    with refused(r"it has base.layer1.2.conv1.weight, and the backbone does not \(and 95 more\); check --backbone"):
        load(under("base.", narrow_resnet((3, 4, 6, 3)).state_dict()))
    ibn = {key.replace("1.0.bn1.", "1.0.bn1.BN."): TRUNK[key] for key in TRUNK} | under("layer1.0.bn1.IN.", CLASSIFIER)
    with refused("an IBN network"):
        load(ibn)
    _, loaded = load(under("backbone.", TRUNK | under("NL_2.0.g.", CLASSIFIER)))
    assert loaded.unknown == ["backbone.NL_2.0.g.weight"]
    assert "\nwarning: file.pth is of another network" in str(loaded)
    assert "lacks (backbone.NL_2)" in str(loaded)


def test_a_refusal_names_the_flags_to_check(load):
    with torch.device("meta"):
        resnet34, tiny = torchvision.models.resnet34(), build_backbone("tiny", 24, (16, 16))
    with refused("are not the backbone.s; check --backbone, --feature_dim and --image_size, and any --backbone_args$"):
        load({"model": shapes_of(resnet34)}, build_backbone("tiny", 8, (16, 16)))
    with refused("doesn't fit: .*; check --backbone"):
        load(shapes_of(tiny))
    with refused("gives 5 features, not 8; pass --feature_dim 5$"):
        load({"model": ours(5).state_dict()}, ours(8))
    with refused("--feature_dim 2$"):  # the trunk alone would fit
        load(ours(2).state_dict(), ours(8))


def test_a_run_s_own_weights_are_strict_and_silent(capsys):
    trained = {key: value + 1 for key, value in ours(5).state_dict().items()}
    backbone = ours(5)
    assert load_weights(backbone, trained, "run").untrained == []
    assert_identical(dict(backbone.state_dict()), trained)
    for weights in [trained | under("classifier.", CLASSIFIER), under("body.0.", TRUNK)]:
        with refused("run doesn't fit"):
            load_weights(backbone, weights, "run")
    assert capsys.readouterr() == ("", "")


def test_training_prints_the_report(tmp_path, capsys):
    torch.save(under("base.", TRUNK | under("fc.", CLASSIFIER)), path := tmp_path / "file.pth")
    replicas = SimpleNamespace(backbones=[ours(5)], state_dict=dict, load_state_dict=dict)
    load_pretrained(replicas, SimpleNamespace(pretrained=str(path), resume=None))
    report = "loaded 120 tensors from base.*; dropped base.fc; left untrained body.projection, neck"
    assert capsys.readouterr().out == f"--pretrained {path}: {report}\n"


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_unknown_objects_are_no_obstacle_and_no_code_runs(zipped, protocol, load, tmp_path):
    half, trace = {key: value.half() for key, value in TRUNK.items()}, str(tmp_path / "ran")
    content = {
        "code": [Calls(os.mkdir, trace), Calls(exec, f"open({trace!r}, 'w')"), Calls(torch.save, 1, trace)],
        "scores": (np.float32(0.9), np.arange(3), collections.deque([1]), {Stage.FIT: {1}}),
        "args": argparse.Namespace(lr=0.1, device=torch.device("cuda"), dtype=torch.float16),
        "model": collections.defaultdict(list, half),
        "more": [nn.Parameter(torch.ones(2)), torch.ones(2, dtype=torch.uint16)],
    }
    content["itself"] = content
    with patch("torch.serialization.location_tag", lambda storage: "cuda:7"):
        backbone, _ = load(content, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert_identical(backbone.body.trunk.conv1.weight.data, half["conv1.weight"].float())
    whole = read_file(tmp_path / "file.pth")
    assert whole.keys() == content.keys()
    assert whole["args"]["lr"] == 0.1
    assert not os.path.exists(trace)
    assert [tensor.tolist() for tensor in whole["more"]] == [[1, 1], [1, 1]]


def test_safetensors(tmp_path):
    writer = pytest.importorskip("safetensors.torch")
    weights = TRUNK | {"half": torch.rand(3).half(), "brain": torch.rand(2, 3).bfloat16(), "empty": torch.ones(0, 2)}
    writer.save_file(weights, path := tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert_identical(read_file(path), weights)
    path.write_bytes(path.read_bytes()[:-1])
    with refused("model.safetensors is damaged"):
        read_file(path)


def test_files_that_hold_no_weights(load, tmp_path):
    for content in [torch.ones(3), {"epoch": 3}]:
        with refused("holds no tensors with names"):
            load(content)
    with refused("empty tensors"):
        load({key: value.to("meta") for key, value in TRUNK.items()})
    path = tmp_path / "file.pth"
    for content in [path.read_bytes()[:-100], b"", b"<html>Quota exceeded</html>"]:
        path.write_bytes(content)
        with refused("file.pth is damaged"):
            read_file(path)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(str(path))
    with refused("TorchScript"):
        read_file(path)
