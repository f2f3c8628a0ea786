"""Spare memory saves the head its fourth matrix product, and changes no bit of any result."""

import random

import pytest
import torch
from dense import whole
from head_helpers import SGD, make_batch, make_head, run
from helpers import assert_identical, run_train, saved

import heads.memory
import utils.options
from heads import HeadSGD, ShardedHead
from heads.tiled.sweep import Sweep
from train import Trainer


@pytest.fixture
def recomputed(monkeypatch):
    """Gets an entry for each tile whose probabilities are computed a second time."""
    tiles, recall = [], Sweep.recall

    def counting(sweep, tile, weights):
        result = recall(sweep, tile, weights)
        if not any(result[0].dexp_dproduct.data_ptr() == kept.data_ptr() for kept in sweep.workspace.kept):
            tiles.append(tile)
        return result

    monkeypatch.setattr(Sweep, "recall", counting)
    return tiles


@pytest.mark.parametrize("seed", range(12))
def test_no_result_depends_on_how_much_is_kept(seed, monkeypatch, recomputed):
    draw = random.Random(seed)
    options = {"loss": draw.choice(["am", "softmax", "circle"]), "sub_centers": draw.choice([1, 1, 2])}
    options |= {"sample_rate": draw.choice([1, 0.6]), "center_dtype": draw.choice([None, torch.bfloat16])}
    compiles, autocast, size = draw.random() < 0.3, draw.random() < 0.3, draw.choice([7, 12])
    probabilities = 400 * options["sample_rate"] * options["sub_centers"] * size * (2 if autocast else 4)  # bytes
    options["workspace_mib"] = 1.5 * probabilities / 2**20

    def train(spare_bytes):
        head = make_head(400, 1, options["center_dtype"] or torch.float32, **options)
        if compiles:
            monkeypatch.setattr(torch, "compile", lambda function, **_: function)
            head.compile()
        head.am_branches[0].engine.spare_bytes = int(spare_bytes)
        optimizer = HeadSGD(head, **SGD)
        for _ in range(2):
            recomputed.clear()
            with torch.autocast("cpu", enabled=autocast):
                run(head, "tiled", *make_batch(head, size))
            optimizer.step()
        return [whole(head), *(state["momentum_buffer"] for state in optimizer.state.values())], len(recomputed)

    (expected, with_none), (partly, with_some), (wholly, with_plenty) = map(train, [0, probabilities / 4, 2**30])
    assert with_none > with_some > with_plenty == 0
    assert_identical(partly, expected)
    assert_identical(wholly, expected)


@pytest.fixture
def crowded(flags, monkeypatch):
    """Flags for more classes than the default workspace can keep the probabilities of."""
    monkeypatch.setattr(utils.options, "WORKSPACE_MIB", 0.05)
    return [*flags, "--num_classes", 4000, "--max_steps", 5]


@pytest.mark.parametrize(("more", "expected"), [([], False), (["--workspace_mib", 0.05], True)])
def test_a_run_takes_three_products_unless_it_is_given_a_limit(crowded, recomputed, more, expected):
    took_a_fourth_product = []

    class Watched(Trainer):
        def train_step(self, batch):
            recomputed.clear()
            super().train_step(batch)
            took_a_fourth_product.append(bool(recomputed))

    run_train(*crowded, *more, trainer=Watched)
    assert took_a_fourth_product == [expected] * 5


def test_a_run_resumes_exactly_with_another_amount_of_spare_memory(crowded, tmp_path, monkeypatch):
    run_train(*crowded, "--out_dir", tmp_path / "unbroken")
    run_train(*crowded, "--max_steps", 2)
    monkeypatch.setattr(heads.memory, "device_bytes", lambda _: 50_000)
    run_train(*crowded, "--resume", "auto")
    assert_identical(saved(tmp_path / "run"), saved(tmp_path / "unbroken"))


@pytest.mark.parametrize(("size", "spare"), [(16_000, 2000), (4000, 500), (3200, 100), (3000, 0), (1600, 0)])
def test_the_shards_of_a_device_share_an_eighth_of_it_and_stay_within_half(size, spare, monkeypatch):
    """In KiB. Each of the two has 200 of centres, and a workspace of 150."""
    monkeypatch.setattr(heads.memory, "device_bytes", lambda _: size * 1024)
    head = ShardedHead(128, 800, ["cpu", "cpu"], workspace_mib=150 / 1024)
    head.use_spare_memory()
    assert [branch.engine.spare_bytes for branch in head.am_branches] == [spare * 512] * 2
