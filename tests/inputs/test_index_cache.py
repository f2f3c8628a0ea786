"""The cached index of a set is never older than the set."""

import os
import shutil
import time

import pytest
from data_helpers import GRID, RIGHT, contents, described, encoded, make, record, write, write_records
from helpers import run_train

from data import checksums, image_checksums, open_training_set, open_validation_set
from data.formats import index_cache
from data.formats.folders import FolderWalk
from data.formats.tables import labelled


@pytest.fixture(autouse=True)
def cache_small_sets(monkeypatch):
    monkeypatch.setattr(index_cache, "WORTH_CACHING", 1)


def labels(path):
    time.sleep(0.02)  # a tick of the file system's clock
    found = open_training_set(path)
    time.sleep(0.02)
    return [found.class_names[label] for label in found.labels]


def keeping_times(path, change):
    """As rsync -a and tar do."""
    status = path.stat()
    change()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_checksums_are_read_once_and_follow_their_set(tmp_path, monkeypatch):
    def checksums_of(folder):
        labels(folder)
        return image_checksums(open_training_set(folder).images).tolist()

    monkeypatch.setattr(checksums, "_CHUNK", 2)
    contents = [b"a", b"b", b"a", bytes(2**17), bytes(2**17 + 1)]
    for number, content in enumerate(contents):
        write(tmp_path / f"set/{number % 2}/{number}.png", content)
    expected = [checksums.checksum(contents[number]) for number in (0, 2, 4, 1, 3)]
    assert len(set(expected)) == 4
    assert checksums_of(tmp_path / "set") == expected
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "_of_file")
        assert checksums_of(tmp_path / "set") == expected
    (tmp_path / "set/0/0.png").rename(tmp_path / "set/1/9.png")
    assert checksums_of(tmp_path / "set") == [*expected[1:], expected[0]]


def test_changes_that_keep_the_size_and_the_time(tmp_path):
    for name in ("a/1.png", "a/2.png", "b/3.png"):
        write(tmp_path / "set" / name)
    listing = write(tmp_path / "list.txt", b"set/a/1.png 1\nset/b/3.png 2\nset/b/3.png 2")
    rec = write_records(tmp_path / "rec", [record([0], encoded()), record([1], encoded())])
    assert labels(tmp_path / "set") == ["a", "a", "b"]
    assert labels(listing) == ["1", "2", "2"]
    assert labels(rec) == ["0", "1"]
    keeping_times(tmp_path / "set/a", (tmp_path / "set/a/2.png").unlink)
    keeping_times(listing, lambda: listing.write_text("set/a/1.png 2\nset/b/3.png 1\nset/b/3.png 1"))
    swapped = [record([1], encoded()), record([0], encoded())]
    keeping_times(rec, lambda: rec.write_bytes(b"".join(swapped)))
    assert labels(tmp_path / "set") == ["a", "b"]
    assert labels(listing) == ["2", "1", "1"]
    assert labels(rec) == ["1", "0"]


@pytest.mark.parametrize(
    ("row", "before", "moved", "after"),
    [
        ("{p}/{s}.png {p}", "{p}/{s}.png", "?", "images/{name}"),
        ("{p}/{s}.png {p}", "images/{p}/{s}.png", "images", "photos"),
        ("{p}_{s} {p}", "{p}_{s}.png", "*.png", "{stem}.bmp"),
        ("{p}/{s} {p}", "images/{p}/{s}.png", "images/2/1.png", "images/2/1.bmp"),
    ],
)
def test_a_table_s_images_move_or_change_their_extension(tmp_path, row, before, moved, after):
    path = make(tmp_path, row, before)
    labels(path)
    for old in list(tmp_path.glob(moved)):
        os.renames(old, tmp_path / after.format(name=old.name, stem=old.stem))
    assert contents(open_training_set(path)) == RIGHT


def test_all_that_a_description_adds_comes_back_from_the_cache(tmp_path, monkeypatch):
    lines = [
        'box = { xywh = "bbox" }',
        'columns = ["age", "side"]',
        "query = { cam = 0 }",
        "gallery = { cam = [1, 2] }",
    ]
    path = described(
        make(tmp_path, "{p}_{s}.png,{p},{s},0 0 2 3,{row},L{s}", above=["path,id,cam,bbox,age,side"]), *lines
    )
    time.sleep(0.02)
    open_validation_set(path)
    monkeypatch.delattr(labelled, "_scan")
    found = open_validation_set(path)
    assert (found.num_queries, found.images.load(0).size) == (4, (2, 3))
    assert found.columns["age"][:4].tolist() == [0, 3, 6, 9]
    assert found.columns["side"][4:].tolist() == [s for _, s in GRID if s]
    assert found.columns.names == {"cameras": ["0", "1", "2"], "side": ["L0", "L1", "L2"]}


def test_links_whose_targets_come_and_go(tmp_path):
    write(tmp_path / "set/a/1.png")
    (tmp_path / "set/a/2.png").symlink_to(write(tmp_path / "pool/2.png"))
    (tmp_path / "set/b").symlink_to(tmp_path / "disk/b")
    assert labels(tmp_path / "set") == ["a", "a"]
    write(tmp_path / "disk/b/1.png")
    assert labels(tmp_path / "set") == ["a", "a", "b"]
    (tmp_path / "pool/2.png").unlink()
    assert labels(tmp_path / "set") == ["a", "b"]


def test_an_image_that_arrives_during_the_scan(tmp_path, monkeypatch):
    for name in ("a/1.png", "b/1.png"):
        write(tmp_path / name)

    def walk(self, folder, prefix, ancestors, walk=FolderWalk._walk):
        if prefix == "b/":
            time.sleep(0.02)
            write(tmp_path / "a/2.png")
        return walk(self, folder, prefix, ancestors)

    with monkeypatch.context() as patch:
        patch.setattr(FolderWalk, "_walk", walk)
        assert labels(tmp_path) == ["a", "b"]
    assert labels(tmp_path) == ["a", "a", "b"]


def test_rebuild_index(flags, faces, tmp_path, monkeypatch, capsys):
    root = shutil.copytree(faces / "train", tmp_path / "train")
    monkeypatch.setattr(
        index_cache, "_stamps", lambda _, stamps=index_cache._stamps: stamps([faces])
    )  # it sees nothing
    assert len(labels(root)) == 96
    (root / "person00/0.png").unlink()
    assert len(labels(root)) == 96
    run_train(*flags, "--data_path", root, "--max_steps", 0, "--rebuild_index")
    assert "95 images" in capsys.readouterr().out
    assert len(labels(root)) == 95
