"""Waits, traffic, launches, overlap and memory, of the head alone."""

import pytest
import torch

from benchmarks.contenders import Problem, ours
from benchmarks.measure import VIRTUAL, measure
from heads import MARGINS, HeadAdamW, HeadSGD, ShardedHead

pytestmark = [
    pytest.mark.skipif(not VIRTUAL, reason="reads the virtual GPUs' counters"),
    pytest.mark.usefixtures("four_gpus"),
]


def peaks():
    return [torch.cuda.max_memory_allocated(index) / 2**20 for index in range(4)]


@pytest.mark.parametrize(("stored", "most"), [(torch.float32, 2.2), (torch.bfloat16, 1.9)], ids=str)
def test_the_fused_head_at_100_000_classes_a_gpu(gpus, stored, most):
    torch._dynamo.reset()
    problem = Problem(100_000, 512, 512, gpus[:1], torch.bfloat16, "arcface", 1.0, 512)
    counts = measure(ours(problem, compiled=True, stored=stored), gpus[:1], 1)
    assert counts["waits"] == 0
    assert counts["modelled ms"] <= most


@pytest.mark.parametrize("loss", MARGINS)
def test_no_loss_and_no_sampling_adds_a_wait(loss, gpus):
    assert measure(ours(Problem(1000, 16, 8, gpus, torch.float16, loss, 0.3, 0.02)), gpus, 1)["waits"] == 0


def test_the_head_s_step_at_400_000_classes(gpus):
    counts = measure(ours(Problem(400_000, 512, 512, gpus, torch.bfloat16, "arcface", 1.0, 512)), gpus, 1, warm_ups=0)
    assert counts["waits"] == 0
    assert counts["MiB between GPUs"] <= 1.1 * 2 * 3 * 512 * 512 * 4 / 2**20
    assert counts["overlap"] >= 0.85
    assert counts["most on one GPU"] <= 400
    assert counts["modelled ms"] <= 4.5
    assert max(peaks()) <= 1.03 * min(peaks())


def test_200_000_classes_train_on_a_gpu_of_1_gib(gpus):
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info(0)[1], 0)
    ours(Problem(200_000, 256, 512, gpus[:1], torch.float32, "arcface", 1.0, 128))()
    assert 0 < max(peaks()) - 2 * 200_000 * 512 * 4 / 2**20 <= 144


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"loss": "circle", "negative_filter": 0.4, "label_smoothing": 0.1}, HeadSGD),
        ({"loss": "curricularface", "sub_centers": 3}, HeadSGD),
        ({"loss": "uniface"}, HeadSGD),
        ({"loss": "sphereface2", "negative_filter": 0.4}, HeadSGD),
        ({"sample_rate": 0.5}, HeadAdamW),
    ],
)
def test_the_workspace_bounds_a_branch_s_memory(options, optimizer, dtype):
    head = ShardedHead(32, 12_000, ["cuda:1"], workspace_mib=8, **options)
    optimizer = optimizer(head, 0.1, momentum_dtype=torch.bfloat16)
    features, labels = torch.randn(128, 32, device="cuda:1", requires_grad=True), torch.arange(128)
    resting = torch.cuda.memory_allocated(1) / 2**20
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        head(features, labels).loss.backward()
    optimizer.step()
    assert 2 < peaks()[1] - resting <= 8 + 0.5
