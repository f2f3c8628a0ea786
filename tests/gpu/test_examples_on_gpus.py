"""Added modules and added heads on the CUDA path."""

import pytest
from helpers import assert_same_change, refused, run_example, run_train, saved, series
from torch import nn

from train import Trainer


@pytest.mark.parametrize(("name", "term"), [("center_loss", "train/center"), ("part_heads", "train/part0")])
def test_gpus_micro_batches_and_other_gpus_give_the_cpu_s_result(name, term, flags, frozen, gpus, tmp_path):
    command = [name, *flags, *frozen, "--max_steps", 6]
    run_example(*command, "--gpus", "cpu", "--out_dir", tmp_path / "start", "--max_steps", 0)
    run_example(*command, "--gpus", "cpu", "--out_dir", tmp_path / "cpu")
    run_example(*command, "--micro_batches", 2, "--max_steps", 3)
    run_example(*command, "--resume", "auto", "--gpus", ",".join(str(gpu.index) for gpu in gpus[:0:-1]))
    for tag in ("train/loss", term):
        assert series(tmp_path / "run", tag) == pytest.approx(series(tmp_path / "cpu", tag), rel=5e-3)  # for TF32
    assert_same_change(*(saved(tmp_path / each) for each in ("run", "cpu", "start")), 2e-2)


def test_a_forgotten_module_that_is_still_on_the_host_is_named(flags):
    class Forgets(Trainer):
        def build(self):
            super().build()
            self.extra = nn.Linear(16, 1)

        def compute_loss(self, features, batch):
            return super().compute_loss(features, batch) + self.extra(features).mean()

    with refused("the host holds a parameter .* in self.extra that was never added"):
        run_train(*flags, trainer=Forgets)
