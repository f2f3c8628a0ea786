"""No file is passed over, or taken for an identity, without a word."""

import multiprocessing
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from gallery_helpers import images_in, names_of, table, write_people
from helpers import ROOT, call, picture, python, refused, speck
from PIL import Image

import identify
from data import open_training_set, open_validation_set
from data.images import _formats, _raised_limit, decode
from embed import load_model
from models import BACKBONES
from tools import prepare
from utils.errors import UserError

RUN = ROOT / "tests/stored/format-3"


@pytest.fixture(autouse=True)
def sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BACKBONES, "speck", speck)
    write_people(Path("known"), range(4), range(3))
    write_people(Path("new"), range(4), [9])


def run_identify(*flags, gallery="known", query="new"):
    """The enrolled names."""
    more = ["--gpus", "cpu", "--num_workers", 0, "--threshold", 0.5, "--k", 99, "--out", "out"]
    call(identify, "--checkpoint", RUN, "--gallery", gallery, "--query", query, *more, *flags)
    return sorted(name for title, name in table("out/matches.csv")[0].items() if title.startswith("candidate"))


def offered(attempt, cause):
    with pytest.raises(UserError, match=cause) as caught:
        attempt()
    Path("offered.toml").write_text("\n".join(caught.value.__notes__))
    return Path("offered.toml")


@pytest.mark.parametrize("prefix", ["", "data/dev/"])
def test_a_split_that_shows_only_in_the_paths(prefix):
    parts = {
        part: write_people(Path(prefix + part), range(n, n + 3), range(2)) for n, part in ((0, "train"), (3, "test"))
    }
    rows = [f"{path},{path.parent.name}" for paths in parts.values() for path in paths]
    Path("all.csv").write_text("\n".join(["path,label", *rows]))
    for open_set, part in ((open_training_set, "train"), (open_validation_set, "test")):
        found = open_set(offered(lambda f=open_set: f(Path("all.csv")), "lie in test/ and train/, and no column is a"))
        assert [found.images.name(i) for i in range(len(found.images))] == [str(p.absolute()) for p in parts[part]]
    Path("all.csv").write_text("\n".join(["path,label,split", *(f"{row},train" for row in rows)]))
    assert len(open_training_set(Path("all.csv")).images) == 12


def test_a_split_inside_each_identity_s_folder():
    for part, views in (("train", [0, 1]), ("test", [2])):
        write_people(Path("set"), range(3), views, f"p{{}}/{part}".format)
    Path("all.csv").write_text("".join(f"{path},{path.parts[1]}\n" for path in sorted(Path("set").rglob("*.png"))))
    found = open_training_set(offered(lambda: open_training_set(Path("all.csv")), "lie in test/ and train/"))
    assert [found.images.name(index)[-11:] for index in range(len(found.images))] == ["train/0.png", "train/1.png"] * 3


def test_pairs_on_two_lines_are_not_two_classes():
    lines = [f"{path} {index // 2 % 2}" for index, path in enumerate(images_in(Path("known")))]
    Path("list.txt").write_text("\n".join(lines))
    description = offered(lambda: open_training_set(Path("list.txt")), "could be classes, or pairs of two lines each")
    assert len(open_training_set(description).class_names) == 2


@pytest.mark.parametrize("name", ["#recycle", "$RECYCLE.BIN", "@Recycle", "#snapshot", "lost+found"])
def test_a_recycle_bin_is_nobody(name, capsys):
    Path("known", name).mkdir()
    Path("known/guest3").rename(Path("known", name, "guest3"))
    assert run_identify() == list(open_training_set(Path("known")).class_names) == ["guest0", "guest1", "guest2"]
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "Unknown"])
def test_a_gallery_s_folder_of_unsorted_photos(name):
    Path("known/guest3").rename(f"known/{name}")
    description = offered(run_identify, f"{name}/ seems to hold photos of anybody")
    assert run_identify(gallery=description) == ["guest0", "guest1", "guest2"]
    description.write_text(description.read_text().replace("skip_labels", "# skip_labels").replace("# label", "label"))
    assert name in run_identify(gallery=description)


def test_market_s_distractors_are_nobody(market):
    shutil.copytree(market, "root")
    shutil.copy("new/guest0/9.png", "root/bounding_box_test/0000_c1s1_000001_00.png")
    for gallery, flags in (("root", []), ("root/bounding_box_test", []), ("root", ["--remove", "0"])):
        assert run_identify(*flags, gallery=gallery, query="root") == list("12345")


