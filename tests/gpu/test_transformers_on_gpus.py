"""Transformers with drop path, masking and checkpointing keep their CUDA graphs."""

import pytest
import torch
from gpu_helpers import ALL
from helpers import call, run_train, series, small_vit, start_loss_scale_at

import export
from embed import load_model

TUNING = ["--layer_decay", 0.7, "--no_decay_norm_bias", "--bias_lr_scale", 2, "--grad_checkpointing"]
TUNING += ["--mean", 0.4, 0.5, 0.6, "--std", 0.2, 0.3, 0.4, "--optimizer", "adamw", "--lr", 1e-3]
TUNING += ["--backbone_args", "drop_path_rate=0.5"]
TUNING += ["--sample_rate", 0.5, "--num_classes", 200]  # so that the head draws between the two passes


@pytest.mark.parametrize(
    "network",
    [
        [*small_vit(), "--backbone_args", "patch_stride=8", "--fp16"],
        ["--backbone", "face_vit_b", "--backbone_args", "width=16", "depth=2", "--image_size", 36],
    ],
    ids=["timm", "face"],
)
def test_all_the_flags_on_four_gpus_give_eager_code_s_losses_resume_and_export(
    network, compare, gpus, faces, tmp_path, monkeypatch
):
    start_loss_scale_at(monkeypatch, 8.0)
    four = ["--gpus", ",".join(str(gpu.index) for gpu in gpus)]
    assert compare(*network, *TUNING, *four, stops=(2, 3)) == ([2 * ALL] * 3, [])
    assert series(tmp_path / "run", "train/skipped_steps")[-1] == 0
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.onnx")
    images = sorted(faces.glob("val/*/0.png"))
    ours, onnx = (load_model(tmp_path / name, gpus="cpu").embed(images) for name in ("run", "model.onnx"))
    torch.testing.assert_close(onnx, ours, atol=1e-4, rtol=0)


def test_checkpointing_inside_micro_batches(compare):
    assert compare(*small_vit(), *TUNING, "--micro_batches", 2, stops=(2,)) == ([ALL] * 2, [])


def test_compiled_checkpointing_keeps_its_graphs(flags, gpus, capsys):
    face_vit = ["--backbone", "face_vit_t", "--backbone_args", "width=16", "depth=1", "--image_size", 18]
    run_train(*flags, *face_vit, "--grad_checkpointing", "--compile", "--gpus", gpus[0].index, "--max_steps", 1)
    assert "without CUDA graphs" not in capsys.readouterr().err


def test_swin(compare):
    swin = ["--backbone", "timm:swin_tiny_patch4_window7_224", "--pretrained", "none", "--image_size", 32]
    swin += ["--backbone_args", "embed_dim=8", "depths=2,1", "num_heads=1,2", "window_size=4"]
    assert compare(*swin, *TUNING, stops=(2,)) == ([ALL] * 2, [])
