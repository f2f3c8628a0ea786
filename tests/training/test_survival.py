"""Stopping, being killed, a full disk, damage: the run goes on as if nothing had happened."""

import errno
import os
import random
import shutil
import signal
import time

import pytest
import torch
from helpers import (
    after_each_step,
    assert_identical,
    children_of,
    is_running,
    metrics,
    refused,
    run_train,
    saved,
    series,
    wait_for,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from heads import MARGINS, Margin
from utils.checkpoint.run_folder import checkpoint_path, checkpoint_steps
from utils.evaluation.validation import Result
from utils.training import saving


@pytest.mark.parametrize(
    "more",
    [
        ["--loss", "curricularface", "--sample_rate", 0.5, "--num_classes", 99, "--momentum_dtype", "bf16"],
        ["--loss", "adaface", "--optimizer", "adamw", "--images_per_identity", 3, "--micro_batches", 2],
        ["--loss", "sphereface", "--fp16", "--image_size", 4],
    ],
    ids=["sampled", "adamw", "fp16"],
)
def test_resuming_mid_epoch_changes_no_bit(flags, faces, tmp_path, monkeypatch, more):
    flags += [*more, "--schedule", "cosine", "--warmup_steps", 3, "--affine", 1, "--val_path", faces / "val"]
    whole, run = tmp_path / "whole", tmp_path / "run"
    run_train(*flags, "--out_dir", whole)
    run_train(*flags, "--max_steps", 11, "--save_every", 5)
    shutil.rmtree(checkpoint_path(run, 11))  # as if it had died after logging that step
    monkeypatch.chdir(faces)
    run_train("--resume", run)
    assert series(run, "step") == [*range(12)]
    run_train("--resume", run)
    assert series(run) == series(whole)
    assert series(run, "train/lr") == series(whole, "train/lr")
    assert_identical(saved(run), saved(whole))
    assert [event.step for event in EventAccumulator(str(run)).Reload().Scalars("train/loss")] == [*range(1, 17)]


def test_other_classes_or_sizes_are_refused_with_both_sides(flags, faces, tmp_path):
    run_train(*flags, "--max_steps", 1)
    renamed = shutil.copytree(faces / "train", tmp_path / "renamed")
    (renamed / "person11").rename(renamed / "somebody")
    before = (tmp_path / "run/run.json").read_text()
    for change, message in [
        (["--data_path", renamed], "class 11 is 'person11' in .*, but 'somebody' in the data"),
        (["--data_path", faces / "val"], "class 5 is 'person05' in .*, but absent"),
        (["--feature_dim", 8], "has --feature_dim 16, but this run has 8"),
        (["--num_classes", 20], "has --num_classes 12, but this run has 20"),
        (["--image_size", 32], "doesn't fit the backbone: size mismatch"),
    ]:
        with refused(message):
            run_train("--resume", tmp_path / "run", *change)
    assert (tmp_path / "run/run.json").read_text() == before


def test_the_last_few_and_the_best_are_kept(flags, faces, tmp_path, monkeypatch):
    scores = [0.9, 0.1, 0.5, 0.2, 0.3, 0.4, 0.4]  # the first is the untrained one, which is never saved
    after_each_step(monkeypatch, lambda *_: scores.pop(0))
    monkeypatch.setattr(Result, "headline", property(lambda _: scores[0]))
    every = ["--eval_every", 1, "--save_every", 1, "--keep_checkpoints", 2]
    run_train(*flags, *every, "--val_path", faces / "val", "--max_steps", 6)
    assert checkpoint_steps(tmp_path / "run") == [2, 5, 6]
    assert (tmp_path / "run/checkpoints/best").resolve() == checkpoint_path(tmp_path / "run", 2)


def test_killed_at_20_random_moments(flags, tmp_path, start):
    flags += [
        "--num_epochs",
        1000,
        "--save_every",
        1,
        "--keep_checkpoints",
        1,
        "--num_classes",
        2000,
        "--resume",
        "auto",
    ]
    run, draw = tmp_path / "run", random.Random(0)
    for kill in range(20):
        steps, job = checkpoint_steps(run), start(*flags)
        if kill % 5:  # otherwise it dies while starting
            wait_for(lambda: not job.is_alive() or max(checkpoint_steps(run), default=0) > max(steps, default=0))  # noqa: B023
        if kill % 2:
            wait_for(lambda: not job.is_alive() or (run / "checkpoints/partial").exists())  # noqa: B023
        time.sleep(draw.uniform(0, 0.005 if kill % 2 else 0.2))
        job.kill()
        job.join()
        assert job.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
    last = checkpoint_steps(run)[-1] + 2
    run_train(*flags, "--max_steps", last)
    run_train(*flags, "--max_steps", last, "--out_dir", tmp_path / "whole", "--save_every", 999)
    assert series(run) == series(tmp_path / "whole")
    assert "damaged" not in (tmp_path / "log").read_text()
    assert_identical(saved(run), saved(tmp_path / "whole"))


def test_a_full_disk_leaves_the_previous_checkpoint(flags, tmp_path, monkeypatch):
    run, fsync = tmp_path / "run", os.fsync

    def full(descriptor):
        if checkpoint_steps(run) and "head-" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with (
        monkeypatch.context() as patch,
        refused(r"can't be saved \(No space left on device\): .*step-000000002 is intact"),
    ):
        patch.setattr(os, "fsync", full)
        run_train(*flags, "--save_every", 2)
    assert os.listdir(run / "checkpoints") == ["step-000000002"]
    run_train("--resume", run, "--max_steps", 4)
    assert series(run, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["manifest.json", "backbone.pt", "head-6-12.pt", "process-0.pt"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(flags, tmp_path, capsys, name):
    run = tmp_path / "run"
    run_train(*flags, "--save_every", 2, "--max_steps", 4)
    expected, path = saved(run), checkpoint_path(run, 4) / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    run_train("--resume", run, "--max_steps", 4)
    assert f"{path} is damaged" in capsys.readouterr().err
    assert (run / "checkpoints/step-000000004.damaged").is_dir()
    assert_identical(saved(run), expected)
    for step in (2, 4):
        (checkpoint_path(run, step) / name).unlink()
    with refused("every checkpoint .* is damaged"):
        run_train(*flags, "--resume", "auto")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1], ids=lambda n: n.name)
def test_a_stop_signal_saves_and_leaves_no_worker(flags, tmp_path, start, number):
    run, job = tmp_path / "run", start(*flags, "--num_epochs", 9999, "--save_every", 99999, "--num_workers", 2)
    wait_for(lambda: len(metrics(run)) > 3)
    workers = children_of(job.pid)
    with refused("in use by a run that is still going"):
        run_train(*flags, "--resume", "auto")
    os.killpg(job.pid, number)  # the whole group, as a terminal or a scheduler does
    job.join(60)
    assert job.exitcode == 128 + number
    assert checkpoint_steps(run) == [metrics(run)[-1]["step"]]
    assert workers
    assert not any(map(is_running, workers))
    with refused("holds a run"):
        run_train(*flags)


def test_a_dead_worker_ends_the_run_with_its_cause(flags, tmp_path, start):
    run, job = tmp_path / "run", start(*flags, "--num_epochs", 9999, "--save_every", 99999, "--num_workers", 1)
    wait_for(lambda: metrics(run))
    os.kill(children_of(job.pid)[0], signal.SIGKILL)
    job.join(60)
    assert job.exitcode == 1
    assert "error: a loader worker was killed by SIGKILL" in (tmp_path / "log").read_text()
    last = metrics(run)[-1]["step"]
    run_train("--resume", run, "--max_steps", last + 1, "--num_workers", 0)
    assert series(run, "step") == [*range(1, last + 2)]


def test_a_long_series_of_skips_stops_the_run(flags, tmp_path, monkeypatch, capsys):
    class TurnsBad(Margin):
        factor = 1.0

        def target(self, batch):
            return batch.cos * TurnsBad.factor

    monkeypatch.setitem(MARGINS, "turns_bad", TurnsBad)
    monkeypatch.setattr(saving, "MOST_SKIPS_IN_A_ROW", 4)
    after_each_step(monkeypatch, lambda step, _: setattr(TurnsBad, "factor", torch.nan if step == 1 or step > 3 else 1))
    with refused("the last 4 steps all gave NaN or inf"):
        run_train(*flags, "--loss", "turns_bad", "--save_every", 2)
    run = tmp_path / "run"
    assert series(run, "train/skipped_steps") == [0, 1, 1, 1, 2, 3, 4]
    assert series(run)[1] is None
    assert checkpoint_steps(run) == [3, 4]
    assert all(tensor.isfinite().all() for tensor in saved(run).values())
    assert "were skipped" in capsys.readouterr().err
