"""The quick ways to decode a JPEG give what the plain way does, and the number of workers follows the machine."""

import io
import os
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import jpeg, picture, refused, turned
from PIL import Image, ImageOps

import utils.devices
from data import DataError, Labelled, Workers, plain_batches, with_flipped_classes
from data.images import GivenImages, ImageFiles, decode
from data.sets import Names
from data.shaping import ChosenImages, JoinedImages
from utils.devices import loader_workers, usable_cores

SIZE = 24, 16
SMALL = picture(30, 22)


def with_exif_after_the_tables():
    plain, exif = jpeg(SMALL), turned(6).tobytes()
    place = plain.index(b"\xff\xda")
    return plain[:place] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + plain[place:]


PLAIN = {
    "baseline": jpeg(SMALL),
    "grey": jpeg(SMALL.convert("L")),
    "progressive": jpeg(SMALL, progressive=True),
    "optimised": jpeg(SMALL, optimize=True, subsampling=0),
    "restarts and a comment": jpeg(SMALL, restart_marker_rows=1, comment=b"hello"),
}
UNUSUAL = {
    "turned": jpeg(SMALL, exif=turned(8)),
    "turned late": with_exif_after_the_tables(),
    "turned by XMP": jpeg(SMALL, xmp=b'<x tiff:Orientation="6"/>'),
    "CMYK": jpeg(SMALL.convert("CMYK")),
    "stored as RGB": jpeg(SMALL, keep_rgb=True),
    "a marker inside a comment": jpeg(SMALL, comment=b"\xff\xda"),
}


def pillow_s(encoded):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB")


@pytest.mark.parametrize("name", [*PLAIN, *UNUSUAL])
def test_a_small_jpeg_has_pillow_s_pixels(name, monkeypatch):
    encoded = (PLAIN | UNUSUAL)[name]
    expected = pillow_s(encoded)
    if name in PLAIN:
        monkeypatch.delattr(Image, "open")
    assert np.array_equal(decode(encoded, name, SIZE).convert("RGB"), expected)


def test_a_damaged_jpeg_is_refused_or_read_just_as_without_a_size():
    def outcome(encoded, size):
        try:
            return decode(bytes(encoded), "it", size).tobytes()
        except DataError as error:
            return str(error)

    draw, refusals = random.Random(0), 0
    for _ in range(2000):
        encoded = bytearray(draw.choice(list(PLAIN.values())))
        place = draw.randrange(len(encoded))
        encoded[place : place + draw.choice([0, 1, 1, 1, 9, 9999])] = draw.choice([b"", b"\xff", draw.randbytes(1)])
        expected = outcome(encoded, None)
        assert outcome(encoded, (200, 200)) == expected
        refusals += isinstance(expected, str)
    assert 200 < refusals < 1800


def loaded(images):
    with plain_batches(images, range(len(images)), SIZE, 99, Workers(), None) as batches:
        return next(batches)[0].numpy().astype(int)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_jpeg_is_decoded_at_a_fraction_and_looks_the_same(orientation, mode):
    encoded = jpeg(picture(401, 281).convert(mode), exif=turned(orientation))  # its last blocks hold one pixel
    quick, whole = decode(encoded, "it", SIZE), pillow_s(encoded).resize(SIZE[::-1], Image.Resampling.BICUBIC)
    assert quick.size == SIZE[::-1]
    assert np.abs(np.asarray(quick.convert("RGB"), int) - whole).mean() < 1


def test_a_large_jpeg_that_is_cut_off_is_refused():
    with pytest.raises(DataError, match=r"it is damaged .*truncated"):
        decode(jpeg(picture(401, 281))[:-500], "it", SIZE)


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(jpeg(picture(401, 281), exif=turned(6)))
    return ImageFiles(str(tmp_path), Names.pack(["photo.jpg"]))


def test_every_way_to_a_large_jpeg_gives_the_same_pixels(photo):
    opened, expected = Image.open(photo.name(0)), decode(photo.read(0), "it", SIZE)
    flipped = with_flipped_classes(Labelled(photo, np.zeros(1, int), ["a"])).images
    ways = [photo, ChosenImages(flipped, np.zeros(1)), GivenImages([photo.name(0), opened, opened])]
    assert all(np.array_equal(pixels, expected) for pixels in loaded(JoinedImages(ways)))
    assert np.asarray(opened).shape == (281, 401, 3)  # the caller's image is still whole


def test_an_opened_jpeg_is_turned_as_its_caller_says_and_a_closed_one_is_named(photo):
    opened = Image.open(photo.name(0))
    opened.getexif()[0x0112] = 1
    assert np.array_equal(loaded(GivenImages([opened]))[0], decode(jpeg(picture(401, 281)), "it", SIZE))
    with open(photo.name(0), "rb") as file:
        closed = Image.open(file)
    with refused("was closed before"):
        loaded(GivenImages([closed]))


def test_a_source_that_crops_gets_the_whole_image(photo):
    class Cropping(ImageFiles):
        def load(self, index):
            return super().load(index).crop((200, 300, 216, 324))

    (pixels,) = loaded(JoinedImages([Cropping(photo.root, photo.paths)]))
    assert np.array_equal(pixels, np.asarray(pillow_s(photo.read(0)))[300:324, 200:216])


@pytest.mark.parametrize(
    ("count", "gpus", "cores", "processes", "batches_in_shm", "expected"),
    [
        (None, 1, 64, 1, 999, 8),
        (None, 8, 64, 1, 999, 32),
        (None, 8, 20, 1, 999, 20),
        (None, 1, 24, 8, 999, 3),
        (None, 8, 64, 1, 36, 12),
        (None, 8, 64, 1, 1, 8),
        (3, 8, 64, 1, 1, 3),
        (99, 1, 64, 8, 1, 64),
    ],
)
def test_the_number_of_workers(monkeypatch, count, gpus, cores, processes, batches_in_shm, expected):
    monkeypatch.setattr(utils.devices, "usable_cores", lambda: cores)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000 * batches_in_shm))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert loader_workers(count, [torch.device("cuda", i) for i in range(gpus)], batch_bytes=1000).count == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_a_container_s_quota_limits_the_cores(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected
