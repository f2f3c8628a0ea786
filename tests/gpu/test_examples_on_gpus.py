"""Added modules, added heads, inputs, outputs and margins for each class, on the CUDA path."""

import pytest
import torch
from helpers import assert_same_change, run_example, run_train, saved, series, start_loss_scale_at
from one_file import assert_it_gives_the_trainer_s_losses
from open_trainer import Conditioned, WithTerms, conditioned_flags, run_conditioned
from torch import nn

from models import BACKBONES
from train import Trainer


@pytest.mark.parametrize(("name", "term"), [("center_loss", "train/center"), ("part_heads", "train/part0")])
def test_gpus_micro_batches_and_other_gpus_give_the_cpu_s_result(name, term, flags, frozen, gpus, tmp_path):
    command = [name, *flags, *frozen, "--max_steps", 6]
    run_example(*command, "--gpus", "cpu", "--out_dir", tmp_path / "start", "--max_steps", 0)
    run_example(*command, "--gpus", "cpu", "--out_dir", tmp_path / "cpu")
    run_example(*command, "--micro_batches", 2, "--max_steps", 3)
    run_example(*command, "--resume", "auto", "--gpus", ",".join(str(gpu.index) for gpu in gpus[:0:-1]))
    for tag in ("train/loss", term):
        assert series(tmp_path / "run", tag) == pytest.approx(series(tmp_path / "cpu", tag), rel=5e-3)  # for TF32
    assert_same_change(*(saved(tmp_path / each) for each in ("run", "cpu", "start")), 2e-2)


def test_in_one_file_gives_the_trainer_s_losses(gpus, tmp_path):
    assert_it_gives_the_trainer_s_losses([gpu.index for gpu in gpus], tmp_path, tolerance=5e-3)  # for TF32


def test_vpl_and_a_learnt_bias_give_the_cpu_s_result(flags, smooth, tmp_path):
    command = ["vpl", *flags, *smooth, "--vpl_start", 1, "--loss", "uniface", "--lr", 1e-5, "--max_steps", 4]
    run_example(*command)
    run_example(*command, "--gpus", "cpu,cpu,cpu,cpu", "--out_dir", tmp_path / "cpu")
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "cpu"), rel=5e-3)


def test_outputs_and_inputs_compile_in_fp16(compare, animals, monkeypatch):
    monkeypatch.setitem(BACKBONES, "conditioned", Conditioned)
    start_loss_scale_at(monkeypatch, 8.0)
    assert compare(*conditioned_flags(animals), "--fp16", trainer=WithTerms, stops=(3,), tolerance=0.05)[-1] == 4


def test_outputs_and_inputs_give_the_cpu_s_result(flags, animals, tmp_path):
    flags += [*conditioned_flags(animals), "--max_steps", 3]
    run_conditioned(*flags)
    run_conditioned(*flags, "--gpus", "cpu,cpu,cpu,cpu", "--out_dir", tmp_path / "cpu")
    for tag in ("train/loss", "train/further", "val/map"):
        assert series(tmp_path / "run", tag) == pytest.approx(series(tmp_path / "cpu", tag), rel=5e-3)


@pytest.mark.parametrize("loss", ["circle", "curricularface"])
def test_margins_for_each_class_give_the_cpu_s_result(flags, smooth, tmp_path, loss):
    class ByClass(Trainer):
        def build(self):
            super().build()
            self.head.margin.margin = self.margins = torch.zeros(self.head.num_classes)

        def train_step(self, batch):
            torch.linspace(0.1, self.step / 6, len(self.margins), out=self.margins)  # in place, on the host
            super().train_step(batch)

    more = ["--loss", loss, "--lr", 1e-5, *smooth]
    run_train(*flags, *more, "--max_steps", 3, trainer=ByClass)
    run_train(
        *flags, *more, "--gpus", "cpu,cpu,cpu,cpu", "--max_steps", 3, "--out_dir", tmp_path / "cpu", trainer=ByClass
    )
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "cpu"), rel=5e-3)


def test_learnt_margins_move_to_the_gpu_and_are_trained(flags, tmp_path):
    class Learns(Trainer):
        def build(self):
            super().build()
            self.head.margin.margin = nn.Parameter(torch.full([self.head.num_classes], 0.3))

    run_train(*flags, "--max_steps", 2, trainer=Learns)
    assert saved(tmp_path / "run")["training/head/module/margin"].min() < 0.29
