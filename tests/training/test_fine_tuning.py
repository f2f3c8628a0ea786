"""The flags for fine-tuning a transformer, and TransReID, against plain implementations."""

import csv
import runpy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    assert_identical,
    assert_same_change,
    call,
    part,
    refused,
    run_example,
    run_train,
    saved,
    series,
    small_vit,
)
from PIL import Image
from trainer_helpers import literal_triplet, one_update

import export
from embed import load_model
from models import BACKBONES, build_backbone
from tools import audit
from train import Trainer
from utils.training.flags import parse_options
from utils.training.groups import parameter_groups

timm = pytest.importorskip("timm")
FACE_VIT = ["--backbone", "face_vit_b", "--backbone_args", "width=16", "depth=3", "--image_size", 36]


class UnitGradients(Trainer):
    """With plain SGD, a parameter then moves by its rate times (1 + its weight decay times its value)."""

    def compute_loss(self, features, batch):
        self.before = self.replicas.state_dict()
        return 0 * super().compute_loss(features, batch) + sum(p.sum() for p in self.replicas.backbones[0].parameters())

    def validate(self):
        self.scores = {"before": 0.0}
        UnitGradients.before = getattr(self, "before", None)


def assert_steps(flags, run, rate_of, decay_of):
    run_train(*flags, "--momentum", 0, "--weight_decay", 0.5, "--max_steps", 1, trainer=UnitGradients)
    after = part(saved(run), "backbone/")
    for name, before in UnitGradients.before.items():
        if "running" not in name and "tracked" not in name:
            expected = before - rate_of(name) * (1 + decay_of(name, before) * before)
            torch.testing.assert_close(after[name], expected, msg=name)


@pytest.mark.parametrize("body_lr", [None, 0.1])
def test_each_layer_s_rate_and_decay(body_lr, flags, tmp_path):
    def rate_of(name):
        if not name.startswith("body.trunk."):
            return 0.4
        layer, number = [*name.split("."), ""][2:4]
        steps_down = {"blocks": lambda: 2 - int(number), "norm": lambda: 0}.get(layer, lambda: 3)()
        return (body_lr or 0.4) * 0.5**steps_down

    def decay_of(name, value):
        return 0 if value.dim() == 1 or name.endswith(("pos_embed", "cls_token")) else 0.5

    flags += [*small_vit(), "--backbone_args", "depth=3", "--layer_decay", 0.5, "--no_decay_norm_bias", "--lr", 0.4]
    assert_steps(flags + (["--body_lr", body_lr] if body_lr else []), tmp_path / "run", rate_of, decay_of)
    assert series(tmp_path / "run", "train/lr") == [0.4]


def test_each_layer_s_rate_in_a_face_vit(flags, tmp_path):
    def rate_of(name):
        if name.startswith("body.blocks."):
            return 0.4 * 0.5 ** (3 - int(name.split(".")[2]))
        return 0.4 * 0.5**4 if "_embed" in name else 0.4

    def decay_of(name, value):
        return 0 if value.dim() == 1 or name.endswith(("pos_embed", "mask_token")) else 0.5

    flags += [*FACE_VIT, "--layer_decay", 0.5, "--no_decay_norm_bias", "--lr", 0.4]
    assert_steps(flags, tmp_path / "run", rate_of, decay_of)


def test_a_frozen_layer_stays_frozen_and_has_its_rate_for_later():
    options = parse_options(["--layer_decay", 0.5])
    backbone = build_backbone("timm:test_vit", 8, (32, 32), {"depth": 2})
    positions = backbone.body.trunk.pos_embed.requires_grad_(False)
    groups = parameter_groups(backbone, 1.0, options)
    assert [group["lr_scale"] for group in groups if any(p is positions for p in group["params"])] == [0.25]
    assert not positions.requires_grad
    with torch.device("meta"):  # it names no layers, so timm counts them off
        backbone = build_backbone("timm:pit_ti_224", 8, (224, 224))
    assert {1, 0.5, 0.25} < {group["lr_scale"] for group in parameter_groups(backbone, 1.0, options)}


