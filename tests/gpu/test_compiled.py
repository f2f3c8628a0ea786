"""CUDA graphs change no result. On virtual GPUs that means no bit; real kernels add in any order."""

import gc
import random
import weakref

import pytest
import torch
from gpu_helpers import ALL, BUT_THE_BACKBONE, Applies, small
from helpers import run_train, series
from torch.utils._pytree import tree_map_only

from benchmarks.measure import VIRTUAL
from data import Batch, Columns
from examples.center_loss import CenterLoss
from heads import MARGINS, ShardedHead
from models import BACKBONES
from train import Trainer
from utils.cluster import Cluster
from utils.graphs.graph import Graph
from utils.training.flags import parse_options


@pytest.mark.parametrize("loss", MARGINS)
def test_every_loss(compare, loss):
    assert compare("--loss", loss, stops=(3,)) == ([ALL] * 3, [])


@pytest.mark.parametrize(
    "more",
    [
        ["--fp16", "--optimizer", "adamw", "--clip_grad_norm", 1, "--gradient_dtype", "fp16"],
        ["--sample_rate", 0.5, "--num_classes", 200, "--workspace_mib", 0.02, "--loss", "curricularface"],
        ["--micro_batches", 2, "--triplet", 1, "--images_per_identity", 2, "--precision", "bf16"],
        ["--center_dtype", "bf16", "--sub_centers", 2, "--label_smoothing", 0.1, "--negative_filter", 0.5],
        ["--freeze_body_steps", 3, "--body_lr", 1e-3, "--optimizer", "adam", "--ema", 0.5],
    ],
    ids=["skips", "sampling", "micro-batches", "bf16-centres", "unfreezing"],
)
def test_options_with_validation_and_resuming(compare, faces, tmp_path, more):
    assert compare(*more, "--val_path", faces / "val", "--eval_every", 5, stops=(2, 7)) == ([ALL] * 7, [])
    assert series(tmp_path / "run", "val/map")[-1] == pytest.approx(series(tmp_path / "eager", "val/map")[-1], abs=0.02)
    assert 0 < series(tmp_path / "run", "train/skipped_steps")[-1] < 7 or "--fp16" not in more


def test_added_modules_heads_and_teachers(compare):
    class Everything(CenterLoss):
        def build(self):
            super().build()
            self.second = self.add("second", ShardedHead(16, 12, self.devices))
            self.teacher = self.add("teacher", self.replicate(lambda: small(16)).requires_grad_(False).eval())

        def compute_loss(self, features, batch):
            distance = (features - self.teacher(batch.images)).square().mean()
            return super().compute_loss(features, batch) + self.second(features, batch.labels).loss + distance

    assert compare(trainer=Everything) == ([ALL + 2 * 5] * 4, [])


def test_a_second_batch_in_a_step_runs_eagerly(compare):
    class TwoViews(Trainer):
        def compute_loss(self, features, batch):
            decay = sum(p.square().sum() for p in self.replicas.backbones[0].parameters())
            mirrored = self.replicas(batch.images.flip(2).pin_memory())
            return super().compute_loss(features, batch) + super().compute_loss(mirrored, batch) + decay

    assert compare("--lr", 1e-4, trainer=TwoViews, same=False) == ([ALL - 2] * 4, [])


def test_settings_that_change_are_captured_again(compare):
    class Changing(Trainer):
        def train_step(self, batch):
            self.head.margin.margin = 0.1 if self.step < 2 else 0.5
            for backbone in self.replicas.backbones:
                backbone.body[3].p = 0.1 if self.step < 3 else 0.5
            for component in self.components:
                for each in component.optimizers:
                    each.optimizer.param_groups[0]["weight_decay"] = 0 if self.step < 4 else 1
            super().train_step(batch)

    assert compare("--loss", "circle", trainer=Changing, stops=(5,)) == ([ALL] * 5, [])


def test_micro_batches_of_two_replicas_on_one_gpu_draw_their_own_numbers_again(flags, gpus, monkeypatch, capsys):
    def noisy():
        layer = Applies(lambda layer, x: x + 0 * layer.total.add_(layer.training * torch.rand((), device=x.device)))
        layer.total = torch.zeros((), device=gpus[0])  # no buffer, which the second pass would put back
        return layer

    class Watching(Trainer):
        def totals(self):
            return [backbone.body[2].total.item() for backbone in self.replicas.backbones]

        def compute_loss(self, features, batch):
            self.after_forward = self.totals()
            return super().compute_loss(features, batch)

        def validate(self):
            if self.step:
                seen.append((self.totals(), [2 * total for total in self.after_forward]))

    seen = []
    monkeypatch.setitem(BACKBONES, "x", lambda dim, _: small(dim, noisy()))
    flags += ["--gpus", f"{gpus[0].index},{gpus[0].index}", "--micro_batches", 2]
    run_train(*flags, "--backbone", "x", "--max_steps", 1, trainer=Watching)
    assert "without CUDA graphs" not in capsys.readouterr().err
    assert seen[0][0] == pytest.approx(seen[0][1])


