"""evaluate.py and embed.py on models that are not runs."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import call, refused, run_train
from PIL import Image

import embed
import evaluate
import export
from tools.loading.onnx_model import OnnxModel

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]


def embedded(faces, tmp_path, *flags):
    call(embed, *flags, "--data_path", faces / "val", "--out", tmp_path / "e.npz", "--num_workers", 0)
    with np.load(tmp_path / "e.npz") as archive:
        return torch.from_numpy(archive["embeddings"])


def inputs(faces, size, mean=MEAN, std=STD):
    images = [Image.open(path).resize(size[::-1], Image.BICUBIC) for path in sorted((faces / "val").glob("*/*"))]
    return torchvision.transforms.Normalize(mean, std)(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255)


def test_a_run_and_its_exports_get_the_same_scores(flags, smooth, faces, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    run_train(*flags, *smooth, "--image_size", "24x16", "--num_epochs", 4, "--log_every", 99)
    scores = []
    for name in ("run", "model.onnx", "model.pt"):
        if name != "run":
            call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / name)
        outputs = ["--json", tmp_path / "scores.json", "--plot", tmp_path / "curves.png"]
        call(
            evaluate,
            "--checkpoint",
            tmp_path / name,
            "--val_path",
            faces / "val",
            "--num_workers",
            0,
            "--rerank",
            *outputs,
        )
        scores.append(json.loads((tmp_path / "scores.json").read_text()))
        assert "24x16 (bicubic), RGB, mean 0.5 0.5 0.5, std 0.5 0.5 0.5, with mirror" in capsys.readouterr().out
    assert scores[0] == pytest.approx(scores[1], abs=1e-4) == scores[2]
    assert "re-ranked" in scores[0]["protocol"]
    assert Image.open(tmp_path / "curves.png").size == (1000, 380)


@pytest.mark.parametrize(("batch", "channels_last"), [("batch", False), (1, False), (7, True)])
def test_an_onnx_file_from_elsewhere(faces, tmp_path, capsys, batch, channels_last):
    onnx = pytest.importorskip("onnx")
    weights, make = torch.randn(3 * 12 * 8, 5, generator=torch.Generator().manual_seed(0)), onnx.helper
    nodes = [make.make_node("Flatten", ["x"], ["flat"]), make.make_node("MatMul", ["flat", "w"], ["y"])]
    shapes = {"x": [batch, 12, 8, 3] if channels_last else [batch, 3, 12, 8], "y": [batch, 5]}
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items())
    graph = make.make_graph(nodes, "theirs", [x], [y], [onnx.numpy_helper.from_array(weights.numpy(), "w")])
    onnx.save(
        make.make_model(graph, ir_version=7, opset_imports=[make.make_opsetid("", 11)]), path := tmp_path / "m.onnx"
    )

    def theirs(images):
        return (images.permute(0, 2, 3, 1) if channels_last else images).flatten(1) @ weights

    bgr = inputs(faces, (12, 8)).flip(1)
    ours = embedded(faces, tmp_path, "--checkpoint", path, "--mean", *MEAN, "--std", *STD, "--bgr", "--mirror")
    torch.testing.assert_close(ours, F.normalize(theirs(bgr) + theirs(bgr.flip(3))), atol=1e-5, rtol=0)
    assert "warning" not in capsys.readouterr().err
    for more in ([], ["--mean", *MEAN]):
        with refused("does not say how its pixels are scaled: pass --raw_pixels .* or else both --mean .* and --std"):
            embedded(faces, tmp_path, "--checkpoint", path, *more)


def test_an_onnx_file_that_scales_its_own_pixels(faces, tmp_path, capsys):
    onnx = pytest.importorskip("onnx")
    make, path = onnx.helper, tmp_path / "m.onnx"
    constants = {"mean": 255 * np.float32(MEAN), "std": 255 * np.float32(STD)}
    tensors = [onnx.numpy_helper.from_array(value.reshape(1, 3, 1, 1), name) for name, value in constants.items()]
    steps = [("Sub", ["x", "mean"], ["a"]), ("Div", ["a", "std"], ["b"]), ("Flatten", ["b"], ["y"])]
    shapes = {"x": ["batch", 3, 12, 8], "y": ["batch", 288]}
    x, y = (make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items())
    graph = make.make_graph([make.make_node(*step) for step in steps], "theirs", [x], [y], tensors)
    onnx.save(make.make_model(graph, ir_version=7, opset_imports=[make.make_opsetid("", 11)]), path)

    embedded(faces, tmp_path, "--checkpoint", path, "--mean", *MEAN, "--std", *STD)
    assert "if it scales its own pixels, pass --raw_pixels" in capsys.readouterr().err
    ours = embedded(faces, tmp_path, "--checkpoint", path, "--raw_pixels")
    torch.testing.assert_close(ours, F.normalize(inputs(faces, (12, 8)).flatten(1)), atol=1e-5, rtol=0)
    assert "pixels from 0 to 255" in capsys.readouterr().out
    with refused("drop it, or drop --mean and --std"):
        embedded(faces, tmp_path, "--checkpoint", path, "--raw_pixels", "--mean", *MEAN)


@torch.no_grad()
def test_a_file_of_weights_from_elsewhere(faces, tmp_path):
    theirs, path = torchvision.models.resnet18(num_classes=7).eval(), tmp_path / "model.pth.tar"
    torch.save({"state_dict": {f"module.{key}": value for key, value in theirs.state_dict().items()}}, path)
    theirs.fc = torch.nn.Identity()
    flags = ["--checkpoint", path, "--backbone", "resnet18", "--image_size", "32x16", "--mean", *MEAN, "--std", *STD]
    torch.testing.assert_close(
        embedded(faces, tmp_path, *flags), F.normalize(theirs(inputs(faces, (32, 16)))), atol=1e-5, rtol=0
    )
    for more, message in [
        (flags[:2], "name their network with --backbone"),
        (flags[:4], "give --image_size"),
        ([*flags, "--backbone", "resnet34", "--feature_dim", 512], "it lacks body.trunk.layer1.2.*check --backbone"),
        ([*flags, "--mean", 124, 116, 104], "divide both by 255"),
    ]:
        with refused(message):
            embedded(faces, tmp_path, *more)


def test_onnx_runtime_s_silent_fall_to_the_cpu_is_named(flags, tmp_path, monkeypatch, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_train(*flags, "--max_steps", 0)
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.onnx", "--opset", 17)
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda path, settings, _: session(path, settings))
    OnnxModel(str(tmp_path / "model.onnx"), [torch.device("cpu")])
    assert "CUDA provider" not in capsys.readouterr().err
    OnnxModel(str(tmp_path / "model.onnx"), [torch.device("cuda", 0)])
    assert "runs on the CPU, because ONNX Runtime can't load its CUDA provider" in capsys.readouterr().err
