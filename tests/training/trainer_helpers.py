"""Trainers with small changes, and dense references for their losses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from dense import whole
from helpers import assert_identical, assert_same_change, part, run_train, saved, series

from train import Trainer


class Untrained(Trainer):
    """With it, `run_train` gives the trainer as it is before the first step."""

    def train(self):
        return self


def modified(build=None, loss=None, **methods):
    """A trainer whose `build` goes on with build(self), and whose loss has the term loss(self, features, batch)."""

    def extended_build(self):
        Trainer.build(self)
        if build:
            build(self)

    def compute_loss(self, features, batch):
        return Trainer.compute_loss(self, features, batch) + (loss(self, features, batch) if loss else 0)

    return type("Modified", (Trainer,), {"build": extended_build, "compute_loss": compute_loss, **methods})


def assert_resumes_exactly(flags, tmp_path, trainer=Trainer, stops=(3,)):
    flags = [*flags, "--schedule", "cosine", "--max_steps", 7]
    run_train(*flags, "--out_dir", tmp_path / "unbroken", trainer=trainer)
    for stop in (*stops, 7):
        run_train(*flags, "--out_dir", tmp_path / "broken", "--resume", "auto", "--max_steps", stop, trainer=trainer)
    assert series(tmp_path / "broken") == series(tmp_path / "unbroken")
    assert_identical(saved(tmp_path / "broken"), saved(tmp_path / "unbroken"))


def recorded(flags, trainer=Trainer):
    """Trains on one device. Gives a copy of the untrained backbone, the untrained centres, and the batches."""
    seen = []

    class Recording(trainer):
        def train_step(self, batch):
            if not seen:
                seen.extend([copy.deepcopy(self.replicas.backbones[0]), whole(self.head).requires_grad_()])
            seen.append(batch)
            super().train_step(batch)

    run_train(*flags, "--gpus", "cpu", "--max_steps", 3, trainer=Recording)
    return seen[0], seen[1], seen[2:]


def assert_follows_a_plain_loop(run, net, optimizer, batches, loss_of):
    """The run has the losses, and ends with the weights, that plain PyTorch gives `net` on those batches."""
    start = copy.deepcopy(net.state_dict())
    for batch, logged in zip(batches, series(run), strict=True):
        loss = loss_of(batch)
        assert logged == pytest.approx(loss.item(), rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    trained, weights = part(saved(run), "backbone/"), dict(net.named_parameters())
    assert_same_change({key: trained[key] for key in weights}, weights, start, 1e-3)


def am_softmax(features, centers, labels):
    cos = F.normalize(features) @ F.normalize(centers).T
    return F.cross_entropy(30 * (cos - 0.35 * F.one_hot(labels, len(centers))), labels)


def literal_triplet(features, labels, margin):
    terms = []
    for anchor, label in zip(features, labels, strict=True):
        distances = (features - anchor).square().sum(1).clamp(min=1e-12).sqrt()
        excess = distances[labels == label].max() - distances[labels != label].min()
        terms.append((excess + margin).clamp(min=0) if margin else (1 + excess.exp()).log())
    return torch.stack(terms).mean()


def one_update(recipe, data, tmp_path, *more, trainer=Trainer):
    """The backbone and the centres before and after the first step, and that step's batch."""
    seen = {}

    class Watched(trainer):
        def train_step(self, batch):
            centers = torch.cat([branch.weight.detach() for branch in self.head.am_branches])
            seen.update(batch=batch, start=self.replicas.state_dict() | {"centers": centers})
            super().train_step(batch)

    flags = ["--data_path", data, "--pretrained", "none", "--precision", "fp32", "--gpus", "cpu", "--num_workers", 0]
    run_train(
        "--recipe", recipe, *flags, "--batch_size", 16, *more, "--max_steps", 1, "--out_dir", tmp_path, trainer=Watched
    )
    after = saved(tmp_path)
    return seen["start"], part(after, "backbone/") | {"centers": after["head/weight"]}, seen["batch"]
