"""tools/audit.py, against dense references."""

import base64
import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import data_of
from helpers import ROOT, call, part, refused, run_train, saved, small_run, speck
from photo_helpers import write_blocks
from PIL import Image
from scoring_helpers import Largest
from torch.nn.functional import normalize

from data import open_training_set
from embed import load_model
from models import BACKBONES, build_backbone
from tools import audit, prepare, search
from tools.auditing import features, scores

CPUS = [torch.device("cpu")] * 3


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 7)
    monkeypatch.setitem(search.TILE, "cpu", 7 * 3)
    monkeypatch.setattr(features, "BLOCK_ROWS", 20)
    monkeypatch.setattr(scores, "BLOCK_ROWS", 5)


@pytest.fixture(scope="module")
def run(faces, tmp_path_factory):
    run = tmp_path_factory.mktemp("audited")
    learns = ["--optimizer", "adamw", "--lr", 3e-3, "--schedule", "cosine", "--num_epochs", 8]
    run_train(*small_run(faces, run), *learns, "--log_every", 99)
    return run


def run_audit(run, out, *flags):
    call(audit, "--checkpoint", run, "--out", out, "--gpus", "cpu,cpu,cpu", "--num_workers", 0, *flags)
    return table(out / "images.csv")


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def contents(labelled):
    """Each image's class and pixels."""
    images, names = labelled.images, labelled.class_names
    return sorted((str(names[label]), images.load(i).tobytes()) for i, label in enumerate(labelled.labels))


def assert_equals_dense(rows, state, names, name="tiny", side=16, sub_centers=1, mirror=True):
    """`names` are the classes of the head's first rows."""
    centers = normalize(state["head/weight"].float()).unflatten(0, (-1, sub_centers))[: len(names)]
    backbone = build_backbone(name, centers.shape[2], (side, side)).eval()
    backbone.load_state_dict(part(state, "backbone/"))
    images = [Image.open(row["path"]).resize((side, side), Image.Resampling.BICUBIC) for row in rows]
    pixels = torch.from_numpy(np.stack(images))
    with torch.no_grad():
        embedded = sum(backbone(backbone.normalize(view)) for view in [pixels, pixels.flip(2)][: 1 + mirror])
    every = torch.einsum("nd,ckd->nck", normalize(embedded), centers)
    labels = torch.tensor([names.index(row["label"]) for row in rows])
    dominant = [every[labels == c, c].argmax(1).bincount(minlength=1).argmax() for c in range(len(names))]
    for row, label, cosines in zip(rows, labels, every[:, range(len(names)), dominant], strict=True):
        assert float(row["cosine"]) == pytest.approx(float(cosines[label]), abs=1e-3)
        cosines[label] = -2
        assert float(row["nearest_cosine"]) == pytest.approx(float(cosines.max()), abs=1e-3)
        assert cosines[names.index(row["nearest_class"])] > cosines.max() - 1e-3
    assert [float(row["cosine"]) for row in rows] == sorted(float(row["cosine"]) for row in rows)


def people(numbers, prefix=""):
    return [f"{prefix}person{number:02}" for number in numbers]


def test_classes_are_matched_by_name_and_nothing_is_passed_over_in_silence(run, faces, tmp_path, capsys):
    root = shutil.copytree(faces / "train", tmp_path / "data")
    shutil.rmtree(root / "person00")
    shutil.copytree(faces / "val/person00", root / "a stranger")
    (root / "alone").mkdir()
    shutil.copy(faces / "val/person01/0.png", root / "alone")
    (root / "person03/2.png").write_bytes(b"not an image")
    (root / "person05/1.png").rename(root / "person09/wrong.png")
    rows = run_audit(run, tmp_path / "out", "--data_path", root, "--batch_size", 1, "--threshold", -1)
    assert len(rows) == 87
    assert_equals_dense(rows, saved(run), people(range(12)))
    assert str(root / "person09/wrong.png") in [row["path"] for row in rows[:3]]
    assert [row["label"] for row in table(tmp_path / "out/held_out.csv")] == ["a stranger"] * 4
    left_out = [(Path(row["path"]).name, row["label"]) for row in table(tmp_path / "out/not_audited.csv")]
    assert left_out == [("2.png", "person03"), ("0.png", "alone")]
    output = capsys.readouterr()
    assert "unknown to the run: 4 images of 1 classes" in output.out
    assert "1 images that are alone" in output.out
    assert "1 damaged images" in output.out
    assert "person03/2.png is not an image" in output.err
    assert len(table(tmp_path / "out/passed.csv")) == 87
    run_audit(run, tmp_path / "all", "--data_path", root, "--threshold", -1, "--keep_unknown", "--num_workers", 1)
    assert len(table(tmp_path / "all/passed.csv")) == 92


