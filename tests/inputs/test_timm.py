"""timm's models: their settings, the sizes that they cover, and weights for another size."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, call, part, python, refused, run_train, saved, small_vit
from PIL import Image

import export
from embed import load_model
from models import build_backbone

timm = pytest.importorskip("timm")
DINO = "vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize("name", ["resnet10t", "vit_tiny_patch16_224", "mobilenetv3_small_050"])
def test_any_model_gives_the_features_that_are_asked_for(name):
    assert build_backbone(f"timm:{name}", 24, (64, 32))(torch.zeros(2, 3, 64, 32)).shape == (2, 24)


def test_what_cannot_be_built_ends_in_one_line(flags, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "dinov2"}')  # as facebook/dinov2-small has it
    for more, words in [
        (["--backbone", "timm:nope"], "timm:nope: .*list_models"),
        (["--backbone", f"timm:local-dir:{tmp_path}"], "KeyError: 'architecture'.*in timm's format"),
        ([*small_vit(), "--backbone_args", "drop_pth=0.1"], "drop_pth.*check --backbone_args"),
        ([*small_vit(), "--backbone_args", "img_size=64"], "built for --image_size"),
        ([*small_vit(), "--backbone_args", "patch_stride=17"], "from 1 to 16"),
        ([*small_vit(), "--backbone_args", "global_pool="], "timm:test_vit fails on images of 32.*--backbone_args"),
        (["--backbone", "timm:inception_v3", "--pretrained", "none"], "inception_v3 fails on images of 16"),
        (["--backbone_args", "depth=3"], "depth=3: tiny can't be built so.*NAME=none"),
        (["--backbone", "face_vit_t", "--backbone_args", "heads=7"], "heads must divide"),
        ([*small_vit(), "--backbone_args", "embed_before_neck=flase"], "must be true or false"),
        ([*small_vit(), "--backbone_args", "drop_path_rate=10"], "drop_path_rate must be a number"),
        ([*small_vit(), "--backbone_args", "drop_path=none"], "drop_path=none drops nothing"),
        (["--backbone", "timm:test_resnet", "--backbone_args", "features_only=true"], "check --backbone_args"),
        (["--backbone", "timm:test_resnet", "--backbone_args", "patch_stride=4"], "is for timm's plain ViTs"),
        (["--backbone_args", "depth"], "name=value"),
    ]:
        with refused(words):
            run_train(*flags, *more)


@pytest.mark.parametrize(
    ("name", "size", "args", "nearest"),
    [
        (DINO, "64", ["depth=1"], "56x56 or 70x70"),
        ("test_vit", "64x40", [], "64x32 or 64x48"),
        ("test_vit", "256x128", ["patch_stride=12"], "256x124 or 256x136"),
        ("test_convnext", "66x64", [], "64x64 or 68x64"),
    ],
)
def test_a_size_that_leaves_pixels_out_is_refused(name, size, args, nearest, flags):
    flags += ["--backbone", f"timm:{name}", "--pretrained", "none", "--max_steps", 0]
    flags += ["--backbone_args", *args] if args else []
    with refused(f"pixels would be left out; use {nearest}$"):
        run_train(*flags, "--image_size", size)
    run_train(*flags, "--image_size", nearest.split()[0])


def test_a_stored_run_that_leaves_pixels_out_still_opens_and_resumes(flags, tmp_path, monkeypatch):
    flags += [*small_vit(), "--backbone_args", "dynamic_img_size=false", "--image_size", 40]
    with monkeypatch.context() as release:
        release.setattr("utils.training.network.require_whole_patches", lambda *_: None)
        run_train(*flags, "--max_steps", 1)
    run_train(*flags, "--max_steps", 2, "--resume", "auto")
    assert load_model(tmp_path / "run", gpus="cpu").size == (40, 40)
    with refused("use 48x48 or 64x64"):
        load_model(tmp_path / "run", gpus="cpu", image_size=50)


@pytest.mark.parametrize(
    ("name", "size", "settings"),
    [
        (DINO, (56, 84), {"depth": 2}),
        ("vit_small_patch14_reg4_dinov2", (70, 70), {"depth": 1}),
        ("vit_tiny_patch16_224", (448, 112), {"depth": 1}),  # as many patches as at 224x224
        ("deit_tiny_distilled_patch16_224", (64, 32), {"depth": 1}),
        ("swin_tiny_patch4_window7_224", (64, 64), {"depths": (1, 1, 1, 1)}),
        ("beit_base_patch16_224", (64, 64), {"depth": 1}),
    ],
)
def test_a_file_for_another_size_gives_the_features_of_timm_s_own_loading(name, size, settings, tmp_path, capsys):
    torch.manual_seed(0)
    weights = timm.create_model(name, **settings).state_dict()
    if name == DINO:
        weights["mask_token"] = torch.zeros(1, 384)  # as in Meta's own file
    torch.save({key: value + 0.1 * torch.randn_like(value) for key, value in weights.items()}, tmp_path / "timm.pth")
    overlay = {"file": str(tmp_path / "timm.pth"), "custom_load": False}
    own = timm.create_model(name, True, num_classes=0, img_size=size, pretrained_cfg_overlay=overlay, **settings).eval()
    args = [f"{key}={value}" for key, value in settings.items()] + ["trained_size=224"] * (size == (448, 112))
    model = load_model(tmp_path / "timm.pth", backbone=f"timm:{name}", backbone_args=args, image_size=size, gpus="cpu")
    assert "is for another size of image, so its positions were resized" in capsys.readouterr().out
    pixels = torch.randint(256, (2, *size, 3), dtype=torch.uint8)
    images = (pixels / 255 - torch.tensor(own.pretrained_cfg["mean"])) / torch.tensor(own.pretrained_cfg["std"])
    found = model.embed([Image.fromarray(each.numpy()) for each in pixels])
    torch.testing.assert_close(torch.from_numpy(found), F.normalize(own(images.permute(0, 3, 1, 2))).detach())
    assert_identical(dict(model.backbone().body.trunk.state_dict()), dict(own.state_dict()))


@pytest.mark.parametrize(
    ("trained", "size", "grid"),
    [
        ("64x32", "64", (4, 4)),
        ("128x32", "48", (3, 3)),  # sixteen patches, which could also be a square
        ("400x64", "400x64", (25, 4)),  # as many as at the model's usual 160x160
    ],
)
def test_a_file_whose_grid_is_in_doubt_needs_its_size(trained, size, grid, flags, tmp_path):
    height, width = map(int, trained.split("x"))
    weights = timm.create_model("test_vit", img_size=(height, width), depth=2).state_dict()
    torch.save(weights, tmp_path / "reid.pth")
    flags += [*small_vit(), "--pretrained", tmp_path / "reid.pth", "--max_steps", 0, "--image_size", size]
    with refused("don't show their rows and columns: .*--backbone_args trained_size=256x128"):
        run_train(*flags)
    with refused("which don't fit images of 48x16"):
        run_train(*flags, "--backbone_args", "trained_size=48x16")
    run_train(*flags, "--backbone_args", f"trained_size={trained}")
    theirs = weights["pos_embed"][:, 1:].mT.view(1, 64, height // 16, width // 16)
    expected = F.interpolate(theirs, grid, mode="bicubic", antialias=True).flatten(2).mT
    torch.testing.assert_close(saved(tmp_path / "run")["backbone/body.trunk.pos_embed"][:, 1:], expected)


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-000000001/backbone.pt", "model.pt"])
def test_our_own_weights_are_resized_from_the_grid_that_they_had(source, flags, tmp_path, capsys):
    flags += [*small_vit(), "--image_size", "128x32"]  # sixteen patches, which could also be a square
    run_train(*flags, "--max_steps", 1)
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.pt")
    before = part(saved(tmp_path / "run"), "backbone/")
    first, patches = before["body.trunk.pos_embed"].split([1, 16], 1)
    cases = [("128x32", [], (8, 2)), ("64", [], (4, 4))]
    if source == "run":  # the sources differ only in where they store the size
        cases += [("48", [], (3, 3)), ("32", [8], (3, 3))]
    for size, args, grid in cases:
        resized = F.interpolate(patches.mT.view(1, 64, 8, 2), grid, mode="bicubic", antialias=True)
        expected = before | {"body.trunk.pos_embed": torch.cat([first, resized.flatten(2).mT], 1)}
        more = ["--backbone_args", "patch_stride=8"] if args else []
        new = tmp_path / f"new {size}"
        run_train(
            *flags, *more, "--image_size", size, "--pretrained", tmp_path / source, "--max_steps", 0, "--out_dir", new
        )
        torch.testing.assert_close(part(saved(new), "backbone/"), expected)
        assert ("positions were resized" in capsys.readouterr().out) == (grid != (8, 2))
        if not args:
            model = load_model(tmp_path / source, image_size=size, gpus="cpu")
            torch.testing.assert_close(dict(model.backbone().state_dict()), expected)
            assert ("positions were resized" in "".join(capsys.readouterr())) == (grid != (8, 2))


def test_the_file_of_transreid_s_baseline_gives_the_trunk_and_the_neck(flags, tmp_path):
    vit, neck = timm.create_model("test_vit", img_size=(64, 32), depth=2, num_classes=0), torch.nn.BatchNorm1d(64)
    neck.running_var.uniform_(1, 2)
    weights = vit.state_dict(prefix="base.") | neck.state_dict(prefix="bottleneck.")
    weights |= {"base.fc.weight": torch.zeros(1000, 64), "classifier.weight": torch.zeros(751, 64)}
    torch.save(weights, tmp_path / "reid.pth")
    flags += [*small_vit(), "--pretrained", tmp_path / "reid.pth", "--image_size", "64x32", "--feature_dim", 64]
    run_train(*flags, "--recipe", "transreid", "--max_steps", 0, "--gpus", "cpu")
    assert_identical(part(saved(tmp_path / "run"), "backbone/body.trunk."), dict(vit.state_dict()))
    assert_identical(saved(tmp_path / "run")["backbone/neck.running_var"], neck.running_var)


def test_a_file_of_weights_is_read_once_for_its_tensors_and_once_for_its_facts(flags, tmp_path, monkeypatch):
    torch.save(timm.create_model("test_vit", depth=2).state_dict(), tmp_path / "vit.pth")
    reads, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda file, **more: reads.append(file) or load(file, **more))
    run_train(*flags, *small_vit(), "--pretrained", tmp_path / "vit.pth", "--max_steps", 0)
    assert sum(getattr(file, "name", "") == str(tmp_path / "vit.pth") for file in reads) == 2


def test_a_download_must_fit_the_model_s_settings(flags, tmp_path, monkeypatch):
    weights = timm.create_model("vit_tiny_patch16_224").state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(weights))
    flags += ["--backbone", "timm:vit_tiny_patch16_224", "--image_size", 32, "--max_steps", 0]
    with refused("imagenet doesn't fit: it lacks body.trunk.fc_norm.weight.*--backbone_args"):
        run_train(*flags, "--backbone_args", "global_pool=avg")
    run_train(*flags, "--backbone_args", "global_pool=avg", "fc_norm=off", "patch_stride=8")
    grid = weights["pos_embed"][:, 1:].mT.view(1, 192, 14, 14)
    expected = F.interpolate(grid, (3, 3), mode="bicubic", antialias=True).flatten(2).mT
    torch.testing.assert_close(saved(tmp_path / "run")["backbone/body.trunk.pos_embed"][:, 1:], expected)


def test_downloads_go_to_hf_endpoint(flags, tmp_path, monkeypatch):
    asked = []

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
                monkeypatch.delenv(name)
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
            monkeypatch.setenv("HF_HOME", str(tmp_path))
            monkeypatch.setenv("TORCH_HOME", str(tmp_path))
            with refused("can't be downloaded"):
                run_train(*flags, "--backbone", "resnet14_gem")
            output = python("train.py", *flags, *small_vit(), "--pretrained", "imagenet", status=1)
        finally:
            server.shutdown()
    assert output.splitlines()[-1].startswith("error: --pretrained imagenet: the weights can't be downloaded")
    assert asked[0] == "/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
    assert any(path.startswith("/timm/test_vit.r160_in1k/resolve/main/") for path in asked)
