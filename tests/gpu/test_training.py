"""The CUDA path gives the right numbers."""

import json
import math
from itertools import product

import pytest
import torch
from dense import DenseHead, error, whole
from gpu_helpers import Applies, small
from head_helpers import check_contract, make_batch, make_head, run, run_dense
from helpers import after_each_step, assert_identical, call, refused, run_train, saved, series
from torch import nn

import evaluate
import train
from embed import load_model
from heads import MARGINS, HeadSGD
from models import BACKBONES, Backbone
from utils.checkpoint import head_state


@pytest.mark.parametrize(
    ("loss", "path"),
    [
        *((loss, "tiled") for loss in MARGINS),
        *product(["softmax", "arcface", "circle", "curricularface", "magface", "uniface"], ["plain", "logits"]),
    ],
)
def test_contract(loss, path, gpus):
    options = {"sub_centers": 2, "label_smoothing": 0.1} if loss in ("arcface", "circle") else {}
    check_contract(
        make_head(loss=loss, dtype=torch.float32, devices=gpus[1:], workspace_mib=0.008, **options), loss, path
    )


def test_a_learnt_bias_in_a_compiled_head(gpus):
    head = make_head(loss="uniface", dtype=torch.float32, devices=gpus[1:3], workspace_mib=0.008)
    head.compile(fullgraph=True)
    check_contract(head, "uniface", "tiled")


@pytest.mark.parametrize("workspace_mib", [0.01, 512])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_steps_at_a_high_loss_scale(dtype, workspace_mib, gpus):
    head = make_head(200, dtype=torch.float32, devices=gpus, workspace_mib=workspace_mib)
    dense, optimizer, start, (features, labels) = (
        DenseHead(head, "am"),
        HeadSGD(head, 1e-3),
        whole(head),
        make_batch(head),
    )
    with torch.autocast("cuda", dtype):
        out = head(features.to(gpus[2]), labels)
    (out.loss * 2**20).backward()
    optimizer.step(grad_scale=torch.tensor(2.0**20, device=gpus[0]))
    run_dense(dense, features, labels)
    assert error(start - whole(head), 1e-3 * dense.weight.grad) < 0.05
    assert {field.device for field in out} == {gpus[2]}
    assert torch.equal(
        head.topk(features.to(gpus[2]), 1)[1].cpu(), DenseHead(head).cosines(features.double()).topk(1)[1]
    )


@pytest.mark.parametrize("path", ["tiled", "plain", "logits"])
@pytest.mark.parametrize("label", [-1, 53])
def test_a_label_outside_the_classes_makes_the_loss_nan(label, path, gpus):
    assert run(make_head(devices=gpus), path, torch.randn(2, 16), torch.tensor([0, label]))[0].isnan()


class StoresFunctions(nn.Module):
    def __init__(self, feature_dim):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(4, feature_dim)
        self.first, self.second = self.conv.forward, lambda x: self.linear(x.mean((2, 3)))

    def forward(self, images):
        return self.second(self.first(images))


def test_a_backbone_with_a_bound_method_and_a_lambda_trains_as_on_the_cpu(flags, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "stores", lambda feature_dim, size: Backbone(StoresFunctions(feature_dim)))
    flags += ["--backbone", "stores", "--max_steps", 5, "--lr", 1e-4]
    run_train(*flags, "--gpus", "cpu", "--out_dir", tmp_path / "cpu")
    seen = []
    after_each_step(monkeypatch, lambda _, trainer: seen.append(trainer.replicas.backbones))
    run_train(*flags)
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "cpu"), rel=5e-3)  # TF32, on real GPUs
    for backbone in seen[-1][1:]:
        assert_identical(*([p.cpu() for p in each.parameters()] for each in (backbone, seen[-1][0])))


def test_micro_batches_of_two_replicas_on_one_gpu_draw_their_own_numbers_again(flags, gpus, monkeypatch):
    draws = []
    noisy = Applies(lambda _, x: draws.append(torch.rand((), device=x.device)) or x if x.requires_grad else x)
    monkeypatch.setitem(BACKBONES, "noisy", lambda dim, _: small(dim, noisy))
    flags += ["--backbone", "noisy", "--gpus", f"{gpus[0].index},{gpus[0].index}"]
    run_train(*flags, "--micro_batches", 2, "--max_steps", 1)
    assert len({draw.item() for draw in draws}) == 4
    assert_identical(draws[:4], draws[4:])


