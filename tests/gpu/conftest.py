"""These tests want four GPUs. With fewer they share them, and those that need distinct ones skip."""

import gc
import importlib
import math

import pytest
import torch
from gpu_helpers import small
from helpers import assert_identical, run_train, saved, series
from torch import nn

from benchmarks.measure import VIRTUAL
from heads.links import routes
from models import BACKBONES
from train import Trainer
from utils.graphs.graph import Graph


@pytest.fixture(autouse=True, scope="session")
def quick_collections():
    """Every run collects the garbage, which would take most of a small one's time if it went through all modules."""
    for name in ("torch._dynamo", "torch.utils.tensorboard"):
        importlib.import_module(name)
    gc.freeze()


@pytest.fixture(autouse=True)
def clean_gpus():
    if not torch.cuda.is_available():
        pytest.skip("no GPU: run this under tests/vgpu/vgpu")
    torch.cuda.init()
    gc.collect()
    torch.cuda.empty_cache()
    for index in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(index)
    torch.backends.cuda.matmul.allow_tf32 = False
    yield
    torch.cuda.set_device(0)
    routes.through_host, routes.nccl = set(), True
    for index in range(torch.cuda.device_count()):
        torch.cuda.set_per_process_memory_fraction(1.0, index)


@pytest.fixture
def gpus():
    return [torch.device("cuda", i % torch.cuda.device_count()) for i in range(4)]


@pytest.fixture
def four_gpus():
    if torch.cuda.device_count() < 4:
        pytest.skip("needs four distinct GPUs")


@pytest.fixture
def flags(flags, gpus):
    return [*flags, "--gpus", ",".join(str(gpu.index) for gpu in gpus), "--batch_size", 16]


@pytest.fixture
def compare(flags, gpus, tmp_path, monkeypatch, capsys):
    """Trains with graphs, up to each of `stops`, and once without. Gives the replays of each step, and the notes."""

    def compare(*more, trainer=Trainer, layer=nn.Identity, stops=(4,), same=True):
        monkeypatch.setitem(BACKBONES, "small", lambda feature_dim, _: small(feature_dim, layer()))
        command = [
            *flags,
            "--backbone",
            "small",
            "--gpus",
            f"{gpus[1].index},{gpus[2].index}",
            "--schedule",
            "cosine",
            *more,
        ]
        run_train(
            *command, "--max_steps", stops[-1], "--no_cuda_graphs", "--out_dir", tmp_path / "eager", trainer=trainer
        )
        calls, replays, call = [], [], Graph.__call__
        monkeypatch.setattr(Graph, "__call__", lambda *arguments: calls.append(1) or call(*arguments))

        class Counting(trainer):
            def train_step(self, batch):
                calls.clear()
                super().train_step(batch)
                replays.append(len(calls))

        for stop in stops:
            run_train(*command, "--max_steps", stop, "--resume", "auto", trainer=Counting)
        if VIRTUAL and same:
            assert series(tmp_path / "run") == series(tmp_path / "eager")
            assert_identical(saved(tmp_path / "run"), saved(tmp_path / "eager"))
        losses = [[math.nan if x is None else x for x in series(tmp_path / name)] for name in ("run", "eager")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5 if VIRTUAL else 2e-2, nan_ok=True)
        return replays, [line for line in capsys.readouterr().err.splitlines() if "without CUDA graphs" in line]

    return compare