def test_a_run_with_every_flag_that_changes_its_centers(flags, faces, tmp_path):
    shaping = ["--data_path", faces / "train", faces / "val", "--min_images", 5, "--hold_out", 2, "--flipped_classes"]
    head = ["--sub_centers", 3, "--center_dtype", "bf16", "--num_classes", 60, "--ema", 0.9, "--flip", 0]
    run_train(*flags, "--shared_names", "apart", *shaping, *head, "--max_steps", 4)
    rows = run_audit(tmp_path / "run", tmp_path / "out")
    names = sorted({row["label"] for row in rows})
    assert len(names) == 10
    assert set(names) < set(people(range(12), "train/"))
    assert_equals_dense(rows, saved(tmp_path / "run"), names, sub_centers=3, mirror=False)
    assert len(table(tmp_path / "out/held_out.csv")) == 2 * 8 + 20
    with refused("knows none of them.*name all its sets together"):
        run_audit(tmp_path / "run", tmp_path / "out", "--data_path", faces / "train")


def test_held_out_identities_are_compared_with_the_classes_means(flags, tmp_path):
    write_blocks(root := tmp_path / "data", range(12), range(8), noise=10)
    run_train(
        *flags,
        "--data_path",
        root,
        "--flip",
        0,
        "--hold_out",
        3,
        "--optimizer",
        "adamw",
        "--lr",
        3e-3,
        "--num_epochs",
        8,
    )
    one, other, third = map(json.loads, (tmp_path / "run/held_out.jsonl").read_text().splitlines())
    (root / one / "0.png").rename(root / other / "wrong.png")
    (root / "twin").mkdir()
    for view in range(4):
        (root / third / f"{view}.png").rename(root / f"twin/{view}.png")
    run_audit(tmp_path / "run", tmp_path / "out")
    rows, files = table(tmp_path / "out/held_out.csv"), sorted(root.glob("*/*"))
    assert len(rows) == 24
    assert (rows[0]["path"], rows[0]["nearest_class"]) == (str(root / other / "wrong.png"), one)
    assert {third, "twin"} in [{row["class"], row["other_class"]} for row in table(tmp_path / "out/classes.csv")]
    vectors = dict(zip(files, torch.tensor(load_model(tmp_path / "run", gpus="cpu").embed(files)), strict=True))
    for row in rows:
        path, cosines = Path(row["path"]), {}
        for folder in root.iterdir():
            rest = sum(vectors[each] for each in folder.iterdir() if each != path)
            cosines[folder.name] = float(vectors[path] @ rest / rest.norm())
        assert float(row["cosine"]) == pytest.approx(cosines.pop(row["label"]), abs=1e-3)
        assert float(row["nearest_cosine"]) == pytest.approx(max(cosines.values()), abs=1e-3)


def test_a_weak_model_s_pairs_come_with_a_warning_first(run, flags, tmp_path, capsys):
    run_audit(run, tmp_path / "good")
    assert "too weak" not in capsys.readouterr().err
    run_train(*flags, "--max_steps", 0)
    run_audit(tmp_path / "run", tmp_path / "out")
    assert "too weak for its pairs" in data_of(tmp_path / "out/index.html")["warnings"][0]
    assert "too weak for its pairs" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["folder", "records"])
