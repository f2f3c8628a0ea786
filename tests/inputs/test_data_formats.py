"""Every format that we read, written here as its makers write it, and then damaged."""

import io
import os
import pickle
import random
import shutil
import struct
import zlib

import numpy as np
import pytest
from data_helpers import MAGIC, contents, described, encoded, record, shades, write, write_records
from helpers import refused
from PIL import Image, ImageOps

import data.formats.index_cache
from data import Pairs, open_training_set, open_validation_set
from data.images import decode
from utils.errors import UserError


def test_a_folder_as_people_have_it(tmp_path, capsys):
    root = tmp_path / "set"
    for shade, name in enumerate(["Ana María/1.JPG", "Ana María/deep er/2.png", "b/x y.jpeg", "李/猫.PNG"]):
        write(root / name, encoded(shade))
    write(tmp_path / "elsewhere/1.png", encoded(4))
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "b/z.png").symlink_to(tmp_path / "elsewhere/1.png")
    clean = contents(open_training_set(root))
    assert clean == [("Ana María", 0), ("Ana María", 1), ("b", 2), ("b", 4), ("linked", 4), ("李", 3)]
    assert not capsys.readouterr().err

    for junk in [
        "b/Thumbs.db",
        ".DS_Store",
        "b/._1.jpg",
        "__MACOSX/b/1.jpg",
        "b/.ipynb_checkpoints/1.png",
        "c/a.txt",
        "1.png",
    ]:
        write(root / junk)
    (root / "empty").mkdir()
    for link, target in {"b/loop": root, "b/gone.png": "nowhere", "b/self.png": "self.png"}.items():
        (root / link).symlink_to(target)
    assert contents(open_training_set(root)) == clean
    assert "passed over 10 " in capsys.readouterr().err


def test_class_depth(tmp_path, capsys):
    for name in ["greek/a/1.png", "greek/b/1.png", "latin/a/1.png"]:
        write(tmp_path / name)
    assert list(open_training_set(tmp_path, 2).class_names) == ["greek/a", "greek/b", "latin/a"]
    assert len(open_training_set(tmp_path).class_names) == 2
    assert "--class_depth 2" in capsys.readouterr().err


