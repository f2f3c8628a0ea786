"""The audit and load_model on the CUDA path."""

import csv

import numpy as np
import pytest
import torch
from helpers import call, run_train
from torch.nn.functional import normalize

import embed
from embed import load_model
from models import Backbone
from tools import audit, search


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
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 512)
    monkeypatch.setitem(search.TILE, "cuda", 512 * 512)
    draw = torch.Generator().manual_seed(0)
    centers, rows = (normalize(torch.randn(count, 16, generator=draw)) for count in (8000, 1000))
    own = (rows @ centers.T).argmax(1)
    for gpu in gpus:  # cuBLAS takes its workspace at the first product
        torch.ones(8, 8, device=gpu) @ torch.ones(8, 8, device=gpu)
        torch.cuda.reset_peak_memory_stats(gpu)
    before = [torch.cuda.memory_allocated(gpu) for gpu in gpus]
    cosines, classes = search.ClassSearch(centers, gpus).nearest_others(rows, own, k=1)

    expected = (rows @ centers.T).topk(2)
    torch.testing.assert_close(cosines, expected.values[:, 1:])
    assert torch.equal(classes, expected.indices[:, 1:])
    for gpu, start in zip(gpus, before, strict=True):
        assert 2**20 < torch.cuda.max_memory_allocated(gpu) - start < 2**21  # a tile is 1 MiB


def test_load_model_equals_embed_py_and_leaves_the_program_s_settings(flags, faces, gpus, tmp_path):
    run_train(*flags, "--gpus", "cpu", "--max_steps", 6)
    last, out = str(gpus[-1].index), tmp_path / "e.npz"
    call(embed, "--checkpoint", tmp_path / "run", "--data_path", faces / "val", "--out", out, "--gpus", last)
    torch.cuda.set_device(0)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False
    vectors = load_model(tmp_path / "run", gpus=last).embed(sorted((faces / "val").glob("*/*")))
    np.testing.assert_allclose(vectors, np.load(out)["embeddings"], atol=1e-5)
    assert torch.cuda.current_device() == 0
    assert not torch.backends.cudnn.benchmark
    assert not torch.backends.cuda.matmul.allow_tf32


def test_the_audit_and_keep_centers_halve_a_batch_that_does_not_fit(flags, faces, gpus, tmp_path):
    run_train(*flags, "--gpus", "cpu", "--max_steps", 2)
    sizes = []

    def hungry(layer, inputs):
        if isinstance(layer, Backbone):
            sizes.append(len(inputs[0]))
            if len(inputs[0]) > 3:
                torch.empty(2**42, device=inputs[0].device)

    source = ["--gpus", gpus[0].index, "--batch_size", 12, "--num_workers", 0]
    growing = ["--data_path", faces / "train", faces / "val", "--pretrained", tmp_path / "run", "--keep_centers"]
    with torch.nn.modules.module.register_module_forward_pre_hook(hungry):
        call(audit, "--checkpoint", tmp_path / "run", "--out", tmp_path / "out", *source)
        run_train(
            *flags, *source, *growing, "--shared_names", "apart", "--max_steps", 0, "--out_dir", tmp_path / "grown"
        )
    assert max(sizes) == 12
    assert len((tmp_path / "out/images.csv").read_text().splitlines()) == 1 + 96
