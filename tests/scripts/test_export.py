"""export.py: the file alone, with its metadata, must reproduce embed.py."""

import numpy as np
import pytest
import torch
from helpers import assert_identical, call, examples, refused, run_train

import embed
import export
from models import build_backbone


@pytest.mark.parametrize("backbone", ["tiny", "resnet18", "iresnet18", "mobilefacenet"])
def test_onnx_runtime_matches_pytorch_from_the_metadata_alone(flags, faces, tmp_path, monkeypatch, backbone):
    pytest.importorskip("onnxruntime")
    model = [
        "--backbone",
        backbone,
        "--pretrained",
        "none",
        "--image_size",
        "40x24",
        "--flip",
        0.5 * (backbone == "tiny"),
    ]
    run_train(*flags, *model, "--gpus", "cpu", "--max_steps", 2, "--lr", 1e-4)
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.onnx")
    call(
        embed,
        "--checkpoint",
        tmp_path / "run",
        "--data_path",
        faces / "val",
        "--out",
        tmp_path / "e.npz",
        "--gpus",
        "cpu",
    )
    monkeypatch.chdir(tmp_path)
    exec(examples("export.md")[0], namespace := {})
    with np.load(tmp_path / "e.npz") as expected:
        for count in (1, 3, 14):
            features = namespace["embed"]([faces / "val" / path for path in expected["paths"][:count]])
            assert np.abs(features - expected["embeddings"][:count]).max() < 1e-4


def test_a_state_dict_and_a_failed_check(flags, tmp_path, monkeypatch):
    run_train(*flags, "--max_steps", 1)
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.pt")
    weights = torch.load(tmp_path / "model.pt", weights_only=True)
    assert_identical(weights, torch.load(tmp_path / "run/checkpoints/step-000000001/backbone.pt"))
    build_backbone("tiny", 16, (16, 16)).load_state_dict(weights)

    monkeypatch.setattr(export, "as_state_dict", lambda backbone, _: (b"", lambda images: 1.001 * backbone(images)))
    with refused("was not written: it differs from PyTorch"):
        call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "wrong.pt")
    assert not (tmp_path / "wrong.pt").exists()
