"""--compile runs the code as it is written: it follows the eager run, and replays PyTorch's CUDA graphs."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from gpu_helpers import Applies, small
from helpers import run_train, series
from torch import nn

from benchmarks.measure import VIRTUAL
from data import Batch, Columns
from models import BACKBONES, Backbone
from models.backbones.iresnet import Float32Linear
from train import Trainer
from utils.nodes import Nodes
from utils.training.flags import parse_options

GAIN = 1.0


def test_changes_take_effect(compare, monkeypatch, capsys):
    config, offset = SimpleNamespace(inner=SimpleNamespace(power=1)), 0.0

    def layer(self, x):
        return (GAIN * x + offset - self.shift).tanh() ** config.inner.power

    class Changing(Trainer):
        def train_step(self, batch):
            nonlocal offset
            (backbone,) = self.replicas.backbones
            backbone.body[2].shift = 0.5 * (self.step >= 3)
            monkeypatch.setitem(globals(), "GAIN", 1.0 + (self.step >= 4))
            offset = 1.0 * (self.step >= 5)
            config.inner.power = 1 + (self.step >= 6)
            if self.step == 7:
                backbone.body[0].register_forward_hook(lambda _, __, maps: maps.tanh())
            super().train_step(batch)

    replays = compare("--gpus", 0, trainer=Changing, layer=lambda: Applies(layer), stops=(9,))
    assert replays[1] == replays[-1] == 2
    assert capsys.readouterr().out.count("compiled:   replica 1 of 1, on cuda:0") == 6


def test_a_thawed_body_a_validation_and_a_resume(compare, faces, tmp_path):
    more = ["--compile_head", "--freeze_body_steps", 2, "--ema", 0.5, "--val_path", faces / "val", "--eval_every", 4]
    replays = compare(*more, "--triplet", 1, "--images_per_identity", 2, stops=(5, 8))
    assert replays[3:5] == replays[6:] == [4, 4]  # the validation after step 4 costs no graph
    scores = series(tmp_path / "run", "val/map")  # it also validates where it stops
    assert [*scores[:2], scores[3]] == pytest.approx(series(tmp_path / "eager", "val/map"), abs=0.02)


@pytest.mark.parametrize("when", [1, 2, 3], ids=["compiling", "recording", "replaying"])
def test_running_out_of_memory_frees_the_graphs_and_goes_on_without(compare, when):
    class Hungry(Trainer):
        def compute_loss(self, features, batch):
            if self.step == when and self.replicas.micro_batches == 1:
                torch.empty(2**42, device=features.device)
            pools[:] = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
            return super().compute_loss(features, batch)

    pools = []
    assert compare("--gpus", 0, trainer=Hungry)[when:] == [0] * (4 - when)
    assert not pools


def test_no_cuda_graphs_compiles_without_them(compare, capsys):
    assert compare("--gpus", 0, "--no_cuda_graphs", stops=(3,)) == [0] * 3
    assert "compiled:" in capsys.readouterr().out


def test_two_replicas_on_a_gpu_a_teacher_and_a_second_batch(compare):
    class TwoViews(Trainer):
        def build(self):
            super().build()
            self.teacher = self.add("teacher", self.replicate(lambda: small(16)).requires_grad_(False).eval())

        def compute_loss(self, features, batch):
            distance = (features - self.teacher(batch.images)).square().mean()
            mirrored = self.replicas(batch.images.flip(2).pin_memory())
            return super().compute_loss(features, batch) + super().compute_loss(mirrored, batch) + distance

    assert compare("--gpus", "0,0", trainer=TwoViews)[-1] == 2 * 5


class Centering(nn.Module):
    """It replaces its buffer, and keeps a side loss."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4, 1, 1))

    def forward(self, maps):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * maps.detach().square().mean((0, 2, 3))[:, None, None]
        self.side_loss = maps.tanh().square().mean()
        return maps * self.mean


def test_a_replaced_buffer_and_a_side_loss_that_starts_late(compare):
    class WithSideLoss(Trainer):
        def compute_loss(self, features, batch):
            side_loss = self.replicas.backbones[0].body[2].side_loss if self.step > 3 else 0
            return super().compute_loss(features, batch) + 10 * side_loss

    assert compare("--gpus", 0, trainer=WithSideLoss, layer=Centering, stops=(6,))[-1] == 3


@pytest.mark.parametrize("breaks_the_graph", [False, True])
def test_a_change_in_place_after_the_neck_is_not_lost(compare, monkeypatch, breaks_the_graph):
    def forward(self, images):
        hidden = self.body(images)
        if breaks_the_graph:
            print(end="")
        features = self.neck(hidden)
        return features.relu_() if clips else features

    class Alternating(Trainer):
        def train_step(self, batch):
            nonlocal clips
            clips = self.step % 2 == 1
            super().train_step(batch)
            clips = True

    clips = True
    monkeypatch.setattr(Backbone, "forward", forward)
    assert compare("--gpus", "0,0", trainer=Alternating, stops=(5,))[-1] >= 4


def test_a_float32_layer_gets_a_float32_gradient(flags, monkeypatch):
    class Watching(Trainer):
        def train_step(self, batch):
            super().train_step(batch)
            gradients.append(self.replicas.backbones[0].body[1].weight.grad.clone())
            assert not torch.equal(gradients[-1], gradients[-1].bfloat16().float())

    gradients = []
    monkeypatch.setitem(BACKBONES, "x", lambda dim, _: Backbone(nn.Sequential(nn.Flatten(), Float32Linear(768, dim))))
    flags += ["--backbone", "x", "--gpus", 0, "--precision", "bf16", "--max_steps", 1, "--compile", "--no_compile_head"]
    run_train(*flags, trainer=Watching)
    assert gradients


@pytest.mark.skipif(not VIRTUAL, reason="cuBLAS keeps memory of its own")
def test_a_compiled_run_leaves_no_memory_behind(flags, monkeypatch):
    monkeypatch.setitem(BACKBONES, "small", lambda feature_dim, _: small(feature_dim))
    before = torch.cuda.memory_reserved(0)
    run_train(*flags, "--backbone", "small", "--gpus", 0, "--max_steps", 3, "--compile", "--no_compile_head")
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(0) == before


def test_a_trainer_that_is_let_go_frees_its_memory(flags, gpus):
    def one_step():
        trainer = Trainer(parse_options([str(flag) for flag in flags]), gpus[:1], Nodes())
        labels = torch.zeros(16, dtype=torch.long)
        trainer.train_step(Batch(torch.zeros(16, 16, 16, 3, dtype=torch.uint8), labels, labels, Columns(), 0))
        return weakref.ref(trainer.replicas.backbones[0])

    backbone = one_step()
    gc.collect()
    assert backbone() is None
