"""tools.compare, on real runs whose scores the tests read by themselves."""

import csv
import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import ROOT, call, refused, run_train, series, small_run

from tools import compare
from train import Trainer

NASTY = "=1+1|<b>*a*\nb"
CURVES = {"am": [0.1, 0.6, 0.3], "arcface": [0.2, 0.1, 0.5], "circle": [0.4, 0.2, 0.1]}


class Scripted(Trainer):
    @dataclass(frozen=True)
    class Options(Trainer.Options):
        remark: str = "plain"
        step: int = 1

    def compute_metrics(self, features, data):
        return {"mine": [0, *CURVES[self.options.loss]][self.step] * (1 + self.options.seed / 4)}


def train(faces, run, *more, val=None):
    common = ["--val_path", val or faces / "val", "--max_steps", 3, "--eval_every", 1, "--best_by", "mine"]
    run_train(*small_run(faces, run), *common, *more, trainer=Scripted)
    return run


@pytest.fixture(scope="module")
def runs(faces, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return [
        train(faces, root / f"{loss}-{seed}", "--loss", loss, "--seed", seed, "--log_every", 1 + seed)
        for loss in CURVES
        for seed in (0, 1)
    ]


def table_of(tmp_path, *flags):
    call(compare, *flags, "--out", tmp_path / "table.csv")
    with open(tmp_path / "table.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_three_losses_by_two_seeds(runs, tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    rows = table_of(tmp_path, *runs, runs[0], tmp_path / "notes.txt")
    assert [(row["loss"], row["runs"]) for row in rows] == [(loss, "2") for loss in CURVES]
    assert list(rows[0])[:4] == ["loss", "runs", "start rank1", "start rank1 std"]
    for row, pair in zip(rows, zip(runs[::2], runs[1::2], strict=True), strict=True):
        for score in ("mine", "map", "rank1"):
            curves = np.array([series(run, f"val/{score}") for run in pair])
            for which, step in [("start", 0), ("best", 1 + np.argmax(CURVES[row["loss"]])), ("last", 3)]:
                values = curves[:, step]
                assert float(row[f"{which} {score}"]) == pytest.approx(values.mean())
                assert float(row[f"{which} {score} std"]) == pytest.approx(values.std(ddof=1))
    assert "notes.txt, which is not a run" in capsys.readouterr().err

    call(compare, *runs[:3], "--scores", "mine", "--out", tmp_path / "table.md")
    row = " ".join(capsys.readouterr().out.splitlines()[1].split())
    assert row == "am 2 0.0000 ± 0.0000 0.6750 ± 0.1061 0.3375 ± 0.0530"
    assert (tmp_path / "table.md").read_text().splitlines() == [
        "| loss    | runs | start mine      | best mine       | last mine       |",
        "| ------- | ---- | --------------- | --------------- | --------------- |",
        "| am      | 2    | 0.0000 ± 0.0000 | 0.6750 ± 0.1061 | 0.3375 ± 0.0530 |",
        "| arcface | 1    | 0.0000          | 0.5000          | 0.5000          |",
    ]


@pytest.mark.parametrize("change", ["path", "link", "content", "second set"])
def test_scores_from_different_sets_are_never_averaged(change, faces, tmp_path):
    data, copy = (shutil.copytree(faces, tmp_path / name) for name in ("data", "copy"))
    second = ["--val_path", copy / "val"] if change == "second set" else []
    first = train(data, tmp_path / "a", "--max_steps", 1, *second)
    next((data if change == "content" else copy).glob("val/*/*")).unlink()
    if change == "link":
        (data / "val").rename(data / "gone")
        (data / "val").symlink_to(copy / "val")
    val = copy / "val" if change == "path" else None
    other = train(data, tmp_path / "b", "--max_steps", 1, "--seed", 1, *second, val=val)
    with refused("a and .*b were scored on different validation sets"):
        call(compare, first, other)


def test_what_else_differs_gets_a_row_of_its_own(runs, faces, tmp_path, capsys):
    short = train(faces, tmp_path / "short", "--seed", 2, "--max_steps", 2)
    assert [(row["step"], row["runs"]) for row in table_of(tmp_path, *runs[:2], short)] == [("3", "2"), ("2", "1")]

    train(faces, short, "--resume", "auto", "--seed", 2, "--lr", 0.5)
    assert [row["earlier"] for row in table_of(tmp_path, runs[0], short)] == ["", "lr 0.01 until step 2"]

    edited = shutil.copytree(runs[1], tmp_path / "edited", symlinks=True)
    record = json.loads((edited / "run.json").read_text())
    record["starts"][-1]["checkouts"] = [{"commit": "0123456789", "changes": "changes-1.diff"}]
    (edited / "run.json").write_text(json.dumps(record))
    assert table_of(tmp_path, runs[0], edited)[1]["code"].startswith("0123456 changes-1.diff")
    assert "--ignore code" in capsys.readouterr().err
    assert [row["runs"] for row in table_of(tmp_path, runs[0], edited, "--ignore", "code")] == ["2"]
    table_of(tmp_path, runs[1], edited, "--ignore", "code")
    assert "have the same seed" in capsys.readouterr().err


def test_a_user_s_text_stays_text(runs, faces, tmp_path):
    nasty = train(faces, tmp_path / "nasty", "--remark", NASTY, "--step", 5)
    assert [row["own_step"] for row in table_of(tmp_path, runs[0], nasty)] == ["1", "5"]
    assert [row["remark"] for row in table_of(tmp_path, runs[0], nasty)] == ["plain", f"'{NASTY}"]
    call(compare, runs[0], nasty, "--out", tmp_path / "table.md")
    assert (tmp_path / "table.md").read_text().splitlines()[3].startswith(r"| =1+1\|\<b\>\*a\*\\nb | 5 ")


def test_runs_of_earlier_releases(tmp_path):
    stored = [ROOT / "tests/stored" / name for name in ("format-1", "format-2", "format-2-tables")]
    rows = table_of(tmp_path, *stored)
    assert [float(row["last map"]) for row in rows] == [series(run, "val/map")[-1] for run in stored]


def test_mistakes_are_refused_and_destroy_nothing(runs, tmp_path):
    (tmp_path / "train.csv").write_text("path,label")
    (tmp_path / "notes.md").write_text("| runs | best map | last map |\n\nMy notes.")
    bare = shutil.copytree(runs[0], tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for flags, message in [
        ([*runs, "--out", tmp_path / "train.csv"], "holds something other than a comparison"),
        ([*runs, "--out", tmp_path / "notes.md"], "holds something other than a comparison"),
        ([*runs, "--out", tmp_path / "table.tex"], "end the name in .md"),
        ([*runs, "--scores", "mAP"], "no run has that score; choose from rank1"),
        ([*runs, "--ignore", "los"], "--ignore los"),
        ([runs[0].parent], "is no run, but holds some"),
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path / "train.csv"], "none of these is a run"),
        ([bare], "lacks its checkpoints"),
    ]:
        with refused(message):
            call(compare, *flags)
    assert (tmp_path / "train.csv").read_text() == "path,label"
