"""Runs that earlier releases stored. Never make these folders anew: a later format gets a folder of its own."""

import json
import shutil

import pytest
import torch
from helpers import (
    ROOT,
    assert_identical,
    call,
    metrics,
    refused,
    run_train,
    saved,
    scores_of,
    series,
    speck,
    write_identities,
    write_muddled_specks,
    write_specks,
)
from torch.nn import BatchNorm1d
from trainer_helpers import Untrained

import export
from embed import load_model
from models import BACKBONES
from utils.checkpoint.run_folder import checkpoint_path
from utils.checkpoint.storage import add_to_manifest

HELD_OUT = ["person3", "person5", "person7"]  # by the runs that had --hold_out, which came after format 1


@pytest.fixture
def run(name, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "speck", speck)
    return shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "run", symlinks=True)


@pytest.fixture
def people(tmp_path):
    return write_specks(tmp_path / "people")


def write_tables_of_specks(people):
    views = [(person, view, f"person{person}/{view}.ppm") for person in range(9) for view in range(4)]
    animals = [f"{path},kind{person},a{person}{view // 2}" for person, view, path in views if person < 5]
    boxes = [f"{path},p{person},{'tr' if view else 'te'},0,0,4,4" for person, view, path in views if person >= 5]
    (people / "animals.csv").write_text("\n".join(["file,class,animal_id", *animals]))
    (people / "boxes.csv").write_text("\n".join(["path,label,split,x,y,w,h", *boxes]))
    return [people / "animals.csv", people / "boxes.csv"]


def with_a_neck_for_each_slice(*arguments):
    """As when these runs were made. A BatchNorm with a forward of its own does not get the whole batch."""
    backbone = speck(*arguments)
    backbone.neck.__class__ = type("OfASlice", (BatchNorm1d,), {"forward": lambda *both: BatchNorm1d.forward(*both)})
    return backbone


def held_out(*flags):
    return list(run_train(*flags, trainer=Untrained).datasets.validation["hold_out"].class_names)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-held-out", "format-3"])
def test_it_opens_whole(name, run, people, tmp_path, monkeypatch):
    stored, data = metrics(run), [] if name in ("format-1", "format-2") else ["--data_path", people]
    assert scores_of(run, *data)["map"] == pytest.approx(stored[-1]["val/map"], abs=2e-3)
    call(export, "--checkpoint", run, "--out", tmp_path / "model.pt")
    exported = torch.load(checkpoint_path(run, 4) / ("backbone.pt" if name == "format-1" else "ema.pt"))
    assert_identical(torch.load(tmp_path / "model.pt"), exported)
    shutil.rmtree(checkpoint_path(run, 4))
    today = shutil.copytree(run, tmp_path / "today", symlinks=True)
    run_train("--resume", today, "--max_steps", 4, *data)
    assert series(today)[:2] == [line["train/loss"] for line in stored[:2]]
    assert series(today, "train/skipped_steps")[2:] == [0, 0]

    monkeypatch.setitem(BACKBONES, "speck", with_a_neck_for_each_slice)  # so that the stored steps can be repeated
    run_train("--resume", run, "--max_steps", 4, *data)
    assert series(run) == pytest.approx([line["train/loss"] for line in stored], rel=1e-3)
    assert scores_of(run)["map"] == pytest.approx(stored[-1]["val/map"], abs=2e-3)
    if name != "format-1":
        key = "body.3.weight"  # under Adam, rounding alone moves the biases before a BatchNorm
        torch.testing.assert_close(saved(run)[f"ema/{key}"], exported[key], atol=1e-4, rtol=0)

    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format_version": 4}))
    with refused("has format 4, newer than 3: update shardhead"):
        run_train("--resume", run)


@pytest.mark.parametrize("name", ["format-2-held-out", "format-3"])
def test_its_held_out_identities_are_never_trained_ones(run, people, tmp_path):
    assert held_out("--resume", run, "--data_path", people) == HELD_OUT
    new = ["--data_path", people, "--pretrained", run, "--backbone", "speck", "--image_size", 8, "--feature_dim", 4]
    new += ["--batch_size", 8, "--gpus", "cpu", "--out_dir", tmp_path / "new"]
    with refused("have seen 6 of these identities.* leaves 3"):
        held_out(*new, "--hold_out", 4)
    write_identities(tmp_path / "more", range(30), 2)
    newcomers = [path.rename(people / path.name) for path in sorted((tmp_path / "more").iterdir())[10:]]
    assert not {f"person{number}" for number in (0, 1, 2, 4, 6, 8)} & set(held_out(*new, "--hold_out", 23))

    for folder in (*newcomers, people / "person5"):
        shutil.rmtree(folder)
    assert scores_of(run, "--data_path", people)["queries"] == 8
    assert held_out("--resume", run, "--data_path", people) == ["person3", "person7"]


