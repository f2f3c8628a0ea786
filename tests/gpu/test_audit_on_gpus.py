"""The audit on the CUDA path."""

import csv

import pytest
import torch
from helpers import call, run_train
from torch.nn.functional import normalize

from tools import audit
from tools.auditing import scores


def test_gpus_give_the_cpu_s_result(flags, gpus, tmp_path):
    run_train(*flags, "--gpus", "cpu", "--sub_centers", 2, "--max_steps", 6)
    results = []
    for devices in ("cpu", ",".join(str(gpu.index) for gpu in gpus[:0:-1])):
        call(audit, "--checkpoint", tmp_path / "run", "--out", tmp_path / "out", "--gpus", devices, "--num_workers", 0)
        with open(tmp_path / "out/images.csv") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: row["path"])
        results.append([float(row[column]) for row in rows for column in ("cosine", "nearest_cosine")])
    assert results[1] == pytest.approx(results[0], abs=5e-3)  # for TF32


def test_each_gpu_holds_its_share_of_the_classes_and_one_tile(gpus, four_gpus, monkeypatch):
    monkeypatch.setattr(scores, "TILE_ROWS", 512)
    monkeypatch.setattr(scores, "TILE_CLASSES", 512)
    draw = torch.Generator().manual_seed(0)
    centers, rows = (normalize(torch.randn(count, 16, generator=draw)) for count in (8000, 1000))
    own = (rows @ centers.T).argmax(1)
    for gpu in gpus:  # cuBLAS takes its workspace at the first product
        torch.ones(8, 8, device=gpu) @ torch.ones(8, 8, device=gpu)
        torch.cuda.reset_peak_memory_stats(gpu)
    before = [torch.cuda.memory_allocated(gpu) for gpu in gpus]
    cosines, classes = scores.ClassSearch(centers, gpus).nearest_others(rows, own, k=1)

    expected = (rows @ centers.T).topk(2)
    torch.testing.assert_close(cosines, expected.values[:, 1:])
    assert torch.equal(classes, expected.indices[:, 1:])
    for gpu, start in zip(gpus, before, strict=True):
        assert 2**20 < torch.cuda.max_memory_allocated(gpu) - start < 2**21  # a tile is 1 MiB