def test_decisions_as_a_spreadsheet_saves_them_correct_the_set(kind, run, faces, tmp_path):
    source = faces / "train"
    if kind == "records":
        call(prepare, "--data_path", source, "--out", source := tmp_path / "records", "--num_workers", 0)
    worst = run_audit(run, tmp_path / "out", "--data_path", source)
    new_labels = {worst[0]["path"]: worst[0]["label"], worst[-1]["path"]: "", worst[-2]["path"]: "=new"}
    lines = [
        "My decisions",
        "New Label;Path;LABEL;Box",
        "person01;;person02;",
        ";;;",
        "'NA;;person03;",
        "person03;;person04;",
    ]
    lines += [f"{new_labels[row['path']]};{row['path']};{row['label']};" for row in worst if row["path"] in new_labels]
    (tmp_path / "d.csv").write_text("\r\n".join(lines), "utf-8-sig")
    data, renamed = open_training_set(source), {"person02": "person01", "person03": "NA", "person04": "person03"}
    for out, threshold in [("out", []), ("strict", ["--threshold", worst[3]["cosine"]])]:
        flags = ["--data_path", source, "--apply", tmp_path / "d.csv", "--gpus", "cpu", "--num_workers", 0, *threshold]
        call(audit, "--checkpoint", run, "--out", tmp_path / out, *flags)
        expected, dropped = [], [row["path"] for row in worst[1:3] if threshold]
        for index, label in enumerate(data.class_names[label] for label in data.labels):
            if (name := new_labels.get(data.images.name(index), renamed.get(label, label))) and (
                data.images.name(index) not in dropped
            ):
                expected.append((name, data.images.load(index).tobytes()))
        passed = tmp_path / out / ("passed.csv" if kind == "folder" else "passed")
        assert contents(open_training_set(passed)) == sorted(expected)


def test_a_corrected_table_keeps_its_boxes_and_a_name_keeps_its_spaces(run, faces, tmp_path):
    root = shutil.copytree(faces / "train", tmp_path / "data")
    (root / "person00/7.png").write_text("damaged")
    rows = [f'{path},{path.parent.name},"[0, {top}, 9, 12]"' for path in sorted(root.glob("*/*")) for top in (0, 2)]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,box_xyxy", *rows]))
    (tmp_path / "d.csv").write_text(f"path,label,box,new_label\n{rows[1]},other")
    flags = ["--checkpoint", run, "--apply", tmp_path / "d.csv"]
    call(audit, *flags, "--data_path", tmp_path / "t.csv", "--out", tmp_path / "out")
    expected = table(tmp_path / "t.csv")
    expected[1]["label"] = "other"
    assert table(tmp_path / "out/passed.csv") == expected

    (root / "person01").rename(root / "a ")
    (tmp_path / "d.csv").write_text(f'path,label,box,new_label\n"{root}/a /0.png","a ",,"a "')
    call(audit, *flags, "--data_path", root, "--out", tmp_path / "spaces")
    assert len(open_training_set(tmp_path / "spaces/passed").class_names) == 12


def test_decisions_about_other_data_are_refused(run, tmp_path):
    for text, message in [
        ("path,label\na.png,b", "lacks the columns"),
        ("path,label,box,new_label\n,nobody,,x", "row 2: the data has no class 'nobody'"),
        ("path,label,box,new_label\n/gone.png,person01,,x", "row 2: the data has no /gone.png"),
        ("path,label,box,new_label\n,person01,,", "row 2: it has neither"),
        ("path,label,box,new_label\n/gone.png,person01", "row 2: it ends too early"),
    ]:
        (tmp_path / "d.csv").write_text(text)
        with refused(message):
            run_audit(run, tmp_path / "out", "--apply", tmp_path / "d.csv")
    assert not (tmp_path / "out").exists()


