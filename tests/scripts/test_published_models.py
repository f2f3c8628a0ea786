"""timm:NAME with no run, and other people's models as they come."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from gallery_helpers import table
from helpers import call, refused, run_train, scores_of
from photo_helpers import HALVES, write_model, write_onnx
from PIL import Image

import embed
import export
import identify
from embed import load_model
from tools import audit

timm = pytest.importorskip("timm")
pytest.importorskip("onnxruntime")
IMAGES = [Image.fromarray(each) for each in np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@torch.no_grad()
def assert_embeds_as(model, network, size=32, mean=0.5, std=0.5, bgr=False):
    pixels = torch.from_numpy(np.stack([image.resize((size, size)) for image in IMAGES]))
    inputs = ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    expected = F.normalize(network.eval()(inputs.flip(1) if bgr else inputs))
    np.testing.assert_allclose(model.embed(IMAGES), expected, atol=1e-5)


def published(folder, num_classes):
    """As timm's own function writes it for the hub, with settings that the architecture's name does not give."""
    network = timm.create_model("test_vit", depth=2, img_size=32, num_classes=num_classes)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0.2, 0.3, 0.4), "std": (0.5, 0.5, 0.5)}
    timm.models._hub.save_for_hf(network, folder, model_args={"depth": 2}, safe_serialization=True)
    return network


def test_a_model_by_its_name_in_every_script(faces, monkeypatch):
    network = timm.create_model("test_vit")
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: network.state_dict())
    name = "timm:test_vit.r160_in1k"

    def trunk(images):
        return network.forward_head(network.forward_features(images), pre_logits=True)

    trunk.eval = lambda: trunk
    assert_embeds_as(load_model(name, gpus="cpu"), trunk, 160)
    flags = ["--checkpoint", name, "--image_size", 32]
    scores = scores_of(*flags[1:], "--val_path", faces / "val")
    for out in ("model.onnx", "model.pt"):
        call(export, *flags, "--out", out)
        assert scores_of(out, "--val_path", faces / "val") == pytest.approx(scores, abs=1e-4)
    flags += ["--num_workers", 0]
    call(embed, *flags, "--data_path", faces / "val", "--out", "e.npz")
    assert np.load("e.npz")["embeddings"].shape == (20, 64)
    call(identify, *flags, "--gallery", faces / "val", "--fpir", 0.2, "--unseen", "--save", "g.npz")
    call(identify, *flags, "--gallery", "g.npz", "--query", faces / "val", "--out", "out")
    assert all(Path(row["path"]).parent.name == row["name"] for row in table("out/matches.csv"))
    for more, words in [
        ({"feature_dim": 32}, "gives 64 features"),
        ({"backbone": "resnet18"}, "--backbone is for a file of weights"),
        ({"image_size": 40}, "use 32x32 or 48x48"),
    ]:
        with refused(words):
            load_model(name, **more)
    with refused("has no centres"):
        call(audit, "--checkpoint", name, "--out", "audit")
    with refused("is ONNX already"):
        call(export, "--checkpoint", "model.onnx", "--out", "again.pt")
    with refused("can't become a PyTorch network"):
        load_model("model.onnx", gpus="cpu").backbone()
    with refused("timm:nope: .*list_models"):
        load_model("timm:nope")
    published("hub", 0)
    Path("hub/model.safetensors").unlink()
    with refused("its weights can't be fetched"):
        load_model("timm:local-dir:hub")


@pytest.mark.parametrize("kind", ["file", "name"])
def test_a_classifier_that_may_be_the_embedding_is_kept_or_dropped_only_as_told(kind, capsys):
    network, mean = published("hub", 24), [0.2, 0.3, 0.4]
    torch.save(network.state_dict(prefix="model."), "edge.pt")
    source, keywords = "timm:local-dir:hub", {"gpus": "cpu"}
    if kind == "file":
        source, keywords = "edge.pt", keywords | {"backbone": source, "image_size": 32}
    with refused("ends in a layer from 64 features to 24: pass --backbone_args num_classes=24 .* or num_classes=0"):
        load_model(source, **keywords)
    with refused("ends in a layer"):
        load_model(source, **keywords, feature_dim=16)
    for more in ({"feature_dim": 24}, {"backbone_args": "num_classes=24"}):
        assert_embeds_as(load_model(source, **keywords, **more), network, mean=mean)
        assert "trunk" not in "".join(capsys.readouterr())
    network.reset_classifier(0)
    for more in ({"feature_dim": 64}, {"backbone_args": "num_classes=0"}):
        assert_embeds_as(load_model(source, **keywords, **more), network, mean=mean)


def test_a_run_keeps_a_classifier_that_is_the_embedding(flags):
    network = published("hub", 16)
    more = ["--backbone", "timm:local-dir:hub", "--backbone_args", "num_classes=16", "--image_size", 32]
    run_train(*flags, *more, "--max_steps", 0)
    assert_embeds_as(load_model("run", gpus="cpu", mirror=False), network, mean=[0.2, 0.3, 0.4])


@pytest.mark.parametrize("name", ["local-dir:hub", "hf-hub:someone/model"])
def test_a_run_needs_no_hub_or_folder_later(name, flags, faces, monkeypatch):
    published("hub", 0)
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda *args, **more: f"hub/{more.get('filename') or args[1]}"
    )
    flags += ["--backbone", f"timm:{name}", "--image_size", 32]
    run_train(*flags, "--max_steps", 1)
    before = scores_of("run", "--val_path", faces / "val")
    shutil.rmtree("hub")
    assert scores_of("run", "--val_path", faces / "val") == before
    call(export, "--checkpoint", "run", "--out", "model.pt")
    assert scores_of("model.pt", "--val_path", faces / "val") == before
    run_train(*flags, "--max_steps", 2, "--resume", "auto")
    run_train(*flags, "--max_steps", 1, "--pretrained", "run", "--out_dir", "next")
    assert json.loads(Path("next/run.json").read_text())["backbone"] == f"timm:{name}"


def test_weights_from_elsewhere_are_exported_with_their_colours():
    network = torchvision.models.resnet18(num_classes=24)
    torch.save(network.state_dict(), "theirs.pth")
    network.fc, mean = torch.nn.Identity(), [0.2, 0.3, 0.4]
    flags = ["--checkpoint", "theirs.pth", "--backbone", "resnet18", "--image_size", 32, *HALVES, "--mean", *mean]
    call(export, *flags, "--bgr", "--out", "model.onnx", "--opset", 17)
    assert_embeds_as(load_model("model.onnx", gpus="cpu"), network, mean=mean, bgr=True)
    with refused("--bgr: model.onnx is from export.py, and takes red first"):
        load_model("model.onnx", bgr=True)
    for more, words in [
        (["--bgr"], "can't hold --bgr"),
        ([], "can't hold a resnet18 without its embedding layer"),
        (["--feature_dim", 24], "--feature_dim 24: theirs.pth has no such layer .* its trunk gives 512"),
        (["--out", "theirs.pth"], "is also an input"),
    ]:
        with refused(words):
            call(export, *flags, "--out", "model.pt", *more)


class Outputs(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, images):
        blocks = F.avg_pool2d(images, 8)
        outputs = {"tokens": blocks.flatten(2), "pooled": blocks.flatten(1), "logits": blocks.sum(1).flatten(1)}
        outputs["norm"] = outputs["pooled"].norm(dim=1, keepdim=True)
        return tuple(outputs[name] for name in self.names)


def test_an_onnx_file_s_embedding_is_its_only_vector_or_the_one_that_is_named():
    def loaded(*names, **more):
        write_onnx(Outputs(names), "model.onnx", (32, 32), {0: "batch"}, list(names))
        return load_model("model.onnx", gpus="cpu", mean=[0.5] * 3, std=[0.5] * 3, **more)

    pooled = torch.nn.Sequential(torch.nn.AvgPool2d(8), torch.nn.Flatten())
    assert_embeds_as(loaded("tokens", "norm", "pooled"), pooled)
    assert_embeds_as(loaded("logits", "pooled", onnx_output="pooled"), pooled)
    with refused(r"gives logits \[4, 16\] and pooled \[4, 48\]: name the embedding with --onnx_output"):
        loaded("logits", "tokens", "pooled")
    with refused("export it with one vector for each image"):
        loaded("tokens")
    with refused("has no such output; name one of logits, pooled"):
        loaded("logits", "pooled", onnx_output="pool")


def test_a_refusal_says_what_the_file_is(flags):
    keys = "embeddings.cls_token", "embeddings.patch_embeddings.projection.weight", "encoder.layer.0.norm1.weight"
    torch.save({key: torch.zeros(64) for key in keys}, "pytorch_model.bin")
    for more in ({}, {"backbone": "timm:test_vit", "image_size": 32}):
        with refused("in the format of the library transformers; use timm's copy of the model"):
            load_model("pytorch_model.bin", **more)
    with refused("model.onnx is an ONNX file, which can be scored but not trained on"):
        run_train(*flags, "--pretrained", write_model("model.onnx"))
