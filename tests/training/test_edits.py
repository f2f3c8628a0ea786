"""Edits that reach into the step: each gives the right result, or is refused in one line."""

import copy
import random
import resource
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dense import whole
from helpers import assert_identical, assert_same_change, part, refused, run_train, saved, series, start_loss_scale_at
from torch import nn
from trainer_helpers import am_softmax, assert_resumes_exactly, modified, recorded

from heads import MARGINS, HeadSGD, ShardedHead
from heads.branch import Branch
from models import BACKBONES, Backbone
from train import Trainer
from utils.checkpoint import head_state


def test_draws_before_the_step_resume_exactly_and_differ_from_those_inside_it(flags, tmp_path):
    draws = []

    def train_step(self, batch):
        draws.append(share := np.random.beta(2, 2))
        mixed = share * batch.images + (1 - share) * batch.images.roll(random.randrange(1, 12), 0)
        Trainer.train_step(self, batch._replace(images=mixed.byte()))

    trainer = modified(loss=lambda *_: 0 * (draws.append(np.random.beta(2, 2)) or 0), train_step=train_step)
    assert_resumes_exactly(flags, tmp_path, trainer)
    assert len(set(draws)) == 2 * 7


@pytest.fixture
def with_layer(flags, monkeypatch):
    """Flags for a small backbone that has such a layer as body[3]."""

    def with_layer(layer):
        def factory(feature_dim, size):
            first = [nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Tanh()]
            return Backbone(nn.Sequential(*first, layer(), nn.Flatten(), nn.Linear(4 * 49, feature_dim)))

        monkeypatch.setitem(BACKBONES, "small", factory)
        return [*flags, "--backbone", "small"]

    return with_layer


class KeepsSideLoss(nn.Module):
    def forward(self, maps):
        self.side_loss = maps.square().mean()
        return maps


def side_loss(trainer, *_):
    return 100 * sum(backbone.body[3].side_loss for backbone in trainer.replicas.backbones)


def test_a_side_loss_in_an_attribute_trains(with_layer, tmp_path):
    flags = [*with_layer(KeepsSideLoss), "--lr", 1e-4, "--momentum", 0, "--weight_decay", 0]
    net, centers, batches = recorded(flags, modified(loss=side_loss))
    start, optimizer = copy.deepcopy(net.state_dict()), torch.optim.SGD([*net.parameters(), centers], 1e-4)
    for batch in batches:
        loss = am_softmax(net(net.normalize(batch.images)), centers, batch.labels)
        optimizer.zero_grad()
        (loss + 100 * net.body[3].side_loss).backward()
        optimizer.step()
    ours = part(saved(tmp_path / "run"), "backbone/")
    for key in ("body.0.weight", "body.1.weight", "body.5.weight"):
        assert_same_change({key: ours[key]}, {key: net.state_dict()[key]}, start, 1e-3)


def test_with_micro_batches_a_side_loss_is_refused_but_may_be_logged(with_layer, tmp_path):
    flags = [*with_layer(KeepsSideLoss), "--micro_batches", 2, "--max_steps", 1]
    with refused("--micro_batches"):
        run_train(*flags, "--out_dir", tmp_path / "refused", trainer=modified(loss=side_loss))
    run_train(*flags, trainer=modified(loss=lambda self, *_: self.scalars.update(side=side_loss(self).detach()) or 0))
    assert series(tmp_path / "run", "side")[0] > 0


class Centering(nn.Module):
    """Subtracts a running mean, which it moves in one of the ways that people write."""

    def __init__(self, how, persistent=True):
        super().__init__()
        self.how = how
        self.register_buffer("mean", torch.zeros(4, 1, 1), persistent)

    def forward(self, maps):
        centered = maps - self.mean
        if self.training:
            moved = 0.5 * self.mean + 0.5 * maps.detach().mean((0, 2, 3))[:, None, None]
            if self.how == "in place":
                self.mean.copy_(moved)
            elif self.how == "data":
                self.mean.data = moved
            else:
                self.mean = moved if self.how == "replaced" else moved.expand(4, 7, 7)
        return centered


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("how", ["in place", "replaced", "data"])
@pytest.mark.parametrize("bn", ["--freeze_bn", "--no_freeze_bn"])
def test_a_skipped_step_rolls_back_every_buffer(with_layer, bn, how, persistent):
    means = []

    def train_step(self, batch):
        Trainer.train_step(self, batch)
        means.append(torch.stack([backbone.body[3].mean for backbone in self.replicas.backbones]))

    trainer = modified(loss=lambda self, *_: torch.nan if self.step == 2 else 0, train_step=train_step)
    run_train(*with_layer(lambda: Centering(how, persistent)), bn, "--max_steps", 3, trainer=trainer)
    assert means[0].all()
    assert_identical(means[1], means[0])
    assert not torch.equal(means[2], means[1])


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_replaced_buffer_is_averaged_saved_and_resumed_as_one_changed_in_place(with_layer, tmp_path, micro_batches):
    more = ["--ema", 0.5, "--micro_batches", micro_batches]
    assert_resumes_exactly([*with_layer(lambda: Centering("replaced")), *more], tmp_path)
    run_train(*with_layer(lambda: Centering("in place")), *more, "--schedule", "cosine", "--max_steps", 7)
    assert_identical(saved(tmp_path / "unbroken"), saved(tmp_path / "run"))


