"""What only a description can say: boxes, queries and their gallery, and columns to keep."""

import csv
import os
import subprocess
import sys

import numpy as np
import pytest
from data_helpers import GRID, RIGHT, contents, described, encoded, make, offered, write
from helpers import call, examples, jpeg, picture, refused, run_train, turned
from PIL import Image, ImageOps

import embed
from data import (
    DataError,
    hold_out,
    image_checksums,
    join_sets,
    open_images,
    open_training_set,
    open_validation_set,
    reading,
    with_flipped_classes,
)
from data.images import load_for_resizing
from tools import audit, prepare

ANIMALS = [np.random.default_rng(animal).integers(0, 256, (16, 16, 3), np.uint8) for animal in range(4)]
CROPS = [(2 * couple + side, couple, shot, side) for couple in range(2) for shot in range(3) for side in range(2)]


def two_on_each_photo(root, titles="x_1,x_2,y_1,y_2", box="{x},{x2},{y},{y2}"):
    """An animal's crops are all alike, and each photo has a background of its own."""
    lines, photos = [f"label,path,{titles}"], np.random.default_rng(9).integers(0, 256, (2, 3, 32, 32, 3), np.uint8)
    for animal, couple, shot, side in CROPS:
        x, y = 16 * side, 8 * shot
        photos[couple, shot, y : y + 16, x : x + 16] = ANIMALS[animal]
        write(root / f"{couple}_{shot}.png", encoded(image=Image.fromarray(photos[couple, shot])))
        lines.append(f"{animal},{couple}_{shot}.png,{box.format(x=x, y=y, x2=x + 16, y2=y + 16)}")
    return write(root / "boxes.csv", "\n".join(lines).encode())


def assert_cropped(found):
    assert [found.class_names[label] for label in found.labels] == [str(animal) for animal, *_ in CROPS]
    for index, (animal, *_) in enumerate(CROPS):
        assert np.array_equal(found.images.load(index), ANIMALS[animal])


@pytest.mark.parametrize(
    ("titles", "box", "fill"),
    [
        ("x_1,x_2,y_1,y_2", "{x},{x2},{y},{y2}", ("", "")),
        ("XMin,YMin,XMax,YMax", "{x}.2,{y}.0,{x2}.4,{y2}", ("", "")),
        ("width,height,bbox_x,bbox_y,bbox_w,bbox_h", "32,32,{x},{y},16,16", ("", "")),
        ("left,top,width,height", "{x},{y},16,16", ("", "")),
        ("bbox", '"[{x}, {y}, 16.0, 16]"', ("", "")),
        ("region", "{x} {y} {x2} {y2}", ("xywh", "xyxy")),
        ("bbox_xyxy", "{x} {y} {x2} {y2}", ("", "")),
        ("x_1,y_1,width,height", "{x},{y},16,16", ("", "")),
        ("l,t,r,b", "{x},{y},{x2},{y2}", ("", "")),
        ("l,t,across,down", "{x},{y},16,16", ("", "")),
    ],
)
def test_boxes_are_refused_with_a_description_that_crops(tmp_path, titles, box, fill):
    path = two_on_each_photo(tmp_path, titles, box)
    assert_cropped(open_training_set(offered(path, "it has boxes|could be a box", fill=fill)))
    assert open_images(offered(path, "box", open_images, fill))[0].load(0).size == (16, 16)
    assert open_training_set(described(path, 'label = "label"', "box = {}")).images.load(0).size == (32, 32)


def test_a_label_alone_does_not_settle_the_boxes(tmp_path):
    assert_cropped(open_training_set(offered(described(two_on_each_photo(tmp_path), "label = 1"), "it has boxes")))


def test_every_script_respects_the_boxes(flags, smooth, tmp_path):
    path, run = offered(two_on_each_photo(tmp_path / "set"), "it has boxes"), tmp_path / "run"
    flags += ["--allow_overlap"]
    scores = run_train(*flags, *smooth, "--data_path", path, "--val_path", path, "--batch_size", 4, "--max_steps", 1)
    assert scores["val/map"] == 1

    call(embed, "--checkpoint", run, "--data_path", path, "--out", tmp_path / "e.npz", "--num_workers", 0)
    found, expected = np.load(tmp_path / "e.npz"), embed.load_model(run).embed(list(map(Image.fromarray, ANIMALS)))
    np.testing.assert_allclose(found["embeddings"], expected[[animal for animal, *_ in CROPS]], atol=1e-5)
    assert (found["paths"][3], found["boxes"][3].tolist()) == ("0_1.png", [16, 8, 32, 24])

    call(prepare, "--data_path", path, "--out", tmp_path / "packed", "--num_workers", 0)
    call(audit, "--checkpoint", run, "--out", tmp_path / "audit", "--threshold", -1, "--num_workers", 0)
    checksums = image_checksums(open_training_set(path).images).tolist()
    assert len(set(checksums)) == 12
    for folder in ("packed", "audit/passed"):
        assert_cropped(packed := open_training_set(tmp_path / folder))
        assert image_checksums(packed.images).tolist() == checksums
    with open(tmp_path / "audit/images.csv") as file:
        boxes = {(row["label"], os.path.basename(row["path"])): row["box"] for row in csv.DictReader(file)}
    assert boxes["1", "0_1.png"] == "[16, 8, 32, 24]"
    points = write(tmp_path / "points.txt", b"0_0.png 10 14 21 14 16 20 11 26 20 26")
    with refused("--landmarks and a table's box"):
        call(prepare, "--data_path", path, "--landmarks", points, "--out", tmp_path / "aligned", "--num_workers", 0)


