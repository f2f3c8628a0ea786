"""What keeps a run's accuracy when its batch is cut: interleaved identities, and a neck that sees the whole batch."""

import copy

import numpy as np
import pytest
import torch
from helpers import default_order, run_train, series
from torch import nn
from trainer_helpers import Untrained

from data import Augmentation, BatchSampler, Workers, builtin_training_set, training_batches
from models import Backbone, Replicas

CPU = torch.device("cpu")


def first_batch(images_per_identity, rows=None):
    data = builtin_training_set(20)
    order = default_order(data.labels, 32, 0, images_per_identity)
    with training_batches(data, order, Augmentation((8, 8), pad=2), range(1, 2), Workers(), rows=rows) as batches:
        return next(batches), order.sampler.epoch_batches(0)[0]


@pytest.mark.parametrize("pieces", [2, 4, 8])
@pytest.mark.parametrize("k", [2, 4, 16])
def test_each_piece_of_a_batch_has_as_many_identities_as_it_can(k, pieces):
    batch, drawn = first_batch(k)
    assert sorted(batch.indices.tolist()) == sorted(drawn)
    for labels in batch.labels.tensor_split(pieces):
        assert len(labels.unique()) == min(len(labels), 32 // k)


def test_a_node_reads_its_rows_of_the_interleaved_batch():
    (whole, _), (share, _) = first_batch(4), first_batch(4, range(8, 16))
    assert torch.equal(share.labels, whole.labels[8:16])
    assert torch.equal(share.images, whole.images[8:16])


def test_a_shuffled_batch_keeps_its_order():
    batch, drawn = first_batch(0)
    assert np.array_equal(batch.indices, drawn)


class Doubled(Backbone):
    def forward(self, images):
        return 2 * self.neck(self.body(images))


class DoubledInPlace(Backbone):
    def forward(self, images):
        return self.neck(self.body(images)).mul_(2)


def with_neck(kind=Backbone):
    made = kind(nn.Sequential(nn.Flatten(), nn.Linear(12, 5), nn.Tanh()), nn.BatchNorm1d(5))
    nn.init.normal_(made.neck.weight)
    nn.init.normal_(made.neck.bias)
    return made


def pixels():
    return torch.randint(256, (16, 2, 2, 3), dtype=torch.uint8)


@pytest.mark.parametrize(("devices", "micro_batches"), [(1, 4), (4, 1), (3, 2)])
def test_the_neck_normalises_by_the_whole_batch(devices, micro_batches):
    replicas = Replicas(with_neck, [CPU] * devices, micro_batches=micro_batches)
    alone, images, weights = copy.deepcopy(replicas.backbones[0]), pixels(), torch.randn(16, 5)
    before_neck = alone.body(alone.normalize(images))
    expected = alone.neck(before_neck)
    ((expected * weights).sum() + before_neck.square().sum()).backward()

    features = replicas(images)
    ((features * weights).sum() + replicas.before_neck().square().sum()).backward()
    replicas.backward()
    replicas.sum_gradients()
    torch.testing.assert_close(features, expected)
    for backbone in replicas.backbones:
        torch.testing.assert_close([p.grad for p in backbone.parameters()], [p.grad for p in alone.parameters()])
        assert backbone.neck.num_batches_tracked == micro_batches


@pytest.mark.parametrize("kind", [Doubled, DoubledInPlace, "hook", "frozen"])
def test_nothing_that_follows_the_neck_or_freezes_it_is_lost(kind):
    def factory():
        made = with_neck(Backbone if isinstance(kind, str) else kind)
        if kind == "hook":
            made.neck.register_forward_hook(lambda _, __, features: 2 * features)
        return made

    replicas, images = Replicas(factory, [CPU] * 2, freeze_bn=kind == "frozen"), pixels()
    alone = copy.deepcopy(replicas.backbones[0])
    torch.testing.assert_close(replicas(images), torch.cat([alone(alone.normalize(half)) for half in images.chunk(2)]))


@pytest.mark.parametrize(
    ("more", "warns"),
    [
        (["--batch_size", 16], False),
        (["--batch_size", 15], True),
        (["--batch_size", 16, "--micro_batches", 2], True),
        (["--batch_size", 4, "--freeze_bn"], False),
        (["--batch_size", 4, "--gpus", "cpu"], False),
    ],
)
def test_too_few_images_for_a_replica_are_named_at_the_start(flags, capsys, more, warns):
    run_train(*flags, *more, trainer=Untrained)
    assert ("BatchNorm sees only" in capsys.readouterr().err) == warns


def test_the_batch_size_that_the_warning_names_holds_whole_identities(flags, capsys):
    run_train(*flags, "--images_per_identity", 3, trainer=Untrained)
    assert "raise --batch_size to 18," in capsys.readouterr().err


def test_on_one_device_interleaving_changes_only_the_order_of_the_rows(flags, smooth, tmp_path, monkeypatch):
    flags += [*smooth, "--gpus", "cpu", "--images_per_identity", 3, "--triplet", 1, "--pad", 2, "--max_steps", 4]
    run_train(*flags)
    monkeypatch.setattr(BatchSampler, "interleaved_rows", np.arange(12))
    run_train(*flags, "--out_dir", tmp_path / "in_order")
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "in_order"), rel=1e-4)
