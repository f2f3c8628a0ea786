"""Whole photos in the scripts: with --detector, and refused without one."""

import base64
import io
import json
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from browser import data_of, words_of
from gallery_helpers import table
from helpers import call, examples, refused, run_train, scores_of, small_vit, turned
from photo_helpers import HALVES, boxes_of, face_of, features_of, photo_with, write_detector, write_model
from PIL import Image, ImageOps

import embed
import export
import identify
from data import open_training_set
from identify import Gallery
from tools import prepare
from utils.errors import UserError

pytest.importorskip("onnxruntime")
MODEL = ["--checkpoint", "model.onnx", *HALVES, "--gpus", "cpu", "--num_workers", 0]
DETECTOR = ["--detector", "detector.onnx"]
GROUP = [(2, 280, 180, 130), (0, 30, 40, 70), (9, 500, 380, 40)]  # the most prominent first
COUPLE = [(1, 380, 190, 100), (3, 150, 190, 95)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return write_model(folder / "model.onnx"), write_detector(folder / "detector.onnx", "yunet")


@pytest.fixture(autouse=True)
def photos(models, tmp_path, monkeypatch):
    """known/ has two photos each of p0 to p3, with a bystander; and new/ has a group and a landscape."""
    monkeypatch.chdir(tmp_path)
    for path in models:
        Path(path.name).symlink_to(path)
    for person in range(4):
        for shot in range(2):
            faces = [(person, 200 + 30 * shot, 150, 150 + person), (20 + shot, 20, 20, 50)]
            photo_with(faces, path=Path(f"known/p{person}/{shot}.png"))
    photo_with(GROUP, path=Path("new/group.png"))
    photo_with([], path=Path("new/landscape.png"))


def model(**more):
    halves = [0.5] * 3
    return embed.load_model("model.onnx", gpus="cpu", mean=halves, std=halves, **{"detector": "detector.onnx"} | more)


def assert_are(vectors, people):
    assert len(vectors) == len(people)
    assert (vectors * features_of(people)).sum(axis=1).min() > 0.98


@pytest.mark.parametrize("more", [[], ["--num_workers", 2, "--batch_size", 4]])
def test_every_face_is_embedded_with_its_box_in_every_orientation(more, capsys):
    upright = photo_with(GROUP)
    for orientation in range(1, 9):
        for stored in (upright, *map(upright.transpose, Image.Transpose)):
            stored.save(path := f"new/turned{orientation}.png", exif=turned(orientation))
            if ImageOps.exif_transpose(Image.open(path)).tobytes() == upright.tobytes():
                break
    call(embed, *MODEL, *DETECTOR, "--data_path", "new", "--out", "e.npz", *more)
    found = np.load("e.npz")
    assert found["paths"].tolist() == np.repeat(["group.png", *(f"turned{n}.png" for n in range(1, 9))], 3).tolist()
    assert_are(found["embeddings"], [2, 0, 9] * 9)
    np.testing.assert_allclose(found["boxes"], np.tile(boxes_of(GROUP), (9, 1)), atol=1)
    np.testing.assert_allclose(found["landmarks"][0, 2], [280 + 65, 180 + 83], atol=1.5)
    assert found["without_face"].tolist() == ["landscape.png"]
    assert "1 of 10 photos show no face" in capsys.readouterr().err


def test_a_photo_that_is_decoded_at_half_its_size_has_boxes_in_the_file_s_pixels(monkeypatch):
    monkeypatch.setattr("data.images.MAX_PIXELS", 100_000)
    photo_with(GROUP).save("large.jpg", quality=100, subsampling=0)
    found = model().embed_faces(["large.jpg"])
    np.testing.assert_allclose(found.boxes, boxes_of(GROUP), atol=2)
    assert_are(found.embeddings[:2], [2, 0])


def test_identifying_names_every_face_and_lists_the_photos_that_it_passes_over(capsys):
    photo_with(COUPLE, path=Path("known/p1/couple.png"))
    photo_with([], path=Path("known/p7/landscape.png"))
    call(identify, *MODEL, *DETECTOR, "--gallery", "known", "--query", "new", "--threshold", 0.97, "--out", "out")
    rows = table("out/matches.csv")
    assert [(row["path"], row["name"]) for row in rows] == [("new/group.png", name) for name in ("p2", "p0", "")]
    np.testing.assert_allclose([json.loads(row["box"]) for row in rows], boxes_of(GROUP), atol=1)
    assert [(row["path"], row["set"], row["reason"][:11]) for row in table("out/passed_over.csv")] == [
        ("known/p1/couple.png", "gallery", "shows sever"),
        ("known/p7/landscape.png", "gallery", "shows no fa"),
        ("new/landscape.png", "query", "shows no fa"),
    ]
    assert table("out/damaged.csv") == []
    with pytest.raises(UserError) as refusal:
        call(embed, *MODEL, "--data_path", shutil.copy("out/matches.csv", "."), "--out", "e.npz")
    assert 'box = { xyxy = "box" }' in refusal.value.__notes__[1]
    output = capsys.readouterr()
    assert "4 identities in 8 images" in output.out
    assert "not enrolled: known/p1/couple.png" in output.err
    assert "warning: no image of 'p7' can be used" in output.err

    assert "new/landscape.png" in words_of("out/index.html")
    pictures = data_of("out/index.html")["pictures"]
    assert {each["name"] for each in pictures[:1]} == {"new/group.png"}
    for each in pictures:
        image, (box, part) = (
            Image.open(io.BytesIO(base64.b64decode(each["jpeg"]))),
            np.array([each["box"], each["part"]]),
        )
        is_blue = np.asarray(image.resize(part[2:] - part[:2]))[..., 2] > 200
        left, top, right, bottom = (box - np.tile(part[:2], 2)).astype(int)
        assert is_blue[top:bottom, left:right].mean() > 0.9 > 0.5 > is_blue.mean()  # the face, and the photo around it


def test_queries_without_any_face():
    flags = ["--gallery", "known", "--query", "new/landscape.png", "--threshold", 0.9, "--out", "out"]
    call(identify, *MODEL, *DETECTOR, *flags)
    assert table("out/matches.csv") == []
    assert len(table("out/passed_over.csv")) == 1


def test_every_face_of_the_strangers_counts_also_after_the_gallery_has_changed(capsys):
    for number in range(4):
        faces = [(30 + 2 * number, 50, 50, 90), (31 + 2 * number, 300, 200, 150)]
        photo_with(faces, path=Path(f"others/{number}.png"))
    flags = ["--gallery", "known", "--strangers", "others", "--fpir", 0.25, "--unseen", "--save", "g.npz"]
    call(identify, *MODEL, *DETECTOR, *flags)
    assert "on 8 images of the given strangers" in capsys.readouterr().out
    gallery = Gallery.load("g.npz", model())
    best = np.sort((features_of(range(30, 38)) @ features_of(range(4)).T).max(axis=1))
    assert gallery.threshold == pytest.approx(best[-3], abs=0.02)
    gallery.add(["others/0.png"], "a former stranger")
    assert "on 6 images of the given strangers" in gallery.basis


def test_a_saved_gallery_knows_whether_it_was_made_with_a_detector(capsys):
    call(identify, *MODEL, *DETECTOR, "--gallery", "known", "--threshold", 0.97, "--save", "faces.npz")
    call(identify, *MODEL, "--detector", "none", "--gallery", "known", "--threshold", 0.97, "--save", "whole.npz")
    with refused("faces.npz holds faces that detector.onnx has aligned: pass that file as --detector"):
        Gallery.load("faces.npz", model(detector=None))
    with refused("whole.npz was made without --detector"):
        Gallery.load("whole.npz", model())
    call(identify, *MODEL, *DETECTOR, "--gallery", "faces.npz", "--add", "known", "--query", "new", "--out", "out")
    assert "8 of 8 images are enrolled under their names already" in capsys.readouterr().err
    assert [row["name"] for row in table("out/matches.csv")] == ["p2", "p0", ""]


def test_from_python_a_list_keeps_its_order_or_is_refused():
    found = model().embed_faces(["new/landscape.png", photo_with(GROUP), photo_with(COUPLE)])
    assert (found.indices.tolist(), found.passed_over) == ([1, 1, 1, 2, 2], {0: "shows no face"})
    assert_are(found.embeddings, [2, 0, 9, 1, 3])
    assert_are(model().embed(["known/p3/0.png", "new/group.png"]), [3, 2])
    gallery = Gallery(model())
    for images, words in (["new/landscape.png"], "shows no face"), ([photo_with(COUPLE)], "shows several faces"):
        with refused(f"{words}.*embed_faces"):
            gallery.model.embed(["new/group.png", *images])
        with refused(words):
            gallery.add(["new/group.png", *images], "ada")
    assert gallery.names == []
    gallery.add(["new/group.png"], "ada")
    gallery.threshold = 0.9
    assert [match.name for match in gallery.match(10 * found.embeddings.astype(float))] == ["ada", *[None] * 4]
    with refused("embed_faces needs a face detector"):
        model(detector=None).embed_faces(["new/group.png"])


def test_the_page_s_example(capsys):
    with pytest.MonkeyPatch.context() as patch:
        loaded = model()
        patch.setattr(embed, "load_model", lambda *_, **__: loaded)
        call(identify, *MODEL, *DETECTOR, "--gallery", "known", "--threshold", 0.97, "--save", "known.npz")
        photo_with(GROUP).save("party.jpg", quality=100, subsampling=0)
        capsys.readouterr()
        exec(examples("photos.md")[0].replace("shardhead.", ""), {})
    assert re.findall(r"p\d|a stranger", capsys.readouterr().out) == ["p2", "p0", "a stranger"]


def test_scoring_keeps_every_photo_and_counts_the_doubtful_ones(capsys):
    photo_with(COUPLE, path=Path("known/p1/couple.png"))
    scores = scores_of(*MODEL[1:], *DETECTOR, "--val_path", "known")
    assert [scores[key] for key in ("queries", "map", "doubtful", "without_face")] == [9, 1, 1, 0]
    assert re.search("the most prominent is scored: .*known/p1/couple.png", capsys.readouterr().err)
    photo_with([], path=Path("known/p1/landscape.png"))
    scores = scores_of(*MODEL[1:], *DETECTOR, "--val_path", "known")
    assert [scores[key] for key in ("queries", "doubtful", "without_face")] == [10, 1, 1]


def test_a_table_s_box_chooses_among_the_faces():
    photo_with(COUPLE, path=Path("couple.png"))
    rows = 'couple.png,p3,"[100, 100, 300, 480]"', "known/p0/0.png,p0,", "known/p0/1.png,p0,"
    Path("t.csv").write_text("\n".join(["path,label,box_xyxy", *rows]))
    call(identify, *MODEL, *DETECTOR, "--gallery", "t.csv", "--threshold", 0.9, "--save", "g.npz")
    assert_are(np.load("g.npz")["vectors"], [3, 0, 0])
    with refused("--detector and a table's box both say where the face is"):
        call(prepare, *DETECTOR, "--data_path", "t.csv", "--out", "packed", "--num_workers", 0)
    Path("t.csv").write_text(Path("t.csv").read_text().replace("100, 100, 300, 480", "0, 0, 90, 90"))
    call(identify, *MODEL, *DETECTOR, "--gallery", "g.npz", "--query", "t.csv", "--out", "out")
    assert table("out/passed_over.csv")[0]["reason"] == "shows no face (in the box [0, 0, 90, 90])"
    Path("t.csv").write_text(Path("t.csv").read_text().replace("0, 0, 90, 90", "700, 0, 800, 100"))
    with refused("its box .* lies outside"):
        scores_of(*MODEL[1:], *DETECTOR, "--val_path", "t.csv")


@pytest.mark.parametrize("workers", [0, 2])
def test_packing_aligns_each_subject_and_lists_the_rest(workers, flags, capsys):
    photo_with(COUPLE, path=Path("known/p1/couple.png"))
    photo_with([], path=Path("known/p2/landscape.png"))
    call(prepare, *DETECTOR, "--data_path", "known", "--out", "packed", "--num_workers", workers)
    assert "packed 8 images of 4 classes: 0 copied, 8 saved as PNG, 2 left out" in capsys.readouterr().out
    assert [line.split()[:3] for line in Path("packed/left_out.txt").read_text().splitlines()] == [
        ["known/p1/couple.png", "shows", "several"],
        ["known/p2/landscape.png", "shows", "no"],
    ]
    packed = open_training_set(Path("packed"))
    for index, label in enumerate(packed.labels):
        assert np.abs(np.asarray(packed.images.load(index), float) - face_of(label)).mean() < 4
    crops = list(map(packed.images.load, range(8)))
    np.testing.assert_array_equal(model().embed(crops), model(detector=None).embed(crops))  # no second warp
    with refused("packed holds no images: .*a packed set"):
        call(embed, *MODEL, "--data_path", "packed", "--out", "e.npz")
    run_train(*flags, "--data_path", "packed", "--batch_size", 4, "--max_steps", 1)
    with refused("both say where the face is"):
        call(prepare, *DETECTOR, "--data_path", "known", "--out", "other", "--landmarks", "points.txt")


def test_memory_does_not_grow_with_the_number_of_photos():
    write_model(Path("wide.onnx"), (224, 224))
    loaded = embed.load_model("wide.onnx", gpus="cpu", raw_pixels=True, detector="detector.onnx", batch_size=4)
    photo, peaks = photo_with([(0, 10, 10, 60)], (90, 90)), []
    for count in (8, 80):
        tracemalloc.start()
        assert len(loaded.embed_faces([photo] * count).indices) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 10 * 224 * 224 * 3


def test_whole_photos_are_refused_for_a_model_that_expects_crops():
    for person in range(4):
        for shot in range(2):
            photo_with([(person, 0, 0, 448)], (448, 600), Path(f"crops/p{person}/{shot}.png"))
    photo_with([], path=Path("crops/p0/one_large.png"))
    searching = ["--threshold", 0.9, "--out", "out"]
    for script, source, flags in [
        (embed, "known", ["--data_path", "known", "--out", "e.npz"]),
        (identify, "known", ["--gallery", "known", "--query", "crops", *searching]),
        (identify, "--query", ["--gallery", "crops", "--query", "new/group.png", *searching]),
        (identify, "known", ["--gallery", "crops", "--strangers", "known", "--fpir", 0.5, "--save", "g.npz"]),
    ]:
        with refused(f"{source}: most images are over 448 pixels.*pass --detector FILE.*or pass --detector none"):
            call(script, *MODEL, *flags)
    with refused("validation set known: most images"):
        scores_of(*MODEL[1:], "--val_path", "known")
    assert scores_of(*MODEL[1:], "--val_path", "crops")["queries"] == 9
    assert scores_of(*MODEL[1:], "--val_path", "known", "--detector", "none")["queries"] == 8
    for size in ((116, 116), (64, 32)):
        assert scores_of(write_model(Path("other.onnx"), size), *HALVES, "--val_path", "known")["queries"] == 8


@pytest.mark.parametrize("is_for_faces", [True, False])
def test_a_run_and_its_exports_know_whether_they_expect_crops(is_for_faces, flags):
    pytest.importorskip("timm")
    face_vit = ["--backbone", "face_vit_t", "--backbone_args", "depth=1", "width=16", "--image_size", 18]
    run_train(*flags, *(face_vit if is_for_faces else small_vit()), "--max_steps", 0)
    call(export, "--checkpoint", "run", "--out", "run.pt")
    call(export, "--checkpoint", "run.pt", "--out", "run.onnx")
    for name in ("run", "run.pt", "run.onnx"):
        if is_for_faces:
            with refused("expects crops"):
                scores_of(name, "--val_path", "known")
        else:
            assert scores_of(name, "--val_path", "known")["queries"] == 8


def test_a_detector_s_json_becomes_a_table_of_boxes():
    images = [{"file": f"p{person}/{shot}.png", "detections": []} for person in range(4) for shot in range(2)]
    for number, image in enumerate(images):
        side = 150 + number // 2
        box = [(200 + 30 * (number % 2)) / 640, 150 / 480, side / 640, side / 480]
        image["detections"] = [{"conf": 0.3, "bbox": [0, 0, 0.5, 0.5]}, {"conf": 0.9, "bbox": box}]
    images += [{"file": "empty.png", "detections": []}, {"file": "damaged.png", "failure": "Failure image access"}]
    Path("known").rename("photos")
    Path("detections.json").write_text(json.dumps({"images": images}))
    exec(examples("own-table.md")[-1], {})
    call(embed, *MODEL, "--data_path", "animals.csv", "--out", "e.npz")
    assert_are(np.load("e.npz")["embeddings"], np.repeat(range(4), 2))
    assert scores_of(*MODEL[1:], "--val_path", "animals.csv")["map"] == 1