class Scaling(nn.Module):
    """Its buffer is a single number, and has BatchNorm's after it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.norms = nn.Sequential(nn.BatchNorm2d(4), nn.BatchNorm2d(4))

    def forward(self, maps):
        self.calls += self.training
        return self.norms(maps)


def test_buffers_are_aligned_for_cudnn_and_stored_without_gaps(with_layer, tmp_path):
    def train_step(self, batch):
        Trainer.train_step(self, batch)
        buffers = [buffer for backbone in self.replicas.backbones for buffer in backbone.buffers()]
        assert {buffer.data_ptr() % 16 for buffer in buffers} == {0}
        states[:] = [copy.deepcopy(dict(backbone.named_buffers())) for backbone in self.replicas.backbones]

    states = []
    assert_resumes_exactly(with_layer(Scaling), tmp_path, modified(train_step=train_step))
    stored = torch.load(next(tmp_path.glob("*/checkpoints/step-000000007/process-0.pt")))["statistics"]
    for state, flats in zip(states, stored, strict=True):  # as every release has written them
        buffers = [buffer.flatten() for name, buffer in state.items() if name.startswith("body.")]
        assert_identical(
            flats, [torch.cat([b for b in buffers if b.dtype == kind]) for kind in (torch.float, torch.long)]
        )


def test_tensors_that_take_turns_as_a_buffer_keep_their_values(with_layer):
    turns = [torch.full((4, 1, 1), value) for value in (1.0, 2.0)]

    def train_step(self, batch):
        self.replicas.backbones[0].body[3].mean = turns[self.step % 2]
        Trainer.train_step(self, batch)

    run_train(*with_layer(lambda: Centering("replaced")), "--max_steps", 4, trainer=modified(train_step=train_step))
    assert [turn.unique().tolist() for turn in turns] == [[1], [2]]


def test_a_saved_buffer_that_changes_its_shape_is_refused_and_a_cache_is_not(with_layer, tmp_path):
    class Caching(Centering):
        def forward(self, maps):
            self.mean = torch.zeros_like(maps)
            return maps

    with refused(r"buffer body.3.mean .* \[4, 7, 7\]"):
        run_train(*with_layer(lambda: Centering("grows")), "--out_dir", tmp_path / "refused")
    run_train(*with_layer(lambda: Caching("", persistent=False)), "--max_steps", 2)
    assert len(series(tmp_path / "run")) == 2


@pytest.fixture
def learnt_margins(monkeypatch):
    """Each branch gets a margin and a count for each of its classes, and the head a scale."""
    init, target_logits, forward = Branch.__init__, Branch.target_logits, ShardedHead.forward
    init_head = ShardedHead.__init__

    def with_margins(branch, *arguments, **settings):
        init(branch, *arguments, **settings)
        branch.margins = nn.Parameter(torch.tensor(branch.classes) / 100)
        branch.register_buffer("seen", torch.zeros(len(branch.classes), dtype=torch.long))

    def less_margins(branch, features, target_index, *rest, **settings):
        is_target = target_index[:, None] == torch.arange(len(branch.classes))
        branch.seen += is_target.sum(0)
        return target_logits(branch, features, target_index, *rest, **settings) - is_target.float() @ branch.margins

    def with_gain(head, *arguments, **settings):
        init_head(head, *arguments, **settings)
        head.gain = nn.Parameter(torch.ones(head.feature_dim))

    monkeypatch.setattr(Branch, "__init__", with_margins)
    monkeypatch.setattr(Branch, "target_logits", less_margins)
    monkeypatch.setattr(ShardedHead, "__init__", with_gain)
    monkeypatch.setattr(ShardedHead, "forward", lambda head, x, labels: forward(head, x * head.gain, labels))


def of_branches(head, name):
    return torch.cat([getattr(branch, name).detach() for branch in head.am_branches])


@pytest.mark.parametrize("more", [[], ["--optimizer", "adamw", "--sub_centers", 3]], ids=["sgd", "adamw"])
def test_what_is_added_to_a_branch_or_the_head_resumes_on_any_shards(
    flags, tmp_path, learnt_margins, monkeypatch, more
):
    monkeypatch.setattr(head_state, "PIECE_BYTES", 500)
    states = []

    def train_step(self, batch):
        for _ in range(2):
            states.append([of_branches(self.head, "margins"), of_branches(self.head, "seen"), self.head.gain.clone()])
            if len(states) % 2:
                Trainer.train_step(self, batch)

    trainer = modified(loss=lambda self, *_: torch.nan if self.step == 2 else 0, train_step=train_step)
    assert_resumes_exactly([*flags, *more], tmp_path, trainer)
    last = states[-1]
    assert last[1].sum() == 6 * 12  # the skipped step does not count
    assert not torch.equal(last[0], states[0][0])
    run_train("--resume", tmp_path / "broken", "--gpus", "cpu,cpu,cpu", "--max_steps", 8, trainer=trainer)
    assert_identical(states[-2], last)

    monkeypatch.undo()
    with refused("holds gain, margins, seen"):
        run_train("--resume", tmp_path / "broken", trainer=trainer)


def test_what_is_added_to_a_branch_later_starts_afresh(flags, tmp_path, request, capsys):
    run_train(*flags, "--max_steps", 1)
    request.getfixturevalue("learnt_margins")
    run_train("--resume", tmp_path / "run", "--max_steps", 2)
    assert "lacks gain, margins, seen" in capsys.readouterr().err


def test_in_your_own_loop_what_is_added_to_a_branch_is_clipped_and_loads_into_any_shards(learnt_margins):
    heads = [ShardedHead(8, 11, ["cpu"] * shards) for shards in (2, 3)]
    optimizers = [HeadSGD(head, 0.1, 0.9) for head in heads]
    features, labels = torch.randn(6, 8), torch.randint(11, (6,))
    heads[0](features, labels).loss.backward()
    optimizers[0].step()
    heads[1].load_state_dict(heads[0].state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    optimizers[0].zero_grad()
    for head, optimizer in zip(heads, optimizers, strict=True):
        head(features, labels).loss.backward()
        head.clip_grad_norm_(1e-3)
        assert head.clip_grad_norm_(1.0) == pytest.approx(1e-3, rel=1e-3)
        assert torch.cat([branch.margins.grad for branch in head.am_branches]).norm() < 1e-3
        optimizer.step()
    for name in ("weight", "margins", "seen"):
        torch.testing.assert_close(of_branches(heads[1], name), of_branches(heads[0], name))


def test_what_is_added_to_a_branch_but_not_for_each_class_is_refused(flags):
    def build(self):
        for branch in self.head.am_branches:
            branch.temperature = nn.Parameter(torch.ones(()))

    with refused("temperature .* a row for each"):
        run_train(*flags, trainer=modified(build))


@pytest.mark.parametrize(
    "change",
    [lambda w: w.add_(0.01), lambda w: w.data.add_(0.01), lambda w: setattr(w, "data", w + 0.01)],
    ids=["in place", "through data", "replacing data"],
)
def test_centres_that_change_before_the_step_are_refused_unless_they_have_a_grad(flags, tmp_path, change):
    def forward_and_backward(self, batch):
        loss = Trainer.forward_and_backward(self, batch)
        with torch.no_grad():
            for branch in self.head.am_branches:
                change(branch.weight)
        return loss

    trainer = modified(forward_and_backward=forward_and_backward)
    flags += ["--lr", 1e-3, "--momentum", 0, "--weight_decay", 0]
    with refused("centres have changed .*--plain_head"):
        run_train(*flags, "--out_dir", tmp_path / "refused", trainer=trainer)
    net, centers, batches = recorded([*flags, "--plain_head", "--save_every", 1], trainer)
    am_softmax(net(net.normalize(batches[0].images)), centers, batches[0].labels).backward()
    torch.testing.assert_close(saved(tmp_path / "run", 1)["head/weight"], centers + 0.01 - 1e-3 * centers.grad)


def test_a_gradient_that_tiles_cannot_give_is_refused_and_plain_head_gives_it_to_any_compute_loss(flags, tmp_path):
    class Centred(MARGINS["am"]):
        def negatives(self, cos, batch):
            return cos - batch.cos.mean()

    trainer = modified(compute_loss=lambda self, features, batch: self.head(features, batch.labels).loss)
    with patch.dict(MARGINS, am=Centred):
        with refused("`negatives` sends a gradient through Mean.*--plain_head"):
            run_train(*flags, "--out_dir", tmp_path / "refused", trainer=trainer)
        run_train(*flags, "--plain_head", "--max_steps", 2, trainer=trainer)
    assert len(series(tmp_path / "run")) == 2


def test_a_nan_that_only_the_gradient_of_derived_centres_has_skips_the_step(flags, tmp_path, monkeypatch):
    class Rooted(Branch):
        def centers(self):
            return self.weight + (0 * self.weight).sqrt()

    class Derives(Trainer):
        branch_type = Rooted

    start_loss_scale_at(monkeypatch, 1.0)
    run_train(*flags, "--max_steps", 1, "--fp16", trainer=Derives)
    assert series(tmp_path / "run", "train/skipped_steps") == [1]
    assert saved(tmp_path / "run")["head/weight"].isfinite().all()


def test_a_loss_s_parameter_is_spared_from_decay_like_any_bias(flags, tmp_path):
    flags += ["--loss", "uniface", "--max_steps", 1, "--momentum", 0, "--lr", 1e-4, "--weight_decay", 100]
    run_train(*flags, "--out_dir", tmp_path / "decayed")
    run_train(*flags, "--no_decay_norm_bias", "--out_dir", tmp_path / "spared")
    run_train(*flags, "--weight_decay", 0)
    decayed, spared, none = (saved(tmp_path / name) for name in ("decayed", "spared", "run"))
    bias = "training/head/module/bias"
    assert spared[bias] == none[bias] != np.float32(np.log(120))
    assert decayed[bias] == pytest.approx(none[bias] - 0.01 * np.log(120))
    assert_identical(spared["head/weight"], decayed["head/weight"])


@pytest.mark.parametrize("loss", ["uniface", "elastic_arcface"])
def test_a_learnt_bias_and_drawn_margins_resume_exactly(flags, tmp_path, loss):
    flags += ["--loss", loss, "--no_decay_norm_bias", "--optimizer", "adamw", "--sample_rate", 0.5]
    assert_resumes_exactly([*flags, "--num_classes", 60], tmp_path, Trainer)


def test_a_loss_on_the_target_logits_alone_moves_the_centres(monkeypatch):
    def detached(*arguments, sweep=Branch.sweep):
        return (yield from sweep(*arguments)).detach()

    monkeypatch.setattr(Branch, "sweep", detached)
    head, features, labels = ShardedHead(8, 11, ["cpu"] * 2), torch.randn(6, 8), torch.randint(11, (6,))
    optimizer, centers = HeadSGD(head, 0.1), whole(head).requires_grad_()
    head(features, labels).loss.backward()
    optimizer.step()
    cos, is_target = F.normalize(features) @ F.normalize(centers).T, F.one_hot(labels, 11).bool()
    F.cross_entropy(30 * torch.where(is_target, cos - 0.35, cos.detach()), labels).backward()
    torch.testing.assert_close(whole(head), centers - 0.1 * centers.grad, atol=1e-4, rtol=1e-4)


def run_with_shared_memory_that_fills(*flags):
    """From its third batch on, the worker can't make a file of a batch's size, in /dev/shm or anywhere."""
    images = []

    def transform(image):
        images.append(image)
        if len(images) == 2 * 12:  # the second batch has its file already
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return image

    run_train(*flags, trainer=modified(lambda self: setattr(self.augmentation, "transform", transform)))


def test_a_full_dev_shm_saves_and_ends_in_one_line(flags, start, tmp_path):
    job = start(run_with_shared_memory_that_fills, *flags, "--num_workers", 1, "--worker_start", "fork")
    job.join(60)
    assert job.exitcode == 1
    log = (tmp_path / "log").read_text()
    assert "--shm-size" in log.splitlines()[-1]
    assert "step 2 is saved" in log.splitlines()[-1]
    assert "Traceback" not in log
