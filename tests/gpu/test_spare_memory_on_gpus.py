"""The head borrows what a GPU has to spare, and gives it back to whatever needs it."""

import pytest
import torch
from gpu_helpers import Applies, small
from helpers import run_train

import train
import utils.options
from models import BACKBONES
from train import Trainer

MIB = 2**20
PROBABILITIES = 50_000 * 96 * 4  # bytes


@pytest.fixture
def crowded(flags, gpus, monkeypatch):
    monkeypatch.setattr(utils.options, "WORKSPACE_MIB", 8)
    monkeypatch.setitem(BACKBONES, "small", lambda feature_dim, _: small(feature_dim))
    return [*flags, "--gpus", gpus[1].index, "--backbone", "small", "--num_classes", 50_000, "--batch_size", 96]


def kept(trainer):
    return sum(tile.nbytes for tile in trainer.head.am_branches[0].engine.workspace.kept)


def limit(device, size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info(device)[1], device.index)


def test_graphs_use_it_and_validation_has_it_back(compare, faces, monkeypatch):
    def watched(*arguments):
        in_validation.append(torch.cuda.memory_allocated(arguments[0].devices[0]))
        return validate(*arguments)

    class Watched(Trainer):
        def train_step(self, batch):
            super().train_step(batch)
            in_steps.append(kept(self))

    in_steps, in_validation, validate = [], [], train.validate_during_training
    monkeypatch.setattr(train, "validate_during_training", watched)
    monkeypatch.setattr(utils.options, "WORKSPACE_MIB", 8)
    more = ["--gpus", 0, "--num_classes", 50_000, "--batch_size", 96, "--num_epochs", 4, "--eval_every", 3]
    assert compare(*more, "--val_path", faces / "val", trainer=Watched) == ([7] * 4, [])
    assert in_steps[-4] < 8 * MIB
    assert in_steps[-3:] == [PROBABILITIES] * 3
    assert in_validation[-2] - in_validation[-3] < 8 * MIB


def test_it_takes_only_what_is_left_beyond_the_peak(crowded, gpus, capsys):
    class Limited(Trainer):
        def train_step(self, batch):
            super().train_step(batch)
            sizes.append(kept(self))
            if self.step == 1:
                limit(gpus[1], torch.cuda.max_memory_reserved(gpus[1]) + (256 + 12) * MIB)

    sizes = []
    run_train(*crowded, "--num_epochs", 3, trainer=Limited)
    assert sizes[1] == sizes[2]
    assert 6 * MIB < sizes[1] - sizes[0] <= 12 * MIB
    assert "memory" not in capsys.readouterr().err


def test_running_out_takes_it_back_before_the_batch_is_split(crowded, gpus, monkeypatch, capsys):
    def hungry(_, x):
        torch.empty(appetite[0], dtype=torch.uint8, device=x.device)
        return x

    class Squeezed(Trainer):
        def train_step(self, batch):
            super().train_step(batch)
            seen.append((kept(self) == PROBABILITIES, self.replicas.micro_batches))
            if self.step == 2:  # from now on, the backbone fits only into what the head has borrowed
                self.components.drop_graphs()
                torch.cuda.empty_cache()
                limit(gpus[1], torch.cuda.memory_reserved(gpus[1]) + 64 * MIB)
                appetite[0] = 66 * MIB

    seen, appetite = [], [0]
    monkeypatch.setitem(BACKBONES, "small", lambda feature_dim, _: small(feature_dim, Applies(hungry)))
    run_train(*crowded, "--num_epochs", 4, trainer=Squeezed)
    assert seen == [(False, 1), (True, 1), (False, 1), (False, 1)]
    assert capsys.readouterr().err.count("gives back what it had borrowed") == 1
