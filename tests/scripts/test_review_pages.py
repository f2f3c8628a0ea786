"""The three pages in a real browser, and the manual's loop through them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from browser import chromium
from gallery_helpers import table
from helpers import ROOT, call, run_train
from photo_helpers import HALVES, photo_with, write_blocks, write_detector, write_model

import identify
import train
from data import open_training_set
from embed import load_model
from identify import Gallery
from tools import audit, cluster

pytest.importorskip("onnxruntime")
MODEL = ["--checkpoint", "model.onnx", *HALVES, "--gpus", "cpu", "--num_workers", 0]
ENTER, ESCAPE, DOWN, RIGHT = "\ue007", "\ue00c", "\ue015", "\ue014"
ODD = '=1+1 <img src=x onerror="alert(1)">, Zoë'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("model.onnx"))


def labels_in(path):
    """As training reads them, by the image's folder and number."""
    data = open_training_set(Path(path))
    files = (Path(data.images.name(index)) for index in range(len(data.labels)))
    return {f"{file.parent.name}/{file.stem}": data.class_names[c] for file, c in zip(files, data.labels, strict=True)}


def shown(browser, side):
    path = Path(browser.text(f"#{side} small"))
    return f"{path.parent.name}/{path.stem}"


def trained_classes(flags, path):
    run_train(*flags, "--data_path", path, "--max_steps", 1, "--out_dir", "trained", "--batch_size", 4)
    return set(map(json.loads, Path("trained/classes.jsonl").read_text().splitlines()))


def test_who_is_this(browser, flags):
    write_blocks(Path("known"), range(3), range(2), name={0: "ada", 1: ODD, 2: "NA"}.get)
    write_blocks(Path("new"), [0, 1, 2, 7], range(2, 5))
    call(
        identify, *MODEL, "--gallery", "known", "--query", "new", "--threshold", 0.6, "--out", "out", "--save", "g.npz"
    )
    browser.open("out/index.html")
    assert browser.left() == 12

    assert browser.only("p1/2.png") == 1
    assert (shown(browser, "left"), shown(browser, "right")[:-2]) == ("p1/2", ODD)
    assert ODD in browser.text("#right h2")
    browser.find("#accept").click()
    browser.only("p0/2.png")
    browser.press("2")
    second = shown(browser, "right")[:-2]
    browser.press("a")
    browser.only("p2/2.png")
    browser.press("r")
    browser.only("p7/2.png")
    browser.press("n", "Grace 07", ENTER)
    browser.only("p7/3.png")
    browser.press("n", "grace 7 ", ENTER)
    browser.only("p2/3.png")
    browser.press("n", "never", ESCAPE, "r")
    assert browser.left() == 6
    browser.reload()
    assert browser.left() == 6
    browser.press("u")
    assert (browser.left(), shown(browser, "left")) == (7, "p2/3")
    browser.reload()
    saved = browser.save()

    expected = {f"p{p}/{view}": name for p, name in enumerate(["ada", ODD, "NA"]) for view in range(2, 5)}
    expected |= {"p0/2": second, "p7/2": "Grace 07", "p7/3": "Grace 07"}
    del expected["p2/2"]
    assert second != "ada"
    assert labels_in(saved) == expected
    assert not any(row["label"].startswith("=") for row in table(saved))
    assert [row["note"] for row in table(saved)].count("reviewed") == 5
    assert trained_classes(flags, saved) == {"ada", ODD, "NA", "Grace 07"}
    call(identify, *MODEL, "--gallery", "g.npz", "--add", saved, "--save", "g.npz")
    gallery = Gallery.load("g.npz", load_model("model.onnx", gpus="cpu", mean=[0.5] * 3, std=[0.5] * 3))
    assert (gallery.names, len(gallery.rows)) == (sorted(["ada", ODD, "NA", "Grace 07"]), 6 + 10)


def test_groups(browser, flags):
    pile = write_blocks(Path("pile"), range(4), range(4), noise=8) and write_blocks(Path("pile"), [0], [9], noise=40)
    write_blocks(Path("known"), [3], [7], noise=8, name="ada".format)
    thresholds = ["--link_threshold", 0.9, "--merge_threshold", 0.9]
    call(cluster, *MODEL, "--data_path", "pile", "--gallery", "known", *thresholds, "--out", "out")
    before = labels_in("out/labels.csv")
    browser.open("out/index.html")
    assert labels_in(browser.save()) == before
    count = browser.left()

    assert (shown(browser, "left"), shown(browser, "right")[:2]) == ("p0/9", "p0")  # the group that has come apart
    browser.press("l", ODD, ENTER, "a")
    browser.only("p1/1.png", "Does this image belong?")
    browser.press("r")
    browser.only("p3/1.png", "Does this image belong?")
    browser.press("n", "bob", ENTER)
    assert browser.only(kind="Is this the known identity?") == 1
    assert shown(browser, "right") == "ada/7"
    browser.press("c", "Barbara", ENTER)  # an enrolled name stays, and its letters are no keys
    browser.press("a")
    browser.only("p2/", "Does this image belong?")
    browser.press("c", "ADA", ENTER)
    assert "ada" in browser.text("#left h2")
    browser.press("u", "l", "eve", ENTER)
    browser.reload()
    assert browser.left() == count - 4
    saved = browser.save()

    names = {"p0": ODD, "p1": before["p1/0"], "p2": "eve", "p3": "ada"}
    expected = {f"{path.parent.name}/{path.stem}": names[path.parent.name] for path in pile} | {"p3/1": "bob"}
    del expected["p1/1"]
    assert labels_in(saved) == expected
    assert trained_classes(flags, saved) == {*names.values(), "bob"}


