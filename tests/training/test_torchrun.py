"""Several processes on loopback."""

import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    ROOT,
    assert_identical,
    assert_same_change,
    children_of,
    free_port,
    metrics,
    python,
    run_train,
    saved,
    series,
    vgpu,
    wait_for,
)
from trainer_helpers import modified

from train import Trainer
from utils.checkpoint.run_folder import checkpoint_steps
from utils.errors import UserError
from utils.evaluation import validation


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def flags(flags, frozen, faces):
    return [*flags, *frozen, "--batch_size", 14, "--val_path", faces / "val", "--max_steps", 10]


def torchrun(*options):
    return ["-m", "torch.distributed.run", "--master_addr", "127.0.0.1", "--master_port", free_port(), *options]


@pytest.fixture
def assert_same_course(flags, tmp_path):
    def check(run, reference):
        for tag in ("step", "train/loss", "train/accuracy"):
            assert series(run, tag) == pytest.approx(series(reference, tag), rel=1e-4)
        assert series(run, "val/map")[-1] == pytest.approx(series(reference, "val/map")[-1], abs=2e-3)
        run_train(*flags, "--max_steps", 0, "--out_dir", tmp_path / "start")
        assert_same_change(saved(run), saved(reference), saved(tmp_path / "start"), 2e-3)

    return check


@pytest.mark.parametrize(
    "more",
    [
        "--loss curricularface --label_smoothing 0.1",
        "--loss magface --label_smoothing 0.1 --plain_head",
        "--loss uniface --scale 16",
        "--loss sphereface2 --scale 16 --plain_head",
    ],
)
def test_2x2_gives_one_process_s_losses_and_scores(flags, nodes, assert_same_course, tmp_path, more):
    flags += more.split()
    run_train(*flags, "--gpus", "cpu,cpu,cpu,cpu", "--out_dir", tmp_path / "one")
    nodes(flags, flags)
    assert_same_course(tmp_path / "run", tmp_path / "one")


class SameOnAllNodes(Trainer):
    def compute_loss(self, features, batch):
        loss = super().compute_loss(features, batch)
        assert len(set(self.nodes.all_gather(loss.item()))) == 1
        return loss


def train_with_the_same_loss(*flags):
    run_train(*flags, trainer=SameOnAllNodes)


def test_all_nodes_draw_the_same_elastic_margins(flags, nodes):
    command = [train_with_the_same_loss, *flags, "--loss", "elastic_arcface", "--max_steps", 3]
    nodes(command, command)


def test_a_checkpoint_travels_between_2x2_1x3_and_3x1(flags, nodes, assert_same_course, tmp_path):
    resume = ["--resume", tmp_path / "run", "--max_steps"]
    run_train(*flags, "--out_dir", tmp_path / "one")
    nodes(*[[*flags, "--max_steps", 2]] * 2)
    run_train(*resume, 4, "--gpus", "cpu,cpu,cpu")
    nodes(*[[*resume, 6, "--gpus", "cpu,cpu"]] * 2)
    nodes(*[[*resume, 8, "--gpus", "cpu"]] * 3)
    nodes(*[[*resume, 10, "--gpus", "cpu,cpu"]] * 2)
    assert_same_course(tmp_path / "run", tmp_path / "one")


def test_all_nodes_skip_the_same_steps(flags, nodes, tmp_path):
    flags += ["--fp16", "--scale", 1000, "--max_steps", 2]
    nodes(flags, flags)
    weights = saved(tmp_path / "run")
    assert series(tmp_path / "run", "train/skipped_steps") == [1, 2]
    assert not weights["head/momentum_buffer"].any()


TROUBLED = """
import os, sys, torch
sys.path.insert(0, ".")
import train
from models import BACKBONES

def check(x, limit):
    if len(x) > limit:
        torch.empty(2**42, device=x.device)

def troubled(*size, tiny=BACKBONES["tiny"]):
    def hook(module, inputs, output):
        if module.training and os.environ["RANK"] == "0":
            check(output, 3)
        if output.requires_grad and os.environ["RANK"] == "1":
            output.register_hook(lambda gradient: check(gradient, 1))
    backbone = tiny(*size)
    backbone.body.register_forward_hook(hook)
    return backbone

BACKBONES["tiny"] = troubled
train.main()
"""


