"""identify.py and Gallery: names, thresholds, the saved gallery and the results."""

import json
import os
import re
import runpy
import shutil
import signal
import tomllib
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from browser import data_of, words_of
from gallery_helpers import (
    assert_dense_matches,
    cosines,
    images_in,
    matches_in,
    names_of,
    table,
    threshold_of,
    write_people,
)
from helpers import (
    ROOT,
    call,
    examples,
    fill_the_disk_under,
    refused,
    run_example,
    run_train,
    small_run,
    speck,
    write_specks,
)
from PIL import Image

import embed
import export
import identify
from embed import load_model
from identify import Gallery
from models import BACKBONES
from tools import prepare
from tools.identifying import calibration
from utils.errors import UserError
from utils.evaluation.embedding import Embedder


@pytest.fixture(scope="module")
def run(faces, tmp_path_factory):
    """It holds four of its twelve identities out. A margin would squeeze its features until their cosines tie."""
    run = tmp_path_factory.mktemp("identifying")
    flags = ["--loss", "softmax", "--num_epochs", 8, "--hold_out", 4, "--eval_every", 99, "--log_every", 99]
    run_train(*small_run(faces, run), *flags)
    return run


@pytest.fixture(scope="module")
def model(run):
    return load_model(run, gpus="cpu", num_workers=0)


@pytest.fixture(scope="module")
def held_out(run, faces):
    names = [json.loads(line) for line in (run / "held_out.jsonl").read_text().splitlines()]
    return [path for path in images_in(faces / "train") if path.parent.name in names]


@pytest.fixture(autouse=True)
def sets(tmp_path, monkeypatch):
    """known/ has 1 to 6 images of each of six guests, others/ ten more guests, and new/ some of both kinds."""
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        write_people(Path("known"), [number], range(6 - number))
    write_people(Path("others"), range(10, 20), range(4))
    write_people(Path("new"), [0, 1, 2, 5, 30, 31], [10, 11])


def paths(folder):
    return images_in(Path(folder))


def gallery_of(model, images):
    gallery = Gallery(model)
    gallery.add(images, names_of(images))
    return gallery


def run_identify(run, *flags, gallery="known", query="new"):
    """The threshold."""
    base = ["--checkpoint", run, "--gpus", "cpu,cpu", "--num_workers", 0, "--gallery", gallery]
    call(identify, *base, *(["--query", query, "--out", "out"] if query else []), *flags)
    return json.loads(Path("out/identify.json").read_text())["threshold"] if query else None


@pytest.fixture
def embedded(monkeypatch):
    """The names of the images that are embedded from now on."""
    names, batches = [], Embedder.batches

    def noting(embedder, images, columns, indices, damaged=None):
        names.extend(map(images.name, indices))
        return batches(embedder, images, columns, indices, damaged)

    monkeypatch.setattr(Embedder, "batches", noting)
    return names


def test_the_script_and_the_class_equal_the_dense_reference(run, model):
    shutil.copytree("others", "new", dirs_exist_ok=True)  # of which a tenth get a name
    expected = threshold_of(model, paths("others"), paths("known"), 0.1)
    threshold = run_identify(run, "--strangers", "others", "--fpir", 0.1, "--k", 3)
    gallery = gallery_of(model, paths("known"))
    gallery.calibrate(fpir=0.1, strangers=paths("others"))
    assert threshold == expected
    assert gallery.threshold == expected
    assert Path("out/matches.csv").read_text().startswith("path,name,cosine,")
    assert [row["path"] for row in table("out/matches.csv")] == list(map(str, paths("new")))
    products = cosines(model, paths("new"), paths("known"))
    for matches in (matches_in(Path("out"), 3), gallery.identify(paths("new"), k=3)):
        assert_dense_matches(matches, products, names_of(paths("known")), 3, threshold)
        assert {name is None for name, _, _ in matches} == {True, False}
    assert sum(match.name is not None for match in gallery.identify(paths("others"))) == 4
    assert len(gallery.identify([Image.open(paths("new")[0])], k=99)[0].candidates) == 6
    assert gallery.identify([]) == []


