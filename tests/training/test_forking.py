"""Ordinary modifications of the trainer, and the flags that stand for the commonest, against plain PyTorch."""

import copy
import dataclasses
import random
import weakref

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_identical,
    assert_same_change,
    call,
    metrics,
    part,
    python,
    refused,
    run_train,
    saved,
    series,
    start_loss_scale_at,
)
from PIL import Image
from torch import nn
from trainer_helpers import am_softmax, assert_resumes_exactly, literal_triplet, modified, recorded

import evaluate
import export
from examples.center_loss import CenterLoss
from examples.other_optimizer import Lion
from heads import ShardedHead
from models import BACKBONES, Backbone, build_backbone
from train import Trainer

NEW_FLAGS = {
    "triplet": ["--triplet", 2, "--images_per_identity", 3],
    "soft triplet": ["--triplet", 2, "--triplet_margin", 0, "--images_per_identity", 3],
    "ema": ["--ema", 0.15],
    "adam": ["--optimizer", "adam"],
    "body_lr": ["--body_lr", 3e-4],
    "freeze": ["--freeze_body_steps", 2],
    "no decay": ["--no_decay_norm_bias"],
    "linear": ["--schedule", "linear", "--warmup_epochs", 0.125],
}


@pytest.mark.parametrize("case", NEW_FLAGS)
def test_a_flag_equals_plain_pytorch(case, flags, smooth, tmp_path):
    net, centers, batches = recorded([*flags, *smooth, "--lr", 1e-3, "--weight_decay", 2, *NEW_FLAGS[case]])
    start, states = copy.deepcopy(net.state_dict()), []
    start["centers"], groups = centers.detach().clone(), [{"params": [centers]}]
    for name, parameter in net.named_parameters():
        groups.append({"params": [parameter], "lr": 3e-4 if case == "body_lr" and "body" in name else 1e-3})
        groups[-1]["weight_decay"] = 0 if case == "no decay" and parameter.ndim == 1 else 2
    settings = {} if case == "adam" else {"momentum": 0.9, "nesterov": True}
    optimizer = (torch.optim.Adam if case == "adam" else torch.optim.SGD)(groups, 1e-3, weight_decay=2, **settings)
    for step, batch in enumerate(batches, 1):
        if case == "linear":
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * [1, 1, 14 / 15][step - 1]
        net.body.requires_grad_(is_thawed := case != "freeze" or step > 2).train(is_thawed)
        pooled = net.body(net.normalize(batch.images))
        loss = am_softmax(net.neck(pooled), centers, batch.labels)
        if "triplet" in case:
            loss = loss + 2 * literal_triplet(pooled, batch.labels, 0.3 * (case == "triplet"))
        assert series(tmp_path / "run")[step - 1] == pytest.approx(loss.item(), rel=1e-3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        states.append(copy.deepcopy(net.state_dict()))
    ours = saved(tmp_path / "run")
    expected = dict(net.state_dict(), centers=centers.detach())
    assert_same_change(part(ours, "backbone/") | {"centers": ours["head/weight"]}, expected, start, 1e-3)
    if case == "ema":  # the steps enter with the shares 1, 8/9 and then 1 - 0.15
        first, second, average = states
        for key in (key for key in average if average[key].is_floating_point()):
            average[key] = 0.15 * (first[key] + 8 * second[key]) / 9 + 0.85 * average[key]
        assert_same_change(part(ours, "ema/"), average, start, 1e-3)


@pytest.mark.parametrize("case", NEW_FLAGS)
def test_a_flag_resumes_exactly(case, flags, tmp_path):
    assert_resumes_exactly([*flags, *NEW_FLAGS[case]], tmp_path, stops=(1, 3))


def test_the_average_is_what_is_validated_and_exported_and_never_what_trains(flags, smooth, faces, tmp_path):
    flags += [*smooth, "--val_path", faces / "val", "--eval_every", 2, "--max_steps", 6]
    plain = run_train(*flags, "--out_dir", tmp_path / "plain")
    scores, run = run_train(*flags, "--ema", 0.9), tmp_path / "run"
    assert scores == {key: v for key, v in metrics(run)[-1].items() if key.startswith("val/")} != plain
    assert_identical(part(saved(run), "backbone/"), part(saved(tmp_path / "plain"), "backbone/"))
    call(export, "--checkpoint", run, "--out", tmp_path / "model.pt")
    assert_identical(torch.load(tmp_path / "model.pt"), part(saved(run), "ema/"))
    call(evaluate, "--checkpoint", run, "--gpus", "cpu", "--num_workers", 0, "--json", tmp_path / "scores.json")
    assert f'"map": {scores["val/map"]}' in (tmp_path / "scores.json").read_text()


@pytest.mark.parametrize("optimizer", [None, lambda p: torch.optim.SGD(p, 0.5)], ids=["fused", "plain"])
def test_an_added_module_s_gradient_is_unscaled(flags, tmp_path, monkeypatch, optimizer):
    class Centers(CenterLoss):
        def build(self):
            super().build()
            self.add("centers", self.centers, lr=0.5, optimizer=optimizer)

    start_loss_scale_at(monkeypatch, 16.0)
    flags += ["--weight_decay", 0, "--clip_grad_norm", 0.1]
    for name, more in {"start": ["--max_steps", 0], "fp32": [], "fp16": ["--fp16"]}.items():
        run_train(*flags, "--max_steps", 1, *more, "--out_dir", tmp_path / name, trainer=Centers)
    centers = (part(saved(tmp_path / name), "training/centers/module/") for name in ("fp16", "fp32", "start"))
    assert_same_change(*centers, 0.02)
    assert series(tmp_path / "fp16", "train/skipped_steps") == [0]


class CountsInItsGroup(torch.optim.Optimizer):
    """As Prodigy does, and with state that is neither a tensor nor of its parameter's dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3, "k": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["n"], state["bits"] = state.get("n", 0) + 1, state.get("bits", torch.tensor(1)) << 1
                p -= group["lr"] * p.grad / (group["k"] + state["n"] + state["bits"])


@pytest.mark.parametrize(
    "make", [torch.optim.RMSprop, torch.optim.NAdam, torch.optim.Adafactor, lambda p: Lion(p, 1e-3), CountsInItsGroup]
)
def test_any_optimiser_skips_and_resumes(make, flags, tmp_path, capsys):
    def build(self):
        self.add("backbone", self.replicas, lr=1e-3, optimizer=make)

    trainer = modified(build, lambda self, features, _: features.sum() * (torch.nan if self.step == 2 else 0))
    assert_resumes_exactly(flags, tmp_path, trainer, stops=(1, 2, 4))
    assert_identical(saved(tmp_path / "broken", 7), saved(tmp_path / "unbroken"))
    assert capsys.readouterr().err.count("can't skip a step on the GPU") == 5  # once in each run
    for steps in (1, 2):
        run_train(*flags, "--max_steps", steps, "--resume", "auto", trainer=trainer)
    assert_identical(saved(tmp_path / "run", 1), saved(tmp_path / "run", 2))


def test_each_group_keeps_its_rate_under_the_schedule(flags):
    rates = []

    class Noting(torch.optim.SGD):
        def step(self):
            rates.append([group["lr"] for group in self.param_groups])

    def build_optimizer(self, module, lr):
        return Noting([{"params": module.body.parameters(), "lr": lr / 10}, {"params": module.neck.parameters()}], lr)

    run_train(
        *flags,
        "--gpus",
        "cpu",
        "--warmup_steps",
        4,
        "--max_steps",
        2,
        trainer=modified(build_optimizer=build_optimizer),
    )
    assert np.allclose(rates, [[0.00025, 0.0025], [0.0005, 0.005]])


def test_a_body_that_is_unfrozen_by_hand_begins_to_train(flags, tmp_path):
    def train_step(self, batch):
        for backbone in self.replicas.backbones:
            backbone.body.requires_grad_(self.step > 2)
        Trainer.train_step(self, batch)
        assert_identical(*(list(backbone.parameters()) for backbone in self.replicas.backbones))

    trainer = modified(lambda self: self.replicas.requires_grad_(True), train_step=train_step)
    run_train(*flags, "--max_steps", 3, "--save_every", 1, trainer=trainer)
    first, second, third = (saved(tmp_path / "run", step)["backbone/body.0.weight"] for step in (1, 2, 3))
    assert torch.equal(first, second)
    assert not torch.equal(second, third)
    assert_resumes_exactly(flags, tmp_path, trainer, stops=(1, 4))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_may_draw_from_any_global_generator(flags, tmp_path, workers):
    def noisy(image):
        shade = (random.randrange(256), np.random.randint(256), int(torch.randint(256, ())))
        return Image.blend(image, Image.new("RGB", image.size, shade), 0.5)

    flags += ["--num_workers", workers, "--worker_start", "fork"]
    assert_resumes_exactly(flags, tmp_path, modified(lambda self: setattr(self.augmentation, "transform", noisy)))
    run_train(*flags, "--max_steps", 1)
    assert series(tmp_path / "run")[0] != series(tmp_path / "unbroken")[0]


def test_a_teacher_keeps_no_graph_under_no_grad(flags):
    kept = []

    def build(self):
        self.teacher = self.replicate(lambda: build_backbone("tiny", 8, (16, 16)))
        self.teacher.backbones[0].register_forward_hook(lambda _, __, features: kept.append(features.requires_grad))

    @torch.no_grad()
    def loss(self, features, batch):
        kept.append(self.teacher(batch.images).requires_grad)
        return 0

    run_train(*flags, "--max_steps", 1, trainer=modified(build, loss))
    assert kept == [False, False]


def test_a_teacher_that_is_not_added_may_be_detached_and_keeps_no_earlier_step(flags):
    def loss(self, features, batch):
        earlier.append(weakref.ref(targets := self.teacher(batch.images)))
        assert [each() is not None for each in earlier] == [False] * (self.step - 1) + [True]
        return (features - targets.detach()).square().mean()

    def build(self):
        self.teacher = self.replicate(lambda: build_backbone("tiny", 16, (16, 16)))

    earlier = []
    run_train(*flags, "--max_steps", 3, trainer=modified(build, loss))
    assert len(earlier) == 3


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_second_view_and_a_term_on_the_weights_reach_the_gradient(flags, frozen, tmp_path, micro_batches):
    def terms(embed, parameters, features, batch):
        return (embed(batch.images.flip(2)) - features).square().sum() + 100 * sum(p.sum() for p in parameters)

    trainer = modified(loss=lambda self, *rest: terms(self.replicas, self.replicas.backbones[0].parameters(), *rest))
    flags += [*frozen, "--lr", 1e-6, "--momentum", 0, "--weight_decay", 0, "--micro_batches", micro_batches]
    net, centers, batches = recorded(flags, trainer)
    start, optimizer = copy.deepcopy(net.state_dict()), torch.optim.SGD([*net.parameters(), centers], 1e-6)
    for batch in batches:
        features = net(net.normalize(batch.images))
        extra = terms(lambda images: net(net.normalize(images)), net.parameters(), features, batch)
        optimizer.zero_grad()
        (am_softmax(features, centers, batch.labels) + extra).backward()
        optimizer.step()
    assert_same_change(part(saved(tmp_path / "run"), "backbone/"), net.state_dict(), start, 1e-3)


def test_training_validation_and_export_call_one_forward(flags, faces, tmp_path, monkeypatch):
    modes = []

    class Own(Backbone):
        def forward(self, images):
            modes.append(self.training)
            return 0 * super().forward(images) + 1

    monkeypatch.setitem(BACKBONES, "own", lambda *size: Own(BACKBONES["tiny"](*size).body))
    run_train(*flags, "--backbone", "own", "--max_steps", 1, "--val_path", faces / "val")
    assert set(modes) == {True, False}
    assert series(tmp_path / "run", "train/grad_norm") == [0]


def test_the_batch_names_its_images_and_cameras(flags, market, tmp_path):
    def loss(self, features, batch):
        names = [self.datasets.train.images.name(index).split("/")[-1] for index in batch.indices]
        seen.append(batch.cameras.tolist())
        if self.datasets.train.num_cameras:
            assert [name[:7] for name in names] == [
                f"{y + 1:04}_c{c + 1}" for y, c in zip(batch.labels, seen[-1], strict=True)
            ]
        return 0

    seen = []
    run_train(*flags, "--max_steps", 1, trainer=modified(loss=loss))
    run_train(*flags, "--max_steps", 1, "--data_path", market, "--out_dir", tmp_path / "b", trainer=modified(loss=loss))
    assert [set(cameras) for cameras in seen] == [{-1}, {0, 1, 2}]


def sync_batch_norm(self):
    for backbone in self.replicas.backbones:
        nn.SyncBatchNorm.convert_sync_batchnorm(backbone)


def holding(value):
    return lambda self: setattr(self, "extra", value(self))


@pytest.mark.parametrize(
    ("build", "loss", "message"),
    [
        (
            holding(lambda _: nn.Linear(16, 1)),
            lambda s, f, b: s.extra(f).mean(),
            r"in self.extra that was never added.*give self.add its module",
        ),
        (holding(lambda _: nn.Linear(16, 1)), lambda s, f, b: s.extra(f).mean() if s.step > 2 else 0, "never added"),
        (holding(lambda _: torch.ones(1, requires_grad=True)), lambda s, f, b: s.extra.sum(), "nn.ParameterList"),
        (
            holding(lambda s: [ShardedHead(16, 12, s.devices)]),
            lambda s, f, b: s.extra[0](f, b.labels).loss,
            "in self.extra that was never added",
        ),
        (
            holding(lambda s: s.replicate(lambda: build_backbone("tiny", 4, (16, 16)))),
            lambda s, f, b: s.extra(b.images).mean(),
            "in self.extra that was never added",
        ),
        (sync_batch_norm, None, '"backbone" has SyncBatchNorm'),
        (lambda s: s.add("x", nn.SyncBatchNorm(3)), None, '"x" has SyncBatchNorm'),
        (lambda s: s.add("x", nn.ModuleList([ShardedHead(4, 4, s.devices)])), None, "add each head by itself"),
        (lambda s: [s.add("x", nn.Linear(1, 1)) for _ in range(2)], None, "that name is taken"),
        (lambda s: s.add("x", s.replicas.backbones[0].neck), None, "share a parameter"),
        (lambda s: s.replicas.backbones[0].neck.requires_grad_(False), None, "differ in requires_grad"),
        (lambda s: s.add("backbone", s.replicas, optimizer=lambda p: torch.optim.SGD(p[1:])), None, "in no group"),
        (None, lambda s, f, b: s.add("late", nn.BatchNorm1d(16, affine=False)), "call it in build"),
        (None, lambda s, f, b: vars(s).setdefault("w", torch.ones((), requires_grad=True)), "in self.w that was never"),
        (lambda s: s.add("ema", nn.Linear(1, 1)), None, "that name is taken"),
        (lambda s: s.add("loss_scale", nn.Linear(1, 1)), None, "that name is taken"),
    ],
)
def test_what_cannot_work_is_refused(flags, build, loss, message):
    with refused(message):
        run_train(*flags, trainer=modified(build, loss))


def test_a_resume_that_would_lose_a_module_is_refused_and_options_are_frozen(flags, tmp_path):
    run_train(*flags, "--max_steps", 1, trainer=modified(lambda self: self.add("centers", nn.Linear(2, 2))))
    with refused('holds "centers", which this trainer never adds'):
        run_train("--resume", tmp_path / "run", trainer=modified())
    with pytest.raises(dataclasses.FrozenInstanceError):
        run_train(*flags, "--out_dir", tmp_path / "b", trainer=modified(lambda self: setattr(self.options, "lr", 1)))


def with_dropout(*flags):
    def build(self):
        self.extra = self.add("extra", nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 16), nn.BatchNorm1d(16)))

    def compute_loss(self, features, batch):
        features = self.extra(features)
        first, second = self.nodes.all_gather([features.detach(), *self.extra.state_dict().values()])
        assert_identical(first, second)
        return Trainer.compute_loss(self, features, batch)

    run_train(*flags, trainer=modified(build, compute_loss=compute_loss))


def test_nodes_compute_the_same_loss_with_dropout_in_it(flags, nodes, tmp_path):
    nodes(*[[with_dropout, *flags, "--max_steps", 3, "--num_classes", 400, "--sample_rate", 0.5]] * 2)
    assert len(series(tmp_path / "run")) == 3


def test_workers_that_are_not_forked_name_a_missing_guard(flags, tmp_path):
    flags += ["--num_workers", 1, "--worker_start", "spawn"]
    (tmp_path / "unguarded.py").write_text(f"import sys\nsys.path.append({str(ROOT)!r})\nimport train\ntrain.main()")
    assert "if __name__" in python(tmp_path / "unguarded.py", *flags, status=1).splitlines()[-1]