def test_on_virtual_gpus_nodes_agree_on_smaller_pieces(flags, assert_same_course, tmp_path):
    """Node 0 runs out of memory going forward, and then node 1 going backward."""
    flags += ["--loss", "adaface", "--batch_size", 16, "--max_steps", 3]
    (tmp_path / "troubled.py").write_text(TROUBLED)
    output = python(
        *torchrun("--nproc_per_node", 2), tmp_path / "troubled.py", *flags, "--gpus", "0,1,2,3", prefix=vgpu()
    )
    run_train(*flags, "--gpus", "cpu,cpu,cpu,cpu", "--out_dir", tmp_path / "one")
    assert output.count("going on with --micro_batches 4") == 1
    assert_same_course(tmp_path / "run", tmp_path / "one")


def test_a_stop_signal_reaches_all_and_torchrun_restarts_a_killed_process(flags, nodes, tmp_path):
    run = tmp_path / "run"
    flags += ["--num_epochs", 10, "--max_steps", 50, "--save_every", 3, "--resume", "auto", "--no_freeze_bn"]
    nodes(*[[*flags, "--out_dir", tmp_path / "calm"]] * 2)

    nodes(flags, flags, status=143, meanwhile=lambda jobs: wait_for(lambda: metrics(run)) and jobs[1].terminate())
    stopped_at = metrics(run)[-1]["step"]
    assert checkpoint_steps(run)[-1] == stopped_at

    launcher = [sys.executable, *torchrun("--nnodes", 2, "--nproc_per_node", 1, "--max_restarts", 2)]
    commands = [map(str, [*launcher, "--node_rank", rank, "train.py", *flags]) for rank in range(2)]
    settings = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    agents = [subprocess.Popen(list(command), **settings) for command in commands]
    try:
        wait_for(lambda: len(metrics(run)) > stopped_at + 4)
        os.kill(children_of(agents[1].pid)[0], signal.SIGKILL)
        outputs = [agent.communicate(timeout=200)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0], "".join(outputs)
    assert "error: another node has stopped" in outputs[0]
    assert [output.count("resumed:") for output in outputs] == [2, 0]
    assert series(run) == series(tmp_path / "calm")
    assert_identical(saved(run), saved(tmp_path / "calm"))


def test_nodes_that_disagree_are_told_before_step_1(flags, nodes, faces, tmp_path):
    for other, message in [
        (["--lr", 0.5], "--lr is 0.0001 on node 0, but 0.5 on node 1"),
        (["--data_path", faces / "val"], "the number of images is 96 on node 0, but 20 on node 1"),
    ]:
        nodes([*flags, "--allow_overlap"], [*flags, "--allow_overlap", *other], status=1)
        assert (tmp_path / "log").read_text().count(f"error: the nodes disagree: {message}") == 2
    assert not (tmp_path / "run").exists()


def test_on_virtual_gpus_compiled_nodes_follow_eager_ones(flags, tmp_path):
    flags += ["--no_freeze_bn", "--gpus", "0,0,1,1", "--batch_size", 16, "--max_steps", 3, "--gradient_dtype", "fp16"]
    flags += ["--num_classes", 200, "--sample_rate", 0.5, "--lr", 1e-5]
    command = [*torchrun("--nproc_per_node", 2), "-m", "examples.center_loss", *flags]
    python(*command, "--out_dir", tmp_path / "eager", prefix=vgpu())
    assert "compiled:" in python(*command, "--compile", "--no_compile_head", prefix=vgpu())
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "eager"), rel=1e-3)


def train_with_a_bias_on_the_first_shard(*flags):
    def build(self):
        for branch in self.head.am_branches:
            branch.bias = torch.nn.Parameter(torch.ones(len(branch.classes)))

    def loss(self, *_):
        return sum(0 * branch.bias.sum() for branch in self.head.am_branches if branch.classes.start == 0)

    run_train(*flags, trainer=modified(build, loss))


def test_a_head_s_parameter_may_get_a_gradient_on_one_node_alone(flags, nodes, tmp_path):
    nodes(*[[train_with_a_bias_on_the_first_shard, *flags, "--max_steps", 2]] * 2)
    assert checkpoint_steps(tmp_path / "run") == [2]


def train_until_node_0_fails_to_score(*flags):
    def train_step(self, batch):
        Trainer.train_step(self, batch)
        if self.nodes.is_main:
            validation.retrieve = Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))

    with pytest.raises((UserError, torch.OutOfMemoryError), match="step 2 is saved"):
        run_train(*flags, trainer=modified(train_step=train_step))


def test_a_validation_that_fails_on_one_node_loses_nothing(flags, nodes, tmp_path):
    nodes(*[[train_until_node_0_fails_to_score, *flags, "--max_steps", 2]] * 2)
    assert checkpoint_steps(tmp_path / "run") == [2]
