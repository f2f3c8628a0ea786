"""These tests want four GPUs. With fewer they share them, and those that need distinct ones skip."""

import gc
import os

import pytest
import torch
from gpu_helpers import small
from helpers import assert_same_change, run_train, saved, series
from torch import nn

from heads.links import routes
from models import BACKBONES
from train import Trainer

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # on real GPUs, TF32's rounding would drown what the tests look for


def pytest_runtest_logreport(report):
    """On real GPUs a later test may hang or crash, and take pytest's summary with it. So a failure shows at once."""
    if report.failed and os.environ.get("SHARDHEAD_REAL_GPUS"):
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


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
def compare(flags, gpus, tmp_path, monkeypatch):
    """Trains with --compile, up to each of `stops`, and once eagerly. Gives the graphs that each step replayed."""

    def compare(*more, trainer=Trainer, layer=nn.Identity, stops=(4,), tolerance=1e-3):
        monkeypatch.setitem(BACKBONES, "small", lambda feature_dim, _: small(feature_dim, layer()))
        command = [*flags, "--backbone", "small", "--gpus", f"{gpus[1].index},{gpus[2].index}", "--lr", 1e-3, *more]
        for name, steps in [("start", 0), ("eager", stops[-1])]:
            run_train(
                *command, "--no_compile_head", "--max_steps", steps, "--out_dir", tmp_path / name, trainer=trainer
            )
        calls, replays, replay = [], [], torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))

        class Counting(trainer):
            def train_step(self, batch):
                calls.clear()
                super().train_step(batch)
                replays.append(len(calls))

        compiling = ["--compile"] if "--compile_head" in more else ["--compile", "--no_compile_head"]
        for stop in stops:
            run_train(*command, *compiling, "--max_steps", stop, "--resume", "auto", trainer=Counting)
        assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "eager"), rel=tolerance / 10)
        actual, expected, start = (saved(tmp_path / name) for name in ("run", "eager", "start"))
        # A bias that a later BatchNorm cancels has only rounding for a gradient.
        keys = [key for key in expected if expected[key].double().norm() > 1e-3]
        assert_same_change({key: actual[key] for key in keys}, {key: expected[key] for key in keys}, start, tolerance)
        return replays

    return compare
