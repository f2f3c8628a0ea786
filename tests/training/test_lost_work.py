"""Whatever ends a run between two steps, its work is saved; and whatever changed before a resume is said."""

import errno
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch
from helpers import (
    after_each_step,
    assert_identical,
    call,
    fill_the_disk_under,
    metrics,
    refused,
    run_train,
    saved,
    series,
    wait_for,
    write_identities,
)

import embed
from data import STOP_SIGNALS
from data.formats import index_cache
from train import Trainer
from utils.checkpoint.run_folder import checkpoint_path, checkpoint_steps
from utils.evaluation.validation import Result

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_an_image_that_is_damaged_during_the_run_costs_no_step(flags, faces, tmp_path, monkeypatch):
    val = shutil.copytree(faces / "val", tmp_path / "val")
    after_each_step(monkeypatch, lambda *_: (val / "person00/0.png").write_text("spoilt"))
    with refused(r"0\.png is not an image.*step 3 is saved; continue with --resume"):
        run_train(*flags, "--val_path", val, "--eval_every", 3)
    assert checkpoint_steps(tmp_path / "run") == [3]


def into_a_closed_pipe(*flags):
    reader, writer = os.pipe()
    sys.stdout, sys.stderr = (open(os.dup(writer), "w", buffering=1) for _ in range(2))  # noqa: SIM115

    class Interrupted(Trainer):
        def log(self, batch):
            if self.step == 3:
                os.close(reader)
                os.kill(os.getpid(), signal.SIGINT)
            print("a line for tee")
            super().log(batch)

    try:
        run_train(*flags, trainer=Interrupted)
    except SystemExit as stop:
        os._exit(stop.code)


def test_ctrl_c_saves_although_it_also_ends_tee(flags, tmp_path, start):
    job = start(into_a_closed_pipe, *flags)
    job.join(100)
    assert job.exitcode == 130
    assert checkpoint_steps(tmp_path / "run") == [3]


def fail_in(monkeypatch, place):
    """`place` is a function of torch's, or the name of a file."""
    if place.startswith("torch."):
        monkeypatch.setattr(place, failing(OSError(*FULL.args)))
    else:
        fill_the_disk_under(monkeypatch, place)


def test_stopped_at_random_moments_by_every_signal_and_error(flags, faces, tmp_path, start, monkeypatch):
    flags += ["--num_epochs", 1000, "--val_path", faces / "val", "--eval_every", 3, "--save_every", 4, "--affine", 1]
    flags += ["--loss", "curricularface", "--schedule", "cosine", "--resume", "auto"]
    places = ["torch.isin", "metrics.jsonl", "backbone.pt", "run.json"]  # scoring calls the first
    run, draw = tmp_path / "run", random.Random(0)
    for cause in draw.sample([*STOP_SIGNALS, *places, *places], 12):
        done = max(checkpoint_steps(run), default=0)
        moment = done + draw.randint(1, 5)
        if cause in STOP_SIGNALS:
            job = start(*flags)
            wait_for(lambda: max(series(run, "step"), default=0) > moment + 4)  # noqa: B023
            time.sleep(draw.uniform(0, 0.05))
            os.kill(job.pid, cause)
            job.join(60)
            assert job.exitcode == 128 + cause
            assert checkpoint_steps(run)[-1] == metrics(run)[-1]["step"]
            continue
        with monkeypatch.context() as patch, pytest.raises(Exception, match="No space left"):
            taken = []

            def inject(step, _):
                taken.append(step)  # noqa: B023
                if step == moment:  # noqa: B023
                    fail_in(patch, cause)  # noqa: B023

            after_each_step(patch, inject)
            run_train(*flags)
        assert cause == "backbone.pt" or checkpoint_steps(run)[-1] == taken[-1]
    last = checkpoint_steps(run)[-1] + 5
    run_train(*flags, "--max_steps", last)
    run_train(*flags, "--max_steps", last, "--out_dir", tmp_path / "whole", "--save_every", 999, "--eval_every", 999)
    losses, expected = (
        {m["step"]: m["train/loss"] for m in metrics(r) if "train/loss" in m} for r in (run, tmp_path / "whole")
    )
    assert losses.items() <= expected.items()
    assert len(expected) - len(losses) <= 2
    assert_identical(saved(run), saved(tmp_path / "whole"))


def test_the_best_on_one_set_outlives_another_set_of_the_same_name(flags, faces, tmp_path, monkeypatch, capsys):
    val, run = shutil.copytree(faces / "val", tmp_path / "val"), tmp_path / "run"
    score = [0.0]
    after_each_step(monkeypatch, lambda step, _: score.append([0.2, 0.5, 0.1, 0.9, 0.95, 0.8][step - 1]))
    monkeypatch.setattr(Result, "headline", property(lambda _: score[-1]))
    run_train(*flags, "--eval_every", 1, "--keep_checkpoints", 1, "--val_path", val, "--max_steps", 3)
    shutil.rmtree(val)
    write_identities(val, range(-20, -15), 4)  # the same names, with other pixels
    run_train("--resume", run, "--max_steps", 6)
    assert checkpoint_steps(run) == [2, 5, 6]
    assert (run / "checkpoints/best").resolve() == checkpoint_path(run, 5)
    assert capsys.readouterr().err.count(f"the earlier best is kept as {run}/checkpoints/earlier-best-2") == 1
    assert (run / "checkpoints/earlier-best-2").resolve() == checkpoint_path(run, 2)