def test_the_strangers_are_the_held_out_identities_that_are_not_enrolled(run, model, held_out):
    assert run_identify(run, "--fpir", 0.1) == threshold_of(model, held_out, paths("known"), 0.1)
    Path("known/renamed").mkdir()
    shutil.copy(held_out[0], "known/renamed")  # known by an image
    write_people(Path("known"), [50], [0], name=lambda _: held_out[8].parent.name.upper())  # and by a name
    assert run_identify(run, "--fpir", 0.1) == threshold_of(model, held_out[16:], paths("known"), 0.1)


def test_or_else_the_gallery_s_own_that_training_never_saw(run, model, faces, held_out, capsys):
    everyone = images_in(faces / "train")
    assert run_identify(run, "--fpir", 0.1, gallery=faces / "train") == threshold_of(model, held_out, everyone, 0.1)
    assert "own identities, without the 8 that were trained on" in capsys.readouterr().err

    for number in range(40, 44):  # the 32 held-out images are too few for this rate, and these make 41
        write_people(Path("known"), [number], range(5))
    known = paths("known")
    assert run_identify(run, "--fpir", 0.025) == threshold_of(model, known, known, 0.025)
    shutil.copy(known[0], "known/guest1/twin.png")
    others = [path for path in known if path.parent.name not in ("guest0", "guest1")]
    gallery = gallery_of(model, paths("known") + held_out)
    gallery.calibrate(0.1)
    assert gallery.threshold == threshold_of(model, others + held_out, paths("known") + held_out, 0.1)


def test_only_a_sample_of_a_large_gallery_searches_it(model, held_out, monkeypatch):
    monkeypatch.setattr(calibration, "MOST_OWN", 10)
    gallery = gallery_of(model, write_people(Path("many"), range(10), range(20)) + held_out)
    gallery.calibrate(0.5)
    assert gallery.basis.startswith("it is set for 50% on 200 images of the gallery's own identities, ")


def test_too_few_strangers_are_refused_before_anything_is_embedded(run, faces, embedded):
    with refused("--fpir 0.01 needs at least 100 images .* held-out identities have 32, .* own identities have 21: "):
        run_identify(run)
    with refused("--fpir 0.02 needs at least 50 images of strangers, but the given strangers have 40: .* to 0.025,"):
        run_identify(run, "--strangers", "others", "--fpir", 0.02)
    with refused("the given strangers have 32 without the 8 that were trained on"):
        run_identify(run, "--strangers", faces / "train", "--fpir", 0.03)
    with refused("the given strangers have 0 without the 6 that are enrolled"):
        run_identify(run, "--strangers", "known", "--fpir", 0.5)
    assert embedded == []


def test_given_strangers_who_are_enrolled_or_were_trained_on_are_left_out(run, model, faces, capsys):
    sound = paths("others")
    write_people(Path("others"), [0], [15, 16])
    trained = faces / "train" / json.loads((run / "classes.jsonl").read_text().splitlines()[0])
    shutil.copytree(trained, "others/copied")
    namesake = [p for p in write_people(Path("others"), [60], [0], lambda _: trained.name) if trained.name in str(p)]
    flags = ["--strangers", "others", "--fpir", 0.3]
    assert run_identify(run, *flags) == threshold_of(model, sound, paths("known"), 0.3)
    assert re.search(
        "the 1 that are enrolled .* 1 that were trained on .* 1 that have the name", capsys.readouterr().err
    )
    assert run_identify(run, *flags, "--unseen") == threshold_of(model, sound + namesake, paths("known"), 0.3)
    assert "on 41 images" in capsys.readouterr().out


def test_a_number_alone_rules_out_no_given_stranger(run, model, capsys):
    known = write_people(Path("a"), range(3), range(2), str)
    write_people(Path("b"), range(10, 20), range(2), lambda number: str(number - 10))
    expected = threshold_of(model, write_people(Path("c"), range(10, 20), range(2)), known, 0.2)
    assert run_identify(run, "--strangers", "b", "--fpir", 0.2, gallery="a") == expected
    assert "warning: 3 of the given strangers have the number of an enrolled" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["pt", "onnx"])
