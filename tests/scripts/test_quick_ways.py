"""The short cuts give what the long ways do: few images at a time, half precision, small decodings, kept cosines."""

import base64
import io
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gallery_helpers import dense_threshold, names_of, write_people
from helpers import call, refused, run_train, small_run
from photo_helpers import write_model
from PIL import ExifTags, Image, ImageOps
from torch import nn
from torch.nn.functional import normalize

import embed
import identify
from data import Labelled, images, open_images
from data.columns import SIGHTINGS
from data.images import ImageFiles
from data.sets import Column, Names, number_classes
from embed import load_model
from identify import Gallery
from models import BACKBONES, Backbone
from models.on_cpu import OneDnn
from tools import audit
from tools.identifying import calibration
from tools.identifying.rows import Rows
from tools.loading.model import Embeddings
from tools.reviewing.pictures import Picture, draw
from tools.search import ClassSearch


@pytest.fixture(scope="module")
def run(faces, tmp_path_factory):
    run = tmp_path_factory.mktemp("quick")
    run_train(*small_run(faces, run), "--loss", "softmax", "--num_epochs", 8, "--log_every", 99)
    return run


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class OfManyLayers(Backbone):
    """It calls its layers in ways that oneDNN takes, and in ways that it does not."""

    inputs = ("age",)

    def __init__(self, feature_dim, _):
        convolutions = (
            nn.Conv2d(3, 6, 7, 7),
            nn.Conv2d(6, 6, 3, padding="same", groups=2),
            nn.Conv2d(6, 4, 1, dilation=2),
        )
        super().__init__(
            nn.Sequential(*convolutions, nn.Linear(16, 2), nn.Flatten(), nn.Linear(128, feature_dim, False))
        )
        self.exact = nn.Linear(1, feature_dim).double()

    def forward(self, images, age):
        return self.body(images) + self.exact(age[:, None].double() / 100).float()


@pytest.mark.parametrize("count", [1, 2, 11])
def test_pieces_of_a_batch_keep_their_mirror_images_and_their_inputs(count, flags, animals, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "many", OfManyLayers)
    run_train(
        *flags, "--backbone", "many", "--image_size", 112, "--data_path", animals / "train.toml", "--max_steps", 0
    )
    model, pixels = (
        load_model(tmp_path / "run", gpus="cpu"),
        torch.randint(256, (count, 112, 112, 3), dtype=torch.uint8),
    )
    x, ages, network = pixels.permute(0, 3, 1, 2) / 127.5 - 1, 9.0 * torch.arange(count), model.backbone()
    found = model.embed([Image.fromarray(each.numpy()) for each in pixels], age=ages.tolist())
    np.testing.assert_allclose(found, normalize(network(x, ages) + network(x.flip(3), ages)).detach(), atol=1e-5)


