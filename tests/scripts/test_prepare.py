"""tools/prepare.py. A plain reader of RecordIO and a plain NumPy warp are the references."""

import gzip
import io
import json
import multiprocessing
import os
import shlex
import shutil
import signal
import struct
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from helpers import as_a_job, call, children_of, fill_the_disk_under, is_running, refused, run_train, wait_for
from PIL import Image

import data.formats.index_cache
from data import open_training_set, open_validation_set
from data.alignment import align
from tools import prepare
from tools.packing import output, pieces, sources
from utils.errors import UserError

MAGIC = struct.pack("<I", 0xCED7230A)
FACE = np.array([[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]])


def picture(seed, format="JPEG", shape=(12, 10, 3)):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8)).save(file := io.BytesIO(), format)
    return file.getvalue()


SAMPLES = [(label, picture(seed)) for seed, label in enumerate([10, 2, 2**24 + 1, 2**24] * 6)]
NAMED = [(str(label), encoded) for label, encoded in SAMPLES]
FILES = {f"{label}/{index:02}.jpg": encoded for index, (label, encoded) in enumerate(SAMPLES)}


@pytest.fixture(autouse=True)
def small_jobs_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "JOB_IMAGES", 5)


def pack(*paths, out="out", workers=0):
    call(prepare, "--data_path", *paths, "--out", out, "--num_workers", workers)
    return unpack(out)


def unpack(folder):
    """Each record's class name and image, found through train.idx as MXNet does."""
    with open(f"{folder}/train.rec", "rb") as rec, open(f"{folder}/train.idx") as idx:
        names, found = list(open_training_set(Path(folder)).class_names), []
        for number, line in enumerate(idx):
            key, offset = map(int, line.split("\t"))
            rec.seek(offset)
            parts, kind = [], 1
            while kind in (1, 2):
                magic, word = struct.unpack("<4sI", rec.read(8))
                kind, length = word >> 29, word % 2**29
                parts.append(rec.read(length))
                assert magic == MAGIC
                assert MAGIC not in [parts[-1][i : i + 4] for i in range(0, length, 4)]
            flag, label, _, _ = struct.unpack_from("<IfQQ", payload := MAGIC.join(parts))
            assert (key, flag, offset % 4) == (number, 0, 0)
            found.append((names[int(label)], payload[24:]))
    return found


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def shard(samples):
    pairs = [[(f"{i}.jpg", encoded), (f"{i}.cls", b"%d\n" % label)] for i, (label, encoded) in enumerate(samples)]
    return tar_of(member for i, pair in enumerate(pairs) for member in (pair[::-1] if i % 2 else pair))


HEADER = shard(SAMPLES).index(b"2.jpg")  # where tarfile ends in silence, if the header is not whole


def zip_of(files, wrapper=""):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(wrapper + name, content)
    return file.getvalue()


def parquet(samples, names=None, label="label"):
    table = pyarrow.Table.from_pylist([{"image": {"bytes": e, "path": None}, label: n} for n, e in samples])
    features = json.dumps({"info": {"features": {label: {"names": names, "_type": "ClassLabel"}}}})
    table = table.replace_schema_metadata({"huggingface": features} if names else None)
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=5)
    return file.getvalue()