def test_a_cached_index_is_used_until_the_folder_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(data.formats.index_cache, "WORTH_CACHING", 1)
    write(tmp_path / "a/1.png", encoded(1))
    open_training_set(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(data.formats.folders, "FolderWalk", None)
        assert contents(open_training_set(tmp_path)) == [("a", 1)]
    write(tmp_path / "a/2.png", encoded(2))
    os.utime(tmp_path / "a", (1, 1))  # whatever the clock's resolution
    assert contents(open_training_set(tmp_path)) == [("a", 1), ("a", 2)]


def test_images_load_as_they_look():
    def corner(image, format="PNG", **options):
        return decode(encoded(format=format, image=image, **options), "x").convert("RGB").getpixel((0, 0))

    sixteen_bits = Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))
    assert corner(Image.new("L", (4, 4), 100)) == corner(sixteen_bits) == corner(sixteen_bits, "PPM") == (100,) * 3
    assert corner(Image.new("RGB", (4, 4), (255, 0, 0)).convert("P")) == (255, 0, 0)
    assert corner(Image.new("RGBA", (4, 4), (255, 0, 0, 0))) == corner(Image.new("1", (4, 4), 1)) == (255, 255, 255)
    assert corner(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG") == pytest.approx((255, 0, 0), abs=3)
    stored, exif = Image.new("L", (4, 2)), Image.Exif()
    stored.putpixel((0, 1), 255)
    exif[0x0112] = 6  # to be turned a quarter clockwise, which brings the bottom left to the top left
    assert corner(stored, exif=exif) == (255, 255, 255)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_stretched_over_their_own_range(format):
    thermal = Image.fromarray(np.array([[51_300, 51_340, 51_450, 51_500]], np.uint16))
    assert np.asarray(decode(encoded(format=format, image=thermal), "x")).tolist() == [[0, 51, 191, 255]]


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF"])
def test_every_exif_orientation_equals_pillow_s(format):
    stored, exif = Image.fromarray(np.arange(0, 240, 10, np.uint8).reshape(4, 6)), Image.Exif()
    for exif[0x0112] in range(1, 9):
        file = encoded(format=format, image=stored, exif=exif)
        assert np.array_equal(decode(file, "x"), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_mistyped_or_unreadable_exif_does_not_make_an_image_damaged():
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a resolution as text
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert decode(encoded(format="JPEG", exif=mistyped), "x").size == (6, 8)
    assert decode(encoded(exif=b"Exif\0\0nonsense"), "x").size == (8, 6)


def test_huge_images_and_records_are_refused_unread(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    with refused("x has more than 67,108,864 pixels"):
        decode(encoded()[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded()[33:], "x")
    os.truncate(write(tmp_path / "set/a/1.png"), 2**30)
    with refused("1.png is larger than 64 MiB"):
        open_training_set(tmp_path / "set").images.load(0)
    with refused("record 0 at byte 0: it is larger than 64 MiB"):
        open_training_set(write(tmp_path / "train.rec", MAGIC + struct.pack("<I", 2**28)))


RECORDS = [
    record([2**24 + 1, 2**24 + 7]),  # InsightFace's header, with record numbers that float32 has rounded
    record(900, encoded(1)),
    record([7, 123], encoded(2)),
    record(900, encoded(3).ljust(200, b"\0") + MAGIC * 2, record_id=0xCED7230A),  # split in header and image
    record([1, 3]),  # an identity's record
]


@pytest.mark.parametrize("with_idx", [True, False])
def test_recordio(tmp_path, with_idx):
    path = write_records(tmp_path, RECORDS, first_key=2**24)
    if not with_idx:
        path.with_suffix(".idx").unlink()
    assert (
        contents(open_training_set(tmp_path)) == contents(open_training_set(path)) == [("900", 1), ("7", 2), ("900", 3)]
    )


def test_a_cut_off_rec_names_the_record_and_a_short_idx_is_noted(tmp_path, capsys):
    path = write_records(tmp_path, RECORDS, first_key=10)
    for extra in (30, 0):
        os.truncate(path, len(RECORDS[0] + RECORDS[1]) + extra)
        with refused(r"train.rec, record 12 at byte \d+: .* cut off"):
            open_training_set(path)
    write_records(tmp_path, RECORDS[:3])
    path.write_bytes(b"".join(RECORDS))
    assert len(open_training_set(path).images) == 2
    assert "leaves out 1 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("é/a b.png 10\nc,d.png 9\n", "utf-8"),
        ('path,label\r\né/a b.png,10\r\n\r\n"c,d.png", 9\r\n', "utf-8-sig"),
        ("é\\a b.png\t10\r\nc,d.png\t9", "utf-8"),
        ("sep=;\rid;camera;file\r10;1;é/a b.png\r9;2;c,d.png\r;;\r", "utf-8"),
        ('# made by hand\n10 "é/a b.png"\n9   c,d.png  \n', "utf-8"),
        ("0\t10\té/a b.png\n1\t9\tc,d.png\n", "utf-8"),
    ],
)
def test_list_files(tmp_path, text, encoding):
    write(tmp_path / "é/a b.png", encoded(1))
    write(tmp_path / "c,d.png", encoded(2))
    path = write(tmp_path / "list.lst", text.encode(encoding))
    labelled = open_training_set(described(path, f"label = {1 if '10 ' in text or '10;' in text else 2}"))
    assert contents(labelled) == [("10", 1), ("9", 2)]
    assert labelled.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ("a.png 1\na.png\n", "line 2"),
        ("a.png 1 2\n", "column 2 or column 3 could be the label"),
        ("b.png 1\n", "b.png, which is missing"),
    ],
)
def test_bad_list_files(tmp_path, text, message):
    write(tmp_path / "a.png")
    with refused(message):
        open_training_set(write(tmp_path / "list.txt", text.encode()))


@pytest.mark.parametrize(
    "parts", [("bounding_box_train", "query", "bounding_box_test"), ("image_train", "image_query", "image_test")]
)
def test_market_and_veri(tmp_path, parts):
    root = tmp_path / "0099_c9"  # only a file's own name counts
    names = [
        ["0002_c1s1_0.jpg", "0007_c2s1_0.jpg.jpg", "-1_c3s1_0.jpg"],
        ["0003_c001_0.jpg"],
        ["-1_c1s1_0.jpg", "0000_c2s1_0.jpg", "0003_c12s1.jpg"],
    ]
    for part, files in zip(parts, names, strict=True):
        for name in [*files, "Thumbs.db"]:
            write(root / part / name)
    for path in (root, root / parts[0]):
        assert list(open_training_set(path).class_names) == ["2", "7"]
    test = open_validation_set(root)
    assert test.num_queries == 1
    assert test.uses_cameras
    assert test.cameras.tolist() == [0, 0, 1, 2]
    assert test.identities[1] == -1
    assert 0 <= test.identities[2] != test.identities[0] == test.identities[3]


