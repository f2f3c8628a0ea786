"""What PyTorch's real CUDA operators allocate, on GPUs of 40 GB."""

import ctypes

import pytest
import torch
from helpers import run_train, speck
from vgpu_dry import counts

import heads.tiled.gradients
import heads.tiled.sweep
from heads import HeadSGD, ShardedHead
from models import BACKBONES
from train import Trainer
from utils.devices import prepare_devices

MIB = 2**20


@pytest.fixture
def flags(flags, monkeypatch):
    monkeypatch.setitem(BACKBONES, "speck", speck)
    return [*flags, "--backbone", "speck", "--image_size", 8, "--gpus", "0,1", "--max_steps", 2]


class Unsaved(Trainer):
    def save(self, at_the_end=False):
        pass


@pytest.mark.parametrize(
    ("options", "compiled"),
    [
        *((options, False) for options in ({}, {"label_smoothing": 0.1}, {"sub_centers": 2})),
        ({"loss": "circle", "label_smoothing": 0.1}, False),
        ({"loss": "sphereface2"}, False),
        ({"loss": "uniface"}, False),
        ({"loss": "uniface"}, True),
    ],
    ids=str,
)
def test_the_head_stays_within_its_workspace(options, compiled):
    def step():
        with torch.autocast("cuda", torch.float16):
            head(features, labels).loss.backward()
        optimizer.step()

    features, labels = torch.empty(512, 512, device=1, requires_grad=True), torch.empty(512, device=1).long()
    head = ShardedHead(512, 100_001, ["cuda:1"], **options)
    if compiled:
        head.compile()
    optimizer = HeadSGD(head, 0.1, 0.9)
    torch.mm(features, features).sum().backward()  # cuBLAS takes its workspaces
    resting = torch.cuda.memory_allocated(1)
    torch.cuda.reset_peak_memory_stats(1)
    step()
    assert torch.cuda.max_memory_allocated(1) - resting < (512 + 16) * MIB
    between_steps = torch.cuda.memory_allocated(1)
    torch.cuda.reset_peak_memory_stats(1)
    step()
    temporary = head.am_branches[0].engine.workspace.temporary_bytes  # which a step makes sure of before it updates
    assert torch.cuda.max_memory_allocated(1) - between_steps < temporary + 12 * features.nbytes * head.sub_centers


def test_a_shard_of_two_million_classes_on_eight_gpus_takes_three_products(flags, monkeypatch):
    def product(left, right, out, product=heads.tiled.sweep.product):
        operations.append(left.numel() * right.shape[1])
        return product(left, right, out)

    operations = []
    for module in (heads.tiled.sweep, heads.tiled.gradients):
        monkeypatch.setattr(module, "product", product)
    flags += ["--data_path", "", "--gpus", 0, "--num_classes", 250_000, "--feature_dim", 512, "--batch_size", 1024]
    run_train(*flags, "--max_steps", 1, trainer=Unsaved)
    assert sum(operations) == 3 * 250_000 * 512 * 1024


def test_a_head_that_nearly_fills_its_gpu_still_fits(flags, capsys):
    """Its centres, their momentum and its workspace take 1,293 of the 1,450 MiB."""
    torch.cuda.set_per_process_memory_fraction(1450 * MIB / torch.cuda.mem_get_info(0)[1], 0)
    flags += ["--data_path", "", "--gpus", 0, "--num_classes", 200_000, "--feature_dim", 512, "--batch_size", 512]
    run_train(*flags, "--optimizer", "sgd", trainer=Unsaved)
    assert "out of memory" not in capsys.readouterr().err


def queue_work_on_freed_memory():
    torch.ones(64 * MIB, device=1)


def test_the_dry_run_finds_memory_that_is_unmapped_too_early():
    queue_work_on_freed_memory()
    runtime, address = ctypes.CDLL(None), torch.empty(1, device=1).data_ptr()
    assert runtime.cuMemUnmap(ctypes.c_void_p(address)) != 0
    torch.cuda.synchronize(1)
    assert runtime.cuMemUnmap(ctypes.c_void_p(address)) == 0


def test_a_start_unmaps_no_memory_that_another_gpu_still_uses():
    before = counts()["illegal"]
    queue_work_on_freed_memory()
    prepare_devices([torch.device("cuda", 0)], "fp32")
    assert counts()["illegal"] == before
    assert torch.cuda.memory_reserved(1) < 256 * MIB


def test_nor_does_running_out_of_memory(flags, capsys):
    class Hungry(Unsaved):
        def compute_loss(self, features, batch):
            if self.replicas.micro_batches == 1:
                queue_work_on_freed_memory()
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().compute_loss(features, batch)

    before = counts()["illegal"]
    run_train(*flags, trainer=Hungry)
    assert counts()["illegal"] == before
    assert "going on with --micro_batches 2" in capsys.readouterr().err
