"""Running out of memory, NaN, bad links and leaks, each caused on purpose."""

import ctypes
import gc
import os
import threading
import time

import pytest
import torch
from helpers import (
    after_each_step,
    assert_identical,
    assert_same_change,
    refused,
    resident_bytes,
    run_train,
    saved,
    series,
    start_loss_scale_at,
)
from torch import nn

import utils.devices
import utils.training.optimizers
from heads.branch import Branch
from heads.links import routes
from models import BACKBONES, Backbone
from train import Trainer


def limit_memory(mib):
    torch.cuda.empty_cache()
    for index in range(torch.cuda.device_count()):
        allowed = mib * 2**20 + torch.cuda.memory_reserved(index)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(index)[1], index)


class Trap(nn.Module):
    """Passes its input on, after giving `spring` the chance to do harm, forward or backward."""

    spring = staticmethod(lambda x, backward: x)

    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: Trap.spring(gradient, True))
        return Trap.spring(x, False)


@pytest.fixture
def flags(flags, monkeypatch):
    def trapped(feature_dim, size):
        convolution = [
            nn.Conv2d(3, 4, 3, 2, bias=False),
            nn.BatchNorm2d(4),
            nn.Dropout(0.1),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
        ]
        return Backbone(
            nn.Sequential(*convolution, Trap(), nn.Linear(16, feature_dim, bias=False)), nn.BatchNorm1d(feature_dim)
        )

    monkeypatch.setitem(BACKBONES, "trapped", trapped)
    return [*flags, "--backbone", "trapped", "--loss", "adaface"]


def test_a_batch_four_times_too_large_trains_and_a_resumed_run_remembers(
    four_gpus, flags, tmp_path, capsys, monkeypatch
):
    def hungry(feature_dim, size):  # activations of 4 MiB an image, for little arithmetic
        layers = [nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return Backbone(nn.Sequential(*layers, nn.Linear(64, feature_dim)))

    monkeypatch.setitem(BACKBONES, "hungry", hungry)
    flags += ["--backbone", "hungry", "--image_size", 128, "--max_steps", 1]
    run_train(*flags, "--batch_size", 16, "--out_dir", tmp_path / "fits")
    gc.collect()
    limit_memory(torch.cuda.max_memory_reserved(0) / 2**20)
    run_train(*flags, "--batch_size", 64)
    run_train("--resume", tmp_path / "run", "--max_steps", 2)
    assert capsys.readouterr().err.count("ran out of memory") == 1
    assert len(series(tmp_path / "run")) == 2


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_step_that_runs_out_is_undone_whole(flags, gpus, tmp_path, monkeypatch, when):
    flags += ["--max_steps", 3, "--sample_rate", 0.5, "--num_classes", 400, "--batch_size", 48]
    run_train(*flags, "--max_steps", 0, "--out_dir", tmp_path / "start")
    run_train(*flags, "--micro_batches", 2, "--out_dir", tmp_path / "in_pieces")

    def spring(x, backward):
        if len(x) > 6 and x.device == gpus[2] and backward == (when == "backward"):
            torch.empty(2**42, device=x.device)
        return x

    monkeypatch.setattr(Trap, "spring", spring)
    run_train(*flags)
    # Real GPUs' kernels add in any order, so not in every bit.
    assert_same_change(saved(tmp_path / "run"), saved(tmp_path / "in_pieces"), saved(tmp_path / "start"), 1e-3)


def test_the_momentum_of_a_thawed_body_is_allocated_while_the_step_can_be_undone(flags, monkeypatch, capsys):
    class Thawing(Trainer):
        def build(self):
            super().build()
            self.replicas.requires_grad_(False)

        def train_step(self, batch):
            self.replicas.requires_grad_(self.step > 1)
            super().train_step(batch)

    def tight(*arguments):
        monkeypatch.setattr(utils.training.optimizers, "_zero_state", zero_state)
        raise torch.OutOfMemoryError("CUDA out of memory")

    zero_state = utils.training.optimizers._zero_state
    monkeypatch.setattr(utils.training.optimizers, "_zero_state", tight)
    run_train(*flags, "--max_steps", 2, trainer=Thawing)
    assert "going on with --micro_batches 2" in capsys.readouterr().err


def test_cudnn_s_failure_is_retried_but_not_blamed_on_memory_alone(flags, monkeypatch, capsys):
    def spring(x, backward):
        if len(x) > 2:
            raise RuntimeError("FIND was unable to find an engine to execute this computation")
        return x

    monkeypatch.setattr(Trap, "spring", spring)
    run_train(*flags, "--max_steps", 1)
    assert "cuDNN failed (FIND was unable to find an engine" in capsys.readouterr().err
    monkeypatch.setattr(Trap, "spring", lambda x, backward: spring(x.repeat(3, 1), backward))
    with refused("may not support a layer"):
        run_train(*flags, "--resume", "auto")


def test_nccl_meets_the_whole_gradient_before_the_head_is_allocated(four_gpus, flags, monkeypatch):
    events, all_reduce, init = [], torch.cuda.nccl.all_reduce, Branch.__init__
    monkeypatch.setattr(torch.cuda.nccl, "all_reduce", lambda parts: events.append(len(parts[0])) or all_reduce(parts))
    monkeypatch.setattr(Branch, "__init__", lambda *args, **settings: events.append("head") or init(*args, **settings))
    run_train(*flags, "--max_steps", 0)
    assert 3 * 4 * 9 + 2 * 4 + 16 * 16 + 2 * 16 in events[: events.index("head")]


def test_compiled_replicas_never_run_backward_at_the_same_time(four_gpus, flags, monkeypatch):
    """A backward pass may compile or record a graph, which two threads must not do at once."""
    inside, most = [], []

    def spring(x, backward):
        if backward:
            inside.append(x)
            time.sleep(0.1)
            most.append(len(inside))
            inside.pop()
        return x

    monkeypatch.setattr(Trap, "spring", spring)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    run_train(*flags, "--max_steps", 1, "--compile")
    assert most == [1] * 4


def test_other_errors_are_not_retried_and_a_hopeless_step_is_explained(flags, monkeypatch):
    calls = []

    def spring(x, backward):
        calls.append(x)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Trap, "spring", spring)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run_train(*flags)
    assert len(calls) == 1
    monkeypatch.setattr(Trap, "spring", lambda x, backward: torch.empty(2**42, device=x.device))
    with refused("even in 2 micro-batches"):
        run_train(*flags)


