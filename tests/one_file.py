"""examples/in_one_file.py beside train.py, from the same weights and batches."""

import pytest
import torch
from dense import whole
from helpers import run_train, series

from examples import in_one_file
from train import Trainer

SGD = {"lr": 1e-4, "momentum": 0.9, "weight_decay": 0.05}  # Adam would turn rounding into whole steps


def assert_it_gives_the_trainer_s_losses(gpus, out_dir, tolerance):
    model, losses = in_one_file.Model(50, gpus), []
    optimizer = torch.optim.SGD(model.parameters(), **SGD, nesterov=True)

    class Beside(Trainer):
        def train_step(self, batch):
            if self.step == 1:
                for replica in model.replicas:
                    replica.load_state_dict(self.replicas.state_dict())
                for ours, theirs in zip(model.am_branches, whole(self.head).tensor_split(len(gpus)), strict=True):
                    ours.data.copy_(theirs)
            losses.append(in_one_file.train_step(model, optimizer, batch.images, batch.labels).item())
            super().train_step(batch)

    flags = [part for name, value in SGD.items() for part in (f"--{name}", value)]
    flags += ["--optimizer", "sgd", "--schedule", "constant", "--warmup_steps", 0, "--margin", in_one_file.MARGIN]
    flags += ["--gpus", ",".join("cpu" if i is None else str(i) for i in gpus), "--num_classes", 50, "--batch_size", 16]
    run_train(*flags, "--max_steps", 5, "--log_every", 1, "--out_dir", out_dir, trainer=Beside)
    assert losses == pytest.approx(series(out_dir), rel=tolerance)
