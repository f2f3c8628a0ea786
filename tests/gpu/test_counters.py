"""Waits, traffic, launches, overlap and memory, by the virtual GPUs' counters."""

import gc
import sys
from functools import partial

import pytest
import torch
from gpu_helpers import small
from helpers import ROOT, after_each_step, run_example, run_train
from open_trainer import conditioned_flags, run_conditioned
from torch import nn

from benchmarks.measure import VIRTUAL, start_counting
from models import BACKBONES
from train import Trainer

pytestmark = pytest.mark.skipif(not VIRTUAL, reason="reads the virtual GPUs' counters")


def peaks():
    return [torch.cuda.max_memory_allocated(index) / 2**20 for index in range(4)]


@pytest.fixture
def count_a_step(monkeypatch, gpus, flags, tmp_path_factory):
    """The second step of train.py, which neither warms up, logs nor saves. The run is then abandoned."""

    class Counted(Exception):
        pass

    def observe(step, _):
        if step == 1:
            observe.counts = start_counting(gpus)
        else:
            raise Counted(observe.counts())

    def count(*more, run=run_train):
        with pytest.raises(Counted) as caught:
            run(*flags, "--log_every", 99, "--save_every", 99, "--out_dir", tmp_path_factory.mktemp("run"), *more)
        return caught.value.args[0]

    after_each_step(monkeypatch, observe)
    return count


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resnet18_never_waits_and_keeps_the_gpus_busy_and_even(count_a_step, faces, precision):
    resnet = ["--backbone", "resnet18", "--pretrained", "none", "--image_size", 112, "--feature_dim", 256]
    resnet += ["--val_path", faces / "val", "--no_cuda_graphs"]  # the next test holds the graphs' step against this one
    counts = count_a_step(
        *resnet, "--data_path", "", "--batch_size", 128, "--num_classes", 4000, "--precision", precision
    )
    assert counts["waits"] == 0
    assert counts["overlap"] >= 0.85
    assert max(peaks()) <= 1.05 * min(peaks())


def test_graphs_cut_the_launches_and_add_little_memory(count_a_step, four_gpus):
    more = [
        "--backbone",
        "resnet18",
        "--pretrained",
        "none",
        "--image_size",
        64,
        "--loss",
        "adaface",
        "--precision",
        "bf16",
    ]
    eager, eager_peaks = count_a_step(*more, "--schedule", "cosine", "--no_cuda_graphs"), peaks()
    gc.collect()
    for index in range(4):
        torch.cuda.reset_peak_memory_stats(index)
    graphed = count_a_step(*more, "--schedule", "cosine")
    assert graphed["launches"] <= 300
    assert eager["launches"] > 1000
    assert graphed["waits"] == eager["waits"] == 0
    assert max(peaks()) <= 1.1 * max(eager_peaks)
    assert graphed["overlap"] >= 0.98 * eager["overlap"]


def test_a_re_identification_step_in_fp16_stays_within_300_launches(count_a_step, four_gpus):
    """With a triplet term, a moving average, and several groups whose rates change in every step."""
    counts = count_a_step("--recipe", "reid_small", "--backbone", "resnet14_gem", "--pretrained", "none", "--fp16")
    assert counts["launches"] <= 300
    assert counts["waits"] == 0


def test_the_face_recipe_with_the_most_launches_stays_within_300(count_a_step, four_gpus):
    """It sums in 16 bits. A compiled head's kernels would lie inside the graphs, so compiling changes no count."""
    counts = count_a_step("--recipe", "adaface", "--loss", "adaface", "--no_compile_head")
    assert counts["launches"] <= 300
    assert counts["waits"] == 0


def test_a_step_runs_no_more_python_for_a_deeper_backbone(flags, monkeypatch, tmp_path):
    def lines_of_the_third_step(depth):
        lines = []

        def trace(frame, *_):
            if not frame.f_code.co_filename.startswith((str(ROOT / "models"), str(ROOT / "utils"))):
                return None
            lines.append(frame.f_lineno)
            return trace

        class Traced(Trainer):
            def train_step(self, batch):
                sys.settrace(trace if self.step == 3 else None)
                super().train_step(batch)
                sys.settrace(None)

        monkeypatch.setitem(BACKBONES, "deep", lambda dim, _: small(dim, *(nn.BatchNorm2d(4) for _ in range(depth))))
        more = ["--backbone", "deep", "--gpus", "0,1", "--max_steps", 3, "--out_dir", tmp_path / str(depth)]
        run_train(*flags, *more, trainer=Traced)
        return len(lines)

    assert lines_of_the_third_step(9) == lines_of_the_third_step(1) > 0


def test_an_eager_step_has_no_more_launches_than_the_first_release_s(count_a_step):
    assert count_a_step("--loss", "softmax", "--no_cuda_graphs")["launches"] <= 582


def test_inputs_outputs_and_margins_by_size_add_no_wait(count_a_step, animals):
    more = [*conditioned_flags(animals), "--loss", "circle", "--margin_by_size", 0.1, 0.3]
    assert count_a_step(*more, run=run_conditioned)["waits"] == 0


def test_mixup_adds_no_wait(count_a_step):
    assert count_a_step(run=partial(run_example, "mixup"))["waits"] == 0


def test_sums_in_16_bits_halve_the_gradient_s_traffic(count_a_step):
    full, half = (count_a_step("--gradient_dtype", dtype) for dtype in ("fp32", "fp16"))
    assert half["MiB between GPUs"] < 0.51 * full["MiB between GPUs"]
    assert half["waits"] == 0


def test_400_000_classes_in_bf16_train_on_a_gpu_of_1_gib(count_a_step, capsys):
    """One of the four shards of 1.6 million classes. All four take minutes to simulate."""
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info(0)[1], 0)
    more = ["--gpus", 0, "--num_classes", 400_000, "--feature_dim", 512, "--workspace_mib", 64, "--batch_size", 8]
    counts = count_a_step(*more, "--center_dtype", "bf16", "--momentum_dtype", "bf16")
    assert counts["waits"] == 0
    assert peaks()[0] > 400_000 * 2 / 1024
    assert "CUDA graphs" not in capsys.readouterr().err


def test_the_bytes_between_gpus_do_not_depend_on_the_classes(count_a_step):
    few, many = (count_a_step("--num_classes", classes)["MiB between GPUs"] for classes in (12, 50_000))
    assert few == many > 0


@pytest.mark.parametrize(
    "more",
    [
        ["--plain_head", "--loss", "magface", "--label_smoothing", 0.1],
        ["--micro_batches", 2, "--clip_grad_norm", 1, "--optimizer", "adamw", "--fp16", "--loss", "adaface"],
        ["--no_model_parallel", "--num_workers", 1, "--momentum_dtype", "bf16"],
    ],
)
def test_no_option_adds_a_wait(count_a_step, more):
    assert count_a_step(*more)["waits"] == 0
