"""`build_sampler`: any batch sampler sets the schedule and the batches, and resumes exactly."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from helpers import assert_identical, refused, run_example, run_train, saved, series
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler
from trainer_helpers import assert_resumes_exactly, modified, recorded

import data
from train import Trainer

WEIGHTS = [1.0] * 48 + [0.0] * 48


def sampling(make):
    return modified(build_sampler=lambda self: make())


class FromPythonAndNumPy:
    def __init__(self):
        self.offset = random.randrange(40)

    def __len__(self):
        return 2

    def __iter__(self):
        for _ in range(2):
            yield [*random.sample(range(96), 6), *np.random.randint(40, size=6) + self.offset]


class Distributed(BatchSampler):
    def __init__(self):
        super().__init__(DistributedSampler(range(96), 4, 0), 12, drop_last=True)

    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


class AroundOurs:
    """It does not pass `set_epoch` on."""

    def __init__(self):
        self.ours = data.BatchSampler(np.zeros(24, int), 12, seed=0)

    def __len__(self):
        return len(self.ours)

    def __iter__(self):
        return (batch[::-1] for batch in self.ours)


SAMPLERS = {
    "around ours": AroundOurs,
    "weighted": lambda: BatchSampler(WeightedRandomSampler(WEIGHTS, 24), 12, drop_last=False),
    "own generator": lambda: BatchSampler(
        WeightedRandomSampler(WEIGHTS, 24, generator=torch.Generator().manual_seed(1)), 12, drop_last=True
    ),
    "python and numpy": FromPythonAndNumPy,
    "set_epoch": Distributed,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_resumes_exactly_and_each_epoch_differs(name, flags, tmp_path):
    batches = []

    def train_step(self, batch):
        batches.append(tuple(batch.indices.tolist()))
        Trainer.train_step(self, batch)

    trainer = modified(build_sampler=lambda _: SAMPLERS[name](), train_step=train_step)
    assert_resumes_exactly([*flags, "--num_epochs", 4], tmp_path, trainer, stops=(3, 4))
    assert batches[:7] == batches[7:]
    assert len(set(batches)) == 7


def test_it_sets_the_schedule_and_the_batches(flags, faces, tmp_path, capsys):
    lists = [list(range(start, start + 12))[::-1] for start in (0, 40, 7, 80, 33)]
    _, _, batches = recorded([*flags, "--out_dir", tmp_path / "seen"], sampling(lambda: lists))
    assert [batch.indices.tolist() for batch in batches] == lists[:3]
    more = ["--schedule", "linear", "--val_path", faces / "val"]
    run_train(*flags, *more, "--max_steps", 7, trainer=sampling(lambda: lists))
    run_train(*flags, *more, "--resume", "auto", trainer=sampling(lambda: lists))
    assert series(tmp_path / "run", "train/lr") == pytest.approx([0.01 * (1 - step / 10) for step in range(10)])
    assert len(series(tmp_path / "run", "val/map")) == 4  # at steps 0, 5, 7 and 10
    output = capsys.readouterr()
    assert "2, of 5 batches of 12, from list" in output.out
    assert "an epoch now has" not in output.err


def test_its_draws_reach_neither_the_step_nor_the_workers(flags, tmp_path):
    def loss(self, features, batch):
        return (features * torch.randn_like(features)).mean()

    trainer = modified(loss=loss, build_sampler=lambda _: SAMPLERS["weighted"]())
    run_train(*flags, "--num_epochs", 3, trainer=trainer)
    run_train(*flags, "--num_epochs", 3, "--num_workers", 1, "--out_dir", tmp_path / "ahead", trainer=trainer)
    assert_identical(saved(tmp_path / "run"), saved(tmp_path / "ahead"))


def test_it_is_iterated_when_the_epoch_before_is_over(flags):
    def build_sampler(trainer):
        class Follows:
            def __len__(self):
                return 3

            def __iter__(self):
                steps.append(trainer.step)
                return iter([range(12)] * 3)

        return Follows()

    steps = []
    run_train(*flags, "--num_epochs", 3, "--num_workers", 1, trainer=modified(build_sampler=build_sampler))
    assert steps == [0, 3, 6]
    assert not multiprocessing.active_children()


def test_the_default_sampler_can_be_wrapped(flags, tmp_path):
    def build_sampler(self):
        return list(Trainer.build_sampler(self))

    flags += ["--images_per_identity", 3]
    ours, wrapped = (
        [batch.indices.tolist() for batch in recorded([*flags, "--out_dir", tmp_path / name], trainer)[2]]
        for name, trainer in [("ours", Trainer), ("wrapped", modified(build_sampler=build_sampler))]
    )
    assert ours == wrapped


def test_the_example_balances_the_cameras_on_all_nodes(flags, market, nodes, tmp_path, monkeypatch):
    command, counts, step = ["camera_sampler", *flags, "--data_path", market, "--max_steps", 2], [], Trainer.train_step
    nodes(*[[run_example, *command, "--gpus", "cpu"]] * 2)
    monkeypatch.setattr(
        Trainer, "train_step", lambda it, batch: counts.append(batch.cameras.bincount()) or step(it, batch)
    )
    run_example(*command, "--out_dir", tmp_path / "one")
    assert torch.stack(counts).tolist() == [[4, 4, 4]] * 2
    assert series(tmp_path / "run")[0] == pytest.approx(series(tmp_path / "one")[0], rel=1e-4)


class Claims(list):
    def __len__(self):
        return 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BatchSampler(RandomSampler(range(90)), 12, False), "6 images as batch 8 of 8, .*drop_last=True"),
        (lambda: [range(12), range(13)], "13 images as batch 2 of 2, .*--batch_size of 12"),
        (lambda: WeightedRandomSampler(WEIGHTS, 24), "must yield lists of indices: wrap it in"),
        (list, "has no batches"),
        (lambda: Claims([range(12)]), "yields 1 batches, but its length is 2"),
        (lambda: Claims([range(12)] * 3), "yields more than the 2 batches"),
        (lambda: [range(-1, 11)], "from -1 to 10: yield whole numbers from 0 to 95"),
        (lambda: [range(85, 97)], "from 85 to 96"),
        (lambda: [np.arange(12) / 2], "yields float64"),
    ],
)
def test_one_that_cannot_work_is_refused_before_any_step(make, message, flags, tmp_path):
    with refused(message):
        run_train(*flags, "--num_workers", 1, trainer=sampling(make))
    assert series(tmp_path / "run") == []


def test_one_that_build_sets_is_not_ignored(flags):
    with pytest.raises(AttributeError, match="sampler"):
        run_train(*flags, trainer=modified(build=lambda self: setattr(self, "sampler", [range(12)])))
    with refused("too late for the schedule: return it from build_sampler"):
        run_train(*flags, trainer=modified(build=lambda self: setattr(self.datasets, "sampler", [range(12)])))


def test_one_that_fails_in_a_later_epoch_loses_no_step(flags, tmp_path):
    class Shrinks:
        def __len__(self):
            return 8

        def set_epoch(self, epoch):
            self.size = 12 - epoch

        def __iter__(self):
            return iter([range(self.size)] * 8)

    with refused("the Shrinks that build_sampler returns yields 11 images.*step 8 is saved"):
        run_train(*flags, "--num_workers", 1, trainer=sampling(Shrinks))
