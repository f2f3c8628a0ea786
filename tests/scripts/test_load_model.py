"""load_model, as a program uses it."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_identical, call, part, refused, run_train, saved, small_run
from PIL import ExifTags, Image
from torch.nn.functional import normalize

import embed
import evaluate
import export
from embed import load_model
from models import build_backbone


@pytest.fixture(scope="module")
def run(faces, tmp_path_factory):
    run = tmp_path_factory.mktemp("loaded")
    run_train(*small_run(faces, run), "--ema", 0.5, "--hold_out", 3, "--log_every", 99)
    return run


@pytest.fixture
def paths(faces):
    return sorted((faces / "val").glob("*/*"))


@pytest.mark.parametrize(("averaged", "weights"), [(True, "ema/"), (False, "backbone/")])
@torch.no_grad()
def test_it_computes_what_the_saved_network_does(run, paths, averaged, weights):
    network = build_backbone("tiny", 16, (16, 16)).eval()
    network.load_state_dict(part(saved(run), weights))
    pixels = np.stack([Image.open(path).resize((16, 16), Image.Resampling.BICUBIC) for path in paths])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    model = load_model(run, gpus="cpu,cpu", averaged=averaged)
    vectors = model.embed(paths)
    assert vectors.dtype == np.float32
    assert vectors.shape == (20, model.feature_dim)
    np.testing.assert_allclose(vectors, normalize(network(images) + network(images.flip(3))), atol=1e-5)
    assert_identical(model.backbone().state_dict(), network.state_dict())


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ([], {}),
        (["--no_mirror", "--bgr", "--mean", 0.1, 0.2, 0.3], {"mirror": False, "bgr": True, "mean": (0.1, 0.2, 0.3)}),
        (["--batch_size", 7, "--image_size", "14x12"], {"batch_size": 7, "image_size": (14, 12)}),
    ],
)
def test_it_equals_embed_py_in_every_bit(run, faces, paths, tmp_path, flags, keywords):
    out = tmp_path / "e.npz"
    call(embed, "--checkpoint", run, "--data_path", faces / "val", "--out", out, "--gpus", "cpu", *flags)
    model = load_model(run, gpus="cpu", num_workers=1, **keywords)
    for images in (map(str, paths), [Image.open(path) if i % 2 else path for i, path in enumerate(paths)]):
        np.testing.assert_array_equal(model.embed(images), np.load(out)["embeddings"])


def test_an_opened_file_is_turned_and_converted_like_its_path(run, paths, tmp_path):
    image, exif = Image.open(paths[0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    image.convert("P").save(tmp_path / "palette.png", transparency=0)
    model, files = load_model(run, gpus="cpu"), [tmp_path / "turned.png", tmp_path / "palette.png"]
    np.testing.assert_array_equal(model.embed(map(Image.open, files)), model.embed(files))
    np.testing.assert_array_equal(model.embed([Image.open(files[0])]), model.embed([image]))


def test_it_leaves_the_program_alone_and_ignores_its_autocast(run, paths, capsys):
    state = torch.get_rng_state()
    model = load_model(run, gpus="cpu")
    vectors = model.embed(paths)
    assert torch.equal(torch.get_rng_state(), state)
    assert capsys.readouterr() == ("", "")
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(model.embed(paths), vectors)
    assert model.embed([]).shape == (0, 16)


def test_refusals(run, paths, tmp_path):
    model, grey = load_model(run, gpus="cpu"), np.asarray(Image.open(paths[0]).convert("L"))
    Image.fromarray(grey / np.float32(255)).save(tmp_path / "floats.tif")
    with Image.open(paths[0]) as closed:
        pass
    for images, message in [
        ([Image.fromarray(grey / np.float32(255))], "converted to 8 bits"),
        ([tmp_path / "floats.tif"], "converted to 8 bits"),
        ([Image.fromarray(grey.astype(np.int32))], "pixels of 32 bits"),
        ([closed], "closed before its pixels were read"),
        (str(paths[0]), "takes a list"),
        ([paths[0], tmp_path / "absent.png"], "absent.png can't be read"),
    ]:
        with refused(message):
            model.embed(images)
    for keywords, message in [({"batch_size": 0}, "above 0"), ({"mean": 0.5}, "three numbers")]:
        with refused(message):
            load_model(run, **keywords)
    with refused("absent.onnx does not exist"):
        load_model(tmp_path / "absent.onnx")


def test_only_the_options_that_a_model_needs_are_read(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run", symlinks=True)
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"loss": "mine", "schedule": "mine", "optimizer": "mine"}))
    call(export, "--checkpoint", run, "--out", tmp_path / "model.pt")
    call(evaluate, "--checkpoint", tmp_path / "model.pt", "--val_path", run, "--json", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["queries"] == 3 * 8
