"""PyTorch's real CUDA code, Triton's kernels and the real CUDA graphs, with every launch checked."""

import ctypes

import pytest
import torch
from helpers import after_each_step, run_train, speck
from vgpu_dry import counts

from models import BACKBONES


def test_a_compiled_backbone_and_head_on_two_gpus_make_no_illegal_call(flags, monkeypatch, capsys):
    seen = [counts()]
    after_each_step(monkeypatch, lambda *_: seen.append(counts()))
    monkeypatch.setitem(BACKBONES, "speck", speck)
    flags += ["--recipe", "face", "--backbone", "speck", "--image_size", 8, "--gpus", "0,1", "--log_every", 99]
    run_train(*flags, "--compile", "--max_steps", 4)
    last_step = seen[-1] - seen[-2]
    assert (last_step["replays"], last_step["waits"]) == (4, 0)
    assert counts()["illegal"] == seen[0]["illegal"]
    assert "compiled:   replica 2 of 2, on cuda:1" in capsys.readouterr().out


def test_the_dry_run_counts_and_finds_illegal_calls():
    values, before = torch.empty(4, device=1), counts()
    assert (values + 1).tolist() == [0] * 4
    assert counts() - before == {"launches": 2, "waits": 1}
    with torch.cuda.device(1), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(1)):
        values + 1
        with pytest.raises(RuntimeError, match="illegal call"):
            torch.cuda.synchronize()
    runtime, of_gpu_1 = ctypes.CDLL(None), ctypes.c_void_p(2)
    assert runtime.cuLaunchKernel(of_gpu_1, 1, 1, 1, 32, 1, 1, 0, None) != 0
    assert (counts() - before)["illegal"] == 2
