"""The check refuses every wrong graph and no right one, also where sums come out differently each time."""

import copy
import importlib
import itertools

import pytest
import torch
from graph_helpers import ALL, Applies, small
from helpers import run_train, series
from torch import nn

from benchmarks.measure import VIRTUAL
from models import BACKBONES, Backbone, Replicas
from models.outputs import Slice
from train import Trainer
from utils.graphs.cache import CudaGraphs
from utils.graphs.graph import Graph
from utils.graphs.replicas import capture_replicas


@pytest.fixture
def noise(monkeypatch):
    """As vgpu --noise. Real GPUs have their own."""
    if VIRTUAL:
        monkeypatch.setattr(importlib.import_module("sitecustomize"), "noise", 1e-6)


class AtomicSums(nn.Conv2d):
    def forward(self, images):
        rows = super().forward(images).flatten(1)
        bins = torch.arange(rows.shape[1], device=rows.device) % 16
        return rows.new_zeros(len(rows), 16).index_add(1, bins, rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_100_checks_refuse_no_right_graph(noise, gpus, dtype):
    torch.manual_seed(0)
    replicas, accepted = Replicas(lambda: Backbone(AtomicSums(3, 8, 3)), gpus[:1]), 0
    for _ in range(100):
        graphs, pixels = CudaGraphs(True), torch.randint(256, (16, 8, 8, 3), dtype=torch.uint8).to(gpus[0])
        with torch.autocast("cuda", dtype):
            accepted += len(capture_replicas(graphs, replicas, [Slice(pixels, {})], True))
        graphs.drop()
    assert accepted == 100


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_whole_step_keeps_its_graphs(noise, flags, precision, capsys):
    run_train(*flags, "--gpus", 0, "--precision", precision, "--max_steps", 1)
    assert "CUDA graphs" not in capsys.readouterr().err


FAULTS = {
    "garbage": lambda output, _: output.mul_(torch.randn(output.shape, generator=GARBAGE).to(output.device)),
    "the second is twice the truth": lambda output, count: output.mul_(1 + count),
    "NaN": lambda output, _: output.fill_(torch.nan),
    "one NaN": lambda output, _: output.view(-1)[:1].fill_(torch.nan),
    "a fifth too large": lambda output, _: output.mul_(1.2),
}  # fmt: skip
GARBAGE = torch.Generator().manual_seed(0)


def plant(monkeypatch, fault):
    """fault(output, how often its graph was replayed before) spoils every graph's outputs."""
    replay, counts = Graph.replay, {}

    def spoilt(graph):
        outputs, count = replay(graph), next(counts.setdefault(graph, itertools.count()))
        for output in outputs:
            if isinstance(output, torch.Tensor):
                fault(output, count)
        return outputs

    monkeypatch.setattr(Graph, "replay", spoilt)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(noise, compare, monkeypatch, fault):
    plant(monkeypatch, FAULTS[fault])
    replays, notes = compare("--precision", "bf16", stops=(1,), same=False)
    assert replays == [2]  # the optimisers, which have no output
    assert [note.split(" gives another result as a graph")[0] for note in notes] == [
        "note: the backbone",
        "note: the head's logits_of_targets",
        "note: the head's sweep",
    ]


def test_nan_is_not_taken_for_zeros(noise, compare, monkeypatch):
    plant(monkeypatch, lambda output, _: output.masked_fill_(output == 0, torch.nan))
    _, notes = compare(layer=lambda: Applies(lambda _, x: x * 0), stops=(1,), same=False)
    assert "the backbone gives another result as a graph" in notes[0]


def test_a_step_that_is_all_nan_checks_nothing_and_the_next_one_does(compare):
    def spoil(layer, x):
        return x * layer.factor

    def layer():
        made = Applies(spoil)
        made.register_buffer("factor", torch.tensor(torch.nan))
        layers.append(made)
        return made

    class Healing(Trainer):
        def train_step(self, batch):
            super().train_step(batch)
            for each in layers:
                each.factor.fill_(1)

    layers = []
    replays, notes = compare(layer=layer, trainer=Healing, stops=(2,))
    assert (replays, notes) == ([2, ALL], [])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("inputs", [2, 5], ids=["the optimiser", "the head's update"])
def test_an_update_that_does_nothing_is_caught_although_the_first_step_overflows(
    noise, compare, monkeypatch, tmp_path, optimizer, inputs
):
    replay = Graph.replay

    def is_the_update(graph):
        return len(graph.inputs) == inputs and graph.inputs[-1].numel() == 1  # the rate

    monkeypatch.setattr(Graph, "replay", lambda graph: graph.outputs if is_the_update(graph) else replay(graph))
    replays, (note,) = compare("--fp16", "--optimizer", optimizer, "--warmup_steps", 10**6, stops=(1,), same=False)
    assert series(tmp_path / "run", "train/skipped_steps") == [1]
    assert replays == [ALL - 2]
    assert "another result as a graph" in note


@pytest.mark.skipif(not VIRTUAL, reason="reads the virtual GPUs' counters")
def test_capturing_again_after_a_validation_copies_nothing_to_the_host(flags, faces, monkeypatch):
    counters, replays, replay = importlib.import_module("sitecustomize"), [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: replays.append(1) or replay(graph))
    wide = [nn.Conv2d(4, 1024, 3), nn.BatchNorm2d(1024), nn.Conv2d(1024, 1024, 1), nn.Conv2d(1024, 4, 1)]
    monkeypatch.setitem(BACKBONES, "wide", lambda dim, _: small(dim, *copy.deepcopy(wide)))
    measured = []

    class Measuring(Trainer):
        def train_step(self, batch):
            before = counters.traffic["gpu_to_host"], len(replays)
            super().train_step(batch)
            measured.append((counters.traffic["gpu_to_host"] - before[0], len(replays) - before[1]))

    more = ["--val_path", faces / "val", "--eval_every", 1, "--max_steps", 2, "--ema", 0.5, "--batch_size", 4]
    run_train(*flags, "--gpus", "0,1", "--backbone", "wide", *more, trainer=Measuring)
    assert measured[1] == (0, ALL)
