"""A trainer's own `Options`, its `compute_metrics`, and `--best_by`."""

import json
import math
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Literal

import pytest
import torch
from helpers import refused, run_train, scores_of, series
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch import nn
from trainer_helpers import assert_resumes_exactly, modified

from train import Trainer
from utils.training.flags import parse_options


class Mine(Trainer):
    @dataclass(frozen=True)
    class Options(Trainer.Options):
        weight: float = field(default=0.1, metadata={"help": "up to 100% of it"})
        kind: Literal["l1", "l2"] = "l1"
        stripes: list[int] = field(default_factory=lambda: [1, 2])
        column: "str | None" = None
        detach: bool = True
        lr: float = 0.25

    def compute_loss(self, features, batch):
        self.scalars["train/weight"] = self.options.weight
        return super().compute_loss(features, batch)


def parse(*flags):
    return parse_options(flags, Mine.Options)


def test_own_flags_are_parsed_and_shown(capsys):
    options = parse("--weight", 2, "--kind", "l2", "--stripes", 3, 4, "--column", "age", "--no_detach")
    assert (options.weight, options.kind, options.stripes, options.column, options.detach) == (
        2,
        "l2",
        [3, 4],
        "age",
        False,
    )
    assert (parse().stripes, parse().lr, parse("--recipe", "builtin").lr) == ([1, 2], 0.25, 3e-3)
    for flags, message in [
        (["--kind", "l3"], "choose from l1, l2"),
        (["--lr", -1], "0 or more"),
        (["--weight", "x"], "float"),
    ]:
        with refused(message):
            parse(*flags)
    with pytest.raises(SystemExit):
        parse("--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert "this trainer: --weight X up to 100% of it (default: 0.1) --kind NAME l1, l2 (default: l1)" in shown
    assert "peak learning rate (default: 0.25)" in shown


def test_own_flags_are_in_recipes_and_records_and_are_resumed(flags, tmp_path, capsys):
    run, recipe = tmp_path / "run", tmp_path / "mine.toml"
    recipe.write_text("weight = 3\nstripes = [5]\nno_detach = true")
    run_train(*flags, "--recipe", recipe, "--kind", "l2", "--max_steps", 1, trainer=Mine)
    run_train("--resume", run, "--max_steps", 2, trainer=Mine)
    record = json.loads((run / "run.json").read_text())
    assert [record[name] for name in ("weight", "kind", "stripes", "detach")] == [3, "l2", [5], False]
    events = EventAccumulator(str(run)).Reload()
    hparams = HParamsPluginData.FromString(events.PluginTagToContent("hparams")["_hparams_/session_start_info"])
    assert hparams.session_start_info.hparams["weight"].number_value == 3
    recipe.write_text("stripes = [5]")
    run_train("--resume", run, "--max_steps", 3, "--recipe", recipe, trainer=Mine)
    assert series(run, "train/weight") == [3, 3, 0.1]
    assert "--weight is now 0.1, and was 3.0" in capsys.readouterr().out
    recipe.write_text("stripes = [0.5]")
    with refused("list of whole numbers"):
        parse("--recipe", recipe)


def subclass(name, kind, default):
    return make_dataclass("Options", [(name, kind, default)], bases=(Trainer.Options,), frozen=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            type("Options", (Trainer.Options,), {"__annotations__": {"w": float}, "w": 0.1}),
            "w is no flag: .*@dataclass",
        ),
        (dataclass(frozen=True)(type("Options", (Trainer.Options,), {"lr": 0.1})), "lr is no flag: give it a type"),
        (subclass("folder", Path, None), "folder can't be a flag"),
        (subclass("size", int, 3), "size: that name is taken"),
        (subclass("trainer", str, ""), "trainer: that name is taken"),
    ],
)
def test_options_that_would_not_be_flags_are_refused(options, message):
    with refused(message):
        parse_options([], options)


def scoring(values):
    """Its metric is values[step]."""
    return modified(compute_metrics=lambda self, features, data: {"mine": torch.tensor(values[self.step])})


@pytest.fixture
def validated(flags, faces, smooth):
    every = ["--eval_every", 1, "--save_every", 99, "--keep_checkpoints", 1]
    return [*flags, *smooth, "--val_path", faces / "val", *every]


def best_step(run):
    return int((run / "checkpoints/best").resolve().name[5:])


