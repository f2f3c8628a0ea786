"""Every script in examples/ learns, resumes exactly, is evaluated and exported, and is untouched by a skipped step."""

import json
import runpy
import shutil
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from dense import whole
from helpers import (
    ROOT,
    assert_identical,
    assert_same_change,
    call,
    part,
    python,
    refused,
    run_example,
    saved,
    series,
    start_loss_scale_at,
)
from one_file import assert_it_gives_the_trainer_s_losses
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import evaluate
import export
from examples.vpl import VPL
from heads import LossScale
from models import BACKBONES
from train import main

EXAMPLES = sorted(path.stem for path in ROOT.glob("examples/[a-z]*.py") if path.stem != "in_one_file")
# What each adds: a term that must fall, and state that must be in the checkpoint and move.
TERMS = {"center_loss": "train/center", "part_heads": "train/part1", "distillation": "train/distillation"}
TERMS |= {"attribute_loss": "train/attribute", "transreid": "train/parts"}
BACKBONE_OF = {"part_heads": "stripes", "new_backbone": "mine", "camera_input": "camera_aware"}
BACKBONE_OF |= {"transreid": "transreid"}
STATE = {
    "vpl": "head/added/memory",
    "center_loss": "training/centers/module/weight",
    "part_heads": "part1/weight",
    "distillation": "training/projection/module/weight",
    "camera_adversary": "training/adversary/module/weight",
    "new_backbone": "backbone/body.6.weight",
    "camera_input": "backbone/camera_vectors.weight",
    "transreid": "backbone/part_block.1.weight",
    "attribute_loss": "training/classifier/module/weight",
}


@pytest.fixture
def example(name, flags, market, animals, frozen):
    own = {"distillation": ["--teacher", frozen[2]], "center_loss": ["--optimizer", "adam", "--lr", 1e-3]}.get(name, [])
    own += ["--backbone", BACKBONE_OF[name]] if name in BACKBONE_OF else []
    if name == "attribute_loss":
        own += ["--data_path", animals / "train.toml", "--val_path", animals / "val.toml"]
        own += ["--attribute_weight", 5, "--optimizer", "adam", "--lr", 3e-3]
    if name == "transreid":
        own += ["--backbone_args", "vit=test_vit", "depth=2", "--image_size", "40x28", "--pretrained", "none"]
        own += ["--precision", "fp32", "--warmup_epochs", 0, "--pad", 0, "--erase", 0]
    own += {"new_margin": ["--loss", "quadratic"], "vpl": ["--vpl_start", 2]}.get(name, [])
    return lambda *more: run_example(name, *flags, "--data_path", market, *own, *more)


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_learns_and_resumes_to_the_same_losses(name, example, tmp_path):
    whole, run, longer = tmp_path / "whole", tmp_path / "run", ["--num_epochs", 5, "--schedule", "cosine"]
    example(*longer, "--out_dir", whole, "--save_every", 35, "--eval_every", 40)
    shutil.copytree(whole, run, ignore=shutil.ignore_patterns("step-*40", "best"))
    halfway = saved(run)
    example(*longer, "--resume", "auto")
    for tag in {"train/loss", TERMS.get(name, "train/loss")}:
        assert sum(series(run, tag)[-8:]) < 0.9 * sum(series(run, tag)[:8])
        assert series(run, tag) == series(whole, tag)
    assert_identical(saved(run), saved(whole))
    key = STATE.get(name, "head/weight")
    assert not torch.equal(saved(run)[key], halfway[key])


