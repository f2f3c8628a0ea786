"""Programs and threads that share an output or a gallery, disks that fail, and shardhead inside other programs."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import words_of
from gallery_helpers import images_in, names_of, table, write_people
from helpers import ROOT, call, refused, run_train, scores_of, speck, wait_for
from PIL import Image

import embed
import export
import identify
from data import Workers
from embed import load_model
from identify import Gallery
from models import BACKBONES
from tools.identifying import calibration
from utils.checkpoint.run_folder import checkpoint_steps

RUN = ROOT / "tests/stored/format-3"
MODEL = ["--checkpoint", RUN, "--gpus", "cpu", "--num_workers", 0]


@pytest.fixture(autouse=True)
def known(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(BACKBONES, "speck", speck)
    write_people(Path("others"), range(30, 40), range(4))
    return write_people(Path("known"), range(12), range(2))


@pytest.fixture
def model():
    return load_model(RUN, gpus="cpu", num_workers=0)


def save_gallery(*flags):
    call(identify, *MODEL, "--gallery", "known", "--save", "g.npz", *(flags or ["--threshold", 0.5]))


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def slowly(script, flags, folder, ready, kill_at):
    """Waits for the other of its pair, and then dawdles at each step of its writing. It dies at step `kill_at`."""
    os.chdir(folder)
    BACKBONES["speck"], steps = speck, iter(range(1000))

    def dawdling(function):
        def slow(*arguments, **settings):
            if next(steps) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.002)
            return function(*arguments, **settings)

        return slow

    np.lib.format.write_array, os.fsync = dawdling(np.lib.format.write_array), dawdling(os.fsync)
    os.replace = dawdling(os.replace)
    Path(ready).touch()
    wait_for(lambda: len(list(Path().glob(f"{ready[:-1]}?"))) == 2)
    call({"identify": identify, "embed": embed}[script], *MODEL, *flags)


def test_pairs_of_commands_on_one_output_lose_nothing_although_some_are_killed(model, start, tmp_path):
    save_gallery()
    draw, statuses = random.Random(0), []
    for turn in range(10):
        before, changes, jobs = set(Gallery.load("g.npz", model).names), [], []
        for side, gone in enumerate(draw.sample(sorted(before), 2)):
            newcomer = write_people(Path(f"set{turn}{side}"), [100 + 2 * turn + side], range(1 + side))[0].parent
            changes.append(draw.choice([("--add", newcomer.parent, newcomer.name), ("--remove", gone, gone)]))
            script, flags = "identify", ["--gallery", "g.npz", "--save", "g.npz", *changes[-1][:2]]
            if turn % 4 == 3:
                script, flags = "embed", ["--data_path", newcomer.parent, "--out", "e.npz"]
            kill_at = draw.randrange(14 if script == "identify" else 4) if draw.random() < 0.3 else None
            jobs.append(start(slowly, script, flags, tmp_path, f"ready{turn}-{side}", kill_at))
        for job in jobs:
            job.join(100)
            statuses.append(job.exitcode)
        names = set(Gallery.load("g.npz", model).names)
        if script == "embed":
            assert 0 not in statuses[-2:] or len(np.load("e.npz")["embeddings"]) in (1, 2)
            continue
        assert names ^ before <= {name for _, _, name in changes}
        for (flag, _, name), status in zip(changes, statuses[-2:], strict=True):
            if status != -signal.SIGKILL:
                assert (name in names ^ before) == (status == 0), flag
    assert set(statuses) == {0, 1, -signal.SIGKILL}
    assert "changed by another program since it was loaded" in Path("log").read_text()


@pytest.mark.parametrize("has_locks", [True, False])
def test_threads_that_write_one_file_leave_it_whole(has_locks, monkeypatch):
    from utils.files import write_durably

    def no_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_lock)
    before = set(os.listdir())

    def write(number):
        write_durably(Path("file"), (time.sleep(0.001) or bytes([number]) * 9000 for _ in range(5)))
        assert len(set(content := Path("file").read_bytes())) == 1
        assert len(content) == 45000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(24)))
    assert set(os.listdir()) - before == {"file"}


def test_only_the_loaded_gallery_is_replaced(model):
    save_gallery()
    shutil.copy("g.npz", "copy.npz")
    Path("link.json").symlink_to("g.npz")
    before, stale, fresh = everything(), Gallery.load("g.npz", model), Gallery.load("g.npz", model)
    for attempt in (
        lambda: call(embed, *MODEL, "--data_path", "known", "--out", "g.npz"),
        lambda: scores_of(RUN, "--val_path", "known", "--json", "g.npz"),
        lambda: scores_of(RUN, "--val_path", "known", "--json", "link.json"),
        lambda: Gallery(model).save("g.npz"),
        lambda: fresh.save("copy.npz"),
    ):
        with refused("would replace a saved gallery"):
            attempt()
    assert everything() == before
    for name in ("guest0", "guest1"):
        fresh.remove(name)
        fresh.save("g.npz")
    with refused("has been changed by another program since it was loaded"):
        stale.save("g.npz")
    assert len(Gallery.load("g.npz", model).names) == 10


def test_an_export_replaces_only_an_export_that_the_run_did_not_start_from(flags, tmp_path, monkeypatch):
    for _ in range(2):
        call(export, "--checkpoint", RUN, "--out", "first.pt")
        call(export, "--checkpoint", RUN, "--out", "model.onnx", "--opset", 13)
    torch.save({"weight": torch.ones(3)}, "theirs.pth")
    Path("theirs.onnx").write_bytes(b"\x08\x07 a model of theirs")
    network = ["--backbone", "speck", "--image_size", 8, "--feature_dim", 4]
    run_train(*flags, *network, "--pretrained", "first.pt", "--max_steps", 1)
    before = everything()
    for name in ("theirs.pth", "theirs.onnx"):
        with refused("would replace weights that export.py did not write"):
            call(export, "--checkpoint", "run", "--out", name)
    assert everything() == before
    monkeypatch.chdir("known")
    with refused("first.pt is also an input"):
        call(export, "--checkpoint", "../run", "--out", "../first.pt")


def fail_to_sync(monkeypatch, fails, code):
    def fsync(descriptor, real=os.fsync):
        if fails(descriptor):
            raise OSError(code, os.strerror(code))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_leaves_the_earlier_results(monkeypatch):
    Path("link.npz").symlink_to("e.npz")
    commands = [
        lambda data: call(embed, *MODEL, "--data_path", data, "--out", "link.npz"),
        lambda data: call(identify, *MODEL, "--gallery", "known", "--query", data, "--threshold", 0.5, "--out", "out"),
    ]
    for command in commands:
        command("known")
    assert Path("link.npz").is_symlink()
    before = everything()
    fail_to_sync(monkeypatch, lambda fd: re.search("npz|html", os.readlink(f"/proc/self/fd/{fd}")[-20:]), errno.ENOSPC)
    for command in commands:
        with refused("can't be written .No space"):
            command("others")
    assert everything() == before


def test_a_share_that_can_t_sync_a_folder(flags, tmp_path, monkeypatch, model):
    fail_to_sync(monkeypatch, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode), errno.EINVAL)
    run_train(*flags, "--max_steps", 1)
    assert checkpoint_steps(tmp_path / "run") == [1]
    save_gallery()
    assert len(Gallery.load("g.npz", model).names) == 12


@pytest.mark.parametrize("when", ["enrolled from the start", "a stranger at first", "in one command"])
def test_nothing_of_a_removed_person_is_stored(when, model):
    theirs = write_people(Path("eve"), [70], range(4), lambda _: "Eve Adams")
    shutil.copytree("eve", "others", dirs_exist_ok=True)
    write_people(Path("later" if when == "a stranger at first" else "known"), [70], [5], lambda _: "eve adams")
    saved, remove = [*MODEL, "--gallery", "g.npz", "--save", "g.npz"], ["--remove", "eve adams"]
    save_gallery("--strangers", "others", "--fpir", 0.1, *remove * (when == "in one command"))
    if when == "a stranger at first":
        call(identify, *saved, "--add", "later")
    if when != "in one command":
        call(identify, *saved, *remove)
    arrays = np.load("g.npz")
    assert b"adams" not in Path("g.npz").read_bytes().lower()
    assert "adams" not in arrays["gallery"].item().lower()
    assert len(arrays["stranger_vectors"]) == 40
    assert (np.concatenate([arrays["vectors"], arrays["stranger_vectors"]]) @ model.embed(theirs).T).max() < 1 - 1e-6


def test_a_removed_person_does_not_return_from_the_run_s_held_out_set(flags, faces):
    run_train(*flags, "--hold_out", 4, "--max_steps", 1)
    name = json.loads(Path("run/held_out.jsonl").read_text().splitlines()[0])
    shutil.copytree(faces / "train" / name, f"known/{name}")
    command = [*MODEL, "--checkpoint", "run", "--save", "g.npz", "--gallery"]
    for more in (["known", "--threshold", 0.5], ["g.npz", "--remove", name], ["g.npz", "--fpir", 0.1]):
        call(identify, *command, *more)
    assert len(np.load("g.npz")["stranger_vectors"]) == 24
    assert name.encode() not in Path("g.npz").read_bytes()


def test_a_plot_replaces_no_training_image(flags, faces):
    run_train(*flags, "--data_path", "known", "--val_path", faces / "val", "--max_steps", 1)
    with refused("would change the set"):
        scores_of("run", "--plot", "known/guest0/0.png")


def test_large_files_that_differ_only_outside_their_middle(model, capsys):
    paths = [Path(f"{number}.bmp") for number in range(4)]
    for number, path in enumerate(paths):
        photo = Image.new("RGB", (300, 300), "white")
        photo.paste(Image.open(f"known/guest{number}/0.png").resize((300, 100)))
        photo.save(path)
    gallery = Gallery(model)
    for path, name in zip(paths, "aabb", strict=True):
        gallery.add([path], name)
    assert capsys.readouterr().err == ""
    gallery.add([shutil.copy(paths[1], "copy.bmp")], "a")
    assert len(gallery.rows) == 4
    gallery.calibrate(0.25, unseen=True)


def test_a_thread_gets_right_names_while_another_changes_the_gallery(model, known, monkeypatch):
    gallery, photos = Gallery(model), [Image.open(path).copy() for path in images_in(Path("others"))]
    gallery.add(known, names_of(known))
    gallery.threshold = 0.5
    vector, done, interval = model.embed([known[-1]]), threading.Event(), sys.getswitchinterval()

    def serve():
        names = []
        while not done.is_set():
            names.append(gallery.match(vector, 1)[0].name)
        return names

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(serve)
        try:
            for number, photo in enumerate(photos):
                gallery.add([photo], f"a{number}")
                if number % 3 == 2:
                    gallery.remove(f"a{number - 1}")
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert set(answers.result()) == {known[-1].parent.name}


def embed_with_workers(paths):
    BACKBONES["speck"] = speck
    return load_model(RUN, gpus="cpu", batch_size=4, num_workers=1).embed(paths)


def test_embedding_in_a_pool_s_worker(model, known):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_allclose(pool.apply(embed_with_workers, [known]), model.embed(known), atol=1e-6)


def embed_under_a_handler(paths):
    signal.signal(signal.SIGCHLD, handler := lambda *_: None)
    for _ in range(2):
        embed_with_workers(paths)
        assert signal.getsignal(signal.SIGCHLD) is handler


def test_a_program_keeps_its_handler_for_children(known, start):
    job = start(embed_under_a_handler, [path.absolute() for path in known])
    job.join(100)
    assert job.exitcode == 0


def train_with_a_fresh_tmpdir(*flags):
    import tempfile

    tempfile.tempdir = None
    multiprocessing.current_process()._config.pop("tempdir", None)  # the tests' server of processes has made one
    run_train(*flags)


def test_a_long_tmpdir(flags, start, tmp_path):
    (folder := tmp_path / ("x" * 80)).mkdir()
    job = start(train_with_a_fresh_tmpdir, *flags, "--num_workers", 1, "--max_steps", 2, TMPDIR=folder)
    job.join(40)
    assert job.exitcode == 0


def load_what_can_t_be_sent(kind):
    class Local(Exception):
        pass

    class Failing(torch.utils.data.Dataset):
        def __getitem__(self, _):
            if kind == "an error":
                raise Local
            return Local()

    with Workers(1).map(Failing(), [0]) as results:
        list(results)


@pytest.mark.parametrize("kind", ["an error", "a result"])
def test_no_error_in_a_worker_leaves_the_run_waiting(kind, start):
    job = start(load_what_can_t_be_sent, kind)
    job.join(40)
    assert job.exitcode == 1
    assert "a loader worker exited with status 1" in Path("log").read_text()


def test_the_real_rate_s_range_and_every_warning_are_shown(capsys):
    shutil.copy("known/guest0/0.png", "known/guest1/twin.png")
    flags = ["--gallery", "known", "--query", "known", "--strangers", "others", "--fpir", 0.1, "--out", "out"]
    call(identify, *MODEL, *flags, "--save", "g.npz")
    (out, err), page = capsys.readouterr(), words_of("out/index.html")
    low, high = json.loads(Path("out/identify.json").read_text())["fpir_range"]
    assert 0 < low < 0.1 < high < 1
    for text in (out, page):
        assert "at most" not in text
        shown = re.search(r"likely from ([\d.]+)% to ([\d.]+)%", text).groups()
        assert [float(each) / 100 for each in shown] == pytest.approx([low, high], rel=0.05)
    warnings = [line for line in err.splitlines() if line.startswith("warning: ")]
    assert len(warnings) >= 2
    assert all(line in page for line in warnings)
    call(identify, *MODEL, "--gallery", "g.npz", "--query", "known", "--out", "out")
    assert json.loads(Path("out/identify.json").read_text())["fpir_range"] == [low, high]
    assert len(table("out/matches.csv")) == 25


def test_with_one_image_each_the_range_is_clopper_and_pearson_s():
    found = calibration.likely_range(np.arange(500) < 5, np.arange(500))
    assert found == pytest.approx((0.003948, 0.020910), rel=0.05)  # the quantiles of Beta(5, 496) and Beta(6, 495)


@pytest.mark.parametrize("together", [0, 0.5, 0.9])
def test_the_range_holds_the_real_rate_nine_times_in_ten(together):
    """Each cosine is normal. That share of its variance is its identity's."""
    draw, identities, hits = np.random.default_rng(0), np.arange(50).repeat(10), []
    for _ in range(200):
        cosines = together**0.5 * draw.normal(size=50)[identities] + (1 - together) ** 0.5 * draw.normal(size=500)
        threshold = np.sort(cosines)[-6]
        low, high = calibration.likely_range(cosines > threshold, identities)
        hits.append(low <= float(torch.special.ndtr(torch.tensor(-threshold))) <= high)
    assert np.mean(hits) >= 0.88