def test_two_animals_on_one_photo_are_two_identities(tmp_path):
    split = hold_out(open_training_set(offered(two_on_each_photo(tmp_path), "it has boxes")), 2)
    assert (len(split.train.class_names), split.set_aside) == (2, [])


def test_a_box_counts_in_the_whole_upright_photo_and_ends_at_its_edge(tmp_path, capsys):
    photo = write(tmp_path / "a.jpg", jpeg(picture(400, 300), exif=turned(6)))
    boxes = ["10 350 20 30", "-5 390 25 99", "", "300 0 9 9"]
    table = write(tmp_path / "t.csv", "\n".join(f"a.jpg,1,{box}" for box in boxes).encode())
    images = open_training_set(described(table, "label = 2", "box = { xywh = 3 }")).images
    upright = np.asarray(ImageOps.exif_transpose(Image.open(photo)))
    for index, expected in enumerate([upright[350:380, 10:30], upright[390:, :20], upright]):
        assert np.array_equal(load_for_resizing(images, index, (8, 8)), expected)
    assert "1 rows have no box" in capsys.readouterr().err
    with pytest.raises(DataError, match="lies outside its 300x400 pixels"):
        images.load(3)


@pytest.mark.parametrize("box", ["0.1 0.1 0.5 0.5", "4 4 -2 2", "1 2 3", "1 2 three 4", "0 0 1e99 4"])
def test_what_is_no_box_is_named(tmp_path, box):
    with refused("line 1: .* is no box of xywh in pixels"):
        open_training_set(described(make(tmp_path, "{p}_{s}.png,{p}," + box), "label = 2", "box = { xywh = 3 }"))


def test_thousands_are_not_taken_for_decimals(tmp_path):
    table = make(tmp_path, '{p}_{s}.png,{p},"1,001",0,4,4', above=["path,label,x,y,w,h"])
    with refused("line 2: '1,001, 0, 4, 4' is no box"):
        open_training_set(offered(table, "it has boxes"))


def shades_of(found):
    shades = [found.images.load(i).getpixel((0, 0))[0] for i in range(len(found.images))]
    return shades[: found.num_queries], shades[found.num_queries :]


@pytest.mark.parametrize(
    ("titles", "marks", "gallery"),
    [
        ("is_query,is_gallery", lambda s: f"{s == 0},{s > 0}", [21, 22, 31, 32]),
        ("Query,Gallery", lambda s: f"{s == 0:d},1", [20, 21, 22, 30, 31, 32]),
        ("is_query,date", lambda s: f"{s == 0},May", [21, 22, 31, 32]),
    ],
)
def test_marks_for_query_and_gallery(tmp_path, titles, marks, gallery):
    rows = [f"{p},{p}_{s}.png,{f'validation,{marks(s)}' if p > 1 else 'train,,'}" for p, s in GRID]
    path = offered(make(tmp_path, rows, above=[f"label,path,split,{titles}"]), "it marks queries", open_validation_set)
    assert shades_of(open_validation_set(path)) == ([20, 30], gallery)
    assert contents(open_training_set(path)) == RIGHT[:6]


def test_test_rows_search_the_training_rows(flags, tmp_path, capsys):
    rows = [f"{p},{p}_{s}.png,{'test' if s == 2 else 'train'}" for p, s in GRID]
    path = make(tmp_path / "set", rows, above=["identity,path,split"])
    path = offered(path, "4 of its 4 queries have no match", open_validation_set)
    assert shades_of(open_validation_set(path)) == ([2, 12, 22, 32], [0, 1, 10, 11, 20, 21, 30, 31])
    assert contents(open_training_set(path)) == [each for each in RIGHT if each[1] % 10 < 2]
    assert run_train(*flags, "--data_path", path, "--batch_size", 4, "--max_steps", 0).keys() >= {
        "val/rank1",
        "val/map",
    }
    assert "too high" not in capsys.readouterr().err


def test_queries_are_not_trained_on_unasked_and_may_differ_from_where(tmp_path):
    table = make(tmp_path, [f"{p},{p}_{s}.png,{'q' if s == 2 else 'g'}" for p, s in GRID], above=["id,path,role"])
    path = described(table, 'query = { role = "q" }', 'gallery = { role = "g" }')
    path = offered(path, "does not say which rows are for training", fill=('["g", "q"]', '"g"'))
    assert len(open_training_set(path).labels) == 8
    assert shades_of(open_validation_set(path))[0] == [2, 12, 22, 32]


