"""export.py: the file alone, with its metadata, must reproduce embed.py."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_identical, call, examples, jpeg, picture, refused, run_train, turned

import embed
import export
from embed import load_model
from models import BACKBONES, Backbone, build_backbone
from models.backbones.iresnet import iresnet


def assert_portable(path, opset, ir_version):
    import onnx

    content = path.read_bytes()
    onnx.checker.check_model(model := onnx.load_from_string(content), full_check=True)
    assert [entry.version for entry in model.opset_import] == [opset]
    assert model.ir_version == ir_version
    for trace in (str(ROOT), torch.__file__.removesuffix("__init__.py"), str(path.parent), '.py", line'):
        assert trace.encode() not in content
    return model


@pytest.mark.parametrize("backbone", ["tiny", "resnet14_bnneck", "iresnet12", "mobilefacenet"])
def test_onnx_runtime_matches_pytorch_from_the_metadata_alone(flags, faces, tmp_path, monkeypatch, backbone):
    pytest.importorskip("onnxruntime")
    monkeypatch.setitem(BACKBONES, "iresnet12", partial(iresnet, (2, 1, 1, 1)))  # it has both kinds of block
    flags += ["--backbone", backbone, "--pretrained", "none", "--image_size", "40x24", "--gpus", "cpu"]
    run_train(*flags, "--flip", 0.5 * (backbone == "tiny"), "--max_steps", 2, "--lr", 1e-4)
    run = ["--checkpoint", tmp_path / "run"]
    call(export, *run, "--out", tmp_path / "model.onnx")
    call(embed, *run, "--data_path", faces / "val", "--out", tmp_path / "e.npz", "--gpus", "cpu", "--num_workers", 0)
    assert_portable(tmp_path / "model.onnx", opset=18, ir_version=8)
    monkeypatch.chdir(tmp_path)
    exec(examples("export.md")[0], namespace := {})
    with np.load(tmp_path / "e.npz") as expected:
        for count in (1, 3, 14):
            features = namespace["embed"]([faces / "val" / path for path in expected["paths"][:count]])
            assert np.abs(features - expected["embeddings"][:count]).max() < 1e-4

    photos = [tmp_path / f"{orientation}.jpg" for orientation in range(1, 9)]  # large enough to be drafted
    for orientation, path in enumerate(photos, 1):
        path.write_bytes(jpeg(picture(301, 243), exif=turned(orientation)))
    expected = embed.load_model(tmp_path / "run", gpus="cpu", num_workers=0).embed(photos)
    assert np.abs(namespace["embed"](photos) - expected).max() < 1e-4


def test_a_state_dict_and_a_failed_check(flags, tmp_path, monkeypatch):
    run_train(*flags, "--max_steps", 1)
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.pt")
    weights = torch.load(tmp_path / "model.pt", weights_only=True)
    assert_identical(weights, torch.load(tmp_path / "run/checkpoints/step-000000001/backbone.pt"))
    build_backbone("tiny", 16, (16, 16)).load_state_dict(weights)

    monkeypatch.setattr(
        "tools.exporting.script.as_state_dict", lambda backbone, *_: (b"", lambda images, _: 1.001 * backbone(images))
    )
    with refused("was not written: it differs from PyTorch"):
        call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "wrong.pt")
    assert not (tmp_path / "wrong.pt").exists()


class Centred(torch.nn.Module):
    def forward(self, images):
        return (images - 0.25) * 3


def test_insightface_feeds_an_old_opset_rightly(flags, tmp_path, monkeypatch, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    mean, std = [0.6, 0.4, 0.3], [0.2, 0.3, 0.4]

    def own(*sizes):  # it starts with a Sub and a Mul, as the models do that the package feeds 0 to 255
        return Backbone(torch.nn.Sequential(Centred(), BACKBONES["tiny"](*sizes).body), mean=mean, std=std)

    monkeypatch.setitem(BACKBONES, "own", own)
    run, out = tmp_path / "run", tmp_path / "model.onnx"
    run_train(*flags, "--backbone", "own", "--image_size", 112, "--gpus", "cpu", "--max_steps", 1)
    call(export, "--checkpoint", run, "--out", out, "--for", "insightface", "--opset", 11)
    assert "the insightface package does not" in capsys.readouterr().err
    nodes = assert_portable(out, opset=11, ir_version=6).graph.node

    session = onnxruntime.InferenceSession(out)
    (images,), (_,) = session.get_inputs(), session.get_outputs()
    assert images.shape == ["batch", 3, 112, 112]
    found_sub = any(node.name.startswith(("Sub", "_minus")) for node in nodes[:8])
    found_mul = any(node.name.startswith(("Mul", "_mul")) for node in nodes[:8])
    assert {"Sub", "Mul"} <= {node.op_type for node in nodes[:8]}
    assert not found_sub
    assert not found_mul
    meta = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}

    def planes(values):
        return values.astype(np.float32).transpose(0, 3, 1, 2).copy()

    pixels = np.random.default_rng(0).integers(256, size=(3, 112, 112, 3))
    expected = (
        load_model(run, gpus="cpu").backbone()(torch.from_numpy(planes((pixels / 255 - mean) / std))).detach().numpy()
    )
    for fed in ((pixels - 127.5) / 127.5, (pixels / meta["divide_by"] - meta["mean"]) / meta["std"]):
        features = session.run(None, {images.name: planes(fed)})[0]
        assert np.linalg.norm(features - expected) < 1e-4 * np.linalg.norm(expected)

    # With this attribute ONNX Runtime 1.16 gives features that are 23% off, though the installed one is right.
    (pool,) = (node for node in nodes if node.op_type == "AveragePool")
    assert not any(attribute.i for attribute in pool.attribute if attribute.name == "count_include_pad")


class Attention(torch.nn.Module):
    def forward(self, features):
        return torch.nn.functional.scaled_dot_product_attention(*[features[:, None, None]] * 3).flatten(1)


def test_what_cannot_be_written_is_refused(flags, tmp_path, monkeypatch, capfd):
    pytest.importorskip("onnxruntime")
    monkeypatch.setitem(BACKBONES, "own", lambda *sizes: Backbone(BACKBONES["tiny"](*sizes).body, Attention()))
    run_train(*flags, "--backbone", "own", "--max_steps", 1)
    capfd.readouterr()
    for name, more, message in [
        ("model.onnx", ["--opset", 13], "--opset 13: .*scaled_dot_product_attention.*try --opset 18"),
        ("model.onnx", ["--opset", 21], "--opset 21: .*from 9 to 20"),
        ("model.onnx", ["--opset", 0], "--opset 0: .*from 9 to 20"),
        ("model.onnx", ["--for", "insightface"], "has 16x16: train with --image_size 112"),
        ("model.pt", ["--opset", 18], "--opset 18 is for ONNX files"),
        ("model.pt", ["--for", "insightface"], "--for insightface is for ONNX files"),
    ]:
        with refused(message):
            call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / name, *more)
        assert not (tmp_path / name).exists()
        assert re.fullmatch("(preprocessing: .*\n)?", "".join(capfd.readouterr()))