def test_a_metric_is_logged_and_chooses_the_best(validated, tmp_path, capsys):
    run, trainer = tmp_path / "run", scoring([9, 1.0, 4.0, math.nan, 2.0, 3.0])
    run_train(*validated, "--best_by", "mine", "--max_steps", 3, trainer=trainer)
    scores = run_train("--resume", run, "--max_steps", 4, trainer=trainer)
    assert (scores["val/mine"], series(run, "val/mine"), best_step(run)) == (2, [9, 1, 4, None, 2], 2)
    output = capsys.readouterr()
    assert "mine 4.0000" in output.out
    assert "is NaN or inf at step 3" in output.err
    events = EventAccumulator(str(run)).Reload()
    assert [events.Scalars(tag)[-1].value for tag in ("final/val/mine", "best/val/mine")] == [2, 4]
    assert events.Scalars("best/val/map")[-1].value == pytest.approx(series(run, "val/map")[2])

    run_train("--resume", run, "--max_steps", 5, "--best_by", "val/rank1", trainer=trainer)  # 4.0 is no rival to it
    assert best_step(run) == 5
    assert "the earlier best is kept as" in capsys.readouterr().err
    assert (run / "checkpoints/step-000000002").exists()


def test_a_metric_sees_each_set_with_the_indices_of_training(flags, animals, market, tmp_path):
    def compute_metrics(self, features, data):
        assert features.shape == (len(data.labels), 16)
        seen.append(data.columns)
        return {"accuracy": -self.step if "age" in data.columns else self.step}

    seen, sets = [], ["--data_path", animals / "train.toml", "--val_path", animals / "val.toml", market]
    flags += [*sets, "--max_steps", 2, "--eval_every", 1]
    run_train(*flags, "--best_by", f"{market.name}/accuracy", trainer=modified(compute_metrics=compute_metrics))
    assert seen[0]["species"][::4].tolist() == [1, 2, -1, 1, 2]
    assert seen[0]["cameras"][:4].tolist() == [1, 2, -1, 1]
    assert seen[0]["age"][4:6].tolist() == [1, 1.125]
    assert (series(tmp_path / "run", "val/val/accuracy"), best_step(tmp_path / "run")) == ([0, -1, -2], 2)


def test_a_metric_called_accuracy_does_not_choose_the_best_unasked(validated, tmp_path):
    run_train(*validated, "--max_steps", 1, trainer=modified(compute_metrics=lambda *_: {"accuracy": 7}))
    manifest = json.loads((tmp_path / "run/checkpoints/best/manifest.json").read_text())
    assert manifest["score"] == series(tmp_path / "run", "val/map")[1]


def test_a_metric_leaves_no_trace_in_training(validated, tmp_path):
    def build(self):
        self.extra = self.add("extra", nn.Sequential(nn.BatchNorm1d(16), nn.Dropout()))

    def compute_metrics(self, features, data):
        data.labels[:] = 0
        return {"noisy": (self.extra(features) * torch.rand(())).mean()}

    trainer = modified(build, lambda self, x, _: self.extra(x).square().mean(), compute_metrics=compute_metrics)
    assert_resumes_exactly([*validated, "--eval_every", 3], tmp_path, trainer)
    state = torch.load(tmp_path / "broken/checkpoints/step-000000007/training.pt")
    assert state["extra"]["module"]["0.num_batches_tracked"] == 7
    assert series(tmp_path / "broken", "val/map")[-1] == scores_of(tmp_path / "broken")["map"]


@pytest.mark.parametrize(
    ("returned", "more", "message"),
    [
        ({"mine": 1}, ["--best_by", "mien"], "--best_by mien is no score of this run: choose from rank1, .*, mine"),
        ({}, ["--best_by", "tar_at_far_1e-6"], "is undefined on this validation set"),
        ({"map": 1}, [], "'map', which is one of our scores"),
    ],
)
def test_a_mistake_is_refused_before_any_step(returned, more, message, validated, tmp_path):
    with refused(message):
        run_train(*validated, *more, trainer=modified(compute_metrics=lambda *_: returned))
    assert series(tmp_path / "run") == []


def test_best_by_needs_a_validation_set(flags):
    with refused("--best_by map needs a validation set"):
        run_train(*flags, "--best_by", "map")