@torch.no_grad()
def test_onednn_gives_pytorch_s_result_for_any_shapes_and_strides():
    def layouts(*shape):
        flipped = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
        return torch.randn(shape), flipped, torch.randn(*shape, 2)[..., 0], torch.randn(()).expand(shape)

    rows = [*layouts(5, 6), torch.randn(6), torch.randn(0, 6), torch.randn(2, 1, 2, 1, 2, 6)]
    linear = [*product(rows, layouts(4, 6), [None, *layouts(4), torch.randn(()), torch.randn(1)])]
    maps = [*layouts(2, 6, 5, 5), torch.randn(6, 5, 5)]
    convolution = product(maps, layouts(4, 3, 3, 3), [None, *layouts(4)], [(2, 1)], [(1, 0)], [(1, 2)], [2])
    for function, cases in ((F.linear, [*linear, (rows[0], rows[4], None)]), (F.conv2d, convolution)):
        for arguments in cases:
            with OneDnn():
                found = function(*arguments)
            torch.testing.assert_close(found, function(*arguments), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gallery_of_one_precision_works_in_another(precision, run, capsys):
    known = write_people(Path("known"), range(6), range(2))
    for path in known:  # too large to be known by their checksums alone
        Image.open(path).resize((200, 200)).save(path, compress_level=0)
    source, half = ["--checkpoint", run, "--gpus", "cpu", "--num_workers", 0], ["--precision", precision]
    call(identify, *source, *half, "--gallery", "known", "--fpir", 0.2, "--save", "g.npz")
    call(embed, *source, *half, "--data_path", "known", "--out", "e.npz")
    model = load_model(run, gpus="cpu")
    assert 1e-5 < np.abs(np.load("e.npz")["embeddings"] - model.embed(known)).max() < 0.02

    gallery = Gallery.load("g.npz", model)
    assert [match.candidates[0][0] for match in gallery.identify(known)] == names_of(known)
    gallery.add(known, names_of(known))
    assert "12 of 12 images are enrolled under their names already" in capsys.readouterr().err
    gallery.save("g.npz")
    assert Gallery.load("g.npz", load_model(run, gpus="cpu", precision=precision)).threshold == gallery.threshold


def test_two_large_files_with_one_checksum_and_near_vectors_are_both_enrolled(run):
    model, (path,) = load_model(run, gpus="cpu"), write_people(Path("known"), [0], [0])
    photo = Image.open(path).convert("RGB").resize((300, 300))
    photo.save("a.bmp")
    photo.paste("white", (0, 0, 12, 12))  # outside the middle, which is all that the checksum reads
    photo.save("b.bmp")
    assert 1e-3 < np.linalg.norm(np.diff(model.embed(["a.bmp", "b.bmp"]), axis=0)) < 0.05
    gallery = Gallery(model)
    for name in ("a.bmp", "b.bmp", "a.bmp"):
        gallery.add([name], "ada")
    assert [Path(file).name for file in gallery.rows.files] == ["a.bmp", "b.bmp"]


def test_the_audit_takes_a_precision(run):
    for precision in ("fp32", "bf16"):
        call(
            audit,
            "--checkpoint",
            run,
            "--gpus",
            "cpu",
            "--num_workers",
            0,
            "--precision",
            precision,
            "--out",
            precision,
        )
    exact, rounded = (
        np.loadtxt(f"{each}/images.csv", delimiter=",", skiprows=1, usecols=2) for each in ("fp32", "bf16")
    )
    assert 0 < np.abs(exact - rounded).max() < 0.02


def test_a_precision_that_can_t_be_had_is_refused(run):
    with refused("--precision half: it must be one of fp32, bf16, fp16"):
        load_model(run, precision="half")
    pytest.importorskip("onnxruntime")
    write_model(Path("model.onnx"))
    with refused("--precision is for a network that PyTorch runs, unlike model.onnx: drop it"):
        load_model("model.onnx", raw_pixels=True, precision="bf16")


def test_a_photo_is_decoded_once_for_the_boxes_that_follow_each_other(monkeypatch):
    photos = {
        name: Image.fromarray(np.random.default_rng(n).integers(256, size=(40, 40, 3), dtype=np.uint8))
        for n, name in enumerate("ab")
    }
    for name, photo in photos.items():
        photo.save(f"{name}.png")
    rows = [(name, [x, 0, x + 9, 20]) for x, name in enumerate("aaabba")]
    Path("t.csv").write_text("\n".join(["path,box_xyxy", *(f'{name}.png,"{box}"' for name, box in rows)]))
    (crops, _), decoded, decode = open_images(Path("t.csv")), [], images.decode
    monkeypatch.setattr(images, "decode", lambda *given: decoded.append(Path(given[1]).stem) or decode(*given))
    assert [crops.load(row).tobytes() for row in range(6)] == [photos[name].crop(box).tobytes() for name, box in rows]
    assert decoded == ["a", "b", "a"]


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("box", "shrunk"), [((), 4), ((800, 400, 2900, 2600), 2), ((900, 700, 1200, 1100), 1)])
def test_a_page_decodes_a_photo_only_as_large_as_it_shows_it(box, shrunk, orientation):
    exif, coarse = Image.Exif(), np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(coarse).resize((4000, 3000)).save("photo.jpg", exif=exif)
    (drawn,), upright = (
        draw([Picture(ImageFiles("", Names.of(["photo.jpg"])), 0, box)]),
        ImageOps.exif_transpose(Image.open("photo.jpg")),
    )
    assert [shrunk * side for side in drawn["whole"][2:]] == list(upright.size)
    assert [shrunk * side for side in drawn["box"] or ()] == list(box)
    shown, part = Image.open(io.BytesIO(base64.b64decode(drawn["jpeg"]))), [shrunk * side for side in drawn["part"]]
    assert max(shown.size) == min(1000, max(part[2] - part[0], part[3] - part[1]))
    assert np.abs(np.asarray(shown, int) - upright.resize(shown.size, box=part)).mean() < 2