def test_an_export_opens_its_run_s_gallery_but_can_t_vouch_for_its_identities(suffix, run, model, capsys):
    call(export, "--checkpoint", run, "--out", f"model.{suffix}", *(["--opset", 13] if suffix == "onnx" else []))
    with refused("does not say whether it was trained on the gallery's own identities: .* pass --unseen"):
        run_identify(f"model.{suffix}", "--fpir", 0.1)
    expected = threshold_of(model, paths("known"), paths("known"), 0.1)
    assert run_identify(f"model.{suffix}", "--fpir", 0.1, "--unseen") == expected
    run_identify(run, "--save", "g.npz", "--threshold", 0.5, query=None)
    assert run_identify(f"model.{suffix}", gallery="g.npz") == 0.5
    for flags, is_doubted in ([], True), (["--unseen"], False):
        capsys.readouterr()
        run_identify(f"model.{suffix}", "--strangers", "others", "--fpir", 0.1, *flags)
        assert ("whether it was trained on the given strangers" in capsys.readouterr().err) == is_doubted
    run_identify(f"model.{suffix}", "--fpir", 0.1, "--unseen", "--save", "h.npz")
    run_identify(f"model.{suffix}", "--add", "others", gallery="h.npz")
    assert "as --unseen said of the others, the new identities" in capsys.readouterr().err


def test_the_threshold_follows_every_change_and_nothing_is_embedded_again(run, model, embedded):
    known, others = paths("known"), paths("others")
    run_identify(run, "--strangers", "others", "--fpir", 0.2, "--save", "g.npz", query=None)
    more = write_people(Path("more"), [0, 10, 40, 41, 42], [7, 8, 9])  # guest10 was a stranger, in other photos
    kept = [path for path in known + more if path.parent.name != "guest1"]
    after_change = threshold_of(model, others[4:], kept, 0.2)
    without_guest10 = threshold_of(model, others[4:], [path for path in kept if path.parent.name != "guest10"], 0.2)
    stricter = threshold_of(model, others[4:], kept, 0.05)
    products = cosines(model, paths("new"), kept)
    for folder in ("known", "others"):
        shutil.rmtree(folder)

    embedded.clear()
    run_identify(run, "--add", "more", "--remove", "guest1", "--save", "g.npz", gallery="g.npz", query=None)
    assert embedded == list(map(str, more))
    assert run_identify(run, "--add", "more", gallery="g.npz") == after_change
    assert embedded == list(map(str, more + paths("new")))
    assert_dense_matches(matches_in(Path("out"), 5), products, names_of(kept), 5, after_change.expected)
    assert run_identify(run, "--fpir", 0.05, gallery="g.npz") == stricter

    gallery = Gallery.load("g.npz", model)
    assert gallery.threshold == after_change
    gallery.remove("guest10")
    assert gallery.threshold == without_guest10
    gallery.threshold = 0.25
    gallery.remove("guest0")
    gallery.save("g.npz")
    assert Gallery.load("g.npz", model).threshold == 0.25


def test_a_gallery_that_has_enrolled_its_strangers_names_nobody_but_can_be_saved(model):
    gallery = gallery_of(model, paths("known"))
    gallery.calibrate(0.05, paths("others"))
    gallery.add(paths("others")[:24], "everyone")
    gallery.save("g.npz")
    for each in (gallery, Gallery.load("g.npz", model)):
        with refused("needs at least 20 images of strangers, but the given strangers have 16 without the 6"):
            each.identify(paths("new"))


def test_a_refused_call_changes_nothing(model):
    gallery, known = Gallery(model), paths("known")
    with refused("the gallery is empty"):
        gallery.identify(known)
    gallery.add(known, names_of(known))
    with refused("no threshold for strangers"):
        gallery.identify(known)
    gallery.calibrate(0.1, paths("others"))
    before = gallery.identify(paths("new")), gallery.threshold, gallery.names
    Path("bad.png").write_text("not a picture")
    for pattern, attempt in {
        "bad.png is not an image": lambda: gallery.add([*paths("new"), "bad.png"], "ada"),
        "bad.png is not an image: replace": lambda: gallery.identify(["bad.png"]),
        "21 images and 1 names": lambda: gallery.add(known, ["ada"]),
        "7 can't be a name": lambda: gallery.add(known[:1], [7]),
        "' ' can't be a name": lambda: gallery.add(known[:1], " "),
        "takes a list": lambda: gallery.identify(known[0]),
        "nobody .* 'gest3'.* such as 'guest5'": lambda: gallery.remove("guest0", "gest3"),
        "needs at least 1,000": lambda: gallery.calibrate(0.001, paths("new")),
        "--fpir 5: it must be above 0 and below 1": lambda: gallery.calibrate(5),
        "must be a cosine": lambda: setattr(gallery, "threshold", float("nan")),
    }.items():
        with refused(pattern):
            attempt()
    gallery.add(known[:1], names_of(known[:1]))
    gallery.add(paths("new")[:1], "passing")
    gallery.remove("passing")
    assert (gallery.identify(paths("new")), gallery.threshold, gallery.names) == before


