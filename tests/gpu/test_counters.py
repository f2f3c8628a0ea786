"""Waits, traffic, launches, overlap and memory, by the virtual GPUs' counters."""

from functools import partial

import pytest
import torch
from gpu_helpers import small
from helpers import after_each_step, run_example, run_train
from open_trainer import conditioned_flags, run_conditioned
from torch import nn

from benchmarks.measure import VIRTUAL, start_counting
from models import BACKBONES

pytestmark = [
    pytest.mark.skipif(not VIRTUAL, reason="reads the virtual GPUs' counters"),
    pytest.mark.usefixtures("four_gpus"),
]


def peaks():
    return [torch.cuda.max_memory_allocated(index) / 2**20 for index in range(4)]


@pytest.fixture
def count_a_step(monkeypatch, gpus, flags, tmp_path_factory):
    """A step of train.py that neither warms up, logs nor saves. The run is then abandoned."""

    class Counted(Exception):
        pass

    def observe(step, _):
        if step == observe.warm_ups:
            observe.counts = start_counting(gpus)
        elif step > observe.warm_ups:
            raise Counted(observe.counts())

    def count(*more, run=run_train):
        observe.warm_ups = 2 if "--compile" in more else 1
        with pytest.raises(Counted) as caught:
            run(*flags, "--log_every", 99, "--save_every", 99, "--out_dir", tmp_path_factory.mktemp("run"), *more)
        return caught.value.args[0]

    after_each_step(monkeypatch, observe)
    return count


def test_resnet18_never_waits_and_keeps_the_gpus_busy_and_even(count_a_step, faces):
    resnet = ["--backbone", "resnet18", "--pretrained", "none", "--image_size", 112, "--feature_dim", 256, "--fp16"]
    counts = count_a_step(
        *resnet, "--val_path", faces / "val", "--data_path", "", "--batch_size", 128, "--num_classes", 4000
    )
    assert counts["waits"] == 0
    assert counts["overlap"] >= 0.85
    assert max(peaks()) <= 1.05 * min(peaks())


def test_a_compiled_step_never_waits_and_its_launches_do_not_grow_with_the_backbone(count_a_step, monkeypatch):
    def of_depth(depth):
        monkeypatch.setitem(BACKBONES, "deep", lambda dim, _: small(dim, *(nn.BatchNorm2d(4) for _ in range(depth))))
        return count_a_step("--backbone", "deep", "--gpus", "0,1", "--compile", "--no_compile_head", "--fp16")

    shallow, deep = of_depth(0), of_depth(3)
    assert shallow["launches"] == deep["launches"]
    assert shallow["waits"] == deep["waits"] == 0


@pytest.mark.parametrize(("recipe", "backbone"), [("reid_small", "resnet14_gem"), ("adaface", "tiny")])
def test_a_recipe_s_step_never_waits(count_a_step, recipe, backbone):
    more = ["--backbone", backbone, "--pretrained", "none", "--fp16", "--no_compile", "--no_compile_head"]
    assert count_a_step("--recipe", recipe, *more)["waits"] == 0


def test_an_eager_step_has_no_more_launches_than_the_first_release_s(count_a_step):
    assert count_a_step("--loss", "softmax")["launches"] <= 582


def test_inputs_outputs_and_margins_by_size_add_no_wait(count_a_step, animals):
    more = [*conditioned_flags(animals), "--loss", "circle", "--margin_by_size", 0.1, 0.3]
    assert count_a_step(*more, run=run_conditioned)["waits"] == 0


@pytest.mark.parametrize("example", [["mixup"], ["vpl", "--vpl_start", 1]])
def test_an_example_adds_no_wait(count_a_step, example):
    assert count_a_step(run=partial(run_example, *example))["waits"] == 0


def test_sums_in_16_bits_halve_the_gradient_s_traffic(count_a_step):
    full, half = (count_a_step("--gradient_dtype", dtype) for dtype in ("fp32", "fp16"))
    assert half["MiB between GPUs"] < 0.51 * full["MiB between GPUs"]
    assert half["waits"] == 0


def test_400_000_classes_in_bf16_train_on_a_gpu_of_1_gib(count_a_step):
    """One of the four shards of 1.6 million classes. All four take minutes to simulate."""
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info(0)[1], 0)
    more = ["--gpus", 0, "--num_classes", 400_000, "--feature_dim", 512, "--workspace_mib", 64, "--batch_size", 8]
    counts = count_a_step(*more, "--center_dtype", "bf16", "--momentum_dtype", "bf16")
    assert counts["waits"] == 0
    assert peaks()[0] > 400_000 * 2 / 1024


def test_the_bytes_between_gpus_do_not_depend_on_the_classes(count_a_step):
    few, many = (count_a_step("--num_classes", classes)["MiB between GPUs"] for classes in (12, 50_000))
    assert few == many > 0


@pytest.mark.parametrize(
    "more",
    [
        ["--plain_head", "--loss", "magface", "--label_smoothing", 0.1],
        ["--micro_batches", 2, "--clip_grad_norm", 1, "--optimizer", "adamw", "--fp16", "--loss", "adaface"],
        ["--no_model_parallel", "--num_workers", 1, "--momentum_dtype", "bf16", "--precision", "bf16"],
    ],
)
def test_no_option_adds_a_wait(count_a_step, more):
    assert count_a_step(*more)["waits"] == 0
