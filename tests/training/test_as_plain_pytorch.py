"""Backbones that plain PyTorch trains without a word, against a plain loop."""

import pytest
import torch
from helpers import assert_identical, part, run_train, saved, series
from torch import nn
from trainer_helpers import am_softmax, assert_follows_a_plain_loop, assert_resumes_exactly, recorded

from embed import load_model
from models import BACKBONES, Backbone


def pooled():
    return nn.Sequential(nn.AvgPool2d(4), nn.Flatten())  # [B, 48]


class Unused(Backbone):
    def __init__(self, feature_dim, size):
        super().__init__(nn.Sequential(pooled(), nn.Linear(48, feature_dim)))
        self.spare = nn.Parameter(torch.ones(3))


class Volumes(Backbone):
    def __init__(self, feature_dim, size):
        volume = [nn.Conv2d(3, 4, 3, 2), nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 3, 2), nn.Tanh()]
        super().__init__(nn.Sequential(*volume, nn.Flatten(), nn.Linear(18, feature_dim)))


class TwoTypes(Backbone):
    def __init__(self, feature_dim, size):
        super().__init__(nn.Sequential(pooled(), nn.Linear(48, 8), nn.Tanh()))
        self.exact = nn.Linear(8, feature_dim).double()

    def forward(self, images):
        return self.exact(self.body(images).double()).float()


class WrappedNeck(Backbone):
    def __init__(self, feature_dim, size):
        super().__init__(nn.Sequential(pooled(), nn.Linear(48, feature_dim, bias=False)))
        self.neck = nn.Sequential(nn.BatchNorm1d(feature_dim))


class LongNeck(Backbone):
    def __init__(self, feature_dim, size):
        own_kind = type("OwnKind", (nn.BatchNorm1d,), {})
        super().__init__(pooled(), nn.Sequential(nn.Linear(48, feature_dim, bias=False), own_kind(feature_dim)))
        self.neck[1].never_called = nn.BatchNorm1d(1)


KINDS = [Unused, Volumes, TwoTypes, WrappedNeck, LongNeck]


@pytest.fixture
def flags(flags, kind, monkeypatch):
    monkeypatch.setitem(BACKBONES, "own", kind)
    return [*flags, "--backbone", "own", "--lr", 1e-3, "--weight_decay", 5]


@pytest.mark.parametrize("kind", KINDS)
def test_three_replicas_equal_a_plain_loop(flags, tmp_path):
    net, centers, batches = recorded([*flags, "--out_dir", tmp_path / "recorded"])
    run_train(*flags, "--gpus", "cpu,cpu,cpu", "--max_steps", 3)
    optimizer = torch.optim.SGD([*net.parameters(), centers], 1e-3, 0.9, weight_decay=5, nesterov=True)

    def loss_of(batch):
        return am_softmax(net(net.normalize(batch.images)), centers, batch.labels)

    assert_follows_a_plain_loop(tmp_path / "run", net, optimizer, batches, loss_of)


@pytest.mark.parametrize("kind", [Volumes, TwoTypes])
def test_it_resumes_and_loads_with_an_average_and_sums_in_16_bits(flags, tmp_path):
    assert_resumes_exactly([*flags, "--ema", 0.9, "--gradient_dtype", "fp16", "--clip_grad_norm", 1], tmp_path)
    loaded = load_model(tmp_path / "broken", gpus="cpu").backbone().state_dict()
    assert_identical(
        dict(loaded), {key: x.to(loaded[key]) for key, x in part(saved(tmp_path / "broken"), "ema/").items()}
    )


class Choosy(Unused):
    """Only a slice of six images uses the parameter. Of 13 images, that is the second node's."""

    def forward(self, images):
        features = self.body(images)
        return features * self.spare[0] if len(images) == 6 else features


def train_choosy(*flags):
    BACKBONES["own"] = Choosy
    run_train(*flags)


@pytest.mark.parametrize("kind", [Choosy])
@pytest.mark.parametrize(("batch_size", "is_used"), [(14, False), (13, True)])
def test_all_nodes_train_a_parameter_that_any_has_used(flags, nodes, tmp_path, batch_size, is_used):
    flags += ["--batch_size", batch_size, "--max_steps", 3]
    run_train(*flags, "--out_dir", tmp_path / "one")
    nodes(*[[train_choosy, *flags, "--gpus", "cpu"]] * 2)
    on_nodes, on_one = (saved(tmp_path / name)["backbone/spare"] for name in ("run", "one"))
    torch.testing.assert_close(on_nodes, on_one)
    assert (on_nodes[1] < 1) == is_used
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "one"), rel=1e-5)