def test_msmt17(tmp_path):
    for part, folder, camera in [("train", "train", 1), ("query", "test", 2), ("gallery", "test", 15)]:
        path = f"0000/0000_000_{camera:02}_0303morning_0015_0.jpg"
        write(tmp_path / folder / path, encoded(camera))
        write(tmp_path / f"list_{part}.txt", f"{path} 0\n".encode())
    test = open_validation_set(tmp_path)
    assert contents(open_training_set(tmp_path)) == [("0", 1)]
    assert test.images.load(1).getpixel((0, 0))[0] == 15
    assert test.identities.tolist() == [0, 0]
    assert test.uses_cameras
    assert test.cameras.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("names", "cause"), [(["1_c1_a.png", "1_c1_b.png"], "one camera"), (["1/a.png", "1/b.png"], "gives a camera")]
)
def test_one_camera_or_none_is_explained(tmp_path, capsys, names, cause):
    for path in [f"query/{names[0]}", *(f"gallery/{name}" for name in names)]:
        write(tmp_path / path)
    test = open_validation_set(tmp_path)
    assert cause in capsys.readouterr().err
    assert not test.uses_cameras
    assert test.cameras[0] == test.cameras[1] != test.cameras[2]  # a query's own copy is no match for it


@pytest.mark.parametrize("header", ["", "10\t300\r\n"])
def test_pairs_txt(tmp_path, capsys, header):
    for shade, name in enumerate(["Al/Al_0001", "Al/Al_0012", "Bo/Bo_0003"]):
        write(tmp_path / f"lfw/{name}.jpg", encoded(shade))
    path = write(tmp_path / "pairs.txt", f"{header}Al\t1\t12\r\nBo 3 Al 1\r\n".encode())
    pairs = open_validation_set(path)
    assert shades(pairs) == [[0, 1], [2, 0]]
    assert pairs.same.tolist() == [True, False]
    assert ("announces 6,000" in capsys.readouterr().err) == bool(header)
    shutil.rmtree(tmp_path / "lfw/Bo")
    with refused("Bo_0003.jpg, which is missing"):
        open_validation_set(path)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("arrays", [False, True])
def test_bin(tmp_path, protocol, arrays):
    images = [
        np.frombuffer(encoded(shade), np.uint8).reshape(-1, 1).copy() if arrays else encoded(shade)
        for shade in range(4)
    ]
    for flags in ([True, False], np.array([True, False]), [np.True_, np.False_]):
        pairs = open_validation_set(write(tmp_path / "lfw.bin", pickle.dumps((images, flags), protocol)))
        assert shades(pairs) == [[0, 1], [2, 3]]
        assert pairs.same.tolist() == [True, False]


def test_a_bin_that_names_other_globals_is_refused_unrun(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with refused("names posix.mkdir"):
        open_validation_set(write(tmp_path / "lfw.bin", pickle.dumps(([MakesAFolder()], []))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["train.rec", "train.idx", "a.bin", "list.csv", "pairs.txt", "Al/Al_0001.png"])
def test_damaged_bytes_give_only_clear_errors(tmp_path, name):
    write_records(tmp_path, RECORDS)
    write(tmp_path / "Al/Al_0001.png")
    write(tmp_path / "a.bin", pickle.dumps(([np.frombuffer(encoded(), np.uint8), encoded()], np.array([True])), 4))
    write(tmp_path / "list.csv", b'path,label\n"Al/Al_0001.png",a\nAl/Al_0001.png,a\n')
    write(tmp_path / "pairs.txt", b"1 1\nAl 1 1\nAl 1 Al 1\n")
    opened = tmp_path / {"train.idx": "train.rec", "Al/Al_0001.png": "list.csv"}.get(name, name)
    sound, draw, refusals = (tmp_path / name).read_bytes(), random.Random(name), 0
    for _ in range(300):
        damaged, at = bytearray(sound), draw.randrange(len(sound))
        damaged[at : at + draw.choice([0, 1, 4, 10_000])] = draw.randbytes(draw.choice([0, 1, 1, 4]))
        (tmp_path / name).write_bytes(damaged)
        try:
            found = open_validation_set(opened)
            assert isinstance(found, Pairs) or len(found.labels) == len(found.images)
            for index in range(len(found.images)):
                found.images.load(index)
        except UserError as error:
            assert str(tmp_path) in str(error)
            refusals += 1
    assert refusals > 50