def test_joined_sets_keep_their_bytes_classes_and_cameras(market, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(data.formats.index_cache, "WORTH_CACHING", 0)
    with_magic = picture(0, "BMP") + bytes(2) + MAGIC * 2 + b"x" + MAGIC
    write_files(tmp_path / "own", FILES | {"zoë/0.bmp": with_magic, "gone/0.jpg": picture(1)})
    (tmp_path / "own.toml").write_text('path = "own"\nskip_labels = ["gone"]')
    paths = [tmp_path / "own.toml", market]
    source = data.join_sets([open_training_set(path) for path in paths], paths)
    files = [Path(source.images.name(i)).read_bytes() for i in range(len(source.images))]
    assert pack(*paths, workers=2) == [(source.class_names[n], f) for n, f in zip(source.labels, files, strict=True)]
    packed = open_training_set(tmp_path / "out")
    assert np.array_equal(packed.cameras, source.cameras)
    assert packed.images.read(24) == with_magic
    assert pack("out", out="again") == unpack("out")
    assert (tmp_path / "out/property").read_text().split(",")[0] == "17"
    run_train(*flags, "--data_path", "out", "--max_steps", 1)
    assert list(map(json.loads, (tmp_path / "run/classes.jsonl").read_text().split())) == list(source.class_names)


@pytest.mark.parametrize("workers", [0, 2])
def test_webdataset(tmp_path, workers):
    shards = {"a.tar": shard(SAMPLES[:9]), "b.tar.gz": gzip.compress(shard(SAMPLES[9:])), "README.md": b""}
    write_files(tmp_path / "shards", shards)
    assert pack("shards", workers=workers) == NAMED
    assert list(open_training_set(tmp_path / "out").class_names) == ["2", "10", "16777216", "16777217"]
    assert pack("shards/a.tar", "shards/b.tar.gz", out="files") == NAMED
    assert pack("shards/a.tar", out="one", workers=workers) == NAMED[:9]
    shutil.copytree("shards", "others")
    assert {name for name, _ in pack("shards", "others", out="two")} >= {"shards/2", "others/2"}


@pytest.mark.parametrize("wrapper", ["", "faces/", "home/faces/"])
def test_zips_equal_their_folders(tmp_path, wrapper):
    expected = pack(write_files(tmp_path / "folders", FILES), out="expected")
    junk = {"__MACOSX/2/._01.jpg": b"?", f"{wrapper}preview.jpg": picture(0)}
    write_files(tmp_path, {"one.zip": zip_of({wrapper + name: content for name, content in FILES.items()} | junk)})
    assert pack("one.zip") == expected
    for label in {name for name, _ in NAMED}:
        own = {name: content for name, content in FILES.items() if name.startswith(f"{label}/")}
        write_files(tmp_path, {f"zips/{label}.zip": zip_of(own, wrapper)})
    assert sorted(pack("zips", out="many")) == sorted(expected)


def test_parquet(tmp_path):
    write_files(tmp_path, {"plain.parquet": parquet(SAMPLES, label="person")})
    with refused("no column 'label': pass --label_column with one of image, person"):
        pack("plain.parquet")
    assert pack("plain.parquet", "--label_column", "person", out="plain") == NAMED
    rows, names = [(i % 3, picture(i)) for i in range(24)], ["zed", "amy", "amy"]
    halves = {"train-0.parquet": parquet(rows[:7], names), "train-1.parquet": parquet([*rows[7:], (-1, b"")], names)}
    write_files(tmp_path / "hub/data", halves)
    assert pack("hub") == [(["zed", "amy (1)", "amy (2)"][label], encoded) for label, encoded in rows]
    assert open_training_set(tmp_path / "out").class_names[0] == "zed"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train-0.parquet": b"", "test-0.parquet": b""}, r"splits test, train.*--data_path source/\*train\*\.parquet"),
        ({"a.parquet": parquet(SAMPLES, ["x"]), "b.parquet": parquet(SAMPLES, ["y"])}, "name their classes different"),
        ({"a.tar": b"", "b.zip": b""}, "mixes WebDataset and zip"),
        ({"a.tar": tar_of(FILES.items())}, "has no KEY.cls.*unpack it"),
        ({"a.zip": zip_of({"train/0.jpg": b"", "test/0.jpg": b""})}, "the parts of a set"),
        ({"a.zip": zip_of({"crops/0.jpg": picture(0)}, "x/")}, "one class"),
        ({"a.zip": zip_of(FILES)[:-99]}, "a.zip is cut off"),
        ({"a.parquet": parquet(SAMPLES)[:-99]}, "a.parquet is cut off"),
        ({"a.tgz": gzip.compress(shard(SAMPLES))[:-4]}, "a.tgz is cut off"),
        *[({"a.tar": shard(SAMPLES)[:size]}, "a.tar is cut off") for size in (0, 700, HEADER, HEADER + 99)],
        ({"a.tar": shard(SAMPLES)[:HEADER] + b"?" + shard(SAMPLES)[HEADER + 1 :]}, "a.tar is cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sources_that_are_refused(tmp_path, files, message):
    write_files(tmp_path / "source", files)
    with refused(message):
        pack("source")
    assert not (tmp_path / "out").exists()


def test_damaged_images_are_named_counted_and_limited(tmp_path, capsys):
    extra = [("cut.jpg", picture(0)[:-60]), ("cut.cls", b"7"), ("alone.jpg", picture(0)), ("x.json", b"{}")]
    good = [(f"{i}.{e}", c) for i, (n, image) in enumerate(SAMPLES) for e, c in (("jpg", image), ("cls", b"%d" % n))]
    write_files(tmp_path, {"a.tar": tar_of(good + extra)})
    with refused("2 of 26 images can't be packed.*--max_damaged 0.05.*cut.jpg in a.tar is damaged"):
        pack("a.tar")
    assert pack("a.tar", "--max_damaged", 0.1) == NAMED
    assert [line.split()[0] for line in (tmp_path / "out/left_out.txt").read_text().splitlines()] == [
        "cut.jpg",
        "alone.jpg",
    ]
    printed = capsys.readouterr()
    assert "2 left out" in printed.out
    assert "alone.jpg in a.tar has no .cls" in printed.err
    assert "x.json" in printed.err


def test_a_gif_becomes_a_png_and_an_empty_class_goes(tmp_path, capsys):
    write_files(tmp_path / "own", FILES | {"3/0.jpg": b"", "4/0.gif": picture(0, "GIF")})
    image = Image.open(io.BytesIO(dict(pack("own"))["4"]))
    assert image.format == "PNG"
    assert image.tobytes() == Image.open("own/4/0.gif").convert("RGB").tobytes()
    assert "1 classes have no image and are dropped, such as '3'" in capsys.readouterr().err


@pytest.mark.parametrize("open_set", [open_training_set, open_validation_set])
def test_training_prints_a_command_that_works(tmp_path, open_set):
    write_files(tmp_path, {"my shards/0.tar": shard(SAMPLES), "my shards/teaser.png": picture(0, "PNG")})
    write_files(tmp_path, {"z.zip": zip_of(FILES), "p.parquet": parquet(SAMPLES)})
    for name in ("my shards", "z.zip", "p.parquet"):
        with pytest.raises(UserError, match="must be packed first") as caught:
            open_set(tmp_path / name)
        arguments = shlex.split(str(caught.value).split("python -m tools.prepare")[1])
        call(prepare, *arguments, "--num_workers", 0)
        assert sorted(unpack(arguments[-1])) == sorted(NAMED)
    few = {"a/0.jpg": picture(0), "a/1.jpg": picture(2), "b/0.jpg": picture(1), "backup.zip": b"", "a/more.tar": b""}
    assert len(open_set(write_files(tmp_path / "folders", few)).images) == 3


def test_a_zip_whose_inner_folders_recur_is_refused(tmp_path):
    write_files(tmp_path, {"z.zip": zip_of({f"{x}/{y}/0.jpg": picture(0) for x in ("day", "night") for y in "ab"})})
    with refused("the same 2 folders, a, b, recur .* unpack it"):
        pack("z.zip")


def test_side_files_follow_the_idx_and_are_checked(market, tmp_path):
    pack(market)
    out, source = tmp_path / "out", open_training_set(market)
    (out / "train.idx").write_text("".join((out / "train.idx").read_text().splitlines(True)[8:]))
    packed = open_training_set(out)
    assert list(packed.class_names) == list(source.class_names)[1:]
    assert np.array_equal(packed.cameras, source.cameras[8:])
    manifest = out / "train.shardhead.json"
    facts = json.loads(manifest.read_text())
    for change, message in (({"format": 2}, "format 2"), ({"bytes": 4}, "don't fit"), ({"classes": 99}, "don't fit")):
        manifest.write_text(json.dumps(facts | change))
        with refused(message):
            open_training_set(out)
    manifest.unlink()
    (out / "train.classes.jsonl").unlink()
    assert list(open_training_set(out).class_names) == list(map(str, range(1, 12)))


def test_nothing_is_overwritten_rounded_or_left_by_a_full_disk(tmp_path, monkeypatch):
    write_files(tmp_path / "own", FILES)
    with refused("--out own is also an input"):
        pack("own", out="own")
    with refused(r"--out \. already holds own"):
        pack("own", out=".")
    fill_the_disk_under(monkeypatch, "property")
    with refused("No space left"):
        pack("own")
    monkeypatch.setattr(output, "MOST_CLASSES", 3)
    with refused("has 4 classes, and RecordIO's float32"):
        pack("own")
    assert os.listdir() == ["own"]


def pack_until_stopped(folder):
    def stall(*_):
        (folder / "started").touch()
        time.sleep(60)

    pieces.decode = stall
    call(prepare, "--data_path", folder / "own", "--out", folder / "out", "--num_workers", 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_set(tmp_path, number):
    write_files(tmp_path / "own", FILES)
    arguments = (pack_until_stopped, tmp_path), {}, tmp_path / "log"
    job = multiprocessing.get_context("fork").Process(target=as_a_job, args=arguments)
    job.start()
    wait_for((tmp_path / "started").exists)
    with refused("another process is packing"):
        pack("own")
    workers = children_of(job.pid)
    os.killpg(job.pid, number)
    job.join(20)
    wait_for(lambda: not any(map(is_running, workers)), 30)
    assert job.exitcode
    with refused("not completely packed" if number == signal.SIGKILL else "No such file"):
        open_training_set(tmp_path / "out")
    assert sorted(pack("own")) == sorted(NAMED)


def reference_crop(pixels, landmarks):
    x, y, one, zero = *landmarks.T, np.ones(5), np.zeros(5)
    equations = np.concatenate([np.stack([x, -y, one, zero], 1), np.stack([y, x, zero, one], 1)])
    a, b, *shift = np.linalg.lstsq(equations, FACE.T.ravel())[0]
    x, y = np.linalg.solve([[a, -b], [b, a]], np.mgrid[:112, :112][::-1].reshape(2, -1) - np.c_[shift])
    pixels, crop = np.atleast_3d(pixels), 0
    for row in (np.floor(y), np.floor(y) + 1):
        for column in (np.floor(x), np.floor(x) + 1):
            inside = (row >= 0) & (row < pixels.shape[0]) & (column >= 0) & (column < pixels.shape[1])
            weight = inside * (1 - abs(y - row)) * (1 - abs(x - column))
            crop = crop + weight[:, None] * pixels[(row * inside).astype(int), (column * inside).astype(int)]
    return crop.reshape(112, 112, -1)


def face_in_90_by_70(seed):
    draw = np.random.default_rng(seed)
    angle, scale = draw.uniform(-1, 1), draw.uniform(0.3, 1.5)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return ((FACE + draw.normal(0, 2, (5, 2)) - FACE.mean(0)) @ turn * scale + draw.uniform(20, 50, 2)).round(2)


def assert_aligned(crop, encoded, landmarks):
    expected = reference_crop(np.asarray(Image.open(io.BytesIO(encoded))), landmarks)
    assert np.abs(np.atleast_3d(crop) - expected).max() < 0.51


@pytest.mark.parametrize("shape", [(90, 70), (90, 70, 3)])
def test_align(shape):
    for seed in range(5):
        encoded, landmarks = picture(seed, "PNG", shape), face_in_90_by_70(seed)
        assert_aligned(align(Image.open(io.BytesIO(encoded)), landmarks), encoded, landmarks)
    for landmarks in (np.zeros((5, 2)), FACE * np.nan, FACE + 99):
        with pytest.raises(ValueError, match="its landmarks"):
            align(Image.new("L", (70, 90)), landmarks)


LOOSE = {f"{'ab'[i // 2]}/my {i % 2}.jpg": picture(i, shape=(90, 70, 3)) for i in range(4)}
XS_FIRST = [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]
CELEBA = [f"{point}_{axis}" for point in ("lefteye", "righteye", "nose", "leftmouth", "rightmouth") for axis in "xy"]


def landmark_lines(gap=" ", end="", name=str, order=slice(None), names=LOOSE):
    rows = ([name(n), *map(str, face_in_90_by_70(i).ravel()[order])] for i, n in enumerate(names))
    return "".join(gap.join(row) + end + "\n" for row in rows)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("own", "4\nlefteye_x lefteye_y and so on\n" + landmark_lines("  ")),
        ("own", "image_id,x1,y1\n" + landmark_lines(",", name=lambda name: f'"own/{name[:-4]}"')),
        ("own", landmark_lines("\t", name=lambda name: name[:-4])),
        ("own.zip", landmark_lines(end=" 0.99", name=lambda name: name.replace("/", "\\"))),
        ("own.zip", landmark_lines(";").replace(".", ",").replace(",jpg", ".jpg")),
        ("own", "index,path,a,b,c,d,e,f,g,h,i,j\n" + landmark_lines(",", name=lambda name: f"7,{name}")),
        ("own", landmark_lines(",", end=",frontal") + "c/no face.jpg\n"),
        ("own", "file,x1,x2,x3,x4,x5,y1,y2,y3,y4,y5,w,h\n" + landmark_lines(",", ",7,9", order=XS_FIRST)),
        ("own", f"4\n{' '.join(CELEBA[::-1])}\n" + landmark_lines(order=slice(None, None, -1))),
        ("own", f"id,path,{','.join(CELEBA)}\n" + landmark_lines(",", name=lambda name: f"7,{name}")),
    ],
)
def test_packing_with_landmarks(tmp_path, source, text):
    write_files(tmp_path / "own", LOOSE)
    write_files(tmp_path, {"own.zip": zip_of(LOOSE, "top/"), "points.txt": text.encode()})
    packed = pack(source, "--landmarks", "points.txt")
    for seed, ((label, crop), (name, encoded)) in enumerate(zip(packed, LOOSE.items(), strict=True)):
        assert label == name[0]
        assert_aligned(Image.open(io.BytesIO(crop)), encoded, face_in_90_by_70(seed))
    assert (tmp_path / "out/property").read_text() == "2,112,112\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (landmark_lines(names=list(LOOSE)[:3]), "1 of 4 images.*b/my 1.jpg has no landmarks"),
        (landmark_lines(names=["my 0.jpg", "my 1.jpg"]), "line 1: its name fits several images"),
        (landmark_lines(names=[*LOOSE, "a/my 0.jpg"]), "lines 1 and 5: two faces"),
        (landmark_lines(order=XS_FIRST), "all five x before the y"),
        (landmark_lines(name=lambda name: f"{name} 7"), "another number before"),
        (landmark_lines(end=" 1 2 3 4"), "has 14 columns of numbers: expected"),
        (f"file,{','.join(f'x{i},y{i}' for i in range(7))}\n" + landmark_lines(",", ",1,2,3,4"), "has 14 columns"),
        (landmark_lines(order=slice(8)), "has 8 columns of numbers: expected"),
        (landmark_lines() + "c/1.jpg 1 2 3 4 five 6 7 8 9 10", "line 5: expected"),
    ],
)
def test_landmarks_that_are_refused(tmp_path, text, message):
    write_files(tmp_path / "own", LOOSE)
    (tmp_path / "points.txt").write_text(text)
    with refused(message):
        pack("own", "--landmarks", "points.txt")
