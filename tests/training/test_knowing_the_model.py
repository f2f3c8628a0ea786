"""A run is scored and shipped as the network that it trained, with its best weights, and says how it was made."""

import dataclasses
import json
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from helpers import (
    after_each_step,
    assert_identical,
    call,
    fork,
    part,
    python,
    refused,
    run_train,
    saved,
    scores_of,
)
from torch import nn
from trainer_helpers import modified

import embed
import export
from models import BACKBONES, Backbone, Probe, build_backbone
from tools import audit
from train import Trainer
from utils.checkpoint.run_folder import checkpoint_path, checkpoint_steps
from utils.evaluation.validation import Result

MINE = """
from torch import nn
from models import Backbone, register

@register("own")
def own(feature_dim, image_size):
    layers = [nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, feature_dim)]
    return Backbone(nn.Sequential(*layers), nn.BatchNorm1d(feature_dim))
"""


@pytest.fixture
def flags(flags, faces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [*flags, "--val_path", faces / "val", "--max_steps", 3]


def anew(function, *arguments, **keywords):
    """As in a process of its own, which knows no backbone of the user's."""
    with patch.dict(BACKBONES), patch.object(sys, "path", list(sys.path)):
        try:
            return function(*arguments, **keywords)
        finally:
            sys.modules.pop("my_backbone", None)


def loaders(faces):
    return [
        lambda *more: scores_of("run", *more),
        lambda *more: call(export, "--checkpoint", "run", "--out", "model.pt", *more),
        lambda *more: call(embed, "--checkpoint", "run", "--data_path", faces / "val", "--out", "e.npz", *more),
        lambda *more: call(audit, "--checkpoint", "run", "--out", "audit", "--num_workers", 0, *more),
    ]


def test_a_stride_that_build_changes_is_said_at_the_start_and_refused_later(flags, faces, monkeypatch, capsys):
    def pooled(feature_dim, image_size, stride=2):
        layers = [nn.Conv2d(3, 8, 3, stride), nn.Tanh(), nn.Conv2d(8, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
        return Backbone(nn.Sequential(*layers), nn.BatchNorm1d(feature_dim))

    def build(self):
        for backbone in self.replicas.backbones:
            backbone.body[0].stride = 1, 1

    monkeypatch.setitem(BACKBONES, "pooled", pooled)
    expected = run_train(*flags, "--backbone", "pooled", trainer=modified(build))["val/map"]
    assert "evaluate.py and export.py will refuse the run" in capsys.readouterr().err
    for load in loaders(faces):
        with refused("computes other features .* probably because trainer_helpers.Modified changed it in build"):
            load()
    monkeypatch.setitem(BACKBONES, "finer", lambda *sizes: pooled(*sizes, stride=1))
    assert scores_of("run", "--backbone", "finer")["map"] == pytest.approx(expected, abs=1e-6)


def test_a_backbone_that_needs_its_trainer_is_warned_of_and_still_saved(flags, tmp_path, monkeypatch, capsys):
    class Conditioned(nn.Linear):
        def forward(self, images):
            return super().forward(images.flatten(1)) + self.labels[:, None]

    def train_step(self, batch):
        self.replicas.backbones[0].body.labels = batch.labels
        Trainer.train_step(self, batch)

    monkeypatch.setitem(BACKBONES, "conditioned", lambda feature_dim, _: Backbone(Conditioned(768, feature_dim)))
    flags[flags.index("--val_path") :] = ["--backbone", "conditioned", "--gpus", "cpu"]
    for step in (1, 2):
        run_train(*flags, "--max_steps", step, "--resume", "auto", trainer=modified(train_step=train_step))
    assert "it fails by itself" in capsys.readouterr().err
    assert checkpoint_steps(tmp_path / "run") == [1, 2]


@pytest.mark.parametrize("by_assignment", [False, True])
def test_pixel_statistics_that_build_changes_stay_with_the_run(flags, smooth, capsys, by_assignment):
    def build(self):
        for backbone in self.replicas.backbones:
            if by_assignment:
                backbone.mean, backbone.std = [0.1, 0.9, 0.3], [0.1, 0.2, 0.9]
            else:
                backbone.set_pixel_statistics([0.1, 0.9, 0.3], [0.1, 0.2, 0.9])

    expected = run_train(*flags, *smooth, trainer=modified(build))
    assert "will refuse the run" not in capsys.readouterr().err
    call(export, "--checkpoint", "run", "--out", "model.pt")
    for model in (["run"], ["model.pt"], ["run/checkpoints/best/backbone.pt", *smooth, "--mirror"]):
        found = scores_of(*model, "--val_path", "run")
        assert found["threshold_at_far_1e-1"] == pytest.approx(expected["val/threshold_at_far_1e-1"], abs=1e-5)
    child = run_train(*flags, *smooth, "--pretrained", "run", "--out_dir", "child", "--max_steps", 0)
    assert child == pytest.approx(expected, abs=1e-5)


def test_code_makes_a_backbone_known_and_an_edit_to_it_is_refused(flags, faces, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (file := tmp_path / "my_backbone.py").write_text(MINE)
    expected = anew(run_train, *flags, "--code", file, "--backbone", "own")["val/map"]
    assert anew(scores_of, "run", "--code", file)["map"] == pytest.approx(expected, abs=1e-6)
    assert anew(embed.load_model, "run", code=file).feature_dim == 16
    everything = [*loaders(faces), lambda *more: run_train("--resume", "run", *more)]
    for load in everything:
        with refused("own is unknown: .* --code FILE"):  # although run.json names the file
            anew(load)
        anew(load, "--code", file)

    (copy,) = json.loads((tmp_path / "run/run.json").read_text())["starts"][0]["copies"].values()
    assert (tmp_path / "run" / copy).read_text() == MINE
    file.write_text(MINE.replace("Tanh", "Softsign"))
    everything.append(lambda *more: scores_of("model.pt", "--val_path", "run", *more))
    flags += ["--backbone", "own", "--pretrained", "run", "--out_dir", "child"]
    everything.append(lambda *more: run_train(*flags, *more))
    for load in everything:
        with refused("own computes other features than it did then, probably because its code has changed"):
            anew(load, "--code", file)
    file.write_text("import absent_package")
    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        anew(scores_of, "run", "--code", file)


@pytest.mark.parametrize("name", ["tiny", "resnet18_bnneck", "iresnet18"])
def test_the_comparison_allows_for_a_gpu_s_rounding_but_not_for_an_edit(name):
    torch.manual_seed(0)
    backbone = build_backbone(name, 32, (32, 32))
    for _ in range(20):
        backbone(torch.randn(4, 3, 1, 1) + torch.randn(4, 3, 32, 32))
    probe = dataclasses.replace(Probe.of(backbone, (32, 32)), device="cuda")
    convolutions = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)]
    for layer in convolutions:  # TF32 keeps as many bits as half does
        layer.weight.data = layer.weight.half().float()
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
    assert probe.fits(backbone)
    for layer in convolutions:
        layer.padding_mode = "reflect"
    assert not probe.fits(backbone)


def test_another_trainer_class_can_not_resume(flags):
    subclass = modified(loss=lambda self, features, _: features.square().mean())
    run_train(*flags, trainer=subclass)
    with refused("was trained by the class trainer_helpers.Modified, and this is train.Trainer"):
        run_train("--resume", "run", "--max_steps", 4)
    run_train("--resume", "run", "--max_steps", 4, trainer=subclass)


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_a_run_records_how_it_was_started(flags, tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *map(str, arguments)]
        return subprocess.check_output(command, cwd=checkout, text=True).strip()

    checkout = fork(tmp_path / "checkout")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(*arguments)
    script = "from train import *\nclass Mine(Trainer): pass\nmain(trainer=Mine)\n"
    edits = {"mine.py": script, "heads/links.py": "# é\n"}
    for name, text in edits.items():
        with open(checkout / name, "a") as file:
            file.write(text)
    (checkout / "secret.txt").write_text("not a part of the program")
    python("mine.py", *flags, cwd=checkout)

    record = json.loads((tmp_path / "run/run.json").read_text())
    (start,) = record["starts"]
    assert record["trainer"] == "mine.Mine"
    assert start["command"][1:] == ["mine.py", *map(str, flags)]
    assert torch.__version__.startswith(start["versions"]["torch"])
    assert start["checkouts"][0]["commit"] == git("rev-parse", "HEAD")
    git("stash", "-uq")
    git("apply", tmp_path / "run" / start["checkouts"][0]["changes"])
    assert all((checkout / name).read_text().endswith(text) for name, text in edits.items())
    assert not (checkout / "secret.txt").exists()


def test_the_best_checkpoint_follows_the_scores_in_a_copied_run(flags, tmp_path, monkeypatch):
    scores = [0.0, 0.6, 0.1, 0.8, 0.2]
    after_each_step(monkeypatch, lambda *_: scores.pop(0))
    monkeypatch.setattr(Result, "headline", property(lambda _: scores[0]))
    run_train(*flags, "--eval_every", 1, "--save_every", 1, "--keep_checkpoints", 1, "--max_steps", 2)
    copy = shutil.copytree("run", tmp_path / "copy")  # as scp -r does, it follows links
    stale = shutil.copytree(copy / "checkpoints/best", tmp_path / "stale")
    run_train("--resume", copy, "--max_steps", 4)
    assert checkpoint_steps(copy) == [3, 4]
    assert (copy / "checkpoints/best").resolve() == checkpoint_path(copy, 3)

    (copy / "checkpoints/best").unlink()  # as an earlier release would have left it
    stale.rename(copy / "checkpoints/best")
    call(export, "--checkpoint", copy / "checkpoints/best", "--out", "model.pt")
    assert_identical(dict(torch.load("model.pt")), part(saved(copy, 3), "backbone/"))


def test_a_slow_average_has_nothing_of_the_initial_weights(flags, tmp_path):
    run_train(*flags, "--ema", 0.9999, "--save_every", 1)
    call(export, "--checkpoint", "run", "--out", "model.pt")
    first, second, third = (saved(tmp_path / "run", step)["backbone/neck.weight"] for step in (1, 2, 3))
    expected = 0.2 * (first + 8 * second) / 9 + 0.8 * third
    torch.testing.assert_close(torch.load("model.pt")["neck.weight"], expected, atol=1e-6, rtol=0)


def test_a_lack_of_memory_while_saving_does_not_cost_the_check_of_the_network(flags, tmp_path):
    def save(self, at_the_end=False):
        full = self.replicas.backbones[0].register_forward_pre_hook(lambda *_: full.remove() or fails())
        Trainer.save(self, at_the_end)

    def fails():
        raise torch.OutOfMemoryError("CUDA out of memory")

    run_train(*flags, "--max_steps", 1, trainer=modified(save=save))
    assert torch.load(checkpoint_path(tmp_path / "run", 1) / "probe.pt")["backbone.pt"]["features"] is not None
