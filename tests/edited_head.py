"""Run in a copy of the code with one edit of docs/extend/head.md: it must agree with a dense head, and resume."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from dense import error, whole
from helpers import assert_identical, run_train, saved, series

from train import Trainer

SCALE, MARGIN, LR = 4, 0.35, 0.1
OTHER_WAYS = [("plain", ["--plain_head"])]
if sys.argv[1] == "unit_centers":
    OTHER_WAYS += [("compiled", ["--compile_head", "--gpus", "1"])]  # as the face recipes have it


def am_softmax(cos, is_target, margins):
    return -(SCALE * (cos - MARGIN * is_target)).log_softmax(1)[is_target]


def half_scale(cos, is_target, margins):
    return -(SCALE * torch.where(is_target, cos - MARGIN, cos / 2)).log_softmax(1)[is_target]


def learnt_margins(cos, is_target, margins):
    return am_softmax(cos - margins * is_target, is_target, None) - 0.5 * SCALE * (margins * is_target).sum(1)


class BesideDense(Trainer):
    def parameters(self):
        margins = [getattr(branch, "margins", torch.zeros(len(branch.classes))) for branch in self.head.am_branches]
        return [whole(self.head).double(), torch.cat([each.detach().cpu() for each in margins]).double()]

    def compute_loss(self, features, batch):
        self.leaf = features
        return super().compute_loss(features, batch)

    def train_step(self, batch):
        centers, margins = (each.requires_grad_() for each in self.parameters())
        super().train_step(batch)
        features = self.leaf.detach().cpu().double().requires_grad_()
        cos, is_target = F.normalize(features) @ F.normalize(centers).T, F.one_hot(batch.labels, len(centers)).bool()
        edits_the_update = sys.argv[1] == "unit_centers"
        loss = (am_softmax if edits_the_update else globals()[sys.argv[1]])(cos, is_target, margins).mean()
        loss.backward()
        assert error(self.scalars["train/loss"], loss) < 1e-5
        assert error(self.leaf.grad, features.grad) < 1e-4
        if edits_the_update:
            assert error(centers - self.parameters()[0], centers - F.normalize(centers - LR * centers.grad)) < 1e-3
            return
        assert self.step == 1 or error(loss, am_softmax(cos, is_target, None).mean()) > 1e-4, "the edit has no effect"
        for before, after in zip([centers, margins], self.parameters(), strict=True):
            assert before.grad is None or error(before - after, LR * before.grad) < 1e-3


if __name__ == "__main__":
    out, flags = Path(sys.argv[2]), sys.argv[3:]
    flags += ["--gpus", "1,2", "--scale", SCALE, "--lr", LR, "--momentum", 0, "--weight_decay", 0]
    for name, stop in [("unbroken", 3), ("resumed", 2), ("resumed", 3)]:
        run_train(*flags, "--max_steps", stop, "--resume", "auto", "--out_dir", out / name, trainer=BesideDense)
    for name, more in OTHER_WAYS:
        run_train(*flags, *more, "--max_steps", 2, "--out_dir", out / name, trainer=BesideDense)
    assert series(out / "resumed") == series(out / "unbroken")
    assert_identical(saved(out / "resumed"), saved(out / "unbroken"))