def test_most_queries_need_a_match_from_another_camera(tmp_path):
    rows = [f"{p}_{s}.png,{p},{0 if p else s}" for p, s in GRID]
    with refused("9 of its 12 queries have no match"):
        open_validation_set(make(tmp_path, rows, above=["path,pid,cam"]))
    for name in ("query/1_c1.png", "query/2_c1.png", "query/3_c1.png", "gallery/1_c2.png", "gallery/2_c1_b.png"):
        write(tmp_path / "root" / name)
    with refused("2 of its 3 queries have no match"):
        open_validation_set(tmp_path / "root")


def test_columns_stay_with_their_images(tmp_path):
    rows = [f"{p}_{s}.png;{p};{f'{10 * p + s},5' if p else 'NA'};shade {10 * p + s}" for p, s in GRID]
    lines = ['columns = ["Age", "name"]', 'skip_labels = ["1"]']
    paths = [described(make(tmp_path / name, rows, above=["path;label;Age;name"]), *lines) for name in "ab"]
    with reading(shared_names="same"):
        joined = join_sets(list(map(open_training_set, paths)), paths)
    for found in (open_validation_set(paths[0]), joined, with_flipped_classes(joined)):
        shades = [shade for _, shade in contents(found)]
        assert found.columns["Age"].dtype == np.float32
        np.testing.assert_equal(found.columns["Age"], [shade + 0.5 if shade > 9 else np.nan for shade in shades])
        assert [found.columns.names["name"][index] for index in found.columns["name"]] == [
            f"shade {shade}" for shade in shades
        ]
    plain = make(tmp_path / "c", "{p}_{s}.png {p}")
    with refused("train.txt has no column 'Age', as another set does"):
        join_sets([joined, open_training_set(plain)], [paths[0], plain])


@pytest.mark.parametrize("cell", ["unknown", "3 years", '"2,5"'])
def test_a_stray_cell_never_turns_numbers_into_indices(cell, tmp_path):
    rows = [f"{p}_{s}.png,{p},{10 * p + s if p + s else cell}" for p, s in GRID]
    path = described(make(tmp_path, rows, above=["path,label,age"]), 'columns = ["age"]')
    with refused(f"the column 'age' holds mostly numbers, but also '{cell.strip(chr(34))}'"):
        open_training_set(path)


def test_what_a_column_may_lose_is_named(tmp_path, capsys):
    rows = [f"{p}_{s}.png,{p},{110000451 + s},{['cat', 'Cat', 'NA'][s]}" for p, s in GRID]
    found = open_training_set(
        described(make(tmp_path, rows, above=["path,id,frame,kind"]), 'label = "id"', 'columns = ["frame", "kind"]')
    )
    assert found.columns["kind"][:3].tolist() == [1, 0, -1]
    notes = capsys.readouterr().err
    assert "'Cat' and 'cat' differ only in case" in notes
    assert "float32 rounds the long numbers in 'frame'" in notes


def test_embedding_takes_every_row_of_a_table(tmp_path):
    rows = [f"{p}_{s}.png,{p or ''},{'test' if s else 'tr'},{s}" for p, s in GRID]
    path = make(tmp_path, rows, above=["path,label,split,weather"])
    assert list(open_images(path)[0].paths) == [f"{p}_{s}.png" for p, s in GRID]
    assert len(open_images(described(path, 'label = "label"', 'where = { split = "tr" }'))[0]) == 4


def test_the_page_s_programs_write_tables_that_are_read(tmp_path):
    from_xml, from_two_files = examples("own-table.md")[:2]  # test_photos.py runs the third
    items = "".join(f'<Item imageName="{p}_{s}.png" vehicleID="{p}" cameraID="c00{s}" />' for p, s in GRID)
    xml = ['<?xml version="1.0" encoding="gb2312" ?>', f"<TrainingImages><Items>{items}</Items></TrainingImages>"]
    make(tmp_path / "cars", xml, "image_train/{p}_{s}.png", "train_label.xml")
    subprocess.run([sys.executable, "-c", from_xml], cwd=tmp_path / "cars", check=True)
    assert contents(cars := open_training_set(tmp_path / "cars/train.csv")) == RIGHT
    assert cars.cameras.tolist() == [s for _, s in GRID]

    make(tmp_path / "birds", "k{row} {p}/{s}.png", "images/{p}/{s}.png", "images.txt")
    for name, row in {"image_class_labels.txt": "k{row} {p}", "train_test_split.txt": "k{row} {half}"}.items():
        make(tmp_path / "birds", row, "images/{p}/{s}.png", name)
    with refused(r"such as \S*/images.txt; .*own-table.md"):
        open_training_set(tmp_path / "birds")
    subprocess.run([sys.executable, "-c", from_two_files], cwd=tmp_path / "birds", check=True)
    assert contents(open_training_set(tmp_path / "birds/birds.csv")) == RIGHT[6:]
    assert contents(open_validation_set(tmp_path / "birds/birds.csv")) == RIGHT[:6]
