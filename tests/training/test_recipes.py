"""Every recipe runs, and `face` and `reid` take the steps that their papers describe."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import ROOT, assert_same_change, part, refused, run_train, saved, series
from PIL import Image
from torch import nn
from trainer_helpers import Untrained, literal_triplet, one_update

from data import Augmentation, builtin_validation_set
from models import build_backbone, load_weights
from models.backbones.resnet import GeM
from train import Trainer
from utils.training.flags import parse_options
from utils.training.schedule import Schedule


@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("recipes/*.toml")))
def test_every_recipe_trains(recipe, faces, market, tmp_path):
    """With its own backbone, on small images. Half precision is left to the GPU tests, since a CPU crawls in it."""
    data = ["--data_path", market, "--images_per_identity", 2] if "reid" in recipe else ["--data_path", faces / "train"]
    small = [
        "--batch_size",
        4,
        "--image_size",
        32 if "reid" in recipe else 16,
        "--precision",
        "fp32",
        "--pretrained",
        "none",
    ]
    small += {  # a transformer needs whole patches, and one block shows as much as all
        "finetune": ["--image_size", 28, "--backbone_args", "depth=1"],
        "transreid": ["--backbone_args", "depth=1"],
        "face_vit": ["--image_size", 36, "--backbone_args", "depth=1"],
    }.get(recipe, [])
    run = ["--gpus", "cpu", "--num_workers", 0, "--max_steps", 3, "--log_every", 1, "--out_dir", tmp_path]
    run += ["--no_compile", "--no_compile_head"]  # which takes minutes; a test below has it

    class Unsaved(Trainer):  # these backbones are hundreds of megabytes
        def save(self, at_the_end=False):
            pass

    run_train("--recipe", recipe, *data, *small, *run, trainer=Unsaved)
    assert len(set(series(tmp_path))) == 3
    assert series(tmp_path, "train/skipped_steps")[-1] == 0


def rates(recipe, steps, *more):
    options = parse_options(["--recipe", recipe, "--data_path", "x", *more])
    return [options.lr * Schedule(options, 100).lr_factor(step) for step in steps]


def test_the_published_rates():
    steps = [1, 500, 1000, 1001, 4000, 4001, 7000, 7001, 12000]
    peaks = [0.001, 0.5, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]
    assert rates("reid", steps) == pytest.approx([3.5e-4 * share for share in peaks])
    assert rates("face", [1, 501, 1001, 2000]) == pytest.approx([0.1, 0.075, 0.05, 0.1 / 2000])
    assert rates("face_vit", [200, 400, 2201]) == pytest.approx([5e-4, 1e-3, 5e-4])
    assert rates("transreid", [250, 500, 6251]) == pytest.approx([4e-3, 8e-3, 4e-3])
    assert rates("reid", [6501], "--schedule", "cosine") == pytest.approx([3.5e-4 / 2])  # without the drops
    with refused("go together"):
        rates("face", [1], "--lr_drops", "3")


def plain_model(name, dim, size, start):
    backbone = build_backbone(name, dim, size).double()
    backbone.load_state_dict({key: value for key, value in start.items() if key != "centers"})
    return backbone, nn.Parameter(start["centers"].double())


def test_one_update_of_face(faces, tmp_path):
    small = ["--backbone", "iresnet18", "--image_size", 16, "--no_compile", "--no_compile_head"]
    start, after, batch = one_update("face", faces / "train", tmp_path, *small)
    backbone, centers = plain_model("iresnet18", 512, (16, 16), start)
    features = backbone((batch.images.permute(0, 3, 1, 2).double() - 127.5) / 127.5)
    cos, own = F.normalize(features) @ F.normalize(centers).T, F.one_hot(batch.labels, 12).bool()
    F.cross_entropy(64 * torch.where(own, (cos.acos() + 0.5).cos(), cos), batch.labels).backward()
    nn.utils.clip_grad_norm_(backbone.parameters(), 5)
    torch.optim.SGD([*backbone.parameters(), centers], 0.1, momentum=0.9, weight_decay=5e-4).step()
    expected = {key: p.detach() for key, p in [*backbone.named_parameters(), ("centers", centers)]}
    expected = {key: p for key, p in expected.items() if (p - start[key]).norm() > 1e-9}
    assert len(expected) > 60  # the others are biases that a later BatchNorm cancels
    assert_same_change({key: after[key] for key in expected}, expected, start, 1e-2)


@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("recipe", ["face", "glint360k", "adaface"])
def test_a_face_recipe_sums_in_16_bits_and_compiles_if_it_can(
    recipe, has_compiler, faces, tmp_path, monkeypatch, capsys
):
    def fails(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", lambda function, **_: function if has_compiler else fails)
    small = ["--backbone", "tiny", "--image_size", 16, "--batch_size", 8, "--gpus", "cpu", "--out_dir", tmp_path]
    trainer = run_train("--recipe", recipe, "--data_path", faces / "train", *small, trainer=Untrained)
    assert trainer.options.gradient_dtype == "fp16"
    assert trainer.replicas.compiled == has_compiler
    assert (trainer.head.am_branches[0].engine.fused is not None) == has_compiler
    assert ("No working C++ compiler" in capsys.readouterr().err) != has_compiler
    if not has_compiler:
        with refused("--compile: torch.compile fails here"):
            run_train("--recipe", recipe, "--data_path", faces / "train", *small, "--compile", trainer=Untrained)


@pytest.mark.parametrize(
    ("given", "backbone", "head"),
    [
        ("", False, False),
        ("--compile", True, True),
        ("--compile_head", False, True),
        ("--no_compile_head --compile", True, False),
        ("--recipe face_vit", True, True),
        ("--recipe face --no_compile", False, True),
        ("--recipe face --no_compile_head", True, False),
        ("--recipe face --no_compile --no_compile_head", False, False),
    ],
)
def test_what_the_flags_compile(given, backbone, head, flags, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    trainer = run_train(*flags, *given.split(), "--no_grad_checkpointing", trainer=Untrained)
    assert (trainer.replicas.compiled, trainer.head.am_branches[0].engine.fused is not None) == (backbone, head)


def test_compile_turns_the_head_on_in_a_resumed_run_too(flags, tmp_path):
    run_train(*flags, "--max_steps", 1)
    assert parse_options(["--resume", str(tmp_path / "run"), "--compile"]).compile_head


def test_one_update_of_reid(market, tmp_path):
    small = ["--backbone", "resnet18_bnneck", "--feature_dim", 512, "--image_size", "64x32"]
    small += ["--seed", 4]  # with some seeds, rounding switches a ReLU in float32 and not in the reference's float64
    start, _, batch = one_update("reid", market, tmp_path, *small)
    assert start["centers"].std() == pytest.approx(0.001, rel=0.05)
    assert batch.labels.bincount().max() == 4
    backbone, centers = plain_model("resnet18_bnneck", 512, (64, 32), start)
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    pooled = backbone.body(normalize(batch.images.permute(0, 3, 1, 2).double() / 255))
    loss = F.cross_entropy(backbone.neck(pooled) @ centers.T, batch.labels, label_smoothing=0.1)
    (loss + literal_triplet(pooled, batch.labels, 0.3)).backward()
    optimizer = torch.optim.Adam(
        [*backbone.parameters(), centers], 3.5e-4 / (10 * 6), weight_decay=5e-4
    )  # 6 steps an epoch
    optimizer.step()
    after, conv = saved(tmp_path), backbone.body.trunk.conv1.weight
    # Adam's first step is nearly its rate times a sign, so the first moment shows more than the weights do.
    moments = {"head/exp_avg": centers, "training/backbone/optimizer/state/body.trunk.conv1.weight/exp_avg": conv}
    for key, parameter in moments.items():
        expected = optimizer.state[parameter]["exp_avg"]
        assert (after[key] - expected).norm() < 1e-2 * expected.norm()
    expected = {key: value.detach() for key, value in (backbone.state_dict() | {"centers": centers}).items()}
    assert_same_change(part(after, "backbone/") | {"centers": after["head/weight"]}, expected, start, 0.1)


def test_an_iresnet_s_last_layer_and_neck_ignore_autocast():
    backbone, seen = build_backbone("iresnet18", 8, (16, 16)), []
    backbone.body.bn2.register_forward_hook(lambda _, __, maps: seen.append(maps))
    with torch.autocast("cpu", torch.bfloat16):
        features = backbone(torch.randn(2, 3, 16, 16))
    exact = backbone.neck(F.linear(seen[0].flatten(1).float(), backbone.body.fc.weight, backbone.body.fc.bias))
    assert seen[0].dtype == torch.bfloat16
    assert torch.equal(features, exact)


def test_gem_lies_between_the_mean_and_the_maximum_and_learns():
    maps = 200 * torch.rand(2, 3, 4, 5) + 1
    torch.testing.assert_close(GeM(1.0)(maps), maps.mean((2, 3)))
    pooled = (gem := GeM())(maps.half())
    torch.testing.assert_close(pooled, F.lp_pool2d(maps.half().float(), 3, (4, 5)).flatten(1) / 20 ** (1 / 3))
    pooled.sum().backward()
    assert gem.p.grad > 0


def test_published_ibn_weights_load():
    weights = {key: value + 0.1 for key, value in torchvision.models.resnet18().state_dict().items()}
    for key in [key for key in weights if ".bn1." in key and not key.startswith("layer4")]:
        value = weights.pop(key)
        halves = value.chunk(2) if value.dim() else (value, value)
        weights[key.replace("bn1", "bn1.BN")] = halves[1]
        if key.endswith(("weight", "bias")):
            weights[key.replace("bn1", "bn1.IN")] = halves[0]
    backbone = build_backbone("resnet18_ibn_gem", 512, (64, 32)).eval()
    loaded = load_weights(backbone, weights, "ibn.pth")
    assert loaded.dropped == ["fc.weight", "fc.bias"]
    assert not [key for key in loaded.untrained if "trunk" in key]
    maps = torch.randn(2, 64, 5, 3)
    first = (maps[:, :32] - maps[:, :32].mean((2, 3), True)) / (maps[:, :32].var((2, 3), False, True) + 1e-5).sqrt()
    expected = 1.1 * torch.cat([first, (maps[:, 32:] - 0.1) / math.sqrt(1.1 + 1e-5)], 1) + 0.1
    torch.testing.assert_close(backbone.body.trunk.layer1[1].bn1(maps), expected)


def test_adaface_s_augmentations_and_auto_augment():
    def outputs(image, **chances):
        return np.stack([Augmentation(image.size, **chances)(image, random.Random(seed)) for seed in range(200)])

    kept = (outputs(Image.new("RGB", (40, 40), "white"), blackout=1) > 0)[..., 0]
    assert (kept == kept.any(1)[:, None] & kept.any(2)[:, :, None]).all()  # one box
    assert 0.2 <= kept.mean((1, 2)).min() < 0.25
    assert kept.mean() == pytest.approx(0.6, abs=0.06)
    image = builtin_validation_set().images.load(0)
    torch.manual_seed(0)
    for chances in (
        {"blackout": 0.2},
        {"low_resolution": 0.2},
        {"color_jitter": 0.5, "jitter_chance": 0.2},
        {"auto_augment": 0.2},
    ):
        assert 0.1 < (outputs(image, **chances) != np.asarray(image)).any((1, 2, 3)).mean() < 0.27


def test_low_resolution_draws_from_six_filters_in_a_fixed_order():
    image = builtin_validation_set().images.load(0)
    for seed in range(30):
        draw = random.Random(seed)
        draw.random()
        side = math.ceil(48 * draw.uniform(0.2, 1))
        expected = image.resize((side, side), draw.choice(range(6))).resize((48, 48), draw.choice(range(6)))
        assert np.array_equal(Augmentation((48, 48), low_resolution=1)(image, random.Random(seed)), expected)


def test_weights_that_cannot_be_downloaded_have_a_place(flags, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with refused(rf"no route; https://\S+ belongs at {tmp_path}/hub/checkpoints/resnet18_a1"):
        run_train(*flags, "--backbone", "resnet14_gem")
