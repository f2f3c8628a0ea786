"""Making a head and a batch, running either path, and holding the result to the dense head."""

import math

import torch
import torch.nn.functional as F
from dense import DenseHead, error, fixed_noise, whole

from heads import (
    MARGINS,
    HeadSGD,
    Margin,
    ShardedHead,
    parallel_cross_entropy,
)

SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.05, "nesterov": True}
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4}


def make_head(classes=53, shards=3, dtype=torch.float64, dim=16, devices=None, seed=0, **options):
    torch.manual_seed(seed)
    options.setdefault("class_sizes", torch.arange(classes) % 7 + 1)  # for a loss that asks for them
    return ShardedHead(dim, classes, devices or ["cpu"] * shards, **options).to(dtype)


def smoothing_for(loss, share=0.1):
    """Only the cross-entropy has any."""
    return share if MARGINS[loss].loss is Margin.loss else 0


def make_batch(head, size=12, near=False, label_range=None):
    labels = torch.randint(label_range or head.num_classes, (size,))
    labels[1] = labels[0]
    directions = F.normalize(torch.randn(size, head.feature_dim))
    if near:  # cosines of about 0.97
        directions = F.normalize(F.normalize(whole(head)[labels * head.sub_centers]).float() + 0.25 * directions)
    return (directions * (5 + 30 * torch.rand(size, 1))).to(head.am_branches[0].weight.dtype), labels


@fixed_noise()
def run(head, path, features, labels):
    device = head.am_branches[0].device
    features, labels = features.to(device, copy=True).requires_grad_(), labels.to(device)
    if path == "logits":
        loss = parallel_cross_entropy(head.logits(features, labels), labels)
    else:
        loss = {"tiled": head, "plain": head.plain}[path](features, labels).loss
    loss.backward()
    return loss, features.grad


def run_dense(dense, features, labels, classes=None):
    features = features.double().clone().requires_grad_()
    loss = dense.losses(features, labels, classes).mean()
    loss.backward()
    return loss, features.grad


def check_contract(head, loss, path, **batch):
    """Every gradient through .grad; then three steps of HeadSGD."""
    tolerance = TOLERANCE[head.am_branches[0].weight.dtype]
    dense, start = DenseHead(head, loss), whole(head)

    def check_batch():
        features, labels = make_batch(head, **batch)
        for actual, expected in zip(run(head, path, features, labels), run_dense(dense, features, labels), strict=True):
            assert error(actual, expected) < tolerance
        for ours, theirs in zip(head.margin.parameters(), dense.margin.parameters(), strict=True):
            assert error(ours.grad, theirs.grad) < tolerance
        assert dense.state.keys() == dict(head.margin.named_buffers()).keys()
        for name, value in dense.state.items():
            assert error(getattr(head.margin, name), value) < tolerance

    check_batch()
    assert error(whole(head, lambda weight: weight.grad), dense.weight.grad) < tolerance
    optimizers = HeadSGD(head, **SGD), torch.optim.SGD(dense.parameters(), **SGD)
    for _ in range(3):
        for optimizer in optimizers:
            optimizer.zero_grad()
        check_batch()
        assert (head.am_branches[0].weight.grad is None) == (path == "tiled")
        for optimizer in optimizers:
            optimizer.step()
    assert error(whole(head), dense.weight) < tolerance
    assert error(whole(head) - start, dense.weight - start) < 100 * tolerance
    for ours, theirs in zip(head.margin.parameters(), dense.margin.parameters(), strict=True):
        assert error(ours, theirs) < tolerance


class Learned(Margin):
    """Uses every part of the interface."""

    def __init__(self):
        super().__init__(scale=16.0)
        self.shift = torch.nn.Parameter(torch.tensor(0.2))
        self.register_buffer("mean", torch.tensor(0.0))

    def update(self, batch):
        self.mean = 0.9 * self.mean + 0.1 * batch.norm.mean()

    def target(self, batch):
        return batch.cos - self.shift

    def negatives(self, cos, batch):
        return cos + 0.01 * self.mean * (cos - batch.cos + self.shift).sigmoid()

    def penalty(self, batch):
        return -self.shift


def take_scaled_and_skipped_steps(head, optimizer, dense, reference):
    for skip in (True, False, True, False, False):
        features, labels = make_batch(head)
        (head(features, labels).loss * (math.nan if skip else 1024)).backward()
        optimizer.step(grad_scale=torch.tensor(1024.0), found_inf=torch.tensor(skip))
        if not skip:
            reference.zero_grad()
            run_dense(dense, features, labels)
            reference.step()


def sampled_classes(head):
    sweeps = [(branch, branch.engine.pending.sweeps[-1][0]) for branch in head.am_branches]
    return torch.cat([branch.classes.start + sweep.classes for branch, sweep in sweeps])