def test_plain_softmax(flags, tmp_path):
    run_train(*flags, "--loss", "softmax", "--max_steps", 3)
    assert_equals_dense(run_audit(tmp_path / "run", tmp_path / "out"), saved(tmp_path / "run"), people(range(12)))


def test_format_1(faces, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "speck", speck)
    for number in (2, 7):
        shutil.copytree(faces / f"train/person{number:02}", tmp_path / f"data/{number}")
    rows = run_audit(ROOT / "tests/stored/format-1", tmp_path / "out", "--data_path", tmp_path / "data")
    checkpoint = ROOT / "tests/stored/format-1/checkpoints/step-000000004"
    state = {f"backbone/{key}": value for key, value in torch.load(checkpoint / "backbone.pt").items()}
    state["head/weight"] = torch.cat([torch.load(checkpoint / f"head-{rows}.pt")["weight"] for rows in ("0-5", "5-9")])
    assert_equals_dense(rows, state, list("012345678"), "speck", 8, mirror=False)


def clusters(identities, labels):
    """Features that lie around their identity's direction."""
    draw = torch.Generator().manual_seed(0)
    directions = normalize(torch.randn(max(identities) + 1, 64, generator=draw))
    rows = normalize(directions[identities] + 0.07 * torch.randn(len(labels), 64, generator=draw))
    return features.Features(rows.half().numpy(), np.arange(len(labels)), np.array(labels), {})


def test_split_and_mixed_classes_are_found_and_stray_images_are_neither():
    members = {label: [label] * 8 for label in range(0, 30, 2)}
    members |= {4: [2] * 5, 20: [2] * 3, 28: [10] * 8, 31: [31]}  # one identity in three classes, and one in two
    members |= {6: [6, 7] * 4 + [6], 12: [12, 13, 15] * 5, 16: [16] * 8 + [40, 41, 42, 43]}
    labels = [label for label, each in members.items() for _ in each]
    found = clusters([identity for each in members.values() for identity in each], labels)
    rows = {label: torch.tensor(found.rows[found.labels == label]).float() for label in members}
    inner = {label: (each @ each.T)[*torch.triu_indices(len(each), len(each), 1)] for label, each in rows.items()}
    typical = torch.stack([cosines.mean() for cosines in inner.values() if len(cosines)]).median()
    within = {label: torch.cat([cosines, typical[None]]).mean() for label, cosines in inner.items()}

    pairs = scores.find_pairs(found, CPUS)
    assert sorted(pair[1:] for pair in pairs) == [(2, 4), (2, 20), (4, 20), (10, 28)]
    dense = [float((rows[a] @ rows[b].T).mean() / (within[a] * within[b]).sqrt()) for _, a, b in pairs]
    assert [pair.cosine for pair in pairs] == pytest.approx(sorted(dense, reverse=True), abs=1e-4)

    mixed = {each.label: each for each in scores.find_mixed(found)}
    assert sorted(mixed) == [6, 12]
    assert (mixed[6].smaller - labels.index(6)).tolist() == [1, 3, 5, 7]
    assert len(mixed[6].larger) == 5


def test_no_tensor_grows_with_images_times_classes(monkeypatch):
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 300)
    monkeypatch.setitem(search.TILE, "cpu", 300 * 300)
    monkeypatch.setattr(features, "BLOCK_ROWS", 1500)
    monkeypatch.setattr(scores, "BLOCK_ROWS", 1500)
    found = clusters(list(range(1500)), list(range(1500)))
    with Largest() as largest:
        scores.score_images(found, torch.tensor(found.rows).float(), CPUS[:1])
        scores.find_pairs(found, CPUS[:1])
        scores.find_mixed(found)
    assert largest.size <= 2 * 1500 * 64