def test_a_head_that_cannot_fit_is_refused_before_allocation(four_gpus, flags):
    limit_memory(900)
    with refused(r"would fit with 5 GPUs, or --momentum_dtype bf16, or --center_dtype bf16, or --feature_dim 4\d\d"):
        run_train(*flags, "--num_classes", 1_000_000, "--feature_dim", 512, "--workspace_mib", 64)
    assert torch.cuda.max_memory_allocated(0) < 2**24


@pytest.mark.parametrize(
    ("where", "precision"), [("forward", "fp32"), ("backward", "bf16"), ("backward", "fp16"), ("shard", "fp16")]
)
def test_nan_in_one_place_skips_the_step_everywhere(flags, gpus, tmp_path, monkeypatch, precision, where):
    run, optimizer = tmp_path / "run", "adamw" if precision == "bf16" else "sgd"
    start_loss_scale_at(monkeypatch, 1.0)  # so that fp16 takes its first step
    run_train(*flags, "--precision", precision, "--optimizer", optimizer, "--max_steps", 1)
    before = saved(run)

    def spring(x, backward):
        is_in_the_step = backward or x.requires_grad  # and not in the check of the network, which may share that GPU
        return x * torch.nan if is_in_the_step and x.device == gpus[3] and backward == (where == "backward") else x

    def poisoned(branch, *arguments):
        return (yield from sweep(branch, *arguments)) * (torch.nan if branch.classes.start == 6 else 1)

    sweep = Branch.sweep
    monkeypatch.setattr(*((Branch, "sweep", poisoned) if where == "shard" else (Trap, "spring", spring)))
    run_train("--resume", run, "--max_steps", 2)
    after = saved(run)
    assert series(run, "train/skipped_steps") == [0, 1]
    assert after["training/loss_scale/module/scale"] == (0.5 if precision == "fp16" else 1)
    assert_identical(*({key: state[key] for key in after if "loss_scale" not in key} for state in (before, after)))


def test_missing_peers_and_a_broken_collective(four_gpus, gpus, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: (a.index, b.index) != (0, 3))
    monkeypatch.setattr(torch.cuda.nccl, "all_reduce", lambda tensors: None)
    utils.devices.check_links(gpus)
    output = capsys.readouterr().err
    assert "GPUs 0-3 are not peers" in output
    assert "summed by copies" in output
    assert not routes.nccl
    assert utils.devices._sum_arrives(gpus)


def test_a_check_that_hangs_ends_with_the_usual_causes(four_gpus, gpus, monkeypatch, capsys):
    ended, move = threading.Event(), utils.devices.move
    monkeypatch.setattr(utils.devices, "PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr(os, "_exit", lambda status: ended.set())
    monkeypatch.setattr(utils.devices, "move", lambda x, to: (to != gpus[1] or ended.wait(60)) and move(x, to))
    utils.devices.check_links(gpus)
    assert "GPU 0 to GPU 1 hangs. The usual causes are the IOMMU and PCIe ACS" in capsys.readouterr().err


def test_the_logged_peak_forgets_the_first_step_s_tuning(flags, gpus, tmp_path, monkeypatch):
    def tune(step, _):
        if step in (1, 5):
            torch.empty(2**29, dtype=torch.uint8, device=gpus[1])

    after_each_step(monkeypatch, tune)
    run_train(*flags, "--max_steps", 9, "--log_every", 3)
    assert [peak >= 0.5 for peak in series(tmp_path / "run", f"memory/cuda{gpus[1].index}")] == [False, True, False]


def test_the_logged_peak_counts_what_the_graphs_hold(flags, tmp_path, monkeypatch):
    def hungry(feature_dim, size):  # it keeps maps of 64 MiB for the backward pass
        layers = [nn.Conv2d(3, 256, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return Backbone(nn.Sequential(*layers, nn.Linear(256, feature_dim)))

    monkeypatch.setitem(BACKBONES, "hungry", hungry)
    flags += ["--backbone", "hungry", "--image_size", 64, "--gpus", 0, "--max_steps", 4]
    run_train(*flags, "--compile", "--no_compile_head")
    assert series(tmp_path / "run", "memory/cuda0")[-1] > 64 / 1024


def test_memory_stays_flat_over_300_steps(flags, gpus, faces, monkeypatch):
    usage = {}

    def observe(step, _):
        if step % 50 == 0:
            ctypes.CDLL(None).malloc_trim(0)  # the heap that earlier tests have freed is resident only now and then
            usage[step] = [torch.cuda.memory_allocated(gpu) for gpu in gpus], resident_bytes(), len(gc.get_objects())

    after_each_step(monkeypatch, observe)
    every = ["--log_every", 10, "--eval_every", 25, "--save_every", 25, "--gpus", f"0,{gpus[1].index}"]
    run_train(*flags, *every, "--loss", "am", "--num_epochs", 60, "--max_steps", 301, "--val_path", faces / "val")
    assert usage[300][0] == usage[100][0]
    assert usage[300][1] - usage[100][1] < 8 * 2**20
    assert usage[300][2] - usage[100][2] < 5000