@pytest.mark.parametrize("name", ["format-2-tables"])
def test_one_whose_tables_are_now_refused_resumes_with_descriptions(run, people, tmp_path, monkeypatch):
    """Release 8faf59b trained it on these two tables: on the column `class`, on all rows and on whole photos."""
    tables, stored = write_tables_of_specks(people), metrics(run)
    with refused("could be the label"):
        run_train("--resume", run, "--data_path", *tables)
    lines = ['label = "class"'], ['where = { split = ["tr", "te"] }', "box = {}"]
    descriptions = [table.with_suffix(".toml") for table in tables]
    for table, description, more in zip(tables, descriptions, lines, strict=True):
        description.write_text("\n".join([f'path = "{table.name}"', *more]))
    assert scores_of(run, "--data_path", *descriptions)["map"] == pytest.approx(stored[-1]["val/map"], abs=2e-3)
    shutil.rmtree(checkpoint_path(run, 4))
    monkeypatch.setitem(BACKBONES, "speck", with_a_neck_for_each_slice)
    run_train("--resume", run, "--max_steps", 3, "--data_path", *descriptions)
    run_train("--resume", run, "--max_steps", 4)
    assert series(run) == pytest.approx([line["train/loss"] for line in stored], rel=1e-3)


@pytest.mark.parametrize("name", ["format-3-muddled"])
def test_one_on_sets_that_are_now_read_otherwise_keeps_its_classes_and_its_validation(run, tmp_path, capsys):
    sets, stored, classes = write_muddled_specks(tmp_path / "sets"), metrics(run), (run / "classes.jsonl").read_text()
    assert all(name in classes for name in ("one/N1", "two/N1", "animals.csv/1", "lines.txt/1"))
    (run / "run.json").write_text((run / "run.json").read_text().replace("/tmp/sets", str(tmp_path / "sets")))
    shutil.rmtree(checkpoint_path(run, 4))
    for step in (3, 4):
        run_train("--resume", run, "--max_steps", step)
    assert (run / "classes.jsonl").read_text() == classes
    assert held_out("--resume", run) == ["one/#recycle", "one/ada"]
    assert series(run) == pytest.approx([line["train/loss"] for line in stored], rel=1e-3)
    for tag in ("val/hold_out/map", "val/one/map"):
        assert series(run, tag)[-1] == pytest.approx(stored[-1][tag], abs=2e-3)
    assert "are training images" in capsys.readouterr().err
    assert scores_of(run, "--allow_overlap")["one"]["map"] == pytest.approx(stored[-1]["val/one/map"], abs=2e-3)
    for step, has_pictures in ((2, True), (4, False)):
        stored = torch.load(checkpoint_path(run, step) / "identities.pt")
        assert any(each["thumbnails"] for each in (*stored["trained"], stored["held_out"])) == has_pictures
    validation = run_train(
        "--resume", run, "--val_path", shutil.copytree(sets[0], tmp_path / "new"), "--allow_overlap", trainer=Untrained
    ).datasets.validation
    assert list(validation["new"].class_names) == ["Ada", "N1", "eve"]
    for attempt in (lambda: scores_of(run), lambda: run_train("--resume", run, "--val_path", sets[1])):
        with refused("are training images"):
            attempt()


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_one_without_a_hold_out_gets_none_of_its_own_classes(run, faces, tmp_path):
    new = ["--pretrained", run, "--backbone", "speck", "--image_size", 8, "--feature_dim", 4, "--gpus", "cpu"]
    for number in range(12):
        shutil.copytree(faces / f"train/person{number:02}", tmp_path / f"data/{number}")
    flags = ["--data_path", tmp_path / "data", "--hold_out", 3]
    assert held_out(*new, *flags, "--batch_size", 8) == ["9", "10", "11"]
    with refused("began without it, and has trained on all"):
        held_out("--resume", run, *flags)


@pytest.mark.parametrize("name", ["format-2-held-out"])
def test_what_an_older_run_can_no_longer_know_is_said(run, people, tmp_path, capsys):
    folder = checkpoint_path(run, 4)
    options = json.loads((folder / "manifest.json").read_text())["options"]
    add_to_manifest(folder, {"options": options | {"pretrained": "parent", "data_path": str(tmp_path / "gone")}})
    new = ["--pretrained", run, "--backbone", "speck", "--image_size", 8, "--feature_dim", 4, "--gpus", "cpu"]
    assert held_out(*new, "--data_path", people, "--hold_out", 3, "--batch_size", 8) == HELD_OUT
    said = capsys.readouterr().err
    assert "gone no longer has them, so they can't be recognised under other names" in said
    assert f"parent, from which {run} started, is not there" in said


@pytest.mark.parametrize("name", ["format-2"])
def test_an_average_that_is_mostly_the_initial_weights_is_not_used(run, capsys):
    folder = checkpoint_path(run, 4)
    options = json.loads((folder / "manifest.json").read_text())["options"]
    add_to_manifest(folder, {"options": options | {"ema": 0.999}})
    assert_identical(dict(load_model(run).backbone().state_dict()), dict(torch.load(folder / "backbone.pt")))
    assert "100% of the moving average" in capsys.readouterr().err