def test_a_run_that_ends_while_diverging_fails_and_names_the_last_sound_checkpoint(flags):
    class Diverges(Trainer):
        def compute_loss(self, features, batch):
            return super().compute_loss(features, batch) * (torch.nan if self.step > 5 else 1)

    with refused("diverged: the last 3 steps .* the last sound checkpoint is .*step-000000004"):
        run_train(*flags, "--save_every", 2, "--max_steps", 8, trainer=Diverges)


def test_a_checkpoint_that_cannot_be_deleted_is_only_a_warning(flags, tmp_path, monkeypatch, capsys):
    def busy(path, ignore_errors=False):  # as NFS does while a file in it is open
        if not ignore_errors:
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        run_train(*flags, "--save_every", 1, "--keep_checkpoints", 1, "--max_steps", 3)
    assert "step-000000001 can't be deleted" in capsys.readouterr().err
    assert checkpoint_steps(tmp_path / "run") == [3]
    run_train("--resume", tmp_path / "run", "--max_steps", 4)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000000004"]


def test_an_edited_recipe_is_applied_and_each_change_is_printed(flags, tmp_path, capsys):
    recipe = tmp_path / "mine.toml"
    flags += ["--recipe", recipe, "--resume", "auto"]
    recipe.write_text("head_lr = 0.5\npad = 1\nerase = 0.1")
    run_train(*flags, "--max_steps", 1)
    recipe.write_text("head_lr = 0.25\nerase = 0.1")
    run_train(*flags, "--max_steps", 2)
    changes = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines() if line.startswith("changed")]
    assert [change.removesuffix(" in the saved run") for change in changes] == [
        "--max_steps is now 2, and was 1",
        "--pad is now 0, and was 1",
        "--head_lr is now 0.25, and was 0.5",
    ]
    assert series(tmp_path / "run", "train/head_lr") == [0.5, 0.25]


def test_changed_images_are_counted_although_the_classes_and_the_epoch_stay(flags, faces, tmp_path, capsys):
    train = shutil.copytree(faces / "train", tmp_path / "train")
    (train / "person00/0.png").rename(train / "person00/moves.png")
    run_train(*flags, "--data_path", train, "--max_steps", 1)
    run_train("--resume", tmp_path / "run", "--max_steps", 2)
    assert "has changed" not in capsys.readouterr().err
    (train / "person00/moves.png").rename(train / "person01/moves.png")
    for name in "ab":
        shutil.copy(train / "person02/1.png", train / f"person02/{name}.png")
    (train / "person03/1.png").unlink()
    run_train("--resume", tmp_path / "run", "--max_steps", 3)
    assert "2 added, 1 removed and 1 relabelled" in capsys.readouterr().err


def test_one_class_is_refused(flags, tmp_path):
    write_identities(tmp_path / "one", range(1), 12)
    with refused("all its 12 images are of one class"):
        run_train(*flags, "--data_path", tmp_path / "one", "--gpus", "cpu")


def test_without_a_home(flags, tmp_path, monkeypatch, capsys):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", failing(KeyError("no such user")))
    monkeypatch.setattr(index_cache, "WORTH_CACHING", 1)
    monkeypatch.chdir(tmp_path)
    run_train(*flags, "--max_steps", 1)
    assert "this user has no home" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["run"]


def test_names_that_are_not_utf_8(flags, faces, tmp_path, capfd, in_full):
    odd = os.fsdecode(b"caf\xe9")
    root, run = shutil.copytree(faces / "train", tmp_path / odd), tmp_path / "run"
    with refused("not UTF-8, which TensorBoard needs"):
        run_train(*flags, "--out_dir", tmp_path / odd)
    (root / "person00/0.png").rename(root / f"person00/{odd}.png")
    (root / "person00").rename(root / odd)
    run_train(
        *flags,
        "--allow_overlap",
        "--data_path",
        root,
        "--val_path",
        root,
        "--val_path",
        faces / "val",
        "--max_steps",
        1,
    )
    run_train("--resume", run, "--max_steps", 2)
    call(embed, "--checkpoint", run, "--data_path", root, "--out", tmp_path / "out.npz", "--num_workers", 0)
    assert series(run, "step") == [0, 1, 2]
    assert "can't be drawn" not in capfd.readouterr().err


@pytest.mark.parametrize("place", ["metrics.jsonl", "torch.utils.tensorboard.SummaryWriter.flush"])
def test_a_disk_that_fills_under_the_logs(flags, monkeypatch, place):
    after_each_step(monkeypatch, lambda step, _: step == 2 and fail_in(monkeypatch, place))
    with refused(r"the logs in .* can't be written \(No space left on device\).*is saved"):
        run_train(*flags)


@pytest.mark.parametrize("method", ["add_histogram", "add_image", "add_embedding"])
def test_a_picture_that_cannot_be_drawn_ends_no_run(flags, faces, tmp_path, monkeypatch, capsys, method, in_full):
    monkeypatch.setattr(f"torch.utils.tensorboard.SummaryWriter.{method}", failing(ValueError("too many bins")))
    run_train(*flags, "--val_path", faces / "val", "--max_steps", 2)
    assert "can't be drawn (too many bins)" in capsys.readouterr().err
    assert checkpoint_steps(tmp_path / "run") == [2]
