"""Folders that are not what they seem, several sets at once, and what the plan says of them."""

import json
import shutil

import pytest
from data_helpers import GRID, RIGHT, contents, described, encoded, make, offered, write
from helpers import assert_identical, call, metrics, refused, run_train, saved, series, write_identities

import evaluate
import export
from data import (
    has_query_and_gallery,
    hold_out,
    join_sets,
    open_training_set,
    open_validation_set,
    reading,
    without_small_classes,
)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            ["train/1.png", "test/2.png", "train.csv"],
            r"test/, train/, train\.csv; name the table of labels, such as .*train\.csv",
        ),
        (["images/1.png", "labels.csv"], r"name the table of labels, such as .*labels\.csv"),
        (["Train/a/1.png", "val_images/b/1.png"], "--data_path .*Train --val_path .*val_images"),
        (["train/1.png", "test/2.png"], "a name_pattern"),
        (["cam_a/000_0.png", "cam_b/000_45.png"], "its folders are cameras"),
        (
            ["duke/bounding_box_train/1_c1.png", "faces/train.rec", "x/1.png"],
            "holds whole sets, not identities: duke, faces",
        ),
    ],
)
def test_the_parts_of_a_set_are_not_its_classes(tmp_path, files, message):
    for name in files:
        write(tmp_path / name)
    with refused(message):
        open_training_set(tmp_path)


def test_identities_may_be_called_test_or_train(tmp_path):
    for name in ("ada", "bob", "test", "cy", "train"):
        write(tmp_path / name / "train/1.png")
        write(tmp_path / name / "test/2.png")
    assert len(open_training_set(offered(tmp_path, "test, train, recur", fill=('"folder"', "1"))).class_names) == 5


@pytest.mark.parametrize("name", ["test_000{p}", "val{p}", "Test Case {p}"])
def test_identities_whose_names_start_like_a_split_s(tmp_path, name):
    make(tmp_path, [], name + "/{s}.png")
    assert open_training_set(tmp_path).labels.tolist() == [p for p, _ in GRID]


@pytest.mark.parametrize("class_depth", [1, 2])
def test_inner_folders_that_recur_are_asked_about(tmp_path, class_depth):
    for light in ("day", "night"):
        make(tmp_path, [], "set/" + light + "/{p}/{s}.png")

    def classes(label):
        path = offered(
            tmp_path / "set",
            "the same 4 folders",
            lambda path: open_training_set(path, class_depth),
            ('"folder"', label),
        )
        return contents(open_training_set(path, class_depth))

    assert classes('"folder"') == 2 * RIGHT
    assert classes("1") == [(light, shade) for light in ("day", "night") for _, shade in RIGHT]
    assert classes("2") == [(f"{light}/{name}", shade) for light in ("day", "night") for name, shade in RIGHT]
    listing = write(
        tmp_path / "list.txt", "\n".join(f"set/{x}/{p}/{s}.png" for x in ("day", "night") for p, s in GRID).encode()
    )
    assert contents(open_training_set(offered(listing, "the same 4 folders"))) == 2 * RIGHT


def test_alphabets_whose_letters_are_numbered_alike_do_not_recur(tmp_path):
    for alphabet, count in {"greek": 2, "latin": 5}.items():
        for letter in range(count):
            write(tmp_path / f"{alphabet}/character{letter}/1.png")
    assert len(open_training_set(tmp_path, 2).class_names) == 7


@pytest.mark.parametrize(
    ("image", "cause", "name"),
    [
        ("000{p}00{s}.png", "only their names can give the labels", "000{}"),  # as CUHK01's
        ("x{p}_{s}_a.png", "only their names can give the labels", "x{}"),
        ("cam_{s}/00{p}_45.png", "its folders are cameras", "00{}"),
        ("cam{s}/{p}/1.png", "its folders are cameras", "{}"),
    ],
)
def test_the_description_for_a_folder_works(tmp_path, image, cause, name):
    make(tmp_path, [], f"set/{image}")
    found = open_training_set(offered(tmp_path / "set", cause))
    assert sorted(contents(found)) == [(name.format(label), shade) for label, shade in RIGHT]