def made_up_rows(rng, names, sightings):
    count = len(names)
    files = ImageFiles("", Names.of(range(count)), None, rng.integers(-(2**63), 2**63, count))
    vectors = normalize(torch.from_numpy(rng.normal(size=(count, 16)))).float().numpy()
    found = Embeddings(vectors, np.arange(count), np.zeros((count, 4), np.int32), None, {})
    return Rows.of(found, Labelled(files, *number_classes(names), Column(sightings).titled(SIGHTINGS)))


def people(rng, count, identities, sightings=0):
    places = [f"day {day}" if day else None for day in rng.integers(sightings + 1, size=count)]
    return made_up_rows(rng, [f"guest {number}" for number in rng.integers(identities, size=count)], places)


@pytest.mark.parametrize("source", ["own", "given"])
@pytest.mark.parametrize("sightings", [0, 12])
def test_after_any_changes_the_threshold_is_that_of_the_dense_reference(source, sightings, run):
    rng, model = np.random.default_rng(sightings), load_model(run, gpus="cpu,cpu")
    gallery, others = (
        Gallery(model),
        made_up_rows(rng, [f"other {n}" for n in range(60)], [f"day {n % 9}" for n in range(60)]),
    )
    gallery.add_rows(people(rng, 40, 20, sightings))
    if source == "given":
        gallery.calibration = calibration.Calibration(model, are_given=True, strangers=others)
    gallery.calibrate(0.2, unseen=True)
    ignored = set()
    for turn in range(40):
        if turn == 25 and sightings:  # this sighting shows most identities, so none counts from now on
            gallery.add_rows(made_up_rows(rng, gallery.names, ["the fair"] * len(gallery.names)))
        elif turn % 3 == 2 and len(gallery.rows) > 30:
            gallery.remove(*rng.choice(gallery.names, 2))
        else:
            gallery.add_rows(people(rng, rng.integers(1, 4), 26, sightings))
        if turn % 7 == 3:
            gallery.save("g.npz")
            gallery = Gallery.load("g.npz", model)
        if turn % 4:  # otherwise several changes add up
            rows, strangers = gallery.rows, gallery.rows if source == "own" else others
            products = strangers.vectors.astype(float) @ rows.vectors.T
            products[np.equal.outer(strangers.names, rows.names)] = -1
            most = max((len(set(rows.names[rows.sightings == day])) for day in set(rows.sightings) - {""}), default=0)
            ignored.add(2 * most > len(gallery.names))
            if 2 * most <= len(gallery.names):
                products[np.equal.outer(strangers.sightings, rows.sightings) & (rows.sightings != "")] = -1
            assert gallery.threshold == pytest.approx(dense_threshold(products.max(1).tolist(), 0.2) + 1e-6, abs=1e-6)
    assert ignored == {False, sightings > 0}


def test_a_loaded_gallery_searches_only_what_has_changed_and_keeps_a_fresh_one_s_sample(run, monkeypatch):
    monkeypatch.setattr(calibration, "MOST_OWN", 500)
    model = load_model(run, gpus="cpu")
    gallery, fresh = Gallery(model), Gallery(model)
    gallery.add_rows(people(np.random.default_rng(0), 2000, 300))
    gallery.calibrate(0.25, unseen=True)
    gallery.save("g.npz")
    gallery, products, nearest = Gallery.load("g.npz", model), [], ClassSearch.nearest
    with monkeypatch.context() as patch:
        patch.setattr(
            ClassSearch,
            "nearest",
            lambda self, x, k: products.append(len(x) * len(self.shares[0].vectors)) or nearest(self, x, k),
        )
        for seed in range(1, 13):
            gallery.add_rows(people(np.random.default_rng(seed), 1, 400))
            assert gallery.threshold
    assert sum(products) < 12 * 3 * 2000  # a fresh calibration takes 500 * 2000
    for seed in reversed(range(13)):
        fresh.add_rows(people(np.random.default_rng(seed), *((1, 400) if seed else (2000, 300))))
    fresh.calibrate(0.25, unseen=True)
    assert gallery.threshold == pytest.approx(fresh.threshold, abs=1e-6)
    assert gallery.basis == fresh.basis