def test_the_groups_of_timm_s_own_optimiser_keep_their_lr_scale(flags, tmp_path):
    class FromTimm(Trainer):
        def build_optimizer(self, module, lr):
            groups = pytest.importorskip("timm.optim").param_groups_layer_decay(
                module.body.trunk, 0.05, module.body.trunk.no_weight_decay()
            )
            others = [
                {"params": [module.body.projection.weight]},
                {"params": module.neck.parameters(), "weight_decay": 0},
            ]
            return torch.optim.AdamW([*others, *groups], lr, weight_decay=0.05, fused=True)

    flags += [*small_vit(), "--optimizer", "adamw", "--weight_decay", 0.05, "--schedule", "cosine", "--max_steps", 3]
    run_train(*flags, trainer=FromTimm)
    run_train(*flags, "--layer_decay", 0.75, "--no_decay_norm_bias", "--out_dir", tmp_path / "flags")
    run_train(*flags, "--no_decay_norm_bias", "--out_dir", tmp_path / "flat")
    torch.testing.assert_close(*(part(saved(tmp_path / run), "backbone/") for run in ("run", "flags")))
    assert series(tmp_path / "run") != series(tmp_path / "flat")


@pytest.mark.parametrize("network", [small_vit(), FACE_VIT], ids=["timm", "face"])
def test_checkpointing_keeps_fewer_activations_and_changes_no_result(network, flags, tmp_path):
    kept = []

    class Counting(Trainer):
        def forward_and_backward(self, batch):
            kept.append(0)

            def pack(tensor):
                kept[-1] += tensor.numel()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                return super().forward_and_backward(batch)

    flags += [*network, "--backbone_args", "drop_path_rate=0.5", "--max_steps", 2]
    run_train(*flags, trainer=Counting)
    run_train(*flags, "--grad_checkpointing", "--out_dir", tmp_path / "again", trainer=Counting)
    assert_identical(saved(tmp_path / "again"), saved(tmp_path / "run"))
    assert kept[-1] < 0.7 * kept[0]


def test_flags_that_a_backbone_cannot_follow_are_refused(flags):
    for more, words in [
        (["--grad_checkpointing"], "tiny has none.*--micro_batches"),
        (["--layer_decay", 0.5], "tiny doesn't name its layers"),
        (["--layer_decay", 1.5], "at most 1"),
        (["--mean", 124, 116, 104], "divide both by 255"),
        (["--std", 58, 57, 57], "divide both by 255"),
        (["--std", 0, 1, 1], "above 0"),
    ]:
        with refused(words):
            run_train(*flags, *more)


def test_mean_and_std_are_trained_with_and_stay_with_the_run(flags, tmp_path):
    seen = []

    class Watching(Trainer):
        def train_step(self, batch):
            with self.replicas.backbones[1].register_forward_pre_hook(lambda _, images: seen.append(images[0])):
                super().train_step(batch)
            seen.append(batch.images[6:])

    mean, std = [0.1, 0.2, 0.7], [0.3, 0.9, 0.4]
    run_train(*flags, "--mean", *mean, "--std", *std, "--max_steps", 1, trainer=Watching)
    torch.testing.assert_close(seen[0].permute(0, 2, 3, 1), (seen[1] / 255 - torch.tensor(mean)) / torch.tensor(std))
    with refused("has --mean"):
        run_train(*flags, "--resume", "auto", "--mean", 0, 0, 0, trainer=Watching)
    run_train(
        *flags, "--pretrained", tmp_path / "run", "--std", 1, 1, 1, "--max_steps", 0, "--out_dir", tmp_path / "next"
    )
    for run, expected in [("run", (mean, std)), ("next", (mean, [1, 1, 1]))]:
        used = load_model(tmp_path / run, gpus="cpu").preprocessing
        assert (used.mean, used.std) == expected


def test_backbone_args_add_to_a_recipe_s():
    def settings(*args):
        return parse_options(["--recipe", "transreid", "--data_path", "x", "--backbone_args", *args]).backbone_settings

    recipe_s = {"drop_path_rate": 0.1, "neck_bias": False, "embed_before_neck": True}
    assert settings("global_pool=avg", "depths=(2, 3)") == recipe_s | {"global_pool": "avg", "depths": (2, 3)}
    assert settings("drop_path_rate=0.3", "neck_bias=None") == {"drop_path_rate": 0.3, "embed_before_neck": True}