@pytest.mark.parametrize(("kind", "result"), [("folder", "passed.csv"), ("records", "passed"), ("both", "passed")])
def test_what_passes_trains_from_another_folder(kind, result, flags, faces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(faces / "val", "folder")
    call(prepare, "--data_path", faces / "train", "--out", "records", "--num_workers", 0)
    sources = ["folder", "records"] if kind == "both" else [kind]
    run_train(*flags, "--data_path", *sources, "--max_steps", 1, "--shared_names", "apart")
    threshold = run_audit("run", Path("out"))[5]["cosine"]
    rows = run_audit("run", Path("out"), "--data_path", *sources, "--threshold", threshold)
    kept = {row["path"] for row in rows if float(row["cosine"]) >= float(threshold)}
    assert len(kept) == len(rows) - 5

    expected = []
    for source in sources:
        whole = open_training_set(tmp_path / source)
        for index in (index for index in range(len(whole.labels)) if whole.images.name(index) in kept):
            name = f"{source}/" * (kind == "both") + whole.class_names[whole.labels[index]]
            expected.append((name, whole.images.load(index).tobytes()))
    monkeypatch.chdir(faces)
    assert contents(open_training_set(tmp_path / "out" / result)) == sorted(expected)
    assert (tmp_path / "out/passed/train.rec").is_symlink() == (kind == "records")
    run_train(*flags, "--data_path", tmp_path / "out" / result, "--out_dir", tmp_path / "clean", "--max_steps", 1)
    with refused("which is being read"):
        run_audit(tmp_path / "clean", tmp_path / "out")


def test_cameras_stay(flags, market, tmp_path):
    run_train(*flags, "--data_path", market, "--max_steps", 0)
    run_audit(tmp_path / "run", tmp_path / "out", "--threshold", -1)
    rows = table(tmp_path / "out/passed.csv")
    assert [row["camera"] for row in rows] == [row["path"].rpartition("_c")[2][0] for row in rows]
    assert open_training_set(tmp_path / "out/passed.csv").cameras.tolist() == open_training_set(market).cameras.tolist()


@pytest.mark.parametrize(("odd", "result"), [("Zoë, 007", "passed.csv"), ("NA", "passed.csv"), (" a\nb", "passed")])
def test_names_stay_text(odd, result, flags, faces, tmp_path):
    names = ["=1+1", "@home", "-5", 'R&D "<b>"', odd]
    for name, source in zip(names, people(range(5)), strict=True):
        shutil.copytree(faces / "val" / source, tmp_path / "data" / name)
    run_train(*flags, "--data_path", tmp_path / "data", "--max_steps", 0)
    rows = run_audit(tmp_path / "run", tmp_path / "out", "--threshold", -1)
    shown = {"'=1+1", "'@home", "'-5", *names[3:]}
    assert {row["label"] for row in rows} == shown >= {row["nearest_class"] for row in rows}
    assert {row[side] for row in table(tmp_path / "out/classes.csv") for side in ("class", "other_class")} == shown
    assert contents(open_training_set(tmp_path / "out" / result)) == contents(open_training_set(tmp_path / "data"))

    page = data_of(tmp_path / "out/index.html")
    assert {name for name, _ in page["identities"].values()} == set(names)
    assert len(page["pictures"]) == 20
    for each in page["pictures"]:
        Image.open(io.BytesIO(base64.b64decode(each["jpeg"]))).load()


def test_refusals(run, faces, tmp_path):
    (tmp_path / "images.csv").write_text("mine")
    with refused("already holds images.csv"):
        run_audit(run, tmp_path)
    with refused("is a file"):
        run_audit(run, tmp_path / "images.csv")
    assert (tmp_path / "images.csv").read_text() == "mine"
    for flags, message in [
        (["--threshold", 75], "must be a cosine"),
        (["--threshold", "nan"], "must be a cosine"),
        (["--threshold", 1], "leaves fewer than two classes"),
        (["--keep_unknown"], "needs --threshold"),
        (["--batch_size", 0], "above 0"),
        (["--checkpoint", faces], "holds no checkpoint"),
        (["--out", tmp_path / "images.csv/below"], "can't be made"),
    ]:
        with refused(message):
            run_audit(run, tmp_path / "out", *flags)