def test_a_name_in_another_spelling_is_the_same_identity(run, model):
    gallery = gallery_of(model, paths("known"))
    gallery.add(paths("new")[:3], ["GUEST00", "Jos\u00e9", "jose\u0301"])
    assert gallery.names == ["Jos\u00e9", *sorted(os.listdir("known"))]
    gallery.threshold = 0.5
    assert gallery.identify(paths("new")[:1])[0].name == "guest0"
    write_people(Path("known"), [0], [10], lambda _: "Guest0")
    run_identify(run, "--save", "g.npz", query=None)
    run_identify(run, "--save", "apart.npz", "--shared_names", "apart", query=None)
    assert [len(Gallery.load(name, model).names) for name in ("g.npz", "apart.npz")] == [6, 7]
    with refused("'guest0' is enrolled, so give the newcomer another name"):
        run_identify(run, "--add", "new", "--shared_names", "apart", gallery="apart.npz")


def test_a_name_is_removed_however_its_accents_are_stored(model):
    gallery = gallery_of(model, paths("known")[:1])
    gallery.add(paths("new")[:1], "Jose\u0301")
    gallery.remove("Jos\u00e9")
    assert gallery.names == ["guest0"]


def test_an_image_with_two_names_is_pointed_out(model, capsys):
    known = paths("known")
    gallery = gallery_of(model, known + known[:1])
    assert "share an image" not in capsys.readouterr().err
    gallery.add(known[-1:], "ada")
    assert re.search("warning: '(ada|guest5)' and '(ada|guest5)' share an image", capsys.readouterr().err)


def test_pil_images_are_known_by_their_pixels(model):
    known, others = paths("known"), paths("others")
    gallery = Gallery(model)
    gallery.add(map(Image.open, known), names_of(known))
    gallery.calibrate(0.1, map(Image.open, others + known))
    assert gallery.threshold == threshold_of(model, others, known, 0.1)
    gallery.add(map(Image.open, others[:8]), "visitor")
    assert gallery.threshold == threshold_of(model, others[8:], known + others[:8], 0.1)


def test_strangers_who_are_enrolled_under_other_names_are_pointed_out(model, capsys):
    known, others = paths("known"), paths("others")
    gallery = gallery_of(model, known)
    gallery.calibrate(0.95, others)
    products = cosines(model, others, known)
    stranger, enrolled = np.unravel_index(products.argmax(), products.shape)
    nearest = f"{others[stranger].absolute()}, with a cosine of {products.max():.4f} to {names_of(known)[enrolled]!r}"
    assert gallery.basis.endswith(f"the nearest stranger is {nearest}")
    assert "enrolled under other names" not in capsys.readouterr().err

    brighter = [Image.open(path).point(lambda level: level + 2) for path in others[:12]]
    gallery.add(brighter, "visitor")
    gallery.calibrate(0.25)
    assert gallery.basis.endswith("'visitor'")
    identities = [brighter, *(sorted(Path(f"known/guest{number}").iterdir()) for number in range(5))]
    share = np.mean([cosines(model, each[:1], each[1:]).max() > gallery.threshold for each in identities])
    assert re.search(f"warning: only {share:.0%} of the enrolled .* under other names", capsys.readouterr().err)
    singles = Gallery(model)
    singles.add(map(Image.open, others[:12]), list("abcdefghijkl"))
    singles.calibrate(0.25, others)
    assert "warning: the threshold is 1, which no query passes" in capsys.readouterr().err


def test_held_out_identities_that_are_gone_are_mentioned(faces, capsys):
    shutil.copytree(faces / "train", "photos")
    run_train(*small_run(faces, "mine")[2:], "--data_path", "photos", "--hold_out", 3, "--max_steps", 1)
    shutil.rmtree("photos")
    run_identify("mine", "--fpir", 0.1)
    assert "photos, which is gone, so the gallery's own identities are the strangers" in capsys.readouterr().err


