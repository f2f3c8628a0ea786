"""Which checkpoint is the best, and what a run says of its scores before the first step."""

import json
import os
import shutil
import signal

import pytest
import torch
from helpers import refused, run_train, series
from trainer_helpers import modified

from utils.checkpoint.run_folder import checkpoint_steps
from utils.errors import UserError


@pytest.fixture
def flags(flags, faces):
    every = ["--eval_every", 1, "--save_every", 99, "--keep_checkpoints", 1]
    return [*flags, *every, "--val_path", faces / "val", "--best_by", "mine", "--resume", "auto"]


def scoring(scores, skipped=()):
    """Step n scores scores[n], or raises it."""

    def compute_metrics(self, features, data):
        if isinstance(scores[self.step], BaseException):
            raise scores[self.step]
        return {"mine": scores[self.step]}

    return modified(loss=lambda self, *_: torch.nan if self.step in skipped else 0, compute_metrics=compute_metrics)


def best_of(run):
    manifest = json.loads((run / "checkpoints/best/manifest.json").read_text())
    return manifest["step"], manifest["score"]


@pytest.mark.parametrize(("scores", "skipped"), [([0, 0.5, 0.9, 0.6], 2), ([0, 0.5, 0.6, 0.9], 3)])
def test_a_skipped_step_may_be_the_best(flags, tmp_path, scores, skipped):
    run_train(*flags, "--max_steps", 3, trainer=scoring(scores, [skipped]))
    assert best_of(tmp_path / "run") == (skipped, 0.9)


def test_a_run_that_ends_below_its_start_says_so_also_after_a_resume(flags, tmp_path, capsys):
    trainer = scoring([0.8, 0.5, 0.7, 0.9])
    run_train(*flags, "--max_steps", 1, trainer=trainer)
    run_train(*flags, "--max_steps", 2, trainer=trainer)
    assert "the best checkpoint scores 0.7000, which is below the 0.8000" in capsys.readouterr().err
    run_train(*flags, "--max_steps", 3, trainer=trainer)
    assert "which is below" not in capsys.readouterr().err
    assert series(tmp_path / "run", "val/mine") == [0.8, 0.5, 0.7, 0.9]


@pytest.mark.parametrize("error", [UserError("a damaged image"), KeyboardInterrupt()], ids=repr)
def test_a_validation_that_fails_loses_nothing_and_is_repeated(flags, tmp_path, error):
    with pytest.raises(type(error)):
        run_train(*flags, "--max_steps", 3, trainer=scoring([0, 0.5, error]))
    assert checkpoint_steps(tmp_path / "run") == [1, 2]
    run_train(*flags, "--max_steps", 3, trainer=scoring([0, 0.5, 0.9, 0.6]))
    assert best_of(tmp_path / "run") == (2, 0.9)


def test_a_start_that_failed_after_its_baseline_leaves_the_folder_free(flags, tmp_path):
    def fails(*_):
        raise UserError("a mistake")

    flags = flags[:-4]
    with refused("a mistake"):
        run_train(*flags, trainer=modified(loss=fails))
    run_train(*flags, "--max_steps", 1)
    assert series(tmp_path / "run", "step") == [0, 1]


def test_going_back_to_a_set_brings_its_best_back(flags, faces, tmp_path):
    trainer, run = scoring([0, 0.7, 0.9, 0.6, 0.8]), tmp_path / "run"
    run_train(*flags, "--max_steps", 1, trainer=trainer)
    for step, name in [(2, "train"), (3, "val")]:
        run_train("--resume", run, "--max_steps", step, "--val_path", faces / name, "--allow_overlap", trainer=trainer)
    assert best_of(run) == (1, 0.7)
    run_train("--resume", run, "--max_steps", 4, trainer=trainer)
    names = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert names == ["best", "earlier-best-2", "step-000000002", "step-000000004"]


def test_best_follows_the_present_set_although_only_an_unvalidated_step_is_saved(flags, faces, tmp_path):
    trainer, run = scoring([0, 0.7, 0.9, None, 0.6]), tmp_path / "run"

    def train_step(self, batch):
        trainer.train_step(self, batch)
        if self.step == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    run_train(*flags, "--max_steps", 1, trainer=trainer)
    run_train("--resume", run, "--max_steps", 2, "--val_path", faces / "train", "--allow_overlap", trainer=trainer)
    stopping = modified(compute_metrics=trainer.compute_metrics, train_step=train_step)
    with pytest.raises(SystemExit):
        run_train("--resume", run, "--val_path", faces / "val", "--eval_every", 4, trainer=stopping)
    assert best_of(run) == (1, 0.7)
    assert [path.name for path in run.glob("checkpoints/earlier-*")] == ["earlier-best-2"]


def test_going_back_in_a_copied_run_does_not_revive_its_best(flags, tmp_path):
    flags += ["--save_every", 1, "--keep_checkpoints", 9]
    run_train(*flags, "--max_steps", 3, trainer=scoring([0, 0.5, 0.6, 0.9]))
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("step-*[23]"))
    run_train("--resume", copy, "--max_steps", 2, trainer=scoring([0, 0.5, 0.7]))
    assert (checkpoint_steps(copy), best_of(copy)) == ([1, 2], (2, 0.7))
    assert (copy / "checkpoints/abandoned-best-3/backbone.pt").exists()


def test_the_untrained_weights_are_never_the_best(flags, tmp_path, capsys):
    for steps in (0, 1):
        run_train(*flags, "--max_steps", steps, trainer=scoring([0.8, 0.5]))
    assert best_of(tmp_path / "run") == (1, 0.5)
    assert "which is below the 0.8000" in capsys.readouterr().err