def test_every_script_rebuilds_the_model_with_its_backbone_args(flags, faces, tmp_path, capsys):
    run, images = tmp_path / "run", sorted(faces.glob("val/*/0.png"))
    run_train(*flags, *small_vit(), "--backbone_args", "num_heads=8", "--max_steps", 1)  # which no shape shows
    run_train(*flags, "--resume", "auto", "--backbone", "timm:test_vit", "--image_size", 32, "--max_steps", 2)
    with refused("has --backbone_args"):
        run_train("--resume", run, "--backbone_args", "num_heads=4")
    call(export, "--checkpoint", run, "--out", tmp_path / "model.pt")
    for name in ("run", "model.pt"):
        new = ["--backbone", "timm:test_vit", "--image_size", 32, "--pretrained", tmp_path / name, "--max_steps", 0]
        run_train(*flags, *new, "--out_dir", tmp_path / f"from {name}")
    assert "warning" not in capsys.readouterr().err

    state = part(saved(run), "backbone/")
    plain = timm.create_model("test_vit", num_classes=0, img_size=32, depth=2, num_heads=8).eval()
    plain.load_state_dict(part(state, "body.trunk."))
    pixels = torch.stack([torch.tensor(list(Image.open(path).resize((32, 32)).tobytes())) for path in images])
    hidden = plain((pixels.view(-1, 32, 32, 3).permute(0, 3, 1, 2) - 127.5) / 127.5) @ state["body.projection.weight"].T
    expected = F.batch_norm(
        hidden, *(state[f"neck.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
    )
    for name in ("run", "model.pt", "run/checkpoints/step-000000002/backbone.pt", "from run", "from model.pt"):
        found = load_model(tmp_path / name, gpus="cpu", mirror=False).embed(images)
        torch.testing.assert_close(torch.from_numpy(found), F.normalize(expected).detach(), atol=1e-4, rtol=0)


SMALL_TRANSREID = ["--backbone", "timm:test_vit", "--backbone_args", "depth=2", "--feature_dim", 64]


def test_one_update_of_transreid(market, tmp_path):
    class Seeded(Trainer):
        def forward_and_backward(self, batch):
            torch.manual_seed(1)  # for the drop path
            return super().forward_and_backward(batch)

    start, after, batch = one_update("transreid", market, tmp_path, *SMALL_TRANSREID, trainer=Seeded)
    assert batch.images.shape[1:3] == (256, 128)
    assert batch.labels.bincount().max() == 4
    assert start["centers"].std() == pytest.approx(0.001, rel=0.1)
    vit = timm.create_model("test_vit", num_classes=0, img_size=(256, 128), depth=2, drop_path_rate=0.1)
    vit.load_state_dict(part(start, "body.trunk."))
    neck, centers = torch.nn.BatchNorm1d(64), torch.nn.Parameter(start["centers"].clone())
    torch.manual_seed(1)
    token = vit((batch.images.permute(0, 3, 1, 2) / 255 - 0.5) / 0.5)
    (F.cross_entropy(neck(token) @ centers.T, batch.labels) + literal_triplet(token, batch.labels, 0)).backward()
    trained = {f"body.trunk.{name}": p for name, p in vit.named_parameters()}
    del trained["body.trunk.norm.bias"]  # its gradient is only rounding, since the neck and the distances cancel it
    trained |= {"neck.weight": neck.weight, "centers": centers}
    lr = 0.008 / (5 * 6)  # the first step of five epochs of warm-up
    groups = [{"params": [p], "lr": 2 * lr if "bias" in name else lr} for name, p in trained.items()]
    optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=1e-4)
    optimizer.step()
    assert_same_change(
        {name: after[name] for name in trained}, {k: p.detach() for k, p in trained.items()}, start, 1e-2
    )
    assert not after["neck.bias"].any()
    # So small a step hides the weight decay in the weights' rounding, and the momentum shows it.
    momentum = saved(tmp_path)["training/backbone/optimizer/state/neck.weight/momentum_buffer"]
    torch.testing.assert_close(momentum, optimizer.state[neck.weight]["momentum_buffer"], atol=1e-6, rtol=0)

    image = Image.fromarray(batch.images[0].numpy())
    found = load_model(tmp_path, gpus="cpu", mirror=False).embed([image])
    vit.load_state_dict(part(after, "body.trunk."))
    before_the_neck = vit.eval()((batch.images[:1].permute(0, 3, 1, 2) / 255 - 0.5) / 0.5)
    torch.testing.assert_close(torch.from_numpy(found), F.normalize(before_the_neck).detach(), atol=1e-4, rtol=0)


def test_centres_are_compared_with_features_after_the_neck(flags, faces, tmp_path):
    results = []
    for before in ("true", "false"):
        run, more = tmp_path / before, [*small_vit(), "--backbone_args", f"embed_before_neck={before}"]
        run_train(*flags, *more, "--max_steps", 3, "--out_dir", run)
        call(audit, "--checkpoint", run, "--out", tmp_path / f"audit {before}", "--gpus", "cpu", "--num_workers", 0)
        rows = list(csv.DictReader((tmp_path / f"audit {before}/images.csv").read_text().splitlines()))
        grown = ["--pretrained", run, "--keep_centers", "--data_path", faces / "train", faces / "val", "--max_steps", 0]
        run_train(*flags, *more, *grown, "--shared_names", "apart", "--out_dir", tmp_path / f"grown {before}")
        load_model(tmp_path / f"grown {before}", gpus="cpu")  # which checks that it embeds as it did
        results.append((rows, saved(tmp_path / f"grown {before}")["head/weight"].tolist()))
    assert results[0] == results[1]


def test_the_whole_transreid_s_parts_and_camera(flags, market, tmp_path):
    small = ["--backbone", "transreid", "--backbone_args", "vit=test_vit", "depth=2", "--feature_dim", 64]
    flags += [*small, "--data_path", market, "--image_size", "64x52", "--precision", "fp32"]  # 5x4 patches
    vit = timm.create_model("test_vit", depth=2)
    torch.save(vit.state_dict(), tmp_path / "vit.pth")
    run_example(
        "transreid", *flags, "--pretrained", tmp_path / "vit.pth", "--max_steps", 0, "--out_dir", tmp_path / "0"
    )
    last_block = part(saved(tmp_path / "0"), "backbone/part_block.0.")
    assert_identical(last_block, dict(vit.blocks[-1].state_dict()))
    run_example("transreid", *flags, "--pretrained", tmp_path / "0", "--max_steps", 3)
    run_example("transreid", *flags, "--pretrained", tmp_path / "run", "--max_steps", 0, "--out_dir", tmp_path / "next")
    assert_identical(part(saved(tmp_path / "next"), "backbone/"), part(saved(tmp_path / "run"), "backbone/"))
    run_example("transreid", "--resume", tmp_path / "0", "--max_steps", 1)  # at its own size
    for more, words in [(["--backbone", "tiny"], "has no parts"), (["--backbone_args", "reg_tokens=1"], "registers")]:
        with refused(words):
            run_example("transreid", *flags, *more, "--out_dir", tmp_path / "refused")

    with patch.dict(BACKBONES):
        runpy.run_path(str(ROOT / "examples/transreid.py"))
        backbone = load_model(tmp_path / "run", gpus="cpu").backbone()
    trunk, images, cameras = backbone.body.trunk, torch.randn(2, 3, 64, 52), torch.tensor([2, -1])
    patches = F.conv2d(images, trunk.patch_embed.proj.weight, trunk.patch_embed.proj.bias, 12).flatten(2).mT
    x = torch.cat([trunk.cls_token.repeat(2, 1, 1), patches], 1) + trunk.pos_embed
    x[0] += 3 * backbone.camera_vectors.weight[3]
    x = trunk.blocks[0](x)
    shifted = [*range(5, 21), *range(1, 5)]
    order = [shifted[half * 10 + place] for place in range(10) for half in range(2)]
    parts = [backbone.part_block(x[:, [0, *order[5 * i : 5 * i + 5]]])[:, 0] / 4 for i in range(4)]
    expected = torch.cat([trunk.norm(trunk.blocks[1](x))[:, 0], *parts], 1)
    torch.testing.assert_close(backbone(images, cameras)["features"], expected)
