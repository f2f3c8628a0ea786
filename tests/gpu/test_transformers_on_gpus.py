"""Transformers with drop path, masking and checkpointing on the CUDA path."""

import pytest
import torch
from helpers import assert_same_change, call, run_train, saved, series, small_vit, start_loss_scale_at

import export
from benchmarks.measure import VIRTUAL
from embed import load_model

TUNING = ["--layer_decay", 0.7, "--no_decay_norm_bias", "--bias_lr_scale", 2, "--grad_checkpointing"]
TUNING += ["--mean", 0.4, 0.5, 0.6, "--std", 0.2, 0.3, 0.4, "--optimizer", "adamw", "--lr", 1e-3]
TUNING += ["--backbone_args", "drop_path_rate=0.5"]
TUNING += ["--sample_rate", 0.5, "--num_classes", 200]  # so that the head draws between the two passes
SWIN = ["--backbone", "timm:swin_tiny_patch4_window7_224", "--pretrained", "none", "--image_size", 32]
SWIN += ["--backbone_args", "embed_dim=8", "depths=2,1", "num_heads=1,2", "window_size=4"]


@pytest.mark.parametrize(
    "network",
    [
        [*small_vit(), "--backbone_args", "patch_stride=8", "--fp16"],
        ["--backbone", "face_vit_b", "--backbone_args", "width=16", "depth=2", "--image_size", 36],
    ],
    ids=["timm", "face"],
)
def test_all_the_flags_on_four_gpus_resume_and_export(network, flags, faces, tmp_path, monkeypatch):
    start_loss_scale_at(monkeypatch, 8.0)
    flags += [*network, *TUNING]
    for name, stop in [("start", 0), ("unbroken", 3), ("run", 2), ("run", 3)]:
        run_train(*flags, "--max_steps", stop, "--out_dir", tmp_path / name, "--resume", "auto")
    assert_same_change(*(saved(tmp_path / name) for name in ("run", "unbroken", "start")), 0 if VIRTUAL else 0.1)
    assert series(tmp_path / "run", "train/skipped_steps")[-1] == 0
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.onnx")
    images = sorted(faces.glob("val/*/0.png"))
    ours, onnx = (load_model(tmp_path / name, gpus="cpu").embed(images) for name in ("run", "model.onnx"))
    torch.testing.assert_close(onnx, ours, atol=1e-4, rtol=0)


def test_compiled_checkpointing_replays_graphs(compare):
    face_vit = ["--backbone", "face_vit_b", "--image_size", 36, "--grad_checkpointing", "--gpus", 0]
    # Real kernels draw other numbers than eager ones.
    random_parts = ["drop_path_rate=0.5"] if VIRTUAL else ["drop_path_rate=0", "mask_ratio=0"]
    assert compare(*face_vit, "--backbone_args", "width=16", "depth=2", *random_parts, stops=(3,))[-1] == 2


@pytest.mark.parametrize("network", [small_vit(), SWIN], ids=["vit", "swin"])
def test_checkpointing_inside_micro_batches_changes_no_result(network, flags, gpus, tmp_path):
    """Two replicas share a GPU and its generator, and each pass that is repeated must drop the same paths."""
    flags += [*network, *TUNING, "--gpus", f"{gpus[1].index},{gpus[1].index}", "--micro_batches", 2, "--max_steps", 2]
    run_train(*flags)
    run_train(*flags, "--no_grad_checkpointing", "--out_dir", tmp_path / "kept")
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "kept"), rel=1e-5 if VIRTUAL else 1e-2)