def test_an_fp16_run_whose_first_step_overflows_goes_on_to_learn(flags, gpus, tmp_path):
    run_train(*flags, "--fp16", "--num_epochs", 6, "--gpus", f"{gpus[0].index},{gpus[1].index}")
    losses, skipped = series(tmp_path / "run"), series(tmp_path / "run", "train/skipped_steps")
    assert skipped[0] == 1
    assert skipped[-1] < 16
    assert sum(losses[-6:]) < 0.8 * sum(losses[:6])


def test_gpus_outside_the_flag_are_never_touched(four_gpus, flags, faces, tmp_path):
    before = [torch.cuda.memory_stats(index)["allocation.all.allocated"] for index in (0, 1)]
    run_train(*flags, "--gpus", "2,3", "--val_path", faces / "val", "--max_steps", 1, "--fp16", "--sample_rate", 0.5)
    run_train("--resume", tmp_path / "run", "--max_steps", 2, "--num_workers", 1)
    assert [torch.cuda.memory_stats(index)["allocation.all.allocated"] for index in (0, 1)] == before
    assert torch.cuda.max_memory_allocated(2) > 0
    assert len(series(tmp_path / "run", "val/map")) == 3


def test_a_run_of_four_gpus_continues_on_any_others(flags, gpus, tmp_path, monkeypatch):
    run, indices, loaded = tmp_path / "run", [str(gpu.index) for gpu in gpus], []
    run_train(*flags, "--max_steps", 1, "--num_classes", 101, "--sub_centers", 2)
    monkeypatch.setattr(head_state, "PIECE_BYTES", 1000)
    loop = train.Trainer.loop

    def noting_what_was_loaded(self, *arguments):
        state = self.optimizers[-1].optimizer.state
        loaded[:] = whole(self.head), whole(self.head, lambda weight: state[weight]["momentum_buffer"])
        loop(self, *arguments)

    monkeypatch.setattr(train.Trainer, "loop", noting_what_was_loaded)
    for step, devices in enumerate([indices[:3], indices[:1], indices * 2, ["cpu"]], 2):
        before = saved(run)
        run_train("--resume", run, "--gpus", ",".join(devices), "--max_steps", step)
        assert_identical(loaded, [before["head/weight"], before["head/momentum_buffer"]])
        assert len(series(run)) == step
        assert math.isfinite(series(run)[-1])


def test_growing_and_scoring_on_gpus_equal_the_cpu_s(flags, smooth, faces, market, gpus, tmp_path):
    flags += smooth
    run_train(*flags, "--gpus", "cpu", "--max_steps", 3)
    results = []
    for devices in ("cpu", ",".join(str(gpu.index) for gpu in gpus[::-1])):
        grown, common = tmp_path / devices, ["--gpus", devices, "--num_workers", 0]
        more = ["--pretrained", tmp_path / "run", "--keep_centers", "--data_path", market, faces / "train"]
        run_train(*flags, *common, *more, "--val_path", market, "--max_steps", 0, "--out_dir", grown)
        call(evaluate, *common, "--checkpoint", grown, "--rerank", "--json", grown / "scores.json")
        results.append((saved(grown)["head/weight"], json.loads((grown / "scores.json").read_text())))
    torch.testing.assert_close(results[1][0], results[0][0], atol=1e-3, rtol=0)  # TF32, on real GPUs
    assert results[1][1] == pytest.approx(results[0][1], abs=0.02)


@pytest.mark.parametrize(("recipe", "backbone"), [("reid_strong", "resnet18_ibn_gem"), ("adaface", "iresnet18")])
def test_a_recipe_s_own_layers_train_in_fp16(recipe, backbone, faces, gpus, tmp_path):
    small = ["--backbone", backbone, "--pretrained", "none", "--image_size", 32, "--feature_dim", 16, "--batch_size", 4]
    small += ["--images_per_identity", 2, "--freeze_body_steps", 0, "--num_workers", 0, "--log_every", 1]
    more = ["--gpus", gpus[0].index, "--max_steps", 2, "--no_compile", "--out_dir", tmp_path]
    run_train("--recipe", recipe, "--data_path", faces / "train", *small, *more)
    assert all(map(math.isfinite, series(tmp_path)))


@pytest.mark.parametrize("trained_on_gpus", [True, False])
def test_a_network_is_known_on_other_hardware_and_an_edit_is_not(flags, gpus, tmp_path, monkeypatch, trained_on_gpus):
    run_train(
        *flags, "--precision", "bf16", "--ema", 0.9, "--max_steps", 4, *[] if trained_on_gpus else ["--gpus", "cpu"]
    )
    places = "cpu", gpus[-1].index
    for place in places:
        assert load_model(tmp_path / "run", gpus=place).feature_dim == 16
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: x.tanh())
    for place in places:
        with refused("computes other features"):
            load_model(tmp_path / "run", gpus=place)
