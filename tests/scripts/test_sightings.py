"""Matches within one sighting count nowhere."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gallery_helpers import dense_open_set, dense_threshold, table
from helpers import call, refused, run_train, scores_of
from photo_helpers import HALVES, write_blocks, write_model
from scoring_helpers import literal_retrieval

import identify
from data import open_training_set
from embed import load_model
from tools import audit, prepare
from utils.evaluation.retrieval import Embedded

pytest.importorskip("onnxruntime")
MODEL = ["model.onnx", *HALVES, "--gpus", "cpu"]


@pytest.fixture(autouse=True)
def herds(tmp_path, monkeypatch):
    """Twelve individuals in six images each. A sighting has two images each of two of them."""
    monkeypatch.chdir(tmp_path)
    write_model(Path("model.onnx"))
    paths = []
    for place, path in enumerate(write_blocks(Path("herds"), range(10, 22), range(6), noise=70)):
        paths.append(path.rename(path.with_name(f"day{place // 12}{place % 6 // 2}_{path.name}")))
    rows = [f"{path},{path.parent.name},{path.name[:5]}" for path in paths]
    Path("t.csv").write_text("\n".join(["path,label,Encounter ID", *rows]))
    Path("titled.csv").write_text("\n".join(["path,label,trip", *rows]))
    Path("column.toml").write_text('path = "titled.csv"\nsighting = "trip"')
    Path("pattern.toml").write_text("path = \"herds\"\nname_pattern = '(?P<sighting>.*)_'")
    vectors = load_model("model.onnx", gpus="cpu", mean=[0.5] * 3, std=[0.5] * 3).embed(paths)
    places = torch.arange(72)
    return Embedded(torch.tensor(vectors), places // 6, places, places // 12 * 3 + places % 6 // 2)


@pytest.mark.parametrize("source", ["t.csv", "column.toml", "pattern.toml", "packed"])
def test_scores_and_their_thresholds(source, herds):
    call(prepare, "--data_path", "t.csv", "--out", "packed", "--num_workers", 0)
    scores, flattered = (scores_of(*MODEL, "--val_path", each) for each in (source, "herds"))
    rank1, _, _, mean_ap, *_ = literal_retrieval(herds, herds)
    assert (scores["rank1"], scores["map"]) == pytest.approx((rank1, mean_ap))
    assert scores["map"] != pytest.approx(flattered["map"], abs=1e-3)
    expected = dense_open_set(herds, herds)
    assert scores["tpir_at_fpir_1e-1"] == pytest.approx(expected["tpir_at_fpir_1e-1"])


def test_a_gallery_s_threshold(herds):
    products = (herds.features @ herds.features.T).numpy()
    for numbers in (herds.identities, herds.sightings):
        products[np.equal.outer(numbers.numpy(), numbers.numpy())] = -2
    flags = ["--checkpoint", *MODEL, "--num_workers", 0]
    call(identify, *flags, "--gallery", "t.csv", "--save", "g.npz")
    for fpir in (0.1, 0.5, 0.8):
        call(identify, *flags, "--gallery", "g.npz", "--unseen", "--fpir", fpir, "--query", "t.csv", "--out", "out")
        threshold = json.loads(Path("out/identify.json").read_text())["threshold"]
        assert threshold == pytest.approx(dense_threshold(products.max(1).tolist(), fpir), abs=3e-6)


def test_only_identities_with_two_sightings_are_held_out_and_the_audit_keeps_the_column(flags):
    rows = Path("t.csv").read_text().splitlines()
    once = [row.rpartition(",")[0] + ",day" for row in rows[25:]]
    Path("t.csv").write_text("\n".join(rows[:25] + once))
    with refused("4 of the 12 identities have two sightings"):
        run_train(*flags, "--data_path", "t.csv", "--hold_out", 3)
    run_train(*flags, "--data_path", "t.csv", "--hold_out", 2, "--max_steps", 1)
    assert set(map(json.loads, Path("run/held_out.jsonl").read_text().split())) < {"p10", "p11", "p12", "p13"}
    call(audit, "--checkpoint", "run", "--out", "out", "--threshold", -1, "--keep_unknown", "--num_workers", 0)
    assert [row["sighting"] for row in table("out/passed.csv")] == [row["Encounter ID"] for row in table("t.csv")]


def test_a_pattern_that_finds_no_sighting_is_refused():
    Path("wrong.toml").write_text("path = \"herds\"\nname_pattern = 'trip(?P<sighting>.*)_'")
    with refused("name_pattern"):
        open_training_set(Path("wrong.toml"))