def test_a_save_costs_another_gallery_no_identity(run):
    run_identify(run, "--strangers", "others", "--fpir", 0.1, "--save", "g.npz", query=None)
    content = Path("g.npz").read_bytes()
    for slip in ("new", write_people(Path("same names"), range(6), [9])[0].parents[1]):
        with refused("--save g.npz would replace a saved gallery: .* --gallery g.npz --add SET"):
            run_identify(run, "--save", "g.npz", gallery=slip, query=None)
    with refused("needs at least 10 images of strangers, but the given strangers have 0"):
        run_identify(run, "--add", "others", "--save", "g.npz", gallery="g.npz", query=None)
    assert Path("g.npz").read_bytes() == content
    for name in ("guest0", "guest1"):
        run_identify(run, "--remove", name, "--save", "g.npz", gallery="g.npz", query=None)
    assert json.loads(np.load("g.npz")["gallery"].item())["threshold"]["cosine"] < 1


def test_a_photo_in_a_format_that_we_don_t_read_is_listed(run):
    Path("new/IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with refused("1 of the 13 queries can't be read, and have no answer"):
        run_identify(run, "--threshold", 0.5)
    assert [row["reason"] for row in table("out/damaged.csv")] == ["new/IMG_1.HEIC must be converted to JPEG or PNG"]
    with refused("IMG_1.HEIC must be converted"):
        run_identify(run, "--threshold", 0.5, query="new/IMG_1.HEIC")


def test_an_empty_gallery(run):
    Path("empty").mkdir()
    with refused("empty is empty, so nobody can be named"):
        run_identify(run, "--threshold", 0.5, gallery="empty")
    run_identify(run, "--save", "g.npz", query=None)
    content, everyone = Path("g.npz").read_bytes(), os.listdir("known")
    with refused("--gallery g.npz is empty"):
        run_identify(run, "--threshold", 0.5, "--remove", *everyone, "--save", "g.npz", gallery="g.npz")
    assert Path("g.npz").read_bytes() == content
    run_identify(run, "--remove", *everyone, "--save", "g.npz", gallery="g.npz", query=None)
    run_identify(run, "--threshold", 0.5, "--add", "new", gallery="g.npz")
    assert [row["name"] for row in table("out/matches.csv")] == names_of(paths("new"))


def test_damaged_images_are_named_and_the_others_are_answered(run, model, capsys):
    queries, known, others = paths("new"), paths("known"), paths("others")
    for path in (queries.pop(3), known.pop(), others.pop(0)):
        path.write_bytes(path.read_bytes()[:60])
    with refused("1 of the 12 queries can't be read"):
        run_identify(run, "--strangers", "others", "--fpir", 0.1)
    threshold = json.loads(Path("out/identify.json").read_text())["threshold"]
    assert threshold == threshold_of(model, others, known, 0.1)
    assert [row["path"] for row in table("out/matches.csv")] == list(map(str, queries))
    assert_dense_matches(matches_in(Path("out"), 5), cosines(model, queries, known), names_of(known), 5, threshold)
    damaged = [(row["path"], row["set"]) for row in table("out/damaged.csv")]
    assert damaged == [("known/guest5/0.png", "gallery"), ("new/guest1/11.png", "query")]
    errors = capsys.readouterr().err
    assert errors.count("note: passed over") == 3
    assert "warning: no image of 'guest5' can be used" in errors
    with refused("new/guest1/11.png is damaged .* --query has no image that can be read"):
        run_identify(run, "--threshold", 0.5, query="new/guest1/11.png")
    assert len(table("out/matches.csv")) == len(queries)


def test_a_gallery_from_another_model_is_refused_and_stays(run, flags, tmp_path):
    run_identify(run, "--threshold", 0.5, "--save", "g.npz", query=None)
    content = Path("g.npz").read_bytes()
    run_train(*flags, "--pretrained", run, "--max_steps", 1)
    run_train(*flags, "--feature_dim", 8, "--max_steps", 1, "--out_dir", "narrow")
    for other in ([tmp_path / "run"], ["narrow"], [run, "--no_mirror"], [run, "--bgr"], [run, "--mean", 0.4, 0.4, 0.4]):
        with refused(f"g.npz was made by another model, or with other preprocessing: by {run} "):
            run_identify(*other, "--add", "others", "--save", "g.npz", gallery="g.npz")
    assert Path("g.npz").read_bytes() == content
    assert run_identify(shutil.copytree(run, tmp_path / "moved"), gallery="g.npz") == 0.5


def killed_while_saving(run, folder, file):
    os.chdir(folder)
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    run_identify(run, "--add", "others", "--save", file, gallery="link.npz", query=None)


def test_a_save_that_is_cut_short_loses_nothing(run, model, start, tmp_path, monkeypatch, capsys):
    run_identify(run, "--threshold", 0.5, "--save", "g.npz", query=None)
    Path("link.npz").symlink_to("g.npz")
    Path("g.npz").chmod(0o600)
    content = Path("g.npz").read_bytes()
    for file in ("link.npz", "first.npz"):
        job = start(killed_while_saving, run, tmp_path, file)
        job.join(100)
        assert job.exitcode == -signal.SIGKILL
    with refused("first.npz does not exist: its first save was cut short"):
        Gallery.load("first.npz", model)
    gallery = Gallery.load("link.npz", model)
    assert "note: a save of link.npz was cut short" in capsys.readouterr().err
    gallery.remove("guest0")
    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            gallery.save("link.npz")
        assert "was interrupted, so that file is as it was" in capsys.readouterr().err
        fill_the_disk_under(patched, "partial")
        with refused("link.npz can't be written .No space"):
            gallery.save("link.npz")
    assert Path("g.npz").read_bytes() == content

    gallery.save("link.npz")
    assert len(Gallery.load("g.npz", model).names) == 5
    assert Path("g.npz").stat().st_mode & 0o777 == 0o600
    assert "cut short" not in capsys.readouterr().err


def test_a_saved_gallery_has_a_version_and_no_pickle_and_damage_is_refused(run, model):
    gallery = gallery_of(model, paths("known"))
    gallery.calibrate(0.1, paths("others"))
    gallery.save("g.npz")
    arrays, content = dict(np.load("g.npz", allow_pickle=False)), Path("g.npz").read_bytes()
    expected = gallery.identify(paths("new"))
    assert Gallery.load("g.npz", model).identify(paths("new")) == expected

    refusals = 0
    for place in np.random.default_rng(0).integers(len(content), size=60):
        Path("bad.npz").write_bytes(content[:place] + bytes([content[place] ^ 0x11]) + content[place + 1 :])
        try:
            assert Gallery.load("bad.npz", model).identify(paths("new")) == expected
        except UserError:
            refusals += 1
    assert refusals > 40
    Path("bad.npz").write_bytes(content[:-100])
    with refused("bad.npz can't be read"):
        Gallery.load("bad.npz", model)
    np.savez("bad.npz", **arrays | {"names": np.array([{}])})
    with refused("bad.npz can't be read .Object arrays"):
        Gallery.load("bad.npz", model)
    np.savez("bad.npz", **arrays | {"gallery": np.array('{"format_version": 3}')})
    with refused("has format 3, and this release reads up to format 2: upgrade"):
        Gallery.load("bad.npz", model)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_gallery(version, tmp_path, monkeypatch):
    """Never make those files anew: a later format gets a file of its own."""
    monkeypatch.setitem(BACKBONES, "speck", speck)
    model, people = load_model(ROOT / "tests/stored/format-3", gpus="cpu"), write_specks(tmp_path / "people")
    known, strangers = sorted(people.glob("person[02]/*")), sorted(people.glob("person[357]/*"))
    gallery = Gallery.load(ROOT / f"tests/stored/gallery-format-{version}.npz", model)
    assert gallery.threshold == threshold_of(model, strangers, known, 0.25)
    matches = gallery.identify(strangers)
    assert_dense_matches(matches, cosines(model, strangers, known), names_of(known), 2, gallery.threshold)
    gallery.remove("person0")
    assert gallery.threshold == threshold_of(model, strangers, known[4:], 0.25)


def test_outputs_destroy_nothing(run):
    call(embed, "--checkpoint", run, "--data_path", "known", "--out", "e.npz", "--num_workers", 0)
    Path("site").mkdir()
    Path("site/index.html").write_text("mine")
    for pattern, flags in {
        "e.npz would replace a file that is no gallery": ["--save", "e.npz"],
        "e.npz is no saved gallery": ["--gallery", "e.npz"],
        "end the name in .npz": ["--save", "known/guest0/0.png"],
        "site already holds index.html": ["--out", "site"],
        "--out new is also an input": ["--out", "new"],
        "belongs to the run": ["--out", run / "checkpoints"],
        "--threshold sets by hand": ["--fpir", 0.1],
    }.items():
        with refused(pattern):
            run_identify(run, "--threshold", 0.5, *flags)
    with refused("name the new images with --query, or a file for the gallery with --save"):
        run_identify(run, query=None)


def test_the_page_shows_the_closest_calls_first_and_names_stay_text(run, model):
    for number, name in enumerate(['<script>alert("1")<', "=1+1", "007", "Zoë, 李; x"]):
        Path(f"known/guest{number}").rename(f"known/{name}")
    Path("new/guest0").rename('new/"><iframe>')
    known, products = paths("known"), cosines(model, paths("new"), paths("known"))
    threshold = float(np.median(products.max(1)))
    run_identify(run, "--threshold", threshold, "--k", 6)
    page, order = data_of("out/index.html"), np.argsort(abs(products.max(1) - threshold))
    files, names = (
        [Path(each["name"]) for each in page["pictures"]],
        {int(k): v[0] for k, v in page["identities"].items()},
    )
    assert [case["rows"][0] for case in page["cases"]][2:] == order.tolist()[2:]  # the first two tie
    for case in page["cases"]:
        row = products[query := case["rows"][0]]
        assert files[case["pictures"][0]] == paths("new")[query]
        assert names.get(page["labels"][query]) == (known[row.argmax()].parent.name if row.max() > threshold else None)
        assert table("out/matches.csv")[query]["gallery_image"] == str(known[row.argmax()].absolute())
        assert sorted(names[each["identity"]] for each in case["candidates"]) == sorted(os.listdir("known"))
        for each in case["candidates"]:
            nearest = np.where(np.array(names_of(known)) == names[each["identity"]], row, -2).argmax()
            assert files[each["pictures"][0]] == known[nearest].absolute()
            assert each["cosine"] == pytest.approx(row[nearest], abs=1e-5)
    names = {table("out/matches.csv")[0][f"candidate_{rank}"] for rank in range(1, 7)}
    assert names == {'<script>alert("1")<', "'=1+1", "007", "Zoë, 李; x", "guest4", "guest5"}

    run_identify(run, "--threshold", threshold, "--page_rows", 4)
    assert [len(data_of("out/index.html")[key]) for key in ("cases", "labels")] == [4, 12]
    assert "the 4 closest calls" in words_of("out/index.html")


def write_table(name, title, rows):
    Path(name).write_text("\n".join([title, *(",".join(map(str, row)) for row in rows)]))
    return name


def test_every_kind_of_set_gives_the_same_answers(run, model):
    known, new = [path for path in paths("known") if path.stem == "0"], paths("new")  # one image for each
    products, named = cosines(model, new, known), list(zip(known, names_of(known), strict=True))
    for part, images in (("gallery", known), ("query", new), ("train", paths("others"))):
        for path in images:
            Path("root", part, path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path("root", part, path.parent.name))
    Path("flat").mkdir()
    for path, name in named:
        shutil.copy(path, f"flat/{name}.png")
    with pytest.raises(UserError, match="only the files' names can say") as caught:
        run_identify(run, gallery="flat")
    Path("flat.toml").write_text("\n".join(caught.value.__notes__))
    assert tomllib.loads(Path("flat.toml").read_text()).keys() == {"path", "name_pattern"}
    rows = [(*row, "gallery") for row in named] + [(path, "", "query") for path in new] + [(new[0], "x", "train")]
    write_table("marked.csv", "path,label,part", [(*row[:2], row[2][0]) for row in rows])
    Path("marked.toml").write_text('path = "marked.csv"\nquery = { part = "q" }\ngallery = { part = "g" }')

    for gallery, query in [
        ("root", "root"),
        ("flat.toml", write_table("queries.csv", "path", [[path] for path in new])),
        (write_table("named.csv", "path,name", named), "new"),
        (write_table("split.csv", "path,label,split", rows), "split.csv"),
        ("marked.toml", "marked.toml"),
    ]:
        run_identify(run, "--threshold", 0.5, gallery=gallery, query=query)
        assert_dense_matches(matches_in(Path("out"), 5), products, names_of(known), 5, 0.5)
    run_identify(run, "--threshold", 0.5, "--query", *new[1:], gallery="root", query=new[0])
    assert_dense_matches(matches_in(Path("out"), 5), products, names_of(known), 5, 0.5)


def test_strangers_need_no_names_but_a_table_s_count(run, model):
    expected, others = threshold_of(model, paths("others"), paths("known"), 0.1), paths("others")
    Path("flat").mkdir()
    for number, path in enumerate([*others, paths("known")[0]]):
        shutil.copy(path, f"flat/{number}.png")
    with_an_enrolled_name = [*zip(others, names_of(others), strict=True), (paths("new")[0], "guest0")]
    for strangers in (
        "flat",
        write_table("bare.csv", "path", [[path] for path in others]),
        write_table("named.csv", "path,name", with_an_enrolled_name),
        write_table("gaps.csv", "path,name", zip([*others, paths("known")[0]], cycle(["", "N/A"]))),
    ):
        assert run_identify(run, "--strangers", strangers, "--fpir", 0.1) == expected


def test_a_saved_gallery_shows_its_records_and_its_boxes_and_says_what_is_gone(run, model):
    call(prepare, "--data_path", "known", "--out", "packed", "--num_workers", 0)
    write_table("boxes.csv", "path,label,x,y,w,h", [(paths("others")[0], "boxed", 0, 0, 20, 10)])
    Path("boxes.toml").write_text('path = "boxes.csv"\nbox = { x = "x", y = "y", w = "w", h = "h" }')
    run_identify(run, "--add", "boxes.toml", "--save", "g.npz", gallery="packed", query=None)
    gallery = Gallery.load("g.npz", model)
    pictures = [
        gallery.rows.load(row).crop(box if any(box) else None) for row, box in enumerate(gallery.rows.boxes.tolist())
    ]
    np.testing.assert_allclose(model.embed(pictures), gallery.rows.vectors, atol=1e-5)
    gallery.add(pictures[:1], "no file")
    gallery.save("g.npz")
    shutil.rmtree("packed")
    run_identify(run, "--threshold", 0.5, "--k", 8, gallery="g.npz", query="boxes.toml")
    (row,) = table("out/matches.csv")
    assert row["box"] == "[0, 0, 20, 10]"
    assert "boxed" in (row["candidate_1"], row["candidate_2"])
    assert Path("out/index.html").read_text().count("be read") == 6


def test_a_backbone_s_inputs_come_from_the_sets_or_the_call(flags, market, tmp_path):
    run_example("camera_input", *flags, "--backbone", "camera_aware", "--data_path", market, "--num_epochs", 6)
    known, new = (sorted((market / part).iterdir()) for part in ("bounding_box_test", "query"))
    cameras, names = [[path.name[5:7] for path in each] for each in (known, new)], [path.name[3] for path in known]
    with patch.dict(BACKBONES):
        runpy.run_path(str(ROOT / "examples/camera_input.py"))
        model = load_model(tmp_path / "run", gpus="cpu")
        run_identify(tmp_path / "run", "--threshold", 0.5, gallery=market, query=market)
    products = model.embed(new, cameras=cameras[1]) @ model.embed(known, cameras=cameras[0]).T
    assert abs(products - model.embed(new, cameras=cameras[1]) @ model.embed(known, cameras=["c1"] * 15).T).max() > 1e-4
    gallery = Gallery(model)
    gallery.add(known, names, cameras=cameras[0])
    gallery.threshold = 0.5
    for matches in (matches_in(Path("out"), 5), gallery.identify(new, cameras=cameras[1])):
        assert_dense_matches(matches, products, names, 5, 0.5)


def test_the_manual_s_program(run):
    Path("runs").mkdir()
    Path("runs/mine").symlink_to(run)
    write_people(Path("others"), range(20, 30), range(6))
    for path in list(Path().glob("*/*/*.png")):
        path.rename(path.with_suffix(".jpg"))
    exec(examples("identify.md")[0].replace("shardhead.", ""), names := {})
    assert names["gallery"].names == sorted(os.listdir("known"))
    assert names["match"].candidates