@pytest.mark.parametrize("suffix", ["avif", "HEIC", "jp2"])
def test_someone_who_has_only_photos_in_a_newer_format(suffix):
    pytest.importorskip("pillow_heif").register_heif_opener()
    for path in list(Path("known/guest3").iterdir()):
        Image.open(path).save(path.with_suffix(f".{suffix}"), quality=95)
        path.unlink()
    assert run_identify() == names_of(images_in(Path("new")))
    call(prepare, "--data_path", "known", "--out", "packed", "--num_workers", 0)
    assert open_training_set(Path("packed")).images.read(11).startswith(b"\x89PNG")  # which InsightFace reads


@pytest.mark.parametrize(("suffix", "advice"), [("heic", "pip install pillow-heif"), ("dng", "converted to JPEG")])
def test_photos_that_can_t_be_read_are_named(suffix, advice, monkeypatch, capsys):
    monkeypatch.setattr("data.images._formats", lambda: [name for name in _formats() if name != "HEIF"])
    Path("known/eve").mkdir()
    for name in ("eve/1", "guest0/0"):  # the second is the original of a PNG beside it
        picture(8, 8).save(f"known/{name}.{suffix}", "TIFF") if suffix == "dng" else Path(
            f"known/{name}.{suffix}"
        ).write_bytes(b"\0\0\0\x18ftypheic")
    assert "eve" not in run_identify()
    (row,) = table("out/damaged.csv")
    assert row["path"] == f"known/eve/1.{suffix}"
    assert advice in row["reason"]
    assert "warning: no image of 'eve' can be used" in capsys.readouterr().err


@pytest.mark.parametrize("folders", [["query"], ["query", "test"], ["query", "gallery", "May"]])
def test_an_inbox_with_a_folder_named_query(folders):
    for number, name in enumerate(folders):
        write_people(Path("inbox"), [number], range(2), lambda _, name=name: name)
    if len(folders) == 1:
        write_people(Path("inbox"), [7], range(2))
    run_identify(query="inbox")
    assert [row["path"] for row in table("out/matches.csv")] == list(map(str, images_in(Path("inbox"))))


@pytest.mark.parametrize("size", [(9280, 6960), (16320, 12240)])
def test_a_phone_s_largest_photos(size):
    small = picture(*(side // 40 for side in size)).convert("L")
    small.resize(size, Image.Resampling.NEAREST).save("phone.jpg", quality=60)
    model, limit = load_model(RUN, gpus="cpu"), Image.MAX_IMAGE_PIXELS
    np.testing.assert_allclose(model.embed(["phone.jpg"]), model.embed([small]), atol=0.02)
    run_identify(query="phone.jpg")
    assert "be read" not in Path("out/index.html").read_text()

    Path("t.csv").write_text("path,label,x,y,w,h\nphone.jpg,a,4000,2000,800,1600\nphone.jpg,a,0,0,9,9")
    Path("t.toml").write_text('path = "t.csv"\nbox = { x = "x", y = "y", w = "w", h = "h" }')
    crop = open_training_set(Path("t.toml")).images.load(0).resize((20, 40), Image.Resampling.BOX)
    assert np.abs(np.asarray(crop, int) - np.asarray(small.crop((100, 50, 120, 90)))).max() <= 3

    content = Path("phone.jpg").read_bytes()
    sides = content.index(b"\xff\xc0") + 5
    with refused("has more than 67,108,864 pixels, or 268,435,456 in a JPEG"):
        decode(content[:sides] + (20000).to_bytes(2) * 2 + content[sides + 4 :], "x", (8, 8))
    assert limit == Image.MAX_IMAGE_PIXELS


def test_a_large_avif_is_not_called_damaged():
    Image.new("L", (8064, 6048), 90).save("phone.avif", speed=10)
    assert decode(Path("phone.avif").read_bytes(), "phone.avif").convert("L").getextrema() == (90, 90)


def test_a_worker_that_starts_while_a_thread_opens_a_large_photo():
    limit, is_raised = Image.MAX_IMAGE_PIXELS, threading.Event()

    def opening():
        with _raised_limit():
            is_raised.set()
            time.sleep(0.2)

    def in_the_worker():
        assert limit == Image.MAX_IMAGE_PIXELS
        with _raised_limit():  # it would wait forever for a lock that was copied while it was held
            pass

    threading.Thread(target=opening).start()
    is_raised.wait()
    worker = multiprocessing.get_context("fork").Process(target=in_the_worker, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_versions_that_are_too_old_are_named(monkeypatch):
    program = "import PIL.Image; del PIL.Image.Image.has_transparency_data; import train"
    assert "is too old, and 10.1 or later is needed" in python("-c", program, status=1).splitlines()[-1]
    pytest.importorskip("timm")
    monkeypatch.setattr(sys.modules["timm"], "__version__", "0.9.16")
    with refused("timm 0.9.16 is too old, and 1.0.7 or later is needed"):
        load_model(RUN, backbone="timm:test_vit")