def count(layer, x):
    layer.calls += 1
    return x.roll(layer.calls // 3, 1)


def hooked():
    layer = Applies(lambda _, x: x)
    layer.register_forward_hook(lambda layer, _, x: count(layer, x))
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: Applies(lambda _, x: x.flip(1) if random.random() < 0.3 else x), "draws random numbers"),
        (lambda: Applies(lambda _, x: x.flip(1) if torch.rand(()) < 0.3 else x), "draws random numbers"),
        (lambda: Applies(count), "changes Applies.calls each time"),
        (lambda: Applies(lambda _, x: x.flip(1) if x.sum() > 0 else x), "can't be captured" if VIRTUAL else "wait"),
        (hooked, "changes Applies.calls each time"),
    ],
    ids=["random.random", "torch.rand", "counter", "wait", "hook"],
)
def test_a_backbone_that_a_graph_would_freeze_is_caught_and_trains_correctly(compare, layer, reason):
    replays, (note,) = compare(layer=layer)
    assert replays == [BUT_THE_BACKBONE] * 4
    assert reason in note


def test_state_that_no_attribute_shows_is_caught_by_the_comparison(flags, monkeypatch, capsys):
    def roll(layer, x):  # PyTorch's own functions are trusted, and this one counts the GPU's allocations
        return x.roll(torch.cuda.memory_stats(x.device)["allocation.all.allocated"] % 97, 2) + 0

    monkeypatch.setitem(BACKBONES, "x", lambda dim, _: small(dim, Applies(roll)))
    run_train(*flags, "--backbone", "x", "--max_steps", 1)
    assert "gives another result each time" in capsys.readouterr().err


def test_a_replay_that_differs_is_never_used(compare, monkeypatch):
    replay = Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: tree_map_only(torch.Tensor, lambda x: x * 1.01, replay(graph)))
    replays, notes = compare()
    assert replays == [2] * 4  # the optimisers, which have no output
    assert ["another result as a graph" in note for note in notes] == [True] * 3


def test_a_layer_that_sets_itself_up_on_its_first_call(compare):
    def once(layer, x):
        layer.calls = 1
        return x

    replays, notes = compare(layer=lambda: Applies(once))
    assert replays == [ALL - 4, ALL, ALL, ALL]
    assert not notes


def test_a_setting_that_changes_in_every_step_ends_the_graphs_of_its_part(compare):
    class Restless(Trainer):
        def train_step(self, batch):
            for backbone in self.replicas.backbones:
                backbone.body[3].p = self.step / 10
            super().train_step(batch)

    replays, (note,) = compare(trainer=Restless, stops=(6,))
    assert replays[-1] == BUT_THE_BACKBONE
    assert "every few steps" in note


def test_running_out_of_memory_drops_the_graphs_and_captures_them_again(compare):
    class Hungry(Trainer):
        def compute_loss(self, features, batch):
            loss = super().compute_loss(features, batch)
            if self.step == 2 and self.replicas.micro_batches == 1:
                torch.empty(2**42, device=features.device)
            return loss

    assert compare(trainer=Hungry) == ([ALL, ALL + 2 * 3, ALL, ALL], [])


def test_compiled_code_in_graphs(compare, faces):
    torch._dynamo.reset()
    more = [
        "--compile",
        "--center_dtype",
        "bf16",
        "--precision",
        "bf16",
        "--val_path",
        faces / "val",
        "--eval_every",
        2,
    ]
    assert compare(*more) == ([ALL] * 4, [])


def test_a_trainer_that_is_let_go_frees_its_memory(flags, gpus):
    def one_step():
        trainer = Trainer(parse_options([str(flag) for flag in flags]), gpus[:1], Cluster())
        labels = torch.zeros(16, dtype=torch.long)
        trainer.train_step(Batch(torch.zeros(16, 16, 16, 3, dtype=torch.uint8), labels, labels, Columns(), 0))
        return weakref.ref(trainer.replicas.backbones[0])

    backbone = one_step()
    gc.collect()
    assert backbone() is None