def test_the_audit(browser, flags):
    write_blocks(root := Path("data"), range(12), range(8), noise=10, name="person{:02}".format)
    run_train(
        *flags, "--data_path", root, "--optimizer", "adamw", "--lr", 3e-3, "--schedule", "cosine", "--num_epochs", 8
    )
    (root / "person05/1.png").rename(root / "person09/wrong.png")
    (root / "@twin").mkdir()
    for view in range(3):
        (root / f"person02/{view}.png").rename(root / f"@twin/{view}.png")
    common = ["--checkpoint", "run", "--out", "out", "--gpus", "cpu", "--num_workers", 0]
    call(audit, *common)
    browser.open("out/index.html")
    count = browser.left()

    assert shown(browser, "left") == "person09/wrong"
    browser.press("2")
    assert shown(browser, "right")[:8] == "person05"
    browser.press("a")
    browser.only("@twin", "Are these two classes one?")
    assert (shown(browser, "left")[:5], shown(browser, "right")[:8]) == ("@twin", "person02")
    browser.press("a", "c", ODD, ENTER)
    browser.only("person07/3.png")
    browser.press("r")
    browser.only("person07/4.png")
    browser.press("r", "u")
    browser.reload()
    assert browser.left() == count - 3
    saved = browser.save()
    assert len(table(saved)) == 4

    call(audit, *common, "--apply", saved)
    expected = {key: ODD if name in ("@twin", "person02") else name for key, name in labels_in(root).items()}
    del expected["person07/3"]
    assert labels_in("out/passed.csv") == expected | {"person09/wrong": "person05"}
    assert trained_classes(flags, "out/passed.csv") == set(expected.values())


def test_faces_fill_the_window_zoom_and_outlast_their_files(browser, flags):
    write_detector(Path("detector.onnx"), "yunet")
    for shot in range(3):
        photo_with([(0, 30 + 9 * shot, 40, 90), (1, 300, 200, 120 + shot)], path=Path(f"pile #1/{shot}.png"))
    flags_of_faces = ["--detector", "detector.onnx", "--link_threshold", 0.95, "--merge_threshold", 0.95]
    call(cluster, *MODEL, *flags_of_faces, "--data_path", "pile #1", "--out", "out")
    browser.open("out/index.html")
    left, right = (browser.find(f"#{side} .view").rect for side in ("left", "right"))
    assert left["y"] == right["y"]
    assert min(left["width"], right["width"]) > 550
    assert browser.all("#left .view img")[1].get_property("naturalWidth") == 640  # the original
    width, first = browser.find("#left .view div").rect["width"], browser.text("#left small")
    browser.press("+")
    assert browser.find("#left .view div").rect["width"] == pytest.approx(1.5 * width, abs=2)
    browser.press(RIGHT)
    assert browser.text("#left small") != first
    browser.press(DOWN)
    assert "image" in browser.text("#question b")
    assert len(trained_classes(flags, browser.save())) == 2

    shutil.rmtree("pile #1")
    browser.reload()
    assert browser.find("#left .view img").get_property("naturalWidth") > 100


def test_the_manual_s_loop(browser):
    for number, name in enumerate(["labelled", "pile", "next_pile"]):
        write_blocks(Path(name), range(20 * number, 20 * number + 12), range(5), noise=8)
    write_blocks(Path("new"), range(20, 23), range(5, 7), noise=8)
    small = ["--backbone", "tiny", "--pretrained", "none", "--image_size", 16, "--feature_dim", 16, "--max_steps", 30]
    small += ["--layer_decay", 1, "--batch_size", 12, "--hold_out", 3]
    text = (ROOT / "docs/catalogue.md").read_text()
    lines = [line for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for line in block.splitlines()]
    for line in lines:
        if step := re.fullmatch(r"# review (\S+), and save its table as (\S+)", line):
            browser.open(step[1])
            browser.press("r")
            shutil.move(browser.save(), step[2])
            continue
        _, script, *given = shlex.split(line.replace(" -m ", " "), comments=True)
        script = {"train.py": train, "identify.py": identify, "tools.cluster": cluster, "tools.audit": audit}[script]
        more = small if script is train else MODEL if any(each.startswith("timm:") for each in given) else []
        more = ["--fpir", 0.2] if script is identify else more
        call(script, *given, *more, "--gpus", "cpu", "--num_workers", 0, *["--image_size", 32] * (more is MODEL))
    assert len(lines) > 8
    assert len(labels_in("next_groups/labels.csv")) == 60