@pytest.mark.parametrize("name", EXAMPLES)
def test_its_run_and_its_exports_get_the_scores_of_its_training(name, example, flags, smooth, tmp_path):
    pytest.importorskip("onnxruntime")
    flags += smooth  # unless the example has a backbone of its own
    run, scores = tmp_path / "run", tmp_path / "scores.json"
    example("--log_every", 99)
    with patch.dict(BACKBONES):
        if name in BACKBONE_OF:
            with refused("backbone .* is unknown: .*--code FILE"):
                call(evaluate, "--checkpoint", run)
            runpy.run_path(str(ROOT / f"examples/{name}.py"))  # as importing it does
        onnx = [tmp_path / "model.onnx"] if name in BACKBONE_OF else []  # the others all have the same backbone
        for model in (run, tmp_path / "model.pt", *onnx):
            if model != run:
                call(export, "--checkpoint", run, "--out", model)
            call(evaluate, "--checkpoint", model, "--val_path", run, "--json", scores, "--num_workers", 0)
            for key in ("map", "threshold_at_far_1e-1"):
                assert json.loads(scores.read_text())[key] == pytest.approx(series(run, f"val/{key}")[-1], abs=1e-4)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_skipped_fp16_step_changes_nothing_but_the_loss_scale(name, example, tmp_path, monkeypatch):
    run = tmp_path / "run"
    start_loss_scale_at(monkeypatch, 1.0)
    example("--fp16", "--max_steps", 2)
    before = saved(run)
    monkeypatch.setattr(LossScale, "forward", lambda _, loss: loss * 2.0**40)
    example("--fp16", "--max_steps", 3, "--resume", "auto")
    after = saved(run)
    assert series(run, "train/skipped_steps") == [0, 0, 1]
    assert after["training/loss_scale/module/scale"] == 0.5
    assert_identical(*({key: v for key, v in each.items() if "loss_scale" not in key} for each in (before, after)))


@pytest.mark.parametrize("name", ["center_loss", "part_heads", "distillation"])
def test_two_nodes_and_micro_batches_give_one_process_s_result(name, flags, frozen, nodes, tmp_path):
    command = [name, *flags, *frozen, "--max_steps", 4, *["--teacher", frozen[2]] * (name == "distillation")]
    run_example(*command, "--out_dir", tmp_path / "start", "--max_steps", 0)
    run_example(*command, "--out_dir", tmp_path / "one")
    nodes(*[[run_example, *command, "--micro_batches", 2, "--max_steps", 2]] * 2)
    nodes(*[[run_example, *command, "--resume", "auto", "--gpus", "cpu"]] * 2)
    for tag in ("train/loss", TERMS[name]):
        assert series(tmp_path / "run", tag) == pytest.approx(series(tmp_path / "one", tag), rel=1e-4)
    assert_same_change(*(saved(tmp_path / each) for each in ("run", "one", "start")), 2e-3)
    if name == "distillation":
        assert_identical(part(saved(tmp_path / "run"), "training/teacher/module/"), part(saved(frozen[2]), "backbone/"))


def test_in_one_file_gives_the_trainer_s_losses(tmp_path):
    assert_it_gives_the_trainer_s_losses([None] * 3, tmp_path, tolerance=1e-4)


def test_in_one_file_learns_and_logs(tmp_path):
    flags = ["--gpus", "cpu,cpu", "--num_classes", 10, "--batch_size", 16, "--max_steps", 40, "--out_dir", tmp_path]
    run_example("in_one_file", *flags)
    first, last = EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss")
    assert last.value < 0.7 * first.value


def test_vpl_mixes_a_centre_with_its_class_s_latest_feature(flags):
    latest = {}

    class BesideDense(VPL):
        def compute_loss(self, features, batch):
            centers, unit = F.normalize(whole(self.head)), F.normalize(features.detach())
            for label, feature in latest.items():
                centers[label] = 0.85 * centers[label] + 0.15 * feature
            logits = 30 * (unit @ F.normalize(centers).T - 0.35 * F.one_hot(batch.labels, len(centers)))
            loss = super().compute_loss(features, batch)
            assert loss.item() == pytest.approx(F.cross_entropy(logits, batch.labels).item(), rel=1e-5)
            latest.update(zip(batch.labels.tolist(), unit, strict=True) if self.step >= 2 else ())
            return loss

    main([*flags, "--vpl_start", 2, "--max_steps", 5], trainer=BesideDense)
    assert len(latest) > 6


def test_an_example_s_error_is_one_line(flags):
    output = python("-m", "examples.camera_adversary", *flags, status=1)
    assert "Traceback" not in output
    assert output.splitlines()[-1].startswith("error: --data_path names no cameras")


@pytest.mark.parametrize("name", ["distillation"])
def test_a_teacher_of_another_size_is_refused(name, example):
    with refused("pass --image_size 16x16"):
        example("--image_size", 24)