@pytest.mark.parametrize(("query", "gallery"), [("query", "test"), ("probes", "known/all")])
def test_a_root_whose_parts_have_other_names(tmp_path, query, gallery):
    for part, people, cameras in (("train", "12", "12"), (query, "34", "1"), (gallery, "34", "12")):
        for name in (f"{person}_1_c{camera}_9.png" for person in people for camera in cameras):
            write(tmp_path / "set" / part / name)
    lines = [] if gallery == "test" else [f'query = "{query}"', f'gallery = "{gallery}"']
    path = described(tmp_path / "set", r"name_pattern = '^(?P<identity>\d+)_\d+_c(?P<camera>\d+)'", *lines)
    assert list(open_training_set(path).class_names) == ["1", "2"]
    assert has_query_and_gallery(path)
    found = open_validation_set(path)
    assert found.num_queries == 2
    assert found.identities.tolist() == [0, 1, 0, 0, 1, 1]
    assert found.cameras.tolist() == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("image", "believed"), [("{p}/00{s}_c{s}.png", "folders"), ("cam{s}/000{p}_c{s}s1_{s}.png", "names")]
)
def test_folders_and_names_that_disagree(tmp_path, capsys, image, believed):
    for part in ("train", "query", "gallery"):
        make(tmp_path, [], f"{part}/{image}")
    assert sorted(contents(open_training_set(tmp_path))) == RIGHT
    assert f"disagree, and the {believed} are believed" in capsys.readouterr().err


@pytest.mark.parametrize("image", ["000{p}_C{s}S1.png", "000{p}/000{p}_00{s}_0{s}_0101noon_0001_0.png"])
def test_cameras_from_names_in_any_case_and_place(tmp_path, image):
    for part in ("train", "Query", "Gallery"):
        make(tmp_path, [], f"{part}/{image}")
    cameras = [s for _, s in GRID]
    assert open_validation_set(tmp_path).cameras.tolist() == 2 * cameras
    for path in (tmp_path, tmp_path / "Query"):
        found = open_training_set(path)
        assert found.cameras.tolist() == cameras
        assert found.labels.tolist() == [p for p, _ in GRID]


def test_a_name_pattern(tmp_path):
    make(tmp_path, [], "flat/x{p}{s}.png")
    path = write(
        tmp_path / "set.toml",
        rb"""path = "flat"
name_pattern = '(?P<identity>\d)(?P<camera>\d)'""",
    )
    assert contents(found := open_training_set(path)) == RIGHT
    assert found.cameras.tolist() == [s for _, s in GRID]


def test_joining_dropping_and_holding_out_keep_each_image_with_its_class(tmp_path):
    paths = [make(tmp_path / name, "{p}_{s}.png {p} {s}", above=["path pid cam"]) for name in "ab"]
    write(paths[1], paths[1].read_bytes().rpartition(b"\n")[0])
    with reading(shared_names="apart"):  # b repeats a's images, which overrules that
        joined = join_sets([open_training_set(path) for path in paths], paths)
    expected = [(f"a/train.txt/{label}", shade) for label, shade in RIGHT * 2][:-1]
    assert contents(joined) == expected
    assert joined.num_cameras == 6
    assert contents(without_small_classes(joined, 6)) == [entry for entry in expected if entry[0] != expected[-1][0]]
    split = hold_out(joined, 2)
    rest, held = split.train, split.held_out
    assert contents(rest) == [entry for entry in expected if entry[0] not in set(held.class_names)]
    assert contents(held) == [entry for entry in expected[:12] if entry[0] in set(held.class_names)]
    assert held.labels.tolist() == [0, 0, 0, 1, 1, 1]
    with refused("--hold_out 3: .* choose from 2 to 2"):
        hold_out(joined, 3)


def test_several_sets_with_a_hold_out_resume_exactly_and_are_scored_again(flags, smooth, market, tmp_path, capsys):
    write_identities(tmp_path / "others", range(12, 24), 8)  # an image in both sets would tie with itself in the ranks
    flags += [*smooth, "--data_path", market, tmp_path / "others", "--hold_out", 4, "--eval_every", 99]
    run, whole = tmp_path / "run", tmp_path / "whole"
    run_train(*flags, "--max_steps", 4, "--out_dir", whole)
    assert "the last --data_path replaces" in capsys.readouterr().err
    run_train(*flags, "--max_steps", 2)
    run_train("--resume", run, "--max_steps", 4)
    assert series(run) == series(whole)
    assert len(set((run / "classes.jsonl").read_text().split())) == 20
    assert_identical(saved(run), saved(whole))
    call(evaluate, "--checkpoint", run, "--num_workers", 0, "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())["hold_out"]
    assert scores["map"] == pytest.approx(metrics(run)[-1]["val/hold_out/map"], abs=1e-4)
    assert scores["queries"] == 32


def test_the_plan_shows_the_labels_and_has_no_false_alarm(flags, faces, tmp_path, capsys):
    write_identities(tmp_path / "other", range(-3, 0), 4)
    for folder in list((tmp_path / "other").iterdir()):
        folder.rename(folder.with_name(f"other-{folder.name}"))
    run_train(*flags, "--val_path", tmp_path / "other", "--batch_size", 16, "--max_steps", 0)
    out, err = capsys.readouterr()
    assert "the folder names, such as 'person00', 'person01'" in out
    assert "8 images at least, 8 at the median" in out
    assert "warning" not in err


def test_the_plan_warns_of_misreadings(flags, faces, tmp_path, capsys):
    def warnings(*more):
        run_train(*flags, *more, "--max_steps", 0, "--out_dir", tmp_path / f"run{len(list(tmp_path.iterdir()))}")
        return capsys.readouterr().err

    singles = described(make(tmp_path, "{p}_{s}.png {row}"), "label = 2")
    with refused("no class has two images, by column 2"):
        warnings("--data_path", singles)
    make(tmp_path, [f"{p}_{s}.png {min(row, 10)}" for row, (p, s) in enumerate(GRID)])
    assert "10 of the 11 classes have one image" in warnings("--data_path", singles)
    rows = [f"{p}_{s}.png w{p}" for p, s in GRID] + ["0_0.png new_whale"] * 8
    assert "'new_whale' holds 40% of the images" in warnings("--data_path", make(tmp_path, rows))
    shutil.copytree(faces / "train/person03", tmp_path / "val/person03")
    write(tmp_path / "val/other/0.png", encoded(5))
    said = warnings("--val_path", tmp_path / "val", "--allow_overlap")
    assert "warning: 8 of the 9 queries of the validation set val are training images" in said


def test_adding_a_set_holds_out_no_identity_that_was_trained_on(faces, tmp_path):
    write_identities(tmp_path, range(12, 24), 2)
    paths = [faces / "train", tmp_path]
    sets = (join_sets(list(map(open_training_set, each)), each) for each in (paths[:1], paths))
    with reading(shared_names="apart"):
        alone, joined = (hold_out(each, 6, shared_names="apart").held_out for each in sets)
    again = {name.removeprefix("train/") for name in joined.class_names if name.startswith("train/")}
    assert again
    assert again <= set(alone.class_names)


def test_an_export_is_scored_on_its_run_s_hold_out_and_trained_images_are_refused(
    flags, smooth, faces, tmp_path, capsys
):
    expected = run_train(*flags, *smooth, "--hold_out", 4, "--max_steps", 2)["val/map"]
    call(export, "--checkpoint", tmp_path / "run", "--out", tmp_path / "model.pt")
    more = ["--num_workers", 0, "--json", tmp_path / "scores.json"]
    call(evaluate, "--checkpoint", tmp_path / "model.pt", "--val_path", tmp_path / "run", *more)
    assert json.loads((tmp_path / "scores.json").read_text())["map"] == pytest.approx(expected, abs=1e-4)
    with refused("64 of the 96 queries"):
        call(evaluate, "--checkpoint", tmp_path / "run/checkpoints/best", "--val_path", faces / "train", *more)
